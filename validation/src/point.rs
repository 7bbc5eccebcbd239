//! The rows of a points file.

use std::path::{Path, PathBuf};

use dryserve_sim::MAX_TOKENS;
use dryserve_workloads::Table;
use serde::Serialize;

use super::Error;

/// A figure that is both measured and predicted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    /// Mean time per output token.
    Tpot,
    /// Mean time to first token.
    Ttft,
    /// Mean end-to-end latency.
    E2e,
    /// Output tokens a second.
    Throughput,
}

impl Metric {
    /// Every metric, in the order of tables.
    pub const ALL: [Self; 4] = [Self::Tpot, Self::Ttft, Self::E2e, Self::Throughput];

    /// Its column in a points file.
    pub fn key(self) -> &'static str {
        [
            "tpot_mean_ms",
            "ttft_mean_ms",
            "e2e_mean_ms",
            "output_tok_s",
        ][self as usize]
    }

    /// Its name in tables.
    pub fn name(self) -> &'static str {
        ["Mean TPOT", "Mean TTFT", "Mean E2E", "Throughput"][self as usize]
    }
}

/// A value of each metric, where it is known.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Figures([Option<f64>; 4]);

impl Figures {
    /// The figures that `value` gives.
    pub fn from_fn(value: impl FnMut(Metric) -> Option<f64>) -> Self {
        Self(Metric::ALL.map(value))
    }

    /// One figure.
    pub fn get(&self, metric: Metric) -> Option<f64> {
        self.0[metric as usize]
    }

    /// The mean of each metric over those of `all` that have it.
    pub fn mean(all: &[Self]) -> Self {
        Self::from_fn(|metric| {
            let values: Vec<_> = all
                .iter()
                .filter_map(|figures| figures.get(metric))
                .collect();
            (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
        })
    }

    /// How far each figure is from `measured`, as an absolute percentage.
    pub fn errors_pct(&self, measured: &Self) -> Self {
        Self::from_fn(|metric| {
            Some(100.0 * (self.get(metric)? / measured.get(metric)? - 1.0).abs())
        })
    }
}

impl Serialize for Figures {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Metric::ALL.map(|metric| (metric.key(), self.get(metric))))
    }
}

/// One measured run.
#[derive(Debug, Clone)]
pub struct Point {
    /// Its name.
    pub id: String,
    /// Whether its whole set-up is known. The rest are scored apart.
    pub known_setup: bool,
    /// Whether its notes put its hardware in doubt, so that nothing may be fitted to it.
    pub in_doubt: bool,
    /// How it was run.
    pub recipe: Recipe,
    /// What was measured.
    pub measured: Figures,
}

/// How a point was run. Each field is the column of that name; unknown is `None` or empty.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs)]
pub struct Recipe {
    /// The folder of the points file, against which `case_dir` and `model_config` are resolved.
    pub folder: PathBuf,
    pub engine: String,
    pub engine_version: String,
    pub gpu: String,
    pub model: String,
    pub model_config: String,
    pub dtype: String,
    pub kv_dtype: String,
    pub tp: Option<u32>,
    pub pp: Option<u32>,
    pub ep: Option<u32>,
    pub dp: Option<u32>,
    pub max_seqs: Option<u32>,
    pub max_batched_tokens: Option<u32>,
    pub gpu_mem_util: Option<f64>,
    pub kv_tokens: Option<u32>,
    pub prefix_caching: Option<bool>,
    pub flags: String,
    /// The client's count of the mean prompt where there is one, and otherwise the nominal length.
    pub input_len: Option<f64>,
    /// The same for the output.
    pub output_len: Option<f64>,
    pub length_dist: String,
    pub shared_prefix_len: Option<u32>,
    pub prefix_groups: Option<u32>,
    pub distinct_prompts: Option<u32>,
    pub load: String,
    pub rate_rps: Option<f64>,
    pub concurrency: Option<u32>,
    pub num_requests: Option<u32>,
    pub case_dir: String,
}

/// The current row of a table, by column name. A missing column reads as empty.
pub(super) struct Row<'a>(pub &'a Table);

