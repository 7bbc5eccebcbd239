use std::fs;
use std::io::Write;
use std::path::Path;

use dryserve_reports::{OutDir, OutError, OutFile, SavedResult};

const NO_INPUTS: [&str; 0] = [];

fn write(folder: &Path, name: &str, text: &str) -> Result<(), OutError> {
    OutDir::new(folder, NO_INPUTS).commit(&[OutFile::new(name, text)], Vec::new())
}

#[test]
fn replaces_its_own_files_until_they_are_edited() {
    let temp = tempfile::tempdir().unwrap();
    let folder = temp.path().join("a/b");
    let path = temp.path().join("a/b/report.html");
    write(&folder, "report.html", "first").unwrap();
    write(&folder, "report.html", "second").unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "second");

    fs::write(&path, "Second").unwrap();
    assert!(matches!(
        write(&folder, "report.html", "third"),
        Err(OutError::Foreign(_))
    ));
    assert_eq!(fs::read_to_string(&path).unwrap(), "Second");
}

#[test]
fn one_foreign_file_stops_them_all() {
    let temp = tempfile::tempdir().unwrap();
    fs::write(temp.path().join("b"), "mine").unwrap();
    let mut out = OutDir::new(temp.path(), NO_INPUTS);
    assert!(matches!(out.check(["a", "b"]), Err(OutError::Foreign(_))));
    assert!(matches!(out.stream("b"), Err(OutError::Foreign(_))));
    assert!(matches!(
        out.stream("missing/../b"),
        Err(OutError::Foreign(_))
    ));
    assert!(
        out.commit(
            &[OutFile::new("a", "x"), OutFile::new("b", "x")],
            Vec::new()
        )
        .is_err()
    );
    assert_eq!(fs::read_dir(temp.path()).unwrap().count(), 1);
    assert!(matches!(
        OutDir::new(temp.path().join("b"), NO_INPUTS).check(["a"]),
        Err(OutError::Io(..))
    ));
}

#[test]
fn an_input_is_kept_even_if_dryserve_wrote_it() {
    let temp = tempfile::tempdir().unwrap();
    write(temp.path(), "scenario.toml", "seed = 1").unwrap();
    let out = OutDir::new(temp.path(), [temp.path().join("./scenario.toml")]);
    let commit = |text| out.commit(&[OutFile::new("scenario.toml", text)], Vec::new());
    assert!(matches!(commit("seed = 2"), Err(OutError::Input(_))));
    commit("seed = 1").unwrap();
}

#[test]
fn a_stream_appears_only_when_it_is_whole() {
    let temp = tempfile::tempdir().unwrap();
    let mut out = OutDir::new(temp.path(), NO_INPUTS);
    let mut draft = out.stream("steps.log").unwrap();
    draft.write_all(&[b'x'; 1 << 20]).unwrap();
    assert_eq!(fs::read_dir(temp.path()).unwrap().count(), 0);
    assert!(matches!(out.stream("steps.log"), Err(OutError::Twice(_))));
    out.commit(&[], vec![draft]).unwrap();
    assert_eq!(
        fs::read(temp.path().join("steps.log")).unwrap().len(),
        1 << 20
    );
}

#[test]
fn a_result_removes_the_files_of_the_last_but_for_inputs_and_edited_ones() {
    let temp = tempfile::tempdir().unwrap();
    let commit = |out: &OutDir, command: &str, names: &[&str]| {
        let result = SavedResult {
            command: command.to_owned(),
            files: names.iter().map(|&name| name.to_owned()).collect(),
        };
        let files: Vec<_> = names
            .iter()
            .map(|&name| OutFile::new(name, command))
            .collect();
        out.commit_result(&result, &files, Vec::new()).unwrap();
        assert_eq!(out.saved_result(), Some(result));
    };
    let first = OutDir::new(temp.path(), NO_INPUTS);
    commit(&first, "plan", &["page", "stale", "edited", "input"]);
    write(temp.path(), "loose", "no result's").unwrap();
    fs::write(first.path("edited"), "mine").unwrap();

    let second = OutDir::new(temp.path(), [first.path("input")]);
    commit(&second, "run", &["page"]);
    assert!(!second.path("stale").exists());
    for name in ["page", "edited", "input", "loose"] {
        assert!(second.path(name).exists(), "{name}");
    }
}
