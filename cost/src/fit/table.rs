//! The plain table of raw timings.

use std::io::Write;
use std::path::Path;

use dryserve_sim::Runtime;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Timing;
use crate::error::read_text;
use crate::{Call, Error, Heads, Kernel, MoeBackend, Precision};

/// One line of a timings table: one call on one GPU. A kernel uses only the sizes that it needs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    /// The kernel.
    pub kernel: Option<Kernel>,
    /// The precision of its weights or KV cache. Empty means bf16.
    pub dtype: Option<Precision>,
    /// Whose implementation was timed. Empty serves every engine.
    pub engine: Option<Runtime>,
    /// For experts, which of its implementations. It may be empty.
    pub backend: Option<MoeBackend>,
    /// A GEMM's rows, the visits of tokens to experts, or the new tokens of each prompt.
    pub tokens: Option<f64>,
    /// A GEMM's outputs, or an expert's width.
    pub n: Option<f64>,
    /// A GEMM's inputs, or the hidden size for experts.
    pub k: Option<f64>,
    /// Experts that get at least one token.
    pub experts: Option<f64>,
    /// Under expert parallelism, the visits in the same input to other GPUs' experts.
    pub remote_tokens: Option<f64>,
    /// Sequences.
    pub batch: Option<f64>,
    /// Cached tokens of each sequence. For prefill, empty means none.
    pub cached: Option<f64>,
    /// Query heads.
    pub heads: Option<f64>,
    /// Key and value heads.
    pub kv_heads: Option<f64>,
    /// The width of a head.
    pub head_dim: Option<f64>,
    /// GPUs in a collective.
    pub gpus: Option<f64>,
    /// Bytes of a collective's result.
    pub bytes: Option<f64>,
    /// The call's time.
    pub time_us: Option<f64>,
}

impl Row {
    /// The call that it describes, or what is wrong with it.
    pub fn timing(&self) -> Result<Timing, String> {
        let kernel = self
            .kernel
            .ok_or("the column `kernel` is missing or empty")?;
        let precision = self.dtype.unwrap_or_default();
        let check = |name: &str, value: Option<f64>, least: f64| {
            let value = value.filter(|value| (least..1e12).contains(value));
            value.ok_or_else(|| format!("{kernel} needs `{name}`, a number from {least} up"))
        };
        let size = |name, value| check(name, value, 1.0);
        let (tokens, batch) = (|| size("tokens", self.tokens), || size("batch", self.batch));
        let (n, k) = (|| size("n", self.n), || size("k", self.k));
        let query = || size("heads", self.heads);
        let heads = || -> Result<Heads, String> {
            let (kv, dim) = (
                size("kv_heads", self.kv_heads)?,
                size("head_dim", self.head_dim)?,
            );
            Ok(Heads {
                query: query()?,
                kv,
                dim,
            })
        };
        let context = || check("cached", self.cached, 0.0).map(|cached| cached + 1.0);
        let keys = || -> Result<f64, String> {
            Ok(check("cached", self.cached.or(Some(0.0)), 0.0)? + (tokens()? + 1.0) / 2.0)
        };
        let call = match kernel {
            Kernel::Gemm => Call::gemm(precision, tokens()?, n()?, k()?),
            Kernel::Experts => Call::experts(
                precision,
                tokens()?,
                size("experts", self.experts)?,
                n()?,
                k()?,
            )
            .beside_remote(check(
                "remote_tokens",
                self.remote_tokens.or(Some(0.0)),
                0.0,
            )?),
            Kernel::PrefillAttention => {
                Call::prefill(precision, heads()?, batch()? * tokens()?, keys()?)
            }
            Kernel::DecodeAttention => Call::decode(precision, heads()?, batch()?, context()?),
            Kernel::PrefillMla => {
                Call::prefill_mla(precision, query()?, batch()? * tokens()?, keys()?)
            }
            Kernel::DecodeMla => Call::decode_mla(precision, query()?, batch()?, context()?),
            Kernel::AllReduce | Kernel::AllGather => Call::collective(
                kernel,
                check("gpus", self.gpus, 2.0)?,
                size("bytes", self.bytes)?,
            ),
        };
        Ok(Timing {
            engine: self.engine,
            backend: self.backend,
            call,
            time_us: check("time_us", self.time_us, 0.001)?,
        })
    }
}

/// Reads a timings table, plain or gzipped. Unknown columns and lines that start with `#` are skipped.
pub fn read_table(path: &Path) -> Result<Vec<Timing>, Error> {
    let timings = read_csv(path, |row: Row| row.timing())?;
    if timings.is_empty() {
        Err(Error::file(path, "has no timings"))
    } else {
        Ok(timings)
    }
}

/// Writes a timings table.
pub fn write_table(rows: &[Row], out: impl Write) -> std::io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    rows.iter().try_for_each(|row| writer.serialize(row))?;
    writer.flush()
}

/// Converts each line of a CSV file, in any letter case and with commas, semicolons or tabs.
pub(super) fn read_csv<R: DeserializeOwned, T>(
    path: &Path,
    mut convert: impl FnMut(R) -> Result<T, String>,
) -> Result<Vec<T>, Error> {
    let text = read_text(path, 512)?.to_lowercase();
    let header = text
        .lines()
        .find(|line| !line.trim().is_empty() && !line.starts_with('#'));
    let delimiter = header.and_then(|line| line.bytes().find(|byte| b",;\t".contains(byte)));
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter.unwrap_or(b','))
        .comment(Some(b'#'))
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let headers = reader
        .headers()
        .map_err(|error| Error::file(path, error))?
        .clone();
    let mut converted = Vec::new();
    for record in reader.records() {
        let record = record.map_err(|error| Error::file(path, error))?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        let line = record.position().map_or(0, csv::Position::line);
        let row = record
            .deserialize(Some(&headers))
            .map_err(|error| match error.kind() {
                csv::ErrorKind::Deserialize { err, .. } => match err.field() {
                    Some(field) => format!("`{}`: {}", &headers[field as usize], err.kind()),
                    None => err.kind().to_string(),
                },
                _ => error.to_string(),
            });
        let located = |problem| Error::file(path, format!("line {line}: {problem}"));
        converted.push(row.and_then(&mut convert).map_err(located)?);
    }
    Ok(converted)
}