impl Row<'_> {
    pub fn text(&self, name: &str) -> String {
        self.0
            .header()
            .column(name)
            .map_or_else(String::new, |at| self.0.text(at).into_owned())
    }

    pub fn number(&self, name: &str) -> Result<Option<f64>, Error> {
        let value = self
            .0
            .header()
            .column(name)
            .map_or(Ok(None), |at| self.0.number(at))?;
        match value {
            Some(value) if value < 0.0 => Err(self.0.error(format!("`{name}` is negative")).into()),
            _ => Ok(value),
        }
    }

    pub fn need(&self, name: &str) -> Result<f64, Error> {
        self.number(name)?
            .ok_or_else(|| self.0.error(format!("`{name}` is empty")).into())
    }

    /// A number that is unknown where it is 0.
    pub fn positive(&self, name: &str) -> Result<Option<f64>, Error> {
        Ok(self.number(name)?.filter(|&value| value > 0.0))
    }

    fn count(&self, name: &str) -> Result<Option<u32>, Error> {
        match self.positive(name)? {
            Some(value) if value.fract() != 0.0 || value > MAX_TOKENS.into() => Err(self
                .0
                .error(format!(
                    "`{name}` must be a whole number up to {MAX_TOKENS}"
                ))
                .into()),
            value => Ok(value.map(|value| value as u32)),
        }
    }

    fn switch(&self, name: &str) -> Result<Option<bool>, Error> {
        match self.text(name).to_lowercase().as_str() {
            "" => Ok(None),
            "true" | "yes" => Ok(Some(true)),
            "false" | "no" => Ok(Some(false)),
            _ => Ok(self.number(name)?.map(|value| value > 0.0)),
        }
    }

    fn recipe(&self, folder: &Path) -> Result<Recipe, Error> {
        let word = |name| self.text(name).to_lowercase();
        // A spread is about the nominal length, and a pool's outputs were recounted from their text.
        let fixed = ["", "fixed"].contains(&word("length_dist").as_str());
        let length = |name: &str| -> Result<_, Error> {
            let (counted, nominal) = (
                self.positive(&format!("{name}_measured"))?,
                self.positive(name)?,
            );
            Ok(if fixed {
                counted.or(nominal)
            } else {
                nominal.or(counted)
            })
        };
        Ok(Recipe {
            folder: folder.to_owned(),
            engine: word("engine"),
            engine_version: word("engine_version"),
            gpu: self.text("gpu"),
            model: self.text("model"),
            model_config: self.text("model_config"),
            dtype: word("dtype"),
            kv_dtype: word("kv_dtype"),
            tp: self.count("tp")?,
            pp: self.count("pp")?,
            ep: self.count("ep")?,
            dp: self.count("dp")?,
            max_seqs: self.count("max_seqs")?,
            max_batched_tokens: self.count("max_batched_tokens")?,
            gpu_mem_util: self.positive("gpu_mem_util")?,
            kv_tokens: self.count("kv_tokens")?,
            prefix_caching: self.switch("prefix_caching")?,
            flags: self.text("flags"),
            input_len: length("input_len")?,
            output_len: length("output_len")?,
            length_dist: word("length_dist"),
            shared_prefix_len: self.count("shared_prefix_len")?,
            prefix_groups: self.count("prefix_groups")?,
            distinct_prompts: self.count("distinct_prompts")?,
            load: word("load"),
            rate_rps: self.positive("rate_rps")?,
            concurrency: self.count("concurrency")?,
            num_requests: self.count("num_requests")?,
            case_dir: self.text("case_dir"),
        })
    }

    /// Where a source does not name its statistic, its figure stands in for the mean.
    fn measured(&self) -> Result<Figures, Error> {
        let mut figures = Figures::default();
        for metric in Metric::ALL {
            let unnamed = self.positive(&metric.key().replace("mean", "unnamed"))?;
            figures.0[metric as usize] = self.positive(metric.key())?.or(unnamed);
        }
        Ok(figures)
    }
}

/// Reads a points file. `docs/accuracy.md` lists its columns.
pub fn read_points(path: &Path) -> Result<Vec<Point>, Error> {
    let mut table = Table::open(path, &["id", "engine", "gpu", "load"])?;
    let mut points = Vec::new();
    while table.next_row()? {
        let row = Row(&table);
        points.push(Point {
            id: row.text("id"),
            known_setup: !row.text("setup").eq_ignore_ascii_case("partial"),
            in_doubt: row.text("notes").to_lowercase().contains("in doubt"),
            recipe: row.recipe(path.parent().unwrap_or(Path::new("")))?,
            measured: row.measured()?,
        });
    }
    if points.is_empty() {
        Err(Error::file(path, "has no points"))
    } else {
        Ok(points)
    }
}
