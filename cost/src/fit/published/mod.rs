//! Turns the published kernel tables into rows of a timings table, and those into the built-in
//! profiles.

mod layers;
mod ops;

use std::path::{Path, PathBuf};

use layers::read_layers;
use ops::read_ops;

use super::{Row, Timing, fit_profile};
use crate::precision::int4_bytes;
use crate::{DataSheet, Error, Kernel, MoeBackend, Profile};

const OPS_CREDIT: &str = "NVIDIA: the operator tables of AISimulate 0.13.0.dev (Apache-2.0)";
const LAYERS_CREDIT: &str = "CASYS Lab, KAIST: the layer profiles of LLMServingSim (MIT)";
/// The INT4 tables time the experts of Kimi K2.5, whose checkpoint has groups of this size.
const TIMED_INT4_GROUP_SIZE: i64 = 32;

/// Fits the built-in profile of `gpu` to the tables under `data`, which holds `kernels/` and
/// `recent/kernels/`. Operator tables are used where a GPU has them, but for what per-layer tables
/// add to them.
pub fn built_in_profile(data: &Path, gpu: &DataSheet) -> Result<Profile, Error> {
    let folder_in = |source: &str| -> Result<_, Error> {
        let folders = entries(&data.join("kernels").join(source))?;
        let is_gpu = |path: &PathBuf| {
            crate::profile::built_in_sheet(&file_name(path)).is_some_and(|sheet| sheet == gpu)
        };
        Ok(folders.into_iter().find(is_gpu))
    };
    let (rows, credit, libraries) = match (folder_in("ops")?, folder_in("layers")?) {
        (Some(ops), None) => (read_ops(&ops)?, OPS_CREDIT.into(), entries(&ops)?),
        (Some(ops), Some(layers)) => {
            let layers = read_layers(&layers)?;
            // Their experts are another backend's.
            let experts = layers
                .iter()
                .filter(|row| row.kernel == Some(Kernel::Experts));
            let ops_and_experts = read_ops(&ops)?
                .into_iter()
                .chain(experts.copied())
                .collect();
            let rows = with_cold_decodes(ops_and_experts, layers);
            (
                rows,
                format!("{OPS_CREDIT}; {LAYERS_CREDIT}"),
                entries(&ops)?,
            )
        }
        (None, Some(layers)) => (
            read_layers(&layers)?,
            LAYERS_CREDIT.into(),
            vec!["vllm-0.19.0".into()],
        ),
        (None, None) => return Err(Error::file(data, format!("has no timings of {}", gpu.name))),
    };
    let timings: Result<Vec<_>, _> = rows.iter().map(Row::timing).collect();
    let mut timings = timings.map_err(|text| Error::file(data, text))?;
    // Where Marlin was timed on mxfp4 experts, those many shapes stand in well for INT4.
    if !timings
        .iter()
        .any(|timing| timing.backend == Some(MoeBackend::Marlin))
    {
        timings.extend(int4_experts(data, &libraries)?);
    }
    let mut profile = fit_profile(gpu.clone(), &timings);
    profile.provenance.insert("measured_by".into(), credit);
    let names: Vec<_> = libraries.iter().map(|path| file_name(path)).collect();
    profile
        .provenance
        .insert("libraries".into(), names.join(", "));
    // An engine's older folder holds only what its newer one lacks, and comes first.
    profile.releases = libraries
        .iter()
        .filter_map(|path| ops::engine_release(path))
        .collect();
    Ok(profile)
}

/// The timings of INT4 experts that `recent/` has for the folders of releases in `libraries`.
fn int4_experts(data: &Path, libraries: &[PathBuf]) -> Result<Vec<Timing>, Error> {
    let mut timings = Vec::new();
    for library in libraries {
        let Ok(within_data) = library.strip_prefix(data) else {
            continue;
        };
        let file = data
            .join("recent")
            .join(within_data)
            .join("moe_int4.csv.gz");
        if !file.is_file() {
            continue;
        }
        let engine = ops::engine_release(library).map(|(engine, _)| engine);
        for row in ops::read_table(&file, engine, false)? {
            let timing = row.timing().map_err(|text| Error::file(&file, text))?;
            let call = timing
                .call
                .with_weight_bytes(int4_bytes(TIMED_INT4_GROUP_SIZE, false));
            timings.push(Timing { call, ..timing });
        }
    }
    Ok(timings)
}

/// The operator tables replay decode attention on one KV cache, part of which stays in the L2 cache.
/// The per-layer tables time it inside a model, so they replace the rows with heads like theirs.
fn with_cold_decodes(mut ops: Vec<Row>, mut layers: Vec<Row>) -> Vec<Row> {
    layers.retain(|row| row.kernel == Some(Kernel::DecodeAttention));
    let kind = |row: &Row| (row.kernel, row.dtype.unwrap_or_default(), row.head_dim);
    let mut covered: Vec<_> = layers.iter().map(kind).collect();
    covered.dedup();
    ops.retain(|row| !covered.contains(&kind(row)));
    ops.append(&mut layers);
    ops
}

/// Reads one GPU's folder of NVIDIA's operator tables, or of LLMServingSim's per-layer tables.
pub fn read_folder(folder: &Path) -> Result<Vec<Row>, Error> {
    let has_releases = entries(folder)?
        .iter()
        .any(|path| ops::engine_release(path).is_some());
    let rows = if has_releases {
        read_ops(folder)?
    } else {
        read_layers(folder)?
    };
    if rows.is_empty() {
        Err(Error::file(folder, "has no published kernel tables"))
    } else {
        Ok(rows)
    }
}

/// What a folder holds, in order of name.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let listing = folder
        .read_dir()
        .and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = listing.map_err(|error| Error::file(folder, error))?;
    paths.sort();
    Ok(paths)
}

fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
