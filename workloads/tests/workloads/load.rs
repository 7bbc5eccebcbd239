//! Synthetic load, reshaped traces and mixes.

use dryserve_sim::{Nanos, Workload};
use dryserve_workloads::ClassSpec;

use crate::{assert_refused, file, mooncake, options, read, sessions, shapes, shared, try_read};

fn build(flags: &str) -> Workload {
    options(flags).build(0).unwrap().workload
}

fn arrivals(workload: &Workload) -> Vec<f64> {
    workload
        .requests
        .iter()
        .map(|request| request.arrival.as_millis().round() / 1e3)
        .collect()
}

/// Requests at 0, 1 and 4 seconds with the same first block.
fn trace() -> String {
    [(0, 1), (1000, 2), (4000, 3)]
        .map(|(time, id)| mooncake(time, 600, &[0, id]))
        .concat()
}

#[test]
fn unset_flags_default_as_in_a_benchmark_and_no_flags_give_the_demo() {
    let closed = build("--max-concurrency 8");
    assert_eq!(shapes(&closed), [(0.0, 1024, 128); 1000]);
    assert_eq!(
        (closed.max_concurrency, closed.requests[0].max_tokens),
        (Some(8), 128)
    );
    assert_eq!(shared(&closed, 0, 1), 0);

    let demo = build("");
    let doubled = build("--rate-scale 2");
    assert!(demo.is_open_loop() && demo.requests.len() == 2000);
    assert_eq!(
        arrivals(&doubled)[1999],
        (arrivals(&demo)[1999] * 500.0).round() / 1e3
    );
}

#[test]
fn gaps_vary_as_the_burstiness_says_and_end_on_time() {
    for (shape, variation) in [(0.25, 2.0), (1.0, 1.0), (f64::INFINITY, 0.0)] {
        let times = arrivals(&build(&format!(
            "--num-prompts 20000 --request-rate 2 --burstiness {shape}"
        )));
        let squares: f64 = times.windows(2).map(|t| (t[1] - t[0] - 0.5).powi(2)).sum();
        assert!(
            ((squares / 20_000.0).sqrt() / 0.5 - variation).abs() < 0.06,
            "{shape}"
        );
        assert_eq!(times[19_999], 10_000.0);
    }
}

#[test]
fn lengths_spread_evenly_and_do_not_move_with_the_rate() {
    let flags = "--random-input-len 10 --random-range-ratio 0.2 --random-prefix-len 100 \
                 --random-num-prefixes 2";
    let workload = build(flags);
    let lengths = |w: &Workload| w.requests.iter().map(|r| r.prompt_len).collect::<Vec<_>>();
    let range = (
        lengths(&workload).into_iter().min(),
        lengths(&workload).into_iter().max(),
    );
    assert_eq!(range, (Some(108), Some(112)));
    assert!(
        (450..550).contains(
            &(1..1000)
                .filter(|&i| shared(&workload, 0, i) == 100)
                .count()
        )
    );
    assert_eq!(
        lengths(&workload),
        lengths(&build(&format!("{flags} --request-rate 3")))
    );
    assert_ne!(
        lengths(&workload),
        lengths(&options(flags).build(1).unwrap().workload)
    );
}

#[test]
fn ramps_and_patterns_move_the_rate() {
    let ramp = "--num-prompts 3 --burstiness inf --ramp-up-start-rps 1 --ramp-up-end-rps 4";
    assert_eq!(arrivals(&build(ramp)), [1.0, 1.4, 1.65]);
    assert_eq!(
        arrivals(&build(&format!("{ramp} --ramp-up-strategy exponential"))),
        [1.0, 1.5, 1.75]
    );
    let day =
        "--request-rate 1 --burstiness inf --rate-pattern 1,3,0,0 --rate-period 4 --duration 5";
    assert_eq!(arrivals(&build(day)), [1.0, 1.333, 1.667, 2.0, 5.0]);
}

