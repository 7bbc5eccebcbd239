//! The two outputs of TensorRT-LLM's `iteration_log_parser.py`, for whatever reads them.

use crate::read::error::ReadError;
use crate::read::round::{PhaseTotals, Round, ScriptRow};

/// The script's line for each round.
pub fn script_text(rounds: &[Round]) -> Result<String, ReadError> {
    let mut text = String::new();
    for (number, (round, row)) in script_rows(rounds)?.into_iter().enumerate() {
        let total_ms = row.ctx.ms + row.generation.ms;
        text += &format!(
            "Round: {number}, ctx_phase: {{'iter_num': {}, 'time': {}, 'request_num': {}}}, \
             gen_phase: {{'iter_num': {}, 'time': {}}}, ctx_phase_ratio: {:.2}%, Total time: {}, \
             TTFT_medium: {:.2}, TTFT_p99: {:.2}\n",
            row.ctx.iterations,
            phase_time(row.ctx),
            row.request_num,
            row.generation.iterations,
            phase_time(row.generation),
            100.0 * row.ctx.ms / total_ms.max(f64::MIN_POSITIVE),
            python_float(total_ms),
            round.get("median_ttft_ms").unwrap_or(0.0),
            round.get("p99_ttft_ms").unwrap_or(0.0),
        );
    }
    Ok(text)
}

/// The script's `--csv` row for each round. Its phases' times are in seconds.
pub fn script_csv(rounds: &[Round]) -> Result<String, ReadError> {
    let mut text = String::new();
    for (round, row) in script_rows(rounds)? {
        text += &format!(
            "{},{:.2},{},{:.2},{:.2},{:.2},{:.2}\n",
            row.ctx.iterations,
            row.ctx.ms / 1e3,
            row.generation.iterations,
            row.generation.ms / 1e3,
            (row.ctx.ms + row.generation.ms) / 1e3,
            round.get("median_ttft_ms").unwrap_or(0.0),
            round.get("p99_ttft_ms").unwrap_or(0.0),
        );
    }
    Ok(text)
}

/// Like the script, this leaves out rounds with no summary, though not if that leaves nothing.
fn script_rows(rounds: &[Round]) -> Result<Vec<(&Round, ScriptRow)>, ReadError> {
    let mut rows: Vec<_> = rounds
        .iter()
        .filter_map(|round| Some((round, round.script?)))
        .collect();
    if rows.is_empty() {
        return Err(ReadError::File(
            "it has no iteration with a batch; TensorRT-LLM logs them with `print_iter_log: true` \
             at log level INFO"
                .to_owned(),
        ));
    }
    if rows.iter().any(|(_, row)| row.finished) {
        rows.retain(|(_, row)| row.finished);
    }
    Ok(rows)
}

/// The script's sum starts as the integer 0, and stays so in a phase with no steps.
fn phase_time(phase: PhaseTotals) -> String {
    if phase.iterations == 0 {
        "0".to_owned()
    } else {
        python_float(phase.ms)
    }
}

/// A float as Python prints it, which differs from Rust only in its exponents.
fn python_float(value: f64) -> String {
    let text = format!("{value:?}");
    if let Some((digits, power)) = text.split_once('e')
        && let Ok(power) = power.parse::<i32>()
    {
        return format!("{digits}e{power:+03}");
    }
    text
}
