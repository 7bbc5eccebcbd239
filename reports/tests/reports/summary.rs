use dryserve_reports::{LatencyKey, Sample, Slo, Summary};
use dryserve_sim::{Class, Nanos, Outcome, Rejection, random};

use crate::made::{MadeUpRun, poisson};

fn summary(run: &MadeUpRun) -> Summary {
    Summary::new(&run.workload, &run.result)
}

/// TTFTs of 100, 200 and 600 ms, TPOTs of 10 and 30 ms, and one rejection.
fn four_requests() -> MadeUpRun {
    let mut run = MadeUpRun::default();
    run.add([0.0, 0.0, 0.1, 0.2], 11);
    run.add([1.0, 1.0, 1.2, 1.5], 11).outcome = Outcome::Stop;
    run.add([1.4, 1.5, 2.0, 2.0], 1);
    run.add([1.5; 4], 0).outcome = Outcome::Rejected(Rejection::KvPool);
    run
}

#[test]
fn figures_follow_vllm_bench_serve() {
    let summary = summary(&four_requests());
    assert_eq!((summary.completed, summary.rejected), (3, 1));
    assert_eq!(
        (summary.total_input_tokens, summary.total_output_tokens),
        (300, 23)
    );
    assert_eq!(
        (summary.duration, summary.output_throughput),
        (2.0, Some(11.5))
    );
    assert_eq!(
        (summary.mean_ttft_ms, summary.median_ttft_ms),
        (Some(300.0), Some(200.0))
    );
    assert!((summary.p99_ttft_ms.unwrap() - 592.0).abs() < 1e-9);
    assert_eq!(
        (summary.mean_tpot_ms, summary.mean_itl_ms),
        (Some(20.0), None)
    );
    assert_eq!(
        summary.rejections["the request is larger than the KV pool"],
        1
    );
    assert_eq!(
        (
            summary.finish_reasons["stop"],
            summary.finish_reasons["length"]
        ),
        (1, 2)
    );
}

#[test]
fn every_latency_key_names_its_field() {
    let mut run = four_requests();
    for ms in 1..100 {
        run.result.itl.add(Nanos::from_millis(ms.into()), 1);
    }
    let summary = summary(&run);
    let json = serde_json::to_value(&summary).unwrap();
    for key in LatencyKey::all().map(|key| key.to_string()) {
        assert_eq!(
            json[&key].as_f64().unwrap(),
            summary.latency(&key).unwrap(),
            "{key}"
        );
    }
    assert_eq!(serde_json::from_value::<Summary>(json).unwrap(), summary);
}

#[test]
fn an_empty_run_has_nulls() {
    let json = serde_json::to_value(summary(&MadeUpRun::default())).unwrap();
    for key in [
        "request_throughput",
        "p99_ttft_ms",
        "ctx_phase_ratio",
        "overloaded",
    ] {
        assert!(json.as_object().unwrap()[key].is_null(), "{key}");
    }
}

#[test]
fn selection_agrees_with_sorting_in_any_order_of_asking() {
    let mut values: Vec<f64> = (0..501).map(|i| (random::mix(1, i) % 300) as f64).collect();
    let mut sample = Sample::default();
    sample.fill(values.iter().copied());
    values.sort_by(f64::total_cmp);
    for percent in (0..300).map(|i| random::mix(2, i) as usize % 101) {
        assert_eq!(sample.percentile(percent as f64), Some(values[percent * 5]));
    }
}

#[test]
fn a_rejected_request_misses_every_target() {
    let mut run = four_requests();
    run.result.itl.add(Nanos::from_millis(10.0), 20);
    let value_ms = |key: &str| {
        let records = run.result.records.iter();
        let served = records.map(|record| record.outcome.is_completed().then_some(record));
        format!("{key}=1")
            .parse::<Slo>()
            .unwrap()
            .value_ms(served, &run.result.itl)
    };
    assert_eq!(value_ms("median_ttft_ms"), Some(400.0));
    assert_eq!(value_ms("p70_itl_ms"), Some(10.0));
    for key in [
        "p99_ttft_ms",
        "mean_e2el_ms",
        "p90_tpot_ms",
        "p90_itl_ms",
        "mean_itl_ms",
    ] {
        assert_eq!(value_ms(key), Some(f64::INFINITY), "{key}");
    }
}

