//! Holds step prices to the recorded steps of a real engine, with no scheduler in the way.

use std::collections::BTreeMap;
use std::path::Path;

use dryserve_cost::Tuning;
use dryserve_sim::{BatchShape, Chunk, CostModel, Runtime};
use dryserve_workloads::Table;
use serde::Serialize;

use super::fit::Subject;
use super::point::Row;
use super::{Case, Error, Figures, Metric, Recipe};

/// The steps of one phase of one recorded run.
#[derive(Clone)]
pub struct Recording {
    /// The run's folder.
    pub run: String,
    /// `context`, `decode` or `mixed`.
    pub phase: String,
    /// Its GPU, model and engine.
    pub recipe: Recipe,
    case: Case,
    /// Each step, and its measured milliseconds.
    steps: Vec<(BatchShape, f64)>,
}

/// The error of the steps in one phase.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PhaseError {
    /// The run, or `all`.
    pub run: String,
    /// The phase.
    pub phase: String,
    /// Its steps.
    pub steps: usize,
    /// The median absolute percentage error.
    pub median_pct: f64,
    /// The median signed one. Above 0, predictions are too slow.
    pub bias_pct: f64,
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    dryserve_cost::fit::quantile(&values.into_iter().collect::<Vec<_>>(), 0.5).unwrap_or(f64::NAN)
}

impl Recording {
    /// Reads the runs of vLLM on `gpu` in `folder`. Each is a folder named `MODEL-tpN`, with
    /// Dynamo's per-step metrics in `steps.csv.gz` and the engine's `engine_config.json`.
    pub fn read_all(folder: &Path, gpu: &str) -> Result<Vec<Self>, Error> {
        let entries = folder
            .read_dir()
            .map_err(|error| Error::file(folder, error))?;
        let mut runs: Vec<_> = entries
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.is_dir())
            .collect();
        runs.sort();
        if runs.is_empty() {
            return Err(Error::file(
                folder,
                "has no folder of a run, such as qwen3-32b-tp2",
            ));
        }
        Ok(runs
            .iter()
            .map(|run| Self::read(run, gpu))
            .collect::<Result<Vec<_>, _>>()?
            .concat())
    }

    fn read(folder: &Path, gpu: &str) -> Result<Vec<Self>, Error> {
        let run = folder
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let named = run
            .rsplit_once("-tp")
            .and_then(|(model, tp)| Some((model, tp.parse().ok()?)));
        let (model, tp) = named.ok_or_else(|| Error::file(folder, "must be named MODEL-tpN"))?;
        let path = folder.join("engine_config.json");
        let config: serde_json::Value =
            serde_json::from_reader(dryserve_studies::input::open(&path)?)
                .map_err(|error| Error::file(&path, error))?;
        // The load is a stand-in: only the engine's facts are used.
        let recipe = Recipe {
            engine: "vllm".into(),
            engine_version: config["vllm_version"].as_str().unwrap_or_default().into(),
            gpu: gpu.into(),
            model: model.into(),
            tp: Some(tp),
            max_seqs: config["scheduler_config.max_num_seqs"]
                .as_u64()
                .map(|seqs| seqs as u32),
            load: "burst".into(),
            num_requests: Some(1),
            input_len: Some(1.0),
            output_len: Some(1.0),
            ..Recipe::default()
        };
        let (case, mut phases) = (recipe.case()?, BTreeMap::<_, Vec<_>>::new());
        let mut table = Table::open(&folder.join("steps.csv.gz"), &["phase", "latency_ms"])?;
        while table.next_row()? {
            let row = Row(&table);
            phases
                .entry(row.text("phase"))
                .or_default()
                .push((shape(&row)?, row.need("latency_ms")?));
        }
        let recording = |(phase, steps)| Self {
            run: run.clone(),
            phase,
            recipe: recipe.clone(),
            case: case.clone(),
            steps,
        };
        Ok(phases.into_iter().map(recording).collect())
    }

    /// The parameters that a run would use.
    pub fn tuning(&self) -> Tuning {
        self.case.tuning()
    }

    /// Each step's price over its measured time.
    fn ratios(&self, tuning: Tuning) -> Result<Vec<f64>, Error> {
        let facts = self.case.facts();
        let model = self
            .case
            .deployment()
            .with_tuning(tuning)
            .step_model(facts)?;
        let ratio = |(shape, measured_ms): &(BatchShape, f64)| {
            let time = model.price(std::slice::from_ref(shape));
            // The host's work is hidden only behind a step that was already running.
            let hidden = facts.overlap && shape.decodes > 0;
            let period = if hidden {
                time.device.max(time.host)
            } else {
                time.device + time.host
            };
            period.as_millis() / measured_ms
        };
        Ok(self.steps.iter().map(ratio).collect())
    }

    /// The error of each of `recordings` under its `tuning`, and then of each phase over all runs.
    pub fn errors(
        recordings: &[Self],
        tuning: impl Fn(&Self) -> Tuning,
    ) -> Result<Vec<PhaseError>, Error> {
        let score = |run: &str, phase: &str, ratios: &[f64]| PhaseError {
            run: run.to_owned(),
            phase: phase.to_owned(),
            steps: ratios.len(),
            median_pct: 100.0 * median(ratios.iter().map(|ratio| (ratio - 1.0).abs())),
            bias_pct: 100.0 * (median(ratios.iter().copied()) - 1.0),
        };
        let (mut errors, mut pooled) = (Vec::new(), BTreeMap::<_, Vec<f64>>::new());
        for recording in recordings {
            let ratios = recording.ratios(tuning(recording))?;
            errors.push(score(&recording.run, &recording.phase, &ratios));
            pooled.entry(&recording.phase).or_default().extend(ratios);
        }
        errors.extend(
            pooled
                .iter()
                .map(|(phase, ratios)| score("all", phase, ratios)),
        );
        Ok(errors)
    }

    /// What a fit compares [`Subject::predict`] with: a median ratio of 1.
    pub(super) fn target() -> Figures {
        Figures::from_fn(|metric| (metric == Metric::Tpot).then_some(1.0))
    }
}

