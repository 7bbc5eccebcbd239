use dryserve_formats::read::{Round, Scrape, Scrapes, read_scrapes, rounds_text};
use proptest::prelude::*;

use crate::{assert_close, mangled, seeded};

/// A server's metrics after `n` tens of requests.
fn text(n: u32) -> String {
    let labels = r#"engine="0",model_name="a \"b\", [c]}""#;
    let ttft = "vllm:time_to_first_token_seconds";
    format!(
        "# TYPE vllm:prompt_tokens_total counter\npython_info{{major=\"3\"}} 1.0\n\
         vllm:generation_tokens_total{{{labels}}} {n}e+03\n\
         vllm:generation_tokens_created{{{labels}}} 1.78e+09\n\
         vllm:prefix_cache_queries_total{{{labels}}} {}\n\
         vllm:prefix_cache_hits_total{{{labels}}} {}\n\
         vllm:request_success_total{{finished_reason=\"stop\",{labels}}} {}\n\
         vllm:request_success_total{{finished_reason=\"abort\",{labels}}} {n}\n\
         vllm:kv_cache_usage_perc{{engine=\"0\"}} 0.1\nvllm:kv_cache_usage_perc{{engine=\"1\"}} 0.3\n\
         vllm:num_requests_running{{engine=\"0\"}} 3\nvllm:num_requests_running{{engine=\"1\"}} NaN\n\
         {ttft}_bucket{{le=\"0.1\"}} {}\n{ttft}_bucket{{le=\"0.5\"}} {}\n{ttft}_bucket{{le=\"+Inf\"}} {}\n\
         {ttft}_count {}\n{ttft}_sum {}\n",
        n * 100,
        n * 40,
        n * 9,
        n * 2,
        n * 8,
        n * 10,
        n * 10,
        n * 3,
    )
}

fn scrapes(texts: &[String]) -> Scrapes {
    let scrape = |(index, text): (usize, &String)| {
        let mut scrape: Scrape = read_scrapes(text.as_bytes()).unwrap().remove(0);
        scrape.at = Some(5.0 * index as f64);
        scrape
    };
    Scrapes(texts.iter().enumerate().map(scrape).collect())
}

fn between(before: String, after: String) -> Round {
    scrapes(&[before, after]).intervals().remove(0)
}

#[test]
fn two_scrapes_give_rates_means_and_percentiles() {
    let round = between(text(1), text(2));
    let expected = [
        ("completed", 9.0),
        ("output_throughput", 200.0),
        ("prefix_cache_hit_rate", 0.4),
        ("kv_cache_usage", 0.2),
        ("running", 3.0),
        ("mean_ttft_ms", 300.0),
        ("median_ttft_ms", 300.0),
        ("p99_ttft_ms", 500.0),
    ];
    for (key, value) in expected {
        assert_close(round.get(key), value);
    }
    assert_eq!(round.figures["finish_reasons_per_second"]["abort"], 0.2);
    assert_eq!(round.get("total_input_tokens"), None);
}

#[test]
fn what_cannot_be_known_is_null_and_never_zero() {
    let reset = between(text(2), text(1));
    for key in [
        "completed",
        "output_throughput",
        "prefix_cache_hit_rate",
        "mean_ttft_ms",
    ] {
        assert!(reset.figures[key].is_null(), "{key}");
    }
    assert!(reset.notes[0].contains("went down") && reset.get("running") == Some(3.0));

    let too_many_hits = between(text(1), text(2).replace("} 80\n", "} 180\n"));
    assert_eq!(too_many_hits.get("prefix_cache_hit_rate"), None);
    assert_eq!(too_many_hits.get("prefix_cache_queries"), None);

    let new_reason = text(2) + "vllm:request_success_total{finished_reason=\"length\"} 1\n";
    let round = between(text(1), new_reason);
    assert_eq!(round.get("request_throughput"), None);
    assert_eq!(
        round.figures["finish_reasons"],
        serde_json::json!({"abort": 1, "length": null, "stop": 9})
    );

    let falling_buckets = between(text(1), text(2).replace("0.1\"} 4", "0.1\"} 14"));
    assert_eq!(falling_buckets.get("median_ttft_ms"), None);
    assert_close(falling_buckets.get("mean_ttft_ms"), 300.0);
}

#[test]
fn old_names_work_and_are_never_added_to_new_ones() {
    let old = |n| {
        text(n)
            .replace(":prefix_", ":gpu_prefix_")
            .replace("kv_cache", "gpu_cache")
    };
    let both = |n| text(n) + "vllm:gpu_prefix_cache_hits_total 7\nvllm:gpu_cache_usage_perc 0.9\n";
    for round in [between(old(1), old(2)), between(both(1), both(2))] {
        assert_close(round.get("prefix_cache_hit_rate"), 0.4);
        assert_close(round.get("kv_cache_usage"), 0.2);
    }
}

#[test]
fn a_series_leaves_out_the_interval_with_a_reset() {
    let overall = scrapes(&[1, 2, 0, 3].map(text)).overall().unwrap();
    assert_eq!(
        (overall.get("completed"), overall.get("duration")),
        (Some(36.0), Some(10.0))
    );
    assert!(
        overall
            .notes
            .iter()
            .any(|note| note.ends_with("left out: 1."))
    );
}

#[test]
fn a_malformed_scrape_names_the_cause() {
    let error = |text: &str| read_scrapes(text.as_bytes()).unwrap_err().to_string();
    assert!(error(&text(1)[..110]).starts_with("line 3: "));
    assert!(error(&(text(1) + &text(2))).contains("twice"));
    assert!(error("up 1\n").contains("none of the `vllm:` metrics"));
    assert!(
        error(&text(1).replace("1e+03", "1e300")).starts_with("line 3: `generation_tokens_total`")
    );
    let cut = between(text(1), text(2).trim_end().to_owned());
    assert!(cut.notes.iter().any(|note| note.contains("cut short")));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn labels_in_any_order_and_spelling_name_one_series(value in "[ -~\n]{0,20}", count in 0..1000u32) {
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let before = format!("vllm:num_preemptions_total{{a=\"{value}\",b=\"\"}} 0");
        let after = format!(" vllm:num_preemptions_total {{ b = \"\", a=\"{value}\", }}\t{count} 17\r\n");
        prop_assert_eq!(between(before, after).get("preemptions"), Some(count.into()));
    }

    #[test]
    fn a_mangled_scrape_is_an_error_or_has_no_impossible_figure(after in mangled(text(2))) {
        if let Ok(after) = read_scrapes(&after[..]) {
            let mut series = scrapes(&[text(1)]);
            series.0.extend(after);
            let rounds = series.intervals();
            prop_assert!(rounds[0].get("prefix_cache_hit_rate").is_none_or(|rate| rate <= 1.0));
            prop_assert!(!rounds_text(&rounds).contains("NaN"));
        }
    }
}