#[test]
fn a_load_is_random_only_if_another_seed_changes_it() {
    let timed = file(trace());
    let lengths_only = file("isl,osl\n5,3\n6,4\n7,5\n");
    let timed = timed.path().display();
    let lengths_only = lengths_only.path().display();
    for (flags, is_random) in [
        (String::new(), true),
        ("--max-concurrency 8".to_owned(), false),
        ("--request-rate 5".to_owned(), true),
        ("--request-rate 5 --burstiness inf".to_owned(), false),
        ("--random-range-ratio 0.5".to_owned(), true),
        (
            "--num-prompts 50 --class name=a --class name=b".to_owned(),
            true,
        ),
        (format!("--trace {timed} --request-rate 5"), false),
        (
            format!("--trace {timed} --ramp-up-start-rps 1 --ramp-up-end-rps 4"),
            false,
        ),
        (
            format!("--trace {timed} --request-rate 5 --burstiness 1"),
            true,
        ),
        (format!("--trace {lengths_only} --request-rate 5"), true),
        (format!("--trace {lengths_only} --max-concurrency 2"), false),
        (
            format!("--class name=a,trace={timed},request_rate=5"),
            false,
        ),
        (
            format!("--class name=a,trace={timed} --class name=b,request_rate=5"),
            true,
        ),
    ] {
        let [first, second] = [0, 1].map(|seed| options(&flags).build(seed).unwrap());
        assert_eq!(first.is_random, is_random, "{flags}");
        assert_eq!(
            first.workload.requests != second.workload.requests,
            is_random,
            "{flags}"
        );
    }
}

#[test]
fn a_pattern_with_no_period_spans_the_run() {
    let rows: String = (1..=1300)
        .map(|second| format!("{}.5,5,3\n", second))
        .collect();
    let trace = file(format!("t_s,isl,osl\n{rows}"));
    let trace = trace.path().display();
    for (flags, period_s) in [
        (
            "--request-rate 2 --duration 650 --burstiness inf".to_owned(),
            650.0,
        ),
        (
            "--request-rate 1 --num-prompts 1300 --rate-scale 2 --burstiness inf".to_owned(),
            650.0,
        ),
        (format!("--trace {trace}"), 1299.0),
        (
            "--class name=a,request_rate=1,num_prompts=650,burstiness=inf \
             --class name=b,request_rate=1,duration=650,burstiness=inf"
                .to_owned(),
            650.0,
        ),
    ] {
        let built = options(&format!("{flags} --rate-pattern 1,4,6,2"))
            .build(0)
            .unwrap();
        let mut quarters = [0_i32; 4];
        for time in arrivals(&built.workload) {
            quarters[((time / period_s * 4.0) as usize).min(3)] += 1;
        }
        for (found, expected) in quarters.into_iter().zip([100, 400, 600, 200]) {
            assert!((found - expected).abs() <= 2, "{flags}: {quarters:?}");
        }
        let period = built
            .settings
            .iter()
            .find(|(key, _)| key.ends_with("rate_period"));
        assert_eq!(period.unwrap().1, period_s.to_string(), "{flags}");
        assert!(
            built
                .notes
                .iter()
                .all(|note| !note.contains("--rate-period")),
            "{flags}"
        );
    }
    let week = options("--request-rate 0.01 --duration 604800 --rate-pattern 1,3").build(0);
    assert!(
        week.unwrap()
            .settings
            .contains(&("rate_period".to_owned(), "86400".to_owned()))
    );
}

#[test]
fn a_run_that_covers_part_of_a_period_states_its_real_rate() {
    let flags = "--request-rate 30 --duration 600 --rate-pattern 1,4,6,2 --rate-period 86400";
    let notes = options(flags).build(0).unwrap().notes;
    assert!(
        notes[0].contains("mean rate is 9.23 requests/s, not 30.00"),
        "{notes:?}"
    );
}

