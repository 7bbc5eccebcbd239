use std::fs;
use std::path::Path;

use dryserve_calibrate::{Card, Error, MeasurementJournal, Work};

use crate::FakeGpu;

#[test]
fn an_interrupted_calibration_resumes_and_gives_the_same_table() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/measurements.jsonl");
    let fails =
        |work: &Work| matches!(work, Work::Attention { .. }).then(|| Error::Cuda("lost".into()));
    let first = FakeGpu {
        fails,
        ..FakeGpu::new()
    };
    let second = FakeGpu::new();
    let third = FakeGpu::new();
    let plan = first.plan("llama-3.1-8b", 1);
    let resume = |device: &FakeGpu| {
        device.calibrate(
            &plan,
            MeasurementJournal::open(&path, &device.card).unwrap(),
        )
    };
    assert!(
        resume(&first)
            .unwrap_err()
            .to_string()
            .starts_with("lost, while timing Attention")
    );

    // The process died while writing its last line.
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, &text[..text.len() - 20]).unwrap();
    let resumed = resume(&second).unwrap();
    assert_eq!(
        first.captures.borrow().len() + second.captures.borrow().len(),
        plan.jobs.len() + 1
    );
    assert_eq!(resumed.rows(), FakeGpu::new().run(&plan).rows());

    assert_eq!(
        resume(&third).unwrap().profile().unwrap(),
        resumed.profile().unwrap()
    );
    assert!(third.captures.borrow().is_empty());
}

#[test]
fn a_second_model_adds_its_shapes_to_the_first_ones() {
    let device = FakeGpu::new();
    let first = device.run(&device.plan("llama-3.1-8b", 1));
    let before = first.rows();
    let after = device
        .calibrate(&device.plan("qwen3-32b", 1), first.journal)
        .unwrap()
        .rows();
    assert!(before.iter().all(|row| after.contains(row)));
    assert!(after.iter().any(|row| row.k == Some(5120.0)));
}

#[test]
fn a_file_that_is_not_this_cards_journal_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("measurements.jsonl");
    let card = FakeGpu::new().card;
    MeasurementJournal::open(&path, &card).unwrap();
    let header = fs::read_to_string(&path).unwrap();
    let upgraded = Card {
        software: [("cudnn".into(), "9.25.0".into())].into(),
        ..card.clone()
    };
    let cases = [
        (header.clone(), &upgraded, "another GPU or other software"),
        ("my notes".into(), &card, "not a version 1 journal"),
        (
            header.replace("measurements\":1", "measurements\":2"),
            &card,
            "not a version 1 journal",
        ),
        (
            header + "\n{\"job\": 3}\nhalf",
            &card,
            "line 3 is no measurement",
        ),
    ];
    for (text, card, problem) in cases {
        fs::write(&path, &text).unwrap();
        let error = MeasurementJournal::open(&path, card)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(problem) && error.contains("measurements.jsonl"),
            "{error}"
        );
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn a_journal_is_read_without_its_gpu_unless_a_batch_is_impossible() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("measured/h100/measurements.jsonl");
    assert_eq!(
        MeasurementJournal::read(&stored).unwrap().card().sm_count,
        132
    );
    let text = fs::read_to_string(stored).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let problem = |text: &str| {
        fs::write(&file, text).unwrap();
        MeasurementJournal::read(file.path())
            .unwrap_err()
            .to_string()
    };
    let huge = text.replacen(r#""decodes":1,"#, r#""decodes":4294967295,"#, 1);
    assert!(problem(&huge).ends_with("is no measurement; delete it"));
    assert!(problem("kernel,time_us\n").ends_with("that a calibration wrote"));
}
