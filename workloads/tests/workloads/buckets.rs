//! Usage exports, whose rows count requests.

use dryserve_sim::Workload;

use crate::{assert_refused, read, shapes, try_read};

/// The start in seconds and the requests of each minute. The third has none.
const MINUTES: [(u64, u64); 4] = [(600, 20), (660, 50), (780, 70), (840, 10)];

fn table(header: &str, row: impl Fn(u64, u64) -> String) -> String {
    let rows = MINUTES.map(|(start, count)| row(start, count));
    format!("{header}\n{}\n", rows.join("\n"))
}

fn sums(start: u64, count: u64) -> String {
    format!("{start},{count},{},{}", count * 700, count * 90)
}

#[track_caller]
fn assert_spread(workload: &Workload) {
    let mut in_minute = [0; 5];
    for (time_ms, input, output) in shapes(workload) {
        assert_eq!((input, output), (700, 90));
        in_minute[(time_ms / 60e3) as usize] += 1;
    }
    assert_eq!(in_minute, [20, 50, 0, 70, 10]);
    assert!(
        workload
            .requests
            .windows(2)
            .all(|pair| pair[0].arrival < pair[1].arrival)
    );
}

#[test]
fn a_row_with_a_count_becomes_that_many_requests_over_its_interval() {
    for count in [
        "num_model_requests",
        "requests",
        "Request Count",
        "n_requests",
        "total_requests",
        "api_calls",
        "Invocations",
        "count",
    ] {
        assert_spread(&read(
            table(&format!("time_s,{count},input_tokens,output_tokens"), sums),
            "",
        ));
    }
    let header = "start_time,requests,input_tokens,output_tokens,end_time";
    let with_ends = table(header, |start, count| {
        format!("{},{}", sums(start, count), start + 60)
    });
    assert_spread(&read(with_ends + "720,,,,780\n", "--trace-time-unit s"));
    let of_each = table("time_s,count,input_len,output_len", |at, count| {
        format!("{at},{count},700,90")
    });
    assert_spread(&read(of_each, ""));
}

#[test]
fn json_buckets_are_read_from_lines_and_from_pages() {
    let entry = |count: u64| {
        format!(
            r#""num_model_requests": {count}, "input_tokens": {}, "output_tokens": {}"#,
            count * 700,
            count * 90
        )
    };
    let lines = MINUTES.map(|(start, count)| format!(r#"{{"time_s": {start}, {}}}"#, entry(count)));
    assert_spread(&read(lines.join("\n"), ""));
    let buckets = MINUTES.map(|(start, count)| {
        let end = start + 60;
        format!(
            r#"{{"results": [{{{}}}], "start_time": {start}, "end_time": {end}}}"#,
            entry(count)
        )
    });
    let idle = r#"{"start_time": 720, "end_time": 780, "results": []}"#;
    assert_spread(&read(
        format!(r#"{{"data": [{idle}, {}]}}"#, buckets.join(",")),
        "",
    ));
}

#[test]
fn sums_are_kept_exactly_even_past_the_limit_of_one_request() {
    let text = "time_s,end_s,requests,input_tokens,output_tokens\n0,3600,7000,200000003,70001\n";
    let requests = read(text, "").requests;
    assert_eq!(
        requests
            .iter()
            .map(|r| u64::from(r.prompt_len))
            .sum::<u64>(),
        200_000_003
    );
    assert_eq!(
        requests
            .iter()
            .map(|r| u64::from(r.output_len))
            .sum::<u64>(),
        70_001
    );
}

#[test]
fn rows_of_one_request_keep_their_times() {
    let counted = "time_s,requests,input_tokens,output_tokens\n0,1,9,2\n7.5,1,8,3\n";
    let numbered = counted
        .replace("requests", "request_number")
        .replace("7.5,1", "7.5,2");
    for text in [counted, &numbered] {
        assert_eq!(shapes(&read(text, "")), [(0.0, 9, 2), (7500.0, 8, 3)]);
    }
}

#[test]
fn a_doubtful_reading_is_refused_with_cures_that_work() {
    let unknown = table("time_s,volume,input_tokens,output_tokens", sums);
    assert_refused(try_read(&unknown, ""), "--trace-column requests=NAME");
    assert_spread(&read(&unknown, "--trace-column requests=volume"));
    assert_eq!(read(&unknown, "--trace-column requests=").requests.len(), 4);

    let header = "time_s,count,input_tokens,output_tokens";
    let not_sums = table(header, |start, count| format!("{start},{count},700,90"));
    assert_refused(try_read(&not_sums, ""), "do not grow with its counts");
    assert_spread(&read(not_sums.replace("_tokens", "_len"), ""));
    assert_eq!(
        read(&not_sums, "--trace-column requests=").requests.len(),
        4
    );

    for (row, cause) in [
        ("0,50,700,9", "line 2: its tokens are too few"),
        (
            "0,,700,90",
            "line 2: the count of requests or of tokens is missing",
        ),
        (
            "0,5,700,90",
            "line 2: the length of its interval is unknown",
        ),
        ("0,2e9,7e11,9e10", "at most 100000000 requests"),
    ] {
        assert_refused(try_read(format!("{header}\n{row}\n"), ""), cause);
    }
}