#[test]
fn a_trace_is_cut_scaled_and_limited() {
    for (flags, times) in [
        ("--num-prompts 2", &[0.0, 1.0][..]),
        ("--rate-scale 2", &[0.0, 0.5, 2.0]),
        ("--request-rate 3", &[0.0, 0.25, 1.0]),
        ("--request-rate inf", &[0.0; 3]),
        ("--trace-start 1", &[0.0, 3.0]),
        ("--trace-end 4", &[0.0, 1.0]),
        ("--duration 4 --rate-scale 2", &[0.0, 0.5, 2.0, 3.0, 3.5]),
    ] {
        let workload = read(trace(), flags);
        assert_eq!(
            (&arrivals(&workload)[..], shared(&workload, 0, 1)),
            (times, 512),
            "{flags}"
        );
    }
    let limits = |flags| {
        let first = read("t_s,isl,osl\n0,5,3\n1,5,9", flags).requests[0];
        (first.output_len, first.max_tokens)
    };
    let flags = ["", "--ignore-eos", "--max-tokens 2", "--max-tokens 50"];
    assert_eq!(flags.map(limits), [(3, 9), (3, 3), (2, 2), (3, 50)]);
}

#[test]
fn parts_of_a_trace_are_disjoint_and_keep_turns_with_their_sessions() {
    // The sessions start together, and their turns are interleaved.
    let mut rows = "isl,osl,session,delay_s\n".to_owned();
    for turn in 0..3 {
        for session in 1..=6 {
            rows += &format!("{},1,s{session},{turn}\n", 100 * session + 10 * turn);
        }
    }
    let prompts = |part: &str| {
        let workload = read(&rows, &format!("--max-concurrency 4 --trace-part {part}"));
        workload
            .requests
            .iter()
            .map(|request| request.prompt_len)
            .collect::<Vec<_>>()
    };
    assert_eq!(prompts("1/3"), [100, 200, 110, 210, 120, 220]);
    assert_eq!(prompts("3/3"), [500, 600, 510, 610, 520, 620]);
    assert_eq!(arrivals(&read(trace(), "--trace-part 2/2")), [0.0]);
    assert_refused(try_read(trace(), "--trace-part 1/4"), "use fewer parts");
    assert_refused(options("--trace-part 1/4").build(0), "needs --trace");
}

#[test]
fn neither_unsent_rows_nor_an_outlier_set_every_requests_max_tokens() {
    let mut rows = "t_s,isl,osl\n".to_owned();
    for second in 0..100 {
        rows += &format!(
            "{second},50,{}\n",
            if second == 90 { 30_000 } else { 100 + second }
        );
    }
    let limits = |flags| {
        let requests = read(&rows, flags).requests;
        assert!(
            requests
                .iter()
                .all(|request| request.output_len <= request.max_tokens)
        );
        let mut limits: Vec<_> = requests.iter().map(|request| request.max_tokens).collect();
        limits.sort_unstable();
        limits.dedup();
        limits
    };
    assert_eq!(limits("--trace-end 50"), [149]);
    assert_eq!(limits("--num-prompts 10"), [109]);
    assert_eq!(limits("--duration 30"), [129]);
    assert_eq!(limits(""), [199, 32_768]);
    assert_eq!(limits("--repeat 50"), [199, 32_768]);
    let built = try_read(&rows, "").unwrap();
    assert_eq!(built.workload.requests[90].output_len, 30_000);
    assert!(
        built.notes[0].contains("max_tokens of 199"),
        "{:?}",
        built.notes
    );
}

#[test]
fn copies_share_text_and_sessions_only_within_themselves() {
    let workload = read(trace(), "--num-prompts 8");
    assert_eq!(
        arrivals(&workload),
        [0.0, 1.0, 4.0, 6.0, 7.0, 10.0, 12.0, 13.0]
    );
    let pairs = [(0, 3), (3, 5), (3, 6), (6, 7)];
    assert_eq!(
        pairs.map(|(a, b)| shared(&workload, a, b)),
        [0, 512, 0, 512]
    );

    let chat = "t_s,isl,osl,session,delay_s\n0,5,3,a,\n,9,1,a,7\n";
    let workload = read(chat, "--repeat 2 --request-rate 1 --burstiness inf");
    assert_eq!(arrivals(&workload), [2.0, 7.0, 4.0, 7.0]);
    assert_eq!(sessions(&workload), [1, 1, 2, 2]);
    assert_eq!((shared(&workload, 2, 3), shared(&workload, 0, 3)), (8, 0));
}

