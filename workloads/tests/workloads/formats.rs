//! Each format, in a few made-up rows.

use dryserve_workloads::{WorkloadOptions, trace_format};

use crate::{assert_refused, file, mooncake, read, sessions, shapes, shared, try_read};

fn follow_ups(workload: &dryserve_sim::Workload) -> Vec<bool> {
    workload
        .requests
        .iter()
        .map(|request| request.follow_up)
        .collect()
}

#[test]
fn azure_times_keep_every_digit_and_their_zone() {
    let header = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n";
    let old = "2023-11-16 23:59:59.9999999,10,2\r\n2023-11-17 00:00:00.0000001,20,7";
    let workload = read(format!("{header}{old}"), "");
    assert_eq!(shapes(&workload), [(0.0, 10, 2), (0.0002, 20, 7)]);
    assert_eq!(workload.requests[0].max_tokens, 7);

    let new = "2024-05-12 00:00:00+00:00,1,1\n2024-05-12 00:00:00.001163+00:00,2,1\n\
               2024-05-12 02:00:01+02:00,3,1\n";
    assert_eq!(
        shapes(&read(format!("{header}{new}"), "")),
        [(0.0, 1, 1), (1.163, 2, 1), (1e3, 3, 1)]
    );
}

#[test]
fn burstgpt_failures_are_left_out_and_counted() {
    let text = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n\
                5.0,a,3,GPT-4,100,20\n6.0,,1,GPT-4,0,0\n9.0,,1,GPT-4,300,5\n12.0,a,2,GPT-4,150,8\n";
    let built = try_read(text, "").unwrap();
    assert_eq!(
        shapes(&built.workload),
        [(0.0, 100, 20), (4e3, 300, 5), (7e3, 150, 8)]
    );
    assert!(built.notes[0].ends_with("left out 1 row with no input or no output tokens"));
    assert_eq!(
        (shared(&built.workload, 0, 1), shared(&built.workload, 0, 2)),
        (0, 120)
    );
}

#[test]
fn vidur_times_are_rounded_and_lengths_alone_need_a_rate() {
    let timed = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,5,1\n5.8926549999999995,6,2";
    assert_eq!(read(timed, "").requests[1].arrival.0, 5_892_655_000);
    let lengths = "num_prefill_tokens,num_decode_tokens\n5,1\n6,2\n";
    assert_refused(try_read(lengths, ""), "--request-rate");
    let even = read(lengths, "--request-rate 4 --burstiness inf");
    assert_eq!(shapes(&even), [(250.0, 5, 1), (500.0, 6, 2)]);
}

#[test]
fn mooncake_ids_are_shared_text_as_far_as_their_tokens_go() {
    let rows = [
        (1300, &[0, 1, 2][..]),
        (1100, &[0, 1, 3]),
        (1400, &[0, 1, 2]),
        (600, &[4, 1]),
    ];
    let text: String = rows
        .iter()
        .map(|(input, ids)| mooncake(0, *input, ids))
        .collect();
    let workload = read(&text, "");
    assert_eq!(
        [1, 2, 3].map(|later| shared(&workload, 0, later)),
        [1024, 1300, 0]
    );

    let file = file(text);
    let options = WorkloadOptions {
        trace: Some(file.path().into()),
        ..Default::default()
    };
    let facts = options.facts().unwrap();
    assert_eq!(
        (facts.hit_tokens_full, facts.hit_tokens_any),
        (Some(2048), Some(2324))
    );
    assert_eq!(
        (facts.distinct_ids, facts.input_len.median),
        (Some(5), 1100)
    );
}

#[test]
fn a_block_size_is_worked_out_or_asked_for() {
    let small = mooncake(0, 130, &[0, 1, 2]) + &mooncake(5, 200, &[0, 1, 3, 4]);
    assert_eq!(shared(&read(&small, ""), 0, 1), 128);
    assert_refused(
        try_read(&small, "--trace-block-size 16"),
        "line 1: 3 hash ids do not fit",
    );
    let odd = mooncake(0, 130, &[0, 1, 2, 3, 4, 5]) + &mooncake(5, 130, &[0, 1, 2, 6, 7, 8]);
    assert_refused(try_read(&odd, ""), "--trace-block-size");
    assert_eq!(shared(&read(&odd, "--trace-block-size 24"), 0, 1), 72);
}

