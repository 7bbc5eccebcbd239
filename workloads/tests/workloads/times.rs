//! Coarse timestamps and stray rows.

use dryserve_sim::random::share;
use dryserve_workloads::WorkloadOptions;

use crate::{assert_refused, file, options, read, shapes, try_read};

/// Poisson arrivals at ten a second, in milliseconds.
fn poisson_ms(count: u64) -> Vec<u64> {
    let mut now_ms = 0.0;
    let mut times = Vec::new();
    for index in 0..count {
        times.push(now_ms as u64);
        now_ms -= 100.0 * share(index, 1).ln();
    }
    times
}

/// A trace whose prompt lengths number its rows.
fn table(times_ms: impl IntoIterator<Item = u64>) -> String {
    let mut text = "t_ms,isl,osl\n".to_owned();
    for (index, time) in times_ms.into_iter().enumerate() {
        text += &format!("{time},{},5\n", index + 1);
    }
    text
}

fn times_ms(text: &str, flags: &str) -> Vec<f64> {
    shapes(&read(text, flags))
        .into_iter()
        .map(|(time, ..)| time)
        .collect()
}

fn is_left_alone(times: &[u64]) -> bool {
    let text = table(times.iter().copied());
    times_ms(&text, "") == times_ms(&text, "--trace-exact-times")
}

#[test]
fn coarse_times_are_spread_within_their_ticks_and_keep_their_order() {
    for (tick_ms, drift_ms) in [(100, 0), (1000, 0), (3053, 3), (60_000, 0), (100_000, 0)] {
        let stamp = |time: &u64| time / tick_ms * tick_ms + time / tick_ms % 3 * drift_ms;
        let stamps: Vec<u64> = poisson_ms(5000).iter().map(stamp).collect();
        let text = table(stamps.iter().copied());
        let built = try_read(&text, "").unwrap();
        assert!(built.notes[0].contains("ticks of"), "{tick_ms}");
        assert!(!built.is_random);
        let found = shapes(&built.workload);
        for (index, (&stamp, &(time, row, _))) in stamps.iter().zip(&found).enumerate() {
            assert!((0.0..(tick_ms + drift_ms) as f64).contains(&(time - stamp as f64)));
            assert_eq!(row as usize, index + 1);
        }
        assert!(
            found.windows(2).all(|pair| pair[0].0 < pair[1].0),
            "{tick_ms}"
        );
        let exact: Vec<f64> = stamps.iter().map(|&stamp| stamp as f64).collect();
        assert_eq!(times_ms(&text, "--trace-exact-times"), exact);

        let file = file(&text);
        let reseeded = WorkloadOptions {
            trace: Some(file.path().into()),
            ..options("")
        };
        assert_eq!(shapes(&reseeded.build(7).unwrap().workload), found);
        let burstiness = reseeded.facts().unwrap().burstiness.unwrap();
        assert!((0.7..1.2).contains(&burstiness), "{tick_ms}: {burstiness}");
    }
}

#[test]
fn ticks_that_were_only_partly_logged_do_not_lower_the_rate() {
    let minutes = poisson_ms(2000)
        .into_iter()
        .map(|time| (time + 50_000) / 60_000 * 60_000);
    let span_ms = times_ms(&table(minutes), "")[1999];
    assert!(
        (span_ms / poisson_ms(2000)[1999] as f64 - 1.0).abs() < 0.05,
        "{span_ms}"
    );
}

#[test]
fn turns_stay_behind_their_sessions_when_starts_are_spread() {
    let mut text = "t_s,isl,osl,session,delay_s\n".to_owned();
    for session in 0..60 {
        text += &format!("{},10,5,s{session},\n", session / 10);
    }
    for session in 0..60 {
        text += &format!(",20,5,s{session},2\n");
    }
    for pair in read(text, "").requests.chunks(2) {
        assert_eq!(pair[0].session, pair[1].session);
        assert_eq!((pair[0].follow_up, pair[1].arrival.as_secs()), (false, 2.0));
    }
}

#[test]
fn a_few_exact_rows_do_not_hide_a_coarse_clock() {
    for tick_ms in [10_000, 60_000] {
        let mut times: Vec<u64> = (0..2000)
            .map(|index| index * 150 / tick_ms * tick_ms)
            .collect();
        for index in (50..2000).step_by(100) {
            times[index] = index as u64 * 150 + 7;
        }
        times.sort_unstable();
        let spread = times_ms(&table(times), "");
        let most_together = spread.chunk_by(|a, b| a == b).map(<[_]>::len).max();
        assert!(most_together < Some(4), "{tick_ms}: {most_together:?}");
    }
}

#[test]
fn bursts_that_really_happened_are_left_alone() {
    let bursts = |at_ms: &[u64]| {
        at_ms
            .iter()
            .flat_map(|&time| [time; 40])
            .collect::<Vec<_>>()
    };
    let periodic = bursts(&[10_000, 20_000, 30_000, 40_000, 50_000]);
    assert!(is_left_alone(&[poisson_ms(600), periodic].concat()));
    assert!(is_left_alone(&bursts(&[0, 12_347, 19_902, 45_118, 50_533])));
    assert!(is_left_alone(&bursts(&[0, 100_000])));
    assert!(is_left_alone(&bursts(&[0])));
}

#[test]
fn a_few_rows_far_from_the_rest_are_left_out_and_named() {
    const DAY_MS: u64 = 86_400_000;
    const START_MS: u64 = 1_700_000_000_000;
    let usual: Vec<u64> = poisson_ms(500).iter().map(|time| START_MS + time).collect();
    let expected = times_ms(&table(usual.clone()), "--request-rate 20");
    for strays in [
        vec![START_MS - DAY_MS],
        vec![START_MS + 3_600_000],
        vec![0],
        vec![
            START_MS - 9 * DAY_MS,
            START_MS - DAY_MS,
            START_MS - DAY_MS + 5,
            START_MS + DAY_MS,
        ],
    ] {
        let text = table([usual.clone(), strays.clone()].concat());
        assert_eq!(times_ms(&text, "--request-rate 20"), expected, "{strays:?}");
        let notes = try_read(&text, "").unwrap().notes;
        assert!(
            notes.iter().any(|note| note.contains("line 502")),
            "{notes:?}"
        );
    }
    let late = table([usual.clone(), vec![START_MS + DAY_MS]].concat());
    assert_eq!(times_ms(&late, "--trace-exact-times").len(), 501);
    let epoch = table([usual, vec![0]].concat());
    assert_refused(
        try_read(epoch, "--trace-exact-times"),
        "from line 502 to line 501",
    );
}

#[test]
fn a_lull_is_not_a_stray() {
    const NIGHT_MS: u64 = 12 * 3_600_000;
    let day = |number: u64, count| {
        poisson_ms(count)
            .into_iter()
            .map(move |t| number * NIGHT_MS + t)
    };
    assert!(is_left_alone(
        &day(0, 500).chain(day(1, 100)).collect::<Vec<_>>()
    ));
    assert!(is_left_alone(
        &day(0, 500)
            .chain(day(1, 500))
            .chain(day(2, 2))
            .collect::<Vec<_>>()
    ));
}
