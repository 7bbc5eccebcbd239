//! Checks against the published tables, which are not in the repository.

use std::io::Read;
use std::path::PathBuf;

use dryserve_cost::fit::published::built_in_profile;
use dryserve_cost::fit::quantile;
use dryserve_cost::{Model, Profile, Tuning};
use dryserve_sim::{BatchShape, Chunk};

use crate::{deploy, facts};

fn data() -> PathBuf {
    std::env::var_os("DRYSERVE_DATA").expect("DRYSERVE_DATA names the data folder").into()
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn built_in_models_equal_their_configs() {
    let index = std::fs::read_to_string(data().join("models/index.csv")).unwrap();
    assert_eq!(index.lines().count() - 1, Model::names().count());
    for line in index.lines().skip(1) {
        let [folder, id, ..] = line.split([',', ' ']).collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let read = Model::find(data().join("models").join(folder).to_str().unwrap()).unwrap();
        let (by_id, by_name) = (Model::find(id).unwrap(), Model::find(folder).unwrap());
        assert_eq!(Model { name: read.name.clone(), ..by_id }, read);
        // The id may be that of a quantized copy.
        assert_eq!(Model { name: read.name.clone(), precision: read.precision, ..by_name }, read);
    }
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn built_in_profiles_are_what_the_fit_gives() {
    for gpu in Profile::data_sheets() {
        let fitted = built_in_profile(&data(), gpu).unwrap();
        assert!(fitted == *Profile::find(&gpu.name).unwrap(), "refit {}", gpu.name);
    }
}

/// No surface is fitted to these timings of skewed decodes, alone or beside a chunk on a prefix.
#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn skewed_and_mixed_attention_follow_the_layer_timings() {
    for (folder, gpu) in [("RTX4090", "rtx-4090"), ("RTXPRO6000", "rtx-pro-6000")] {
        let as_timed = Tuning {
            floor_share: 1.0,
            memory_scale: 1.0,
            compute_scale: 1.0,
            yearly_loss: 1.0,
            ..Tuning::default()
        };
        let deployment = deploy("llama-3.1-8b", gpu, 1).with_tuning(as_timed);
        let model = deployment.step_model(&facts(&deployment)).unwrap();
        let path = data().join(format!("kernels/layers/{folder}/Llama-3.1-8B/tp1/skew.csv.gz"));
        let mut text = String::new();
        flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap())
            .read_to_string(&mut text)
            .unwrap();
        let mut errors = [Vec::new(), Vec::new()];
        for line in text.lines().skip(1) {
            let cells: Vec<f64> = line.split(',').map(|cell| cell.parse().unwrap_or(0.0)).collect();
            let [decodes, long, tokens, prefix, short_kv, longest_kv] =
                [1, 2, 5, 6, 7, 8].map(|at| cells[at] as u32);
            let shape = BatchShape {
                tokens: decodes + tokens,
                chunks: if tokens > 0 { vec![Chunk { tokens, prefix }] } else { vec![] },
                decodes,
                kv_tokens: (long * longest_kv + (decodes - long) * short_kv).into(),
                longest_kv,
                ..Default::default()
            };
            let ours_us = model.breakdown(&[shape]).attention.as_millis() * 1e3 / 32.0;
            // This table sums three iterations: its uniform batches take thrice those of `attention`.
            errors[usize::from(tokens > 0)].push((3.0 * ours_us / cells[12] - 1.0).abs());
        }
        let [pure, mixed] = errors.map(|errors| quantile(&errors, 0.5).unwrap());
        println!("{gpu}: median error {pure:.3} alone, {mixed:.3} beside a chunk");
        assert!(pure < 0.04 && mixed < 0.1, "{gpu}: {pure} and {mixed}");
    }
}