#[test]
fn times_that_may_be_seconds_are_not_taken_for_milliseconds() {
    for times in [["0.25", "1.5"], ["1700000000", "1700000002"]] {
        let text = mooncake(times[0], 10, &[0]) + &mooncake(times[1], 10, &[1]);
        assert_refused(try_read(&text, ""), "--trace-time-unit");
        assert!(
            read(&text, "--trace-time-unit s").requests[1]
                .arrival
                .as_secs()
                > 1.0
        );
    }
}

#[test]
fn a_formats_unit_holds_only_for_its_own_keys() {
    let text = (mooncake(0, 10, &[0]) + &mooncake(2, 10, &[1])).replace("timestamp", "arrival");
    assert_refused(try_read(&text, ""), "--trace-time-unit");
    assert_eq!(
        shapes(&read(text.replace("arrival", "arrival_s"), ""))[1].0,
        2e3
    );
    let turns = "session,delay,isl,osl\na,,5,1\na,3,9,1";
    assert_eq!(
        shapes(&read(turns, "--trace-time-unit s --request-rate inf"))[1].0,
        3e3
    );
}

#[test]
fn qwen_ids_are_chained_and_times_are_seconds() {
    let text = r#"
{"chat_id": 0, "parent_chat_id": -1, "timestamp": 0.5, "input_length": 20, "output_length": 5, "turn": 1, "hash_ids": [1, 2]}
{"chat_id": 1, "parent_chat_id": -1, "timestamp": 1.5, "input_length": 32, "output_length": 5, "turn": 1, "hash_ids": [3, 2]}
{"chat_id": 2, "parent_chat_id": 0, "timestamp": 9.0, "input_length": 40, "output_length": 5, "turn": 2, "hash_ids": [1, 4, 5]}"#;
    let workload = read(text, "");
    assert_eq!(
        shapes(&workload),
        [(0.0, 20, 5), (1000.0, 32, 5), (8500.0, 40, 5)]
    );
    assert_eq!((shared(&workload, 0, 1), shared(&workload, 0, 2)), (0, 25));
    assert_eq!(sessions(&workload), [1, 2, 1]);
}

#[test]
fn a_later_turn_waits_and_quotes_the_answer_only_if_it_could_hold_it() {
    let text = r#"
{"session_id": "a", "timestamp": 70, "input_length": 100, "output_length": 50, "hash_ids": [0, 1]}
{"session_id": "b", "timestamp": 20, "input_length": 70, "output_length": 90, "hash_ids": [0, 2]}
{"session_id": "a", "delay": 3000, "input_length": 192, "output_length": 5, "hash_ids": [0, 3, 4]}
{"session_id": "b", "delay_ms": 7, "input_length": 128, "output_length": 5, "hash_ids": [0, 5]}
{"session_id": "a", "input_length": 256, "output_length": 5, "hash_ids": [0, 3, 6, 7]}"#;
    let workload = read(text, "");
    let expected = [
        (0.0, 70, 90),
        (7.0, 128, 5),
        (50.0, 100, 50),
        (3e3, 192, 5),
        (0.0, 256, 5),
    ];
    assert_eq!(shapes(&workload), expected);
    assert_eq!(follow_ups(&workload), [false, true, false, true, true]);
    assert_eq!(
        [(0, 1), (2, 3), (3, 4)].map(|(a, b)| shared(&workload, a, b)),
        [64, 150, 128]
    );
}

#[test]
fn turns_quote_each_other_in_order_of_time_not_of_rows() {
    let workload = read("t_s,isl,osl,session\n9,4,1,a\n5,40,1,a\n1,20,7,a\n", "");
    assert_eq!((shared(&workload, 0, 1), shared(&workload, 1, 2)), (27, 0));
}

