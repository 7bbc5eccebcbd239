//! From the passes of ranks to the steps of engines.

use std::collections::BTreeMap;
use std::ops::Range;

use dryserve_reports::text::count;
use dryserve_sim::Nanos;

use super::iteration_line::{IterationLine, RankPass};
use super::options::{LogOptions, StepTimeLine};
use super::timing::RankPasses;
use super::totals::StepTotals;

/// The most iteration lines in a log. Each takes 48 bytes.
const MAX_LINES: u64 = 100_000_000;
/// The most ranks in a log, over all its engines.
const MAX_RANKS: usize = 4096;
/// Restarts are counted above an iteration's number, which has at most 14 digits.
const RESTART: u64 = 1 << 47;

/// The iteration lines of one kind in a log.
#[derive(Default)]
pub(super) struct Iterations {
    /// By engine and rank.
    ranks: BTreeMap<(u32, u32), Vec<RankPass>>,
    lines: u64,
    data_parallel: bool,
    has_peers: bool,
}

/// How the times of a log are to be read.
#[derive(Clone, Copy)]
pub(super) struct TimeReading {
    /// Which line has a batch's time, if that is known.
    pub step_time: Option<StepTimeLine>,
    /// Whether a time can include sleep.
    pub sleeps: bool,
    /// Whether ranks step together even if no line says so.
    pub lockstep: bool,
}

impl TimeReading {
    pub fn trtllm(options: &LogOptions, sleeps: bool) -> Self {
        Self {
            step_time: options.step_time,
            sleeps: sleeps && !options.keep_idle,
            lockstep: true,
        }
    }

    pub const VLLM: Self = Self {
        step_time: Some(StepTimeLine::SameLine),
        sleeps: false,
        lockstep: false,
    };
}

impl Iterations {
    #[inline]
    pub fn add(&mut self, line: IterationLine, section: u32) -> Result<(), String> {
        self.lines += 1;
        if self.lines > MAX_LINES || self.ranks.len() > MAX_RANKS {
            let lines = count(MAX_LINES);
            return Err(format!(
                "a log may have {lines} iterations and {MAX_RANKS} ranks; split it"
            ));
        }
        self.data_parallel |= line.data_parallel;
        self.has_peers |= line.has_peers;
        let passes = self.ranks.entry((line.engine, line.rank)).or_default();
        let mut pass = RankPass {
            section,
            ..line.pass
        };
        if let Some(last) = passes.last_mut() {
            let has_restarted = pass.iteration < last.iteration % RESTART;
            let restarts = last.iteration / RESTART + u64::from(has_restarted);
            if restarts >= u64::MAX / RESTART {
                return Err(
                    "the iteration numbers keep going back; give each engine its own log".into(),
                );
            }
            pass.iteration += restarts * RESTART;
            let repeats = pass.iteration == last.iteration;
            if repeats && !line.counts_requests {
                pass.clear_batch();
            }
            if pass.is_empty() && last.is_empty() {
                return Ok(());
            } else if repeats && !pass.is_empty() && !last.is_empty() && last.section == section {
                *last = pass;
                return Ok(());
            }
        }
        passes.push(pass);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.lines == 0
    }

    /// The lines with a batch in one section of the log.
    pub fn batches(&self, section: u32) -> usize {
        let passes = self
            .ranks
            .values()
            .flat_map(|passes| &passes[RankPasses(passes).section(section)]);
        passes.filter(|pass| !pass.is_empty()).count()
    }

    /// Adds up one section of the log, unless it has no such lines.
    pub fn totals(&self, section: u32, reading: TimeReading) -> Option<StepTotals> {
        let lockstep = reading.lockstep || self.data_parallel;
        let mut ranks = Vec::new();
        for (&(engine, _), passes) in &self.ranks {
            let passes = RankPasses(passes);
            let left = passes.section(section);
            if !left.is_empty() {
                ranks.push(RankCursor {
                    engine,
                    passes,
                    left,
                });
            }
        }
        let mut totals = StepTotals::default();
        for engine in ranks.chunk_by_mut(|a, b| lockstep && a.engine == b.engine) {
            add_engine(&mut totals, engine, section, reading, self.data_parallel);
        }
        (totals.engines > 0).then_some(totals)
    }

    /// Whether the log shows attention data parallelism, but has the lines of only one rank.
    pub fn lacks_ranks(&self, totals: &StepTotals) -> bool {
        self.has_peers && totals.ranks == 1
    }
}

/// One rank's passes that are still to be added.
struct RankCursor<'a> {
    engine: u32,
    passes: RankPasses<'a>,
    left: Range<usize>,
}

impl RankCursor<'_> {
    /// RankPasses over empty batches, and gives the iteration of the next one that is not.
    fn next_iteration(&mut self) -> Option<u64> {
        self.left.start = self
            .left
            .clone()
            .find(|&index| !self.passes.0[index].is_empty())?;
        Some(self.passes.0[self.left.start].iteration)
    }
}

/// Adds the steps of one engine, whose `ranks` run in lockstep, to `totals`.
fn add_engine(
    totals: &mut StepTotals,
    ranks: &mut [RankCursor<'_>],
    section: u32,
    reading: TimeReading,
    data_parallel: bool,
) {
    let first_rank = ranks[0].passes;
    let overlap = match reading.step_time {
        Some(line) => line == StepTimeLine::NextLine,
        None => first_rank.overlaps(section),
    };
    let typical = if reading.sleeps {
        first_rank.typical_prefill(section, overlap)
    } else {
        None
    };
    let mut clock = Nanos::ZERO;
    let mut batches = vec![RankPass::default(); ranks.len()];
    while let Some(iteration) = ranks
        .iter_mut()
        .filter_map(RankCursor::next_iteration)
        .min()
    {
        let mut step_ms = None;
        let mut is_waking = true;
        for (rank, batch) in ranks.iter_mut().zip(&mut batches) {
            if rank.next_iteration() != Some(iteration) {
                *batch = RankPass {
                    kv_use: f32::NAN,
                    ..RankPass::default()
                };
                continue;
            }
            let index = rank.left.start;
            rank.left.start += 1;
            *batch = rank.passes.0[index];
            // The lowest rank that ran gives the time.
            step_ms = step_ms.or_else(|| rank.passes.time_ms(index, overlap));
            let is_dummy = data_parallel && batch.gen_tokens == 1 && !batch.has_prefill();
            is_waking &= is_dummy || rank.passes.is_waking(index);
        }
        let ctx_tokens = batches
            .iter()
            .map(|batch| batch.ctx_tokens)
            .max()
            .unwrap_or(0);
        if is_waking
            && ctx_tokens > 0
            && let Some(ms) = &mut step_ms
            && let Some(typical) = typical
        {
            let sleep_ms = typical.sleep_ms(*ms, ctx_tokens);
            totals.add_sleep(sleep_ms, *ms);
            *ms -= sleep_ms;
        }
        // Tensor-parallel ranks all log the one batch that they share.
        let is_shared =
            !data_parallel && batches.iter().all(|batch| batch.has_size_of(&batches[0]));
        let distinct_batches = if is_shared { &batches[..1] } else { &batches };
        clock = totals.add_step(distinct_batches, step_ms, clock);
    }
    totals.overlap |= overlap;
    totals.ranks = totals.ranks.max(ranks.len());
    totals.engines += 1;
}
