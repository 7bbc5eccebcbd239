//! The two outputs of TensorRT-LLM's `iteration_log_parser.py`, for whatever reads them.

use super::steps::Phase;
use crate::read::{ReadError, Round};

/// What the script knows of a round.
#[derive(Debug, Clone, Copy)]
pub(in crate::read) struct ScriptRow {
    pub(super) ctx: Phase,
    pub(super) generation: Phase,
    /// The script counts the context requests of rank 0 alone.
    pub(super) request_num: u64,
    pub(super) finished: bool,
}

/// The script's line for each round.
pub fn script_text(rounds: &[Round]) -> Result<String, ReadError> {
    lines(
        rounds,
        |number,
         ScriptRow {
             ctx,
             generation,
             request_num,
             ..
         },
         [median, p99]| {
            let total = ctx.ms + generation.ms;
            let time = |phase: Phase| {
                if phase.iterations == 0 {
                    "0".into()
                } else {
                    python(phase.ms)
                }
            };
            format!(
                "Round: {number}, ctx_phase: {{'iter_num': {}, 'time': {}, 'request_num': {request_num}}}, \
             gen_phase: {{'iter_num': {}, 'time': {}}}, ctx_phase_ratio: {:.2}%, Total time: {}, \
             TTFT_medium: {median:.2}, TTFT_p99: {p99:.2}\n",
                ctx.iterations,
                time(ctx),
                generation.iterations,
                time(generation),
                100.0 * ctx.ms / total.max(f64::MIN_POSITIVE),
                python(total),
            )
        },
    )
}

/// The script's `--csv` row for each round.
pub fn script_csv(rounds: &[Round]) -> Result<String, ReadError> {
    lines(
        rounds,
        |_,
         ScriptRow {
             ctx, generation, ..
         },
         [median, p99]| {
            let [ctx_s, gen_s, total_s] =
                [ctx.ms, generation.ms, ctx.ms + generation.ms].map(|ms| ms / 1e3);
            let (ctx_steps, gen_steps) = (ctx.iterations, generation.iterations);
            format!(
                "{ctx_steps},{ctx_s:.2},{gen_steps},{gen_s:.2},{total_s:.2},{median:.2},{p99:.2}\n"
            )
        },
    )
}

/// Like the script, this leaves out rounds with no summary, though not if that leaves nothing.
fn lines(
    rounds: &[Round],
    line: impl Fn(usize, ScriptRow, [f64; 2]) -> String,
) -> Result<String, ReadError> {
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
    let ttfts =
        |round: &Round| ["median_ttft_ms", "p99_ttft_ms"].map(|key| round.get(key).unwrap_or(0.0));
    Ok(rows
        .into_iter()
        .enumerate()
        .map(|(n, (round, row))| line(n, row, ttfts(round)))
        .collect())
}

/// A float as Python prints it, which differs from Rust only in its exponents.
fn python(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
