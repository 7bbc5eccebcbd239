//! `calibrate` where there is no GPU to time.

use std::process::Command;

use crate::cli::assert_refused;
use crate::{data, dryserve, dryserve_in, json_of, repository};

const H100: &str = "calibrate/measured/h100";

/// Runs `calibrate` with every GPU hidden, and returns its error.
fn refusal(flags: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_dryserve"));
    command
        .current_dir(&folder)
        .env("CUDA_VISIBLE_DEVICES", "")
        .env_remove("LD_LIBRARY_PATH");
    let output = command
        .arg("calibrate")
        .args(flags.split(' '))
        .output()
        .unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(2), &b""[..]));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn it_says_what_is_missing_and_writes_nothing() {
    let error = refusal("--model llama-3.1-8b --out my-gpu");
    let lacks_libraries = error.contains("this machine lacks") && error.contains("LD_LIBRARY_PATH");
    assert!(lacks_libraries || error.contains("finds no GPU"), "{error}");
}

#[test]
fn flags_that_would_do_nothing_are_refused_before_cuda_is_looked_for() {
    for (flags, problem) in [
        (
            "--kv-cache-dtype fp8",
            "leave out --quantization, --kv-cache-dtype",
        ),
        ("--max-num-seqs 8", "scheduler flags"),
        (
            "--model mixtral-8x7b --prompt-content text",
            "the load of --results",
        ),
        (
            "--check-steps --model mixtral-8x7b",
            "leave out --check-steps",
        ),
        ("--check-steps --timings timings.csv", "cannot be used with"),
        ("--check-published tables", "tables"),
        ("--measurements absent.jsonl", "absent.jsonl"),
    ] {
        let error = refusal(flags);
        assert!(error.contains(problem), "{flags}: {error}");
    }
}

/// Refits the stored measurements, and says of each check whether it passed, and on how many pairs.
fn recheck(flags: &[&str]) -> Vec<(bool, usize)> {
    let journal = format!("--measurements={H100}/measurements.jsonl");
    let args = [&["calibrate", "--json", &journal], flags].concat();
    let found = json_of(dryserve_in(repository(), &args));
    assert_eq!(found["notes"], serde_json::json!([]));
    let checks = found["checks"].as_array().unwrap().iter();
    checks
        .map(|check| {
            (
                check["passed"] == true,
                check["pairs"].as_array().unwrap().len(),
            )
        })
        .collect()
}

#[test]
fn the_whole_steps_of_a_real_h100_are_predicted_from_its_kernels() {
    assert_eq!(recheck(&["--check-steps"]), [(true, 36)]);
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn the_kernels_of_a_real_h100_are_near_the_published_ones() {
    let tables = data("kernels/ops/h100_sxm");
    assert_eq!(
        recheck(&["--check-published", tables.to_str().unwrap()]),
        [(true, 119), (true, 37)]
    );
}

#[test]
fn the_stored_profile_of_a_real_h100_agrees_with_the_built_in_one() {
    let stored = format!("{H100}/profile.toml");
    let own = json_of(dryserve_in(
        repository(),
        &["run", "--json", "--gpu", &stored],
    ));
    let built_in = json_of(dryserve("run --json --gpu h100"));
    let [own, built_in] = [own, built_in].map(|run| run["mean_tpot_ms"].as_f64().unwrap());
    assert!(
        own != built_in && (own / built_in - 1.0).abs() < 0.1,
        "{own} and {built_in}"
    );
}

#[test]
fn an_unfinished_journal_says_what_it_lacks_and_an_empty_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let whole =
        std::fs::read_to_string(repository().join(H100).join("measurements.jsonl")).unwrap();
    let refit = |lines| {
        let text: String = whole.split_inclusive('\n').take(lines).collect();
        std::fs::write(folder.path().join("m.jsonl"), text).unwrap();
        dryserve_in(
            folder.path(),
            &["calibrate", "--json", "--measurements=m.jsonl"],
        )
    };
    assert!(
        json_of(refit(400))["notes"][0]
            .as_str()
            .unwrap()
            .ends_with("were never timed.")
    );
    assert_refused(refit(1), "has none of this model's shapes");
}
