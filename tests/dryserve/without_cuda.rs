//! `calibrate` where there is no GPU to time.

use std::process::Command;

/// Runs `calibrate` with every GPU hidden, and returns its error.
fn refusal(flags: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_dryserve"));
    command.current_dir(&folder).env("CUDA_VISIBLE_DEVICES", "").env_remove("LD_LIBRARY_PATH");
    let output = command.arg("calibrate").args(flags.split(' ')).output().unwrap();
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
        ("--kv-cache-dtype fp8", "leave out --quantization, --kv-cache-dtype"),
        ("--max-num-seqs 8", "scheduler flags"),
        ("--check-steps --model mixtral-8x7b", "leave out --check-steps"),
        ("--check-steps --timings timings.csv", "cannot be used with"),
        ("--check-published tables", "tables"),
    ] {
        let error = refusal(flags);
        assert!(error.contains(problem), "{flags}: {error}");
    }
}