#[test]
fn a_bad_target_says_what_to_write() {
    let error = |text: &str| text.parse::<Slo>().unwrap_err().to_string();
    assert!(error("p99_ttft=5").contains("did you mean `p99_ttft_ms`"));
    assert!(error("p99_ttft_ms").contains("KEY=LIMIT"));
    assert!(error("p99_ttft_ms=nan").contains("positive number"));
    assert_eq!(
        "P50_TTFT_ms = 1e3".parse::<Slo>().unwrap().to_string(),
        "median_ttft_ms=1000"
    );
}

#[test]
fn goodput_follows_each_class() {
    let mut run = four_requests();
    let target = |ms| Class {
        ttft_target: Some(Nanos::from_millis(ms)),
        ..Class::default()
    };
    run.workload.classes = vec![target(100.0), target(600.0)];
    run.workload.requests[2].class = 1;
    let summary = summary(&run);
    assert_eq!(
        (summary.request_goodput, summary.attainment),
        (Some(1.0), Some(0.5))
    );
    let attainments: Vec<_> = summary
        .classes
        .iter()
        .map(|class| class.attainment)
        .collect();
    assert_eq!(attainments, [Some(1.0 / 3.0), Some(1.0)]);
}

#[test]
fn overload_starts_above_capacity() {
    for (seconds, seed) in [60.0, 600.0]
        .into_iter()
        .flat_map(|s| (0..20).map(move |n| (s, n)))
    {
        for (rate, expected) in [(8.0, false), (9.0, false), (12.0, true), (20.0, true)] {
            let overloaded = summary(&MadeUpRun::one_slot(poisson(rate, seconds, seed))).overloaded;
            assert_eq!(
                overloaded,
                Some(expected),
                "{rate}/s for {seconds} s, seed {seed}"
            );
        }
    }
}

#[test]
fn bursts_that_drain_are_not_overload() {
    let bursts = |size: u32| MadeUpRun::one_slot((0..size * 20).map(|i| f64::from(i / size) * 3.0));
    assert_eq!(summary(&bursts(29)).overloaded, Some(false));
    assert_eq!(summary(&bursts(40)).overloaded, Some(true));
    let opening_rush = [0.0; 400].into_iter().chain(poisson(5.0, 60.0, 0));
    assert_eq!(
        summary(&MadeUpRun::one_slot(opening_rush)).overloaded,
        Some(false)
    );
}

#[test]
fn a_growing_batch_is_overload_unless_it_is_only_filling() {
    let never_queued = |arrivals: &mut dyn Iterator<Item = f64>, latency: fn(f64) -> f64| {
        let mut run = MadeUpRun::default();
        for at in arrivals {
            run.add([at, at, at + 0.05, at + latency(at)], 100);
        }
        summary(&run).overloaded
    };
    assert_eq!(
        never_queued(&mut poisson(20.0, 60.0, 0), |at| 2.0 + at / 2.0),
        Some(true)
    );
    assert_eq!(
        never_queued(&mut poisson(20.0, 60.0, 0), |_| 50.0),
        Some(false)
    );
    let mut ramp = (0..15_000).map(|i| (f64::from(i) * 24.0).sqrt());
    assert_eq!(never_queued(&mut ramp, |_| 10.0), Some(false));
}

#[test]
fn closed_load_has_no_verdict() {
    assert_eq!(summary(&MadeUpRun::one_slot([0.0; 50])).overloaded, None);
    let mut run = MadeUpRun::one_slot(poisson(20.0, 10.0, 0));
    run.workload.max_concurrency = Some(4);
    assert_eq!(summary(&run).overloaded, None);
}
