//! What becomes of a folder's result when another command writes there, or is interrupted.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::cli::assert_refused;
use crate::dryserve_in;

const LOAD: &str = "--num-prompts 30 --request-rate 5 --random-output-len 10";
const PLAN: &str = "plan --policy vllm --tp 1 --pools 1 --max-gpus 2 --max-num-seqs 64";

#[track_caller]
fn succeed(folder: &Path, line: &str) -> String {
    let output = dryserve_in(folder, &line.split(' ').collect::<Vec<_>>());
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    format!("{}{stderr}", String::from_utf8_lossy(&output.stdout))
}

/// Every file but the ledger, by name.
fn files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        files.insert(name, fs::read(entry.path()).unwrap());
    }
    files.remove(".dryserve-files");
    files
}

#[test]
fn a_plan_outlives_the_runs_that_reproduce_it() {
    let temp = tempfile::tempdir().unwrap();
    let here = temp.path();
    let default = here.join("dryserve-report");
    succeed(here, &format!("{PLAN} {LOAD}"));
    let plan = files(&default);

    let said = succeed(here, "run dryserve-report/scenario.toml");
    assert!(said.contains("Report: dryserve-report-run"), "{said}");
    assert!(files(&default) == plan);
    let run = files(&here.join("dryserve-report-run"));
    assert!(run.contains_key("requests.csv"));

    let in_place = [
        "run",
        "dryserve-report/scenario.toml",
        "--out=dryserve-report",
    ];
    assert_refused(dryserve_in(here, &in_place), "a result of `plan`");
    assert!(files(&default) == plan);

    let said = succeed(here, &format!("run {LOAD}"));
    assert!(said.contains("now in dryserve-report-plan"), "{said}");
    assert!(files(&here.join("dryserve-report-plan")) == plan);
    assert!(files(&default).keys().eq(run.keys()));
}

#[test]
fn a_folder_holds_only_its_last_result_and_the_users_files() {
    let temp = tempfile::tempdir().unwrap();
    let here = temp.path();
    let shared = here.join("shared");
    let commands = [
        "compare --emit perfetto",
        "sweep --vary replicas=1:2",
        "run --emit prometheus",
        "run",
    ];
    for (index, command) in commands.iter().enumerate() {
        succeed(here, &format!("{command} {LOAD} --out shared"));
        succeed(here, &format!("{command} {LOAD} --out {index}"));
        let alone = files(&here.join(index.to_string()));
        assert!(files(&shared) == alone, "{command}");
    }

    fs::write(shared.join("notes.txt"), "mine").unwrap();
    succeed(
        here,
        &format!("run {LOAD} --out shared --emit perfetto=shared/kept"),
    );
    succeed(here, &format!("compare {LOAD} --out shared"));
    assert!(shared.join("notes.txt").exists() && shared.join("kept").exists());
}

#[cfg(unix)]
#[test]
fn ctrl_c_during_the_last_writes_leaves_one_whole_result() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    let temp = tempfile::tempdir().unwrap();
    let here = temp.path();
    let out = here.join("out");
    // Its large stream makes the last writes take a while.
    let large = "run --num-prompts 3000 --request-rate 20 --emit scheduler-output";
    succeed(here, &format!("{large} --out new"));
    let new = files(&here.join("new"));
    let is_being_written = || {
        let mut entries = fs::read_dir(&out).unwrap().flatten();
        entries.any(|entry| entry.file_name().to_string_lossy().starts_with(".tmp"))
    };

    // A busy machine may let the writes end before the signal is sent, so it gets several tries.
    for _ in 0..20 {
        succeed(here, &format!("compare {LOAD} --out out"));
        let mut child = Command::new(env!("CARGO_BIN_EXE_dryserve"))
            .current_dir(here)
            .args(format!("{large} --out out").split(' '))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        // Starting a process would take longer than the writes, so this one waits for its cue.
        let script = format!("echo ready; read cue && kill -INT {}", child.id());
        let mut killer = Command::new("sh")
            .args(["-c", &script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut from_killer = BufReader::new(killer.stdout.take().unwrap());
        from_killer.read_line(&mut String::new()).unwrap();

        while !is_being_written() && child.try_wait().unwrap().is_none() {}
        if child.try_wait().unwrap().is_some() {
            killer.kill().unwrap();
        } else {
            writeln!(killer.stdin.as_ref().unwrap()).unwrap();
        }
        killer.wait().unwrap();
        let status = child.wait().unwrap();
        assert!(files(&out) == new, "{:?}", files(&out).keys());
        if status.code().is_none() {
            return;
        }
    }
    panic!("no signal arrived during the writes");
}
