//! The tests of `dryserve-formats`.

mod logs;
mod results;
mod samples;
mod scrapes;

/// Asserts that a figure is known and is `expected`, to a millionth of it.
#[track_caller]
fn assert_close(figure: Option<f64>, expected: f64) {
    let close = figure.is_some_and(|value| (value - expected).abs() <= expected.abs() * 1e-6);
    assert!(close, "{figure:?} is not {expected}");
}

/// Property tests with this configuration try the same cases in every run.
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

/// `text` with a few stretches replaced by things that upset parsers.
fn mangled(text: String) -> impl proptest::strategy::Strategy<Value = Vec<u8>> {
    use proptest::prelude::*;
    let pieces: [&[u8]; 12] = [
        b"",
        b"\n",
        b"-",
        b"nan",
        b"1e999",
        b"99999999999",
        b"0",
        b"\"",
        b"}",
        b",",
        b"\\",
        b"\xff",
    ];
    let edit = (
        any::<prop::sample::Index>(),
        0..12usize,
        prop::sample::select(pieces.to_vec()),
    );
    prop::collection::vec(edit, 1..5).prop_map(move |edits| {
        let mut bytes = text.clone().into_bytes();
        for (at, length, piece) in edits {
            let start = at.index(bytes.len());
            bytes.splice(
                start..(start + length).min(bytes.len()),
                piece.iter().copied(),
            );
        }
        bytes
    })
}