impl Subject for Recording {
    fn runtime(&self) -> Runtime {
        self.case.facts().runtime
    }

    fn predict(&self, tuning: Tuning) -> Result<Figures, Error> {
        let ratio = median(self.ratios(tuning)?);
        Ok(Figures::from_fn(|metric| {
            Self::target().get(metric).map(|_| ratio)
        }))
    }

    fn abridged(&self) -> Box<dyn Subject> {
        Box::new(self.clone())
    }
}

/// The table has sums and variances only. The first chunk gets the whole cached prefix, as a
/// part-done prompt does, and the longest context is put two standard deviations above the mean.
fn shape(row: &Row) -> Result<BatchShape, Error> {
    let (prompts, context) = (
        row.need("num_prefill_requests")?,
        row.need("sum_prefill_tokens")?,
    );
    let (decodes, kv_tokens) = (
        row.need("num_decode_requests")?,
        row.need("sum_decode_kv_tokens")?,
    );
    let cached = row.need("sum_prefill_kv_tokens")? as u32;
    let chunk = |index| Chunk {
        tokens: (context / prompts) as u32,
        prefix: if index == 0 { cached } else { 0 },
    };
    Ok(BatchShape {
        tokens: (context + decodes) as u32,
        chunks: (0..prompts.min(context).min(4096.0) as u32)
            .map(chunk)
            .collect(),
        decodes: decodes as u32,
        kv_tokens: kv_tokens as u64,
        windowed_kv_tokens: kv_tokens as u64,
        longest_kv: (kv_tokens / decodes.max(1.0) + 2.0 * row.need("var_decode_kv_tokens")?.sqrt())
            as u32,
        sampled: (decodes + prompts) as u32,
        ..BatchShape::default()
    })
}