#[test]
fn classes_have_their_own_loads_or_share_one() {
    let file = file(trace());
    let mut mix =
        options("--num-prompts 4000 --request-rate 10 --client-timeout 30 --rate-scale 2");
    let classes = [
        "name=chat,share=3,ttft_ms=500,tenant=x".to_owned(),
        "name=batch,priority=2,client_timeout=60".to_owned(),
        format!(
            "name=agent,trace={},ignore_eos,tenant=x",
            file.path().display()
        ),
    ];
    mix.class = classes.iter().map(|class| class.parse().unwrap()).collect();
    assert_eq!(mix.inputs(), [file.path()]);
    let workload = mix.build(0).unwrap().workload;
    let of = |class| {
        workload
            .requests
            .iter()
            .filter(move |request| request.class == class)
    };
    assert!((2900..3100).contains(&of(0).count()) && of(0).count() + of(1).count() == 4000);
    assert_eq!(
        of(2).map(|r| r.arrival.as_secs()).collect::<Vec<_>>(),
        [0.0, 0.5, 2.0]
    );
    assert!(
        workload
            .requests
            .is_sorted_by_key(|request| request.arrival)
    );
    let found = workload
        .classes
        .iter()
        .map(|c| (c.tenant, c.priority, c.timeout.unwrap().as_secs()));
    assert_eq!(
        found.collect::<Vec<_>>(),
        [(0, 0, 30.0), (1, 2, 60.0), (0, 0, 30.0)]
    );
    assert_eq!(
        workload.classes[0].ttft_target,
        Some(Nanos::from_millis(500.0))
    );
}

#[test]
fn a_flag_without_effect_is_an_error() {
    for (flags, cause) in [
        ("--burstiness 2", "finite --request-rate"),
        ("--num-prompts 0", "--num-prompts must be"),
        ("--num-prompts 5 --rate-scale 2", "all at once"),
        ("--num-prompts 5 --duration 2", "only one"),
        (
            "--request-rate 1e9 --duration 1e6",
            "at most 100000000 requests",
        ),
        ("--trace-start 5", "needs --trace"),
        ("--ramp-up-end-rps 5", "needs both"),
        (
            "--num-prompts 5 --class name=a,num_prompts=3",
            "applies to none",
        ),
        (
            "--duration 9 --class name=a,num_prompts=3",
            "every class replaces --duration",
        ),
        (
            "--max-tokens 9 --class name=a,num_prompts=3,ignore_eos",
            "replaces --max-tokens",
        ),
        ("--trace-exact-times", "needs --trace"),
        ("--class name=a --class name=a", "two classes"),
        ("--class name=a,burstiness=2", "class `a`: --burstiness"),
    ] {
        assert_refused(options(flags).build(0), cause);
    }
    // No flag can spell this, but a library's caller can.
    let mut not_a_rate = options("");
    not_a_rate.request_rate = Some(f64::NAN);
    assert_refused(not_a_rate.build(0), "--request-rate must be");
    assert_refused(try_read(trace(), "--random-input-len 5"), "synthetic");
    assert_refused(try_read(trace(), "--trace-start 9"), "spans 0 to 4 s");
    let error = "name=a,priorty=1".parse::<ClassSpec>().unwrap_err();
    assert!(error.to_string().contains("did you mean `priority`"));
}

#[test]
fn serialised_options_are_their_flags() {
    let given =
        options("--request-rate inf --rate-pattern 1,2 --class name=a,share=2 --ignore-eos");
    let expected = r#"{"request_rate":"inf","ignore_eos":true,"rate_pattern":[1.0,2.0],"class":["name=a,share=2"]}"#;
    assert_eq!(serde_json::to_string(&given).unwrap(), expected);
}