#[test]
fn tracelab_prompts_add_the_history_and_waits_come_after_their_row() {
    let header =
        "session_id,arrival_time,round_idx,prefix_len,input_len,output_len,tool_wait_after_ms\n";
    let rounds = [
        "0,117,0,0,100,20,300\n",
        "0,117,1,120,30,10,45\n",
        "0,117,2,90,5,1,0\n",
    ];
    let workload = read(header.to_owned() + &rounds.concat(), "");
    assert_eq!(
        shapes(&workload),
        [(0.0, 100, 20), (300.0, 150, 10), (45.0, 95, 1)]
    );
    assert_eq!(
        (shared(&workload, 0, 1), shared(&workload, 1, 2)),
        (120, 90)
    );
    assert_refused(
        try_read([header, rounds[1], rounds[0]].concat(), ""),
        "sort by turn",
    );
}

#[test]
fn weka_sub_agents_are_sessions_and_ids_are_local_to_a_document() {
    let document = r#"{"requests": [
        {"t": 0.0, "in": 10, "out": 3, "hash_ids": [1, 2], "think_time": 0.0},
        {"type": "subagent", "requests": [{"t": 1.0, "in": 5, "out": 1, "hash_ids": [1]}], "t": 4.5},
        {"t": 9.0, "in": 17, "out": 2, "hash_ids": [1, 2, 3, 4], "think_time": 6.0}
    ], "block_size": 4, "hash_id_scope": "local"}"#;
    let workload = read(document, "");
    assert_eq!(
        shapes(&workload),
        [(0.0, 10, 3), (6e3, 17, 2), (5500.0, 5, 1)]
    );
    assert_eq!((shared(&workload, 0, 1), shared(&workload, 0, 2)), (13, 4));
    assert_eq!(
        shapes(&read(document, "--trace-column delay="))[2],
        (9e3, 17, 2)
    );
    assert_eq!(shared(&read(document.repeat(2), ""), 0, 2), 0);
}

#[test]
fn dynamo_requests_are_sorted_and_keep_all_64_bits_of_a_hash() {
    let request = |time: u64, hash: u64| {
        format!(
            r#"{{"timestamp": 1, "event": {{"schema": "dynamo.request.trace.v1", "event_type": "request_end",
            "request": {{"input_tokens": 20, "output_tokens": 3, "request_received_ms": {time},
            "replay": {{"trace_block_size": 16, "input_sequence_hashes": [7, {hash}]}}}}}}}}"#
        )
    };
    let tool = r#"{"timestamp": 0, "event": {"schema": "dynamo.request.trace.v1", "event_type": "tool_end"}}"#;
    let text = [
        tool,
        &request(1_779_163_048_815, u64::MAX),
        &request(1_779_163_048_800, u64::MAX - 1),
    ];
    let built = try_read(text.join("\n"), "").unwrap();
    assert_eq!(shapes(&built.workload), [(0.0, 20, 3), (15.0, 20, 3)]);
    assert_eq!(shared(&built.workload, 0, 1), 16);
    assert!(built.notes[0].contains("left out 1 record of another kind"));
}

#[test]
fn a_turn_quotes_no_more_of_an_answer_than_the_recorded_server_reused() {
    let turn = |input: u32, cached: u32, hashes: &str| {
        format!(
            r#"{{"schema": "", "event_type": "request_end", "agent_context": {{"session_id": "a"}},
            "request": {{"input_tokens": {input}, "output_tokens": 20, "cached_tokens": {cached},
            "request_received_ms": {input},
            "replay": {{"trace_block_size": 16, "input_sequence_hashes": {hashes}}}}}}}"#
        )
    };
    for (cached, expected) in [(0, 16), (32, 32), (48, 40)] {
        let workload = read(
            turn(20, 0, "[1, 2]") + &turn(60, cached, "[1, 3, 4, 5]"),
            "",
        );
        assert_eq!(shared(&workload, 0, 1), expected);
    }
}

#[test]
fn aiperf_records_keep_nanoseconds_and_drop_errors() {
    let record = |time: u64, error: &str| {
        format!(
            r#"{{"metadata": {{"request_start_ns": {time}}}, "error": {error}, "metrics": {{
            "input_sequence_length": {{"value": 550, "unit": "tokens"}},
            "output_sequence_length": {{"unit": "tokens", "value": 9}}}}}}"#
        )
    };
    let start = 1_759_813_207_532_900_363;
    let text =
        record(start, "null") + &record(start + 1, r#"{"code": 499}"#) + &record(start + 3, "null");
    assert_eq!(shapes(&read(text, "")), [(0.0, 550, 9), (3e-6, 550, 9)]);
}

