//! Scenarios, cases and profiles that were saved earlier, or elsewhere.

use std::fs;
use std::path::Path;

use dryserve::Scenario;
use dryserve::cost::Profile;
use serde_json::{Value, json};

use crate::{dryserve_in, json_lines, json_of, repository};

fn released(name: &str) -> String {
    let path = repository().join("tests/released").join(name);
    path.to_str().unwrap().to_owned()
}

fn toml_table(path: impl AsRef<Path>) -> toml::Table {
    fs::read_to_string(path).unwrap().parse().unwrap()
}

/// Whether `new` has everything that `old` has. It may have more.
fn keeps(old: &toml::Value, new: &toml::Value) -> bool {
    match (old, new) {
        (toml::Value::Table(old), toml::Value::Table(new)) => old
            .iter()
            .all(|(key, old)| new.get(key).is_some_and(|new| keeps(old, new))),
        (toml::Value::Array(old), toml::Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| keeps(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn released_scenarios_run_and_are_saved_with_nothing_lost() {
    for command in ["run", "compare", "sweep", "plan"] {
        let folder = tempfile::tempdir().unwrap();
        let file = released(&format!("{command}.scenario.toml"));
        json_of(dryserve_in(
            folder.path(),
            &[command, &file, "--json", "--out", "out"],
        ));
        let old = toml_table(&file).into();
        let new = toml_table(folder.path().join("out/scenario.toml")).into();
        assert!(keeps(&old, &new), "{command} saved {new}");
    }
}

#[test]
fn the_released_case_replays_and_still_breaks_its_promise() {
    let folder = tempfile::tempdir().unwrap();
    let case = released("bounded-wait.case.json");
    let replay = dryserve_in(folder.path(), &["replay", &case]);
    assert!(replay.status.success());
    assert!(json_lines(&String::from_utf8(replay.stdout).unwrap()).len() > 1);
    let check = ["check", "--case", &case, "--promise", "bounded-wait=1"];
    let found = dryserve_in(folder.path(), &check);
    assert_eq!(found.status.code(), Some(1));
    assert!(
        String::from_utf8(found.stdout)
            .unwrap()
            .contains("bounded-wait")
    );
}

#[test]
fn released_profiles_price_a_run_and_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["kernels.profile.toml", "server.profile.toml"] {
        let file = released(name);
        let args = ["run", "--json", "--num-prompts=5", "--gpu", &file];
        assert_eq!(json_of(dryserve_in(folder.path(), &args))["completed"], 5);
        let written: toml::Table = Profile::find(&file).unwrap().to_toml().parse().unwrap();
        assert!(keeps(&toml_table(&file).into(), &written.into()), "{name}");
    }
}

fn write_trace(path: impl AsRef<Path>, prompt_len: u32) {
    let rows = format!("arrival_ms,input,output\n0,{prompt_len},9\n5,{prompt_len},9\n");
    fs::write(path, rows).unwrap();
}

fn each_run(sweep: &Value, key: &str) -> Vec<Value> {
    let runs = sweep["runs"].as_array().unwrap();
    runs.iter().map(|run| run[key].clone()).collect()
}

#[test]
fn a_sweep_over_files_gives_the_same_results_from_another_folder() {
    let root = tempfile::tempdir().unwrap();
    let home = root.path().join("traces, by day");
    let elsewhere = root.path().join("elsewhere");
    fs::create_dir(&home).unwrap();
    fs::create_dir(&elsewhere).unwrap();
    write_trace(home.join("mon.csv"), 100);
    write_trace(home.join("tue.csv"), 200);
    write_trace(elsewhere.join("mon.csv"), 999);
    fs::copy(released("kernels.profile.toml"), home.join("mine.toml")).unwrap();
    // A folder with a built-in GPU's name is not that GPU.
    fs::create_dir(home.join("a100")).unwrap();

    let args = "sweep --vary trace=mon.csv,tue.csv --vary gpu=mine,a100 --json --out out";
    let first = json_of(dryserve_in(&home, &args.split(' ').collect::<Vec<_>>()));
    assert_eq!(each_run(&first, "total_input_tokens"), [200, 200, 400, 400]);
    fs::copy(home.join("out/scenario.toml"), elsewhere.join("s.toml")).unwrap();
    let again = json_of(dryserve_in(&elsewhere, &["sweep", "s.toml", "--json"]));
    for key in ["total_input_tokens", "mean_ttft_ms"] {
        assert_eq!(each_run(&again, key), each_run(&first, key));
    }

    // In a file written by hand, varied files are beside it.
    fs::write(home.join("hand.toml"), "vary = 'trace=mon.csv,tue.csv'").unwrap();
    let args = ["sweep", "../traces, by day/hand.toml", "--json"];
    let by_hand = json_of(dryserve_in(&elsewhere, &args));
    assert_eq!(each_run(&by_hand, "total_input_tokens"), [200, 400]);
}

#[test]
fn flags_files_keywords_and_serde_give_the_same_scenario() {
    let flags = "-tp 2 --max-model-len 8K --request-rate inf --no-async-scheduling --router P2C \
                 --slo p99_ttft_ms=500 --rate-pattern 1,2 --seed 18446744073709551615 --ignore-eos \
                 --class name=chat,ttft_ms=300 --policy vllm:block_size=32";
    let scenario = Scenario::from_args(flags.split(' ')).unwrap();
    assert_eq!(scenario.engine.max_model_len, Some(8192));
    assert_eq!(scenario.workload.request_rate, Some(f64::INFINITY));

    let keys = json!({
        "tp": 2.0, "Max-Model-Len": "8K", "request_rate": "inf", "async_scheduling": false,
        "router": "power-of-two", "slo": {"p99_ttft_ms": 500}, "rate_pattern": [1, 2],
        "seed": u64::MAX, "ignore_eos": true, "class": "name=chat,ttft_ms=300",
        "policy": "vllm:block_size=32",
    });
    let from_keys: Scenario = dryserve::from_keys(None, keys.as_object().unwrap()).unwrap();
    assert_eq!(from_keys, scenario);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, scenario.to_toml()).unwrap();
    assert_eq!(Scenario::from_file(file.path()).unwrap(), scenario);
    assert_eq!(Scenario::from_args(scenario.to_args()).unwrap(), scenario);
    assert_eq!(
        serde_json::from_value::<Scenario>(json!(scenario)).unwrap(),
        scenario
    );
}

#[cfg(unix)]
#[test]
fn a_trace_whose_name_is_not_unicode_survives_serde() {
    use std::os::unix::ffi::OsStrExt;

    let name = std::ffi::OsStr::from_bytes(b"caf\xe9.csv");
    let scenario = Scenario::from_args(["--trace".as_ref(), name]).unwrap();
    assert_eq!(scenario.workload.trace.as_deref(), Some(Path::new(name)));
    assert_eq!(
        serde_json::from_value::<Scenario>(json!(scenario)).unwrap(),
        scenario
    );
}
