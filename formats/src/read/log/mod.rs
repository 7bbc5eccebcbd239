//! Logs of TensorRT-LLM, vLLM and SGLang, with or without a benchmark client's output in them.

mod cursor;
mod iteration_line;
mod options;
mod rounds;
mod scan;
mod script;
mod sglang;
mod steps;
mod summary_block;
mod timing;
mod totals;

use std::io::BufRead;

pub use options::{LogOptions, StepTimeLine};
use scan::ScannedLog;
pub use script::{script_csv, script_text};

use super::error::ReadError;
use super::lines::for_each_block;
use super::round::Round;

/// The rounds of a log. One with no client's output in it is a single round.
///
/// ```
/// use dryserve_formats::read::{LogOptions, read_log};
///
/// let log = "Iteration(0): 1 context requests, 900 context tokens, 0 generation requests, \
///            0 generation tokens, iteration elapsed time: 30.00 ms";
/// let rounds = read_log(log.as_bytes(), &LogOptions::default())?;
/// assert_eq!(rounds[0].get("ctx_time_ms"), Some(30.0));
/// # Ok::<(), dryserve_formats::read::ReadError>(())
/// ```
pub fn read_log(input: impl BufRead, options: &LogOptions) -> Result<Vec<Round>, ReadError> {
    let mut log = ScannedLog::new();
    for_each_block(input, |block| log.add_block(block))?;
    log.rounds(options)
}
