//! Properties of the parsers.

use dryserve_workloads::CsvTable;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{file, mooncake, read, shared, try_read};

const SAMPLES: [&str; 7] = [
    "start_time_s,end_time_s,requests,input_tokens,output_tokens\n0,60,3,90,12\n60,120,2,50,9\n",
    r#"{"data":[{"start_time":0,"end_time":60,"results":[{"input_tokens":9,"output_tokens":4,"num_model_requests":2}]}]}"#,
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-12 00:00:00.5+00:00,10,2\n2024-05-13 01:00,9,3",
    "t_s;isl;osl;session;delay_ms;hash_ids\n1,5;1.200;3;a;;[1,2,3]\n;1.800;4;a;20;[1,2,4,5]\n",
    r#"{"session_id":1,"timestamp":5,"input_length":600,"output_length":2,"hash_ids":[0,1]}
{"session_id":1,"delay":5,"input_length":1100,"output_length":2,"hash_ids":[0,2,3]}"#,
    r#"{"block_size":4,"requests":[{"t":0,"in":9,"out":1,"hash_ids":[1,2]},{"t":2,"requests":[{"t":1,"in":5,"out":2,"hash_ids":[1]}]}]}"#,
    r#"{"input_lens":[8,7],"output_lens":[3,1],"start_times":[5.0,6.5],"max_concurrency":2}"#,
];

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 1000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_an_error_or_a_sound_workload(
        edits in vec((any::<prop::sample::Index>(), 0..3usize, "[-0-9.,;:e\"\\[\\]{}\n é]{0,3}"), 1..4),
    ) {
        for sample in SAMPLES {
            let mut bytes = sample.as_bytes().to_vec();
            for (place, removed, added) in &edits {
                let start = place.index(bytes.len());
                bytes.splice(start..(start + removed).min(bytes.len()), added.bytes());
            }
            let Ok(built) = try_read(bytes, "") else { continue };
            prop_assert!(!built.workload.requests[0].follow_up);
            for request in &built.workload.requests {
                prop_assert_eq!(built.workload.prompt(request).tokens(), request.prompt_len);
                prop_assert!(request.prompt_len > 0 && request.output_len <= request.max_tokens);
            }
        }
    }

    #[test]
    fn a_line_reads_the_same_after_one_with_its_spacing_and_after_one_without(
        place in any::<prop::sample::Index>(),
        removed in 0..2usize,
        added in "[-0-9.,e\"\\\\\\[\\]} ]{0,2}",
    ) {
        let first = r#"{"timestamp": 105.5, "x": "a", "session_id": 30, "input_length": 600, "output_length": 2, "hash_ids": [0, 10]}"#;
        let mut second = first.to_owned();
        let start = place.index(first.len());
        second.replace_range(start..start + removed, &added);
        let outcome = |first: &str| {
            let built = try_read(format!("{first}\n{second}"), "--trace-time-unit ms");
            built.ok().map(|built| (shared(&built.workload, 0, 1), built.workload.requests))
        };
        prop_assert_eq!(outcome(first), outcome(&first.replace(": ", ":")));
    }

    #[test]
    fn a_table_gives_back_the_cells_that_were_written(
        cells in vec("([a-z][a-z,;\"\r\n ]{0,4}[a-z])?", 1..8),
        delimiter in "[,;\t]",
        line_end in "\n|\r\n|\r",
        padding in 65_480..65_530usize,
    ) {
        let escape = |cell: &String| {
            let needs_quotes = cell.contains([',', ';', '"', '\r', '\n']);
            if needs_quotes { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.clone() }
        };
        let rows = cells.iter().map(|cell| format!("{line_end}{}{delimiter}1", escape(cell)));
        // This puts the end of the first buffer among the rows.
        let blank = " ".repeat(padding);
        let file = file(format!("a{delimiter}b{line_end}{blank}{}", rows.collect::<String>()));
        let mut table = CsvTable::open(file.path(), &["a", "b"])?;
        for cell in &cells {
            prop_assert!(table.next_row()?);
            prop_assert_eq!((&*table.text(0), table.number(1)?), (&**cell, Some(1.0)));
        }
        prop_assert!(!table.next_row()?);
    }

    #[test]
    fn prompts_share_exactly_their_common_ids(prompts in vec((vec(0..4u64, 1..6), 0..8u32), 2..12)) {
        let tokens = |index: usize| prompts[index].0.len() as u32 * 8 - prompts[index].1;
        let text: String = (0..prompts.len()).map(|i| mooncake(0, tokens(i), &prompts[i].0)).collect();
        let workload = read(text, "--trace-block-size 8");
        for (a, b) in (0..prompts.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let common = prompts[a].0.iter().zip(&prompts[b].0).take_while(|(x, y)| x == y).count();
            prop_assert_eq!(shared(&workload, a, b), (common as u32 * 8).min(tokens(a)).min(tokens(b)));
        }
    }

    #[test]
    fn times_are_read_to_the_nanosecond(nanos in 0..86_400_000_000_000u64) {
        let s = nanos / 1_000_000_000;
        let fraction = nanos % 1_000_000_000;
        let date = format!("2024-02-29 {}:{:02}:{:02}.{fraction:09}", s / 3600, s / 60 % 60, s % 60);
        let spellings = [
            ("1700000000", format!("{}.{fraction:09}", 1_700_000_000 + s)),
            ("0", format!("{nanos}e-9")),
            ("0,0", format!("{s},{fraction:09}")),
            ("2024-02-29T00:00Z", date),
        ];
        for (origin, time) in spellings {
            let workload = read(format!("time_s;isl;osl\n{origin};1;1\n{time};1;1"), "");
            prop_assert_eq!(workload.requests[1].arrival.0, nanos);
        }
    }
}

#[test]
fn a_json_line_may_be_cut_anywhere_by_the_end_of_a_buffer() {
    let line = r#"{"timestamp": 1.5e3, "text": "é\u00e9\ud83d\ude00", "input_length": 1.2e1, "x": [null, -1], "output_length": 3}"#;
    let first = mooncake(0, 1, &[]);
    for cut in 0..=line.len() {
        let padding = " ".repeat((64 << 10) - first.len() - cut);
        let workload = read(format!("{first}{padding}{line}\n"), "");
        assert_eq!(crate::shapes(&workload), [(0.0, 1, 9), (1500.0, 12, 3)]);
    }
}