#[test]
fn a_benchmark_result_brings_its_clients_settings() {
    let lists = r#""input_lens": [8, 7, 6], "output_lens": [3, 0, 1], "errors": ["", "no", ""]"#;
    let times = r#""start_times": [50.0, 50.1, 51.0], "queue_times": [0, 0, 0.75]"#;
    let workload = read(format!(r#"{{{lists}, {times}, "max_concurrency": 2}}"#), "");
    assert_eq!(shapes(&workload), [(0.0, 8, 3), (250.0, 6, 1)]);
    assert_eq!(workload.max_concurrency, Some(2));
    let old = format!(
        r#"{{{lists}, "request_rate": "inf", "burstiness": 1.0, "max_concurrency": null}}"#
    );
    assert_eq!(shapes(&read(old, "")), [(0.0, 8, 3), (0.0, 6, 1)]);
}

#[test]
fn own_columns_are_found_by_name_or_named() {
    let usual = "Arrival (ms),prompt_tokens,completion_tokens,max_tokens\n5,10,2,64\n7.5,11,3,\n";
    let workload = read(usual, "");
    assert_eq!(shapes(&workload), [(0.0, 10, 2), (2.5, 11, 3)]);
    assert_eq!([0, 1].map(|i| workload.requests[i].max_tokens), [64, 3]);
    assert_eq!(trace_format(file(usual).path()), Some("custom"));

    let odd = "when,q,a\n5,10,2\n7,11,3\n";
    assert_eq!(trace_format(file(odd).path()), None);
    assert_refused(try_read(odd, ""), "--trace-column input=NAME");
    let named = "--trace-column input=Q --trace-column output=a --trace-column time=when";
    assert_refused(try_read(odd, named), "--trace-time-unit");
    assert_refused(try_read(odd, &format!("{named}n")), "did you mean `when`");
    assert_eq!(
        shapes(&read(odd, &format!("{named} --trace-time-unit s")))[1],
        (2e3, 11, 3)
    );
    assert_refused(
        try_read("t_s,time_s,isl,osl\n1,2,3,4", ""),
        "--trace-column time=NAME",
    );
}

#[test]
fn a_benchmarks_closed_loop_stays_one_and_its_limit_never_swallows_a_rate() {
    let result = |rate: &str| {
        format!(
            r#"{{"input_lens": [8, 7, 6], "output_lens": [3, 2, 1], "start_times": [5.0, 6.0, 9.0],
            "request_rate": {rate}, "max_concurrency": 2}}"#
        )
    };
    let closed = read(result(r#""inf""#), "");
    assert_eq!(shapes(&closed), [(0.0, 8, 3), (0.0, 7, 2), (0.0, 6, 1)]);
    assert_eq!(closed.max_concurrency, Some(2));
    assert_refused(
        try_read(result(r#""inf""#), "--rate-scale 2"),
        "closed loop",
    );
    let opened = read(result(r#""inf""#), "--rate-scale 2 --request-rate 1");
    assert_eq!(
        (shapes(&opened)[2].0, opened.max_concurrency),
        (1500.0, None)
    );
    assert_eq!(
        read(result(r#""inf""#), "--max-concurrency 4").max_concurrency,
        Some(4)
    );

    let faster = read(result("1.0"), "--rate-scale 4");
    assert_eq!(
        (shapes(&faster)[2].0, faster.max_concurrency),
        (1000.0, Some(8))
    );
}

#[test]
fn a_time_unit_is_refused_if_every_time_is_a_date() {
    let dated = "time,isl,osl\n2024-05-12 00:00:00,5,1\n2024-05-12 00:00:01,6,1\n";
    assert_refused(
        try_read(dated, "--trace-time-unit ms"),
        "the times are dates",
    );
    let pauses = "time,isl,osl,session,delay\n2024-05-12 00:00:00,5,1,a,\n,9,1,a,7\n";
    assert_eq!(shapes(&read(pauses, "--trace-time-unit ms"))[1].0, 7.0);
    assert_refused(
        try_read(pauses.replace("delay", "delay_s"), "--trace-time-unit ms"),
        "dates",
    );
}
