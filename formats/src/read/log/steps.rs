//! From the passes of ranks to the steps of engines, and their totals by phase.

use std::collections::BTreeMap;
use std::ops::Range;

use dryserve_sim::Nanos;

use super::iteration::{Line, Pass};
use super::timing::Passes;
use super::{LogOptions, StepTimeLine};
use crate::read::Round;
use dryserve_reports::ratio;
use dryserve_reports::text::{count, millis};
use dryserve_reports::{Gauges, Timeline};

/// The most iteration lines in a log. Each takes 48 bytes.
const MOST_LINES: u64 = 100_000_000;
/// The most ranks in a log, over all its engines.
const MOST_RANKS: usize = 4096;
/// Restarts are counted above an iteration's number, which has at most 14 digits.
const RESTART: u64 = 1 << 47;
/// A waking step that is longer than this is worth a note even if its sleep cannot be told.
const DOUBTFUL_MS: f64 = 1000.0;

/// The iteration lines of one kind in a log.
#[derive(Default)]
pub(super) struct Iterations {
    /// By engine and rank.
    ranks: BTreeMap<(u32, u32), Vec<Pass>>,
    lines: u64,
    data_parallel: bool,
    has_peers: bool,
}

/// How the times of a log are to be read.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// Which line has a batch's time, if that is known.
    pub step_time: Option<StepTimeLine>,
    /// Whether a time can include sleep.
    pub sleeps: bool,
    /// Whether ranks step together even if no line says so.
    pub lockstep: bool,
}

impl Reading {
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

/// The steps of one phase.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Phase {
    pub iterations: u64,
    pub ms: f64,
    pub requests: u64,
    pub tokens: u64,
    /// The time of its latest step.
    last_ms: Option<f64>,
}

/// The steps of one round.
#[derive(Default)]
pub(super) struct Totals {
    pub ctx: Phase,
    pub generation: Phase,
    /// The context requests of each engine's first rank.
    pub first_rank_requests: u64,
    /// The most ranks of one engine.
    pub ranks: usize,
    pub overlap: bool,
    engines: u32,
    idle_ms: f64,
    slept: u64,
    doubtful: u64,
    untimed: u64,
    peak_kv_use: Option<f32>,
    timeline: Timeline,
}

impl Iterations {
    #[inline]
    pub fn add(&mut self, line: Line, section: u32) -> Result<(), String> {
        self.lines += 1;
        if self.lines > MOST_LINES || self.ranks.len() > MOST_RANKS {
            let lines = count(MOST_LINES);
            return Err(format!(
                "a log may have {lines} iterations and {MOST_RANKS} ranks; split it"
            ));
        }
        self.data_parallel |= line.data_parallel;
        self.has_peers |= line.has_peers;
        let passes = self.ranks.entry((line.engine, line.rank)).or_default();
        let mut pass = Pass {
            section,
            ..line.pass
        };
        if let Some(last) = passes.last_mut() {
            let restarts =
                last.iteration / RESTART + u64::from(pass.iteration < last.iteration % RESTART);
            if restarts >= u64::MAX / RESTART {
                return Err(
                    "the iteration numbers keep going back; give each engine its own log".into(),
                );
            }
            pass.iteration += restarts * RESTART;
            let repeats = pass.iteration == last.iteration;
            if repeats && !line.counts_requests {
                pass = Pass {
                    requests: 0,
                    ctx_requests: 0,
                    ctx_tokens: 0,
                    gen_tokens: 0,
                    ..pass
                };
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
            .flat_map(|passes| &passes[Passes(passes).section(section)]);
        passes.filter(|pass| !pass.is_empty()).count()
    }

    /// Adds up one section of the log, unless it has no such lines.
    pub fn totals(&self, section: u32, reading: Reading) -> Option<Totals> {
        let lockstep = reading.lockstep || self.data_parallel;
        let ranks = self.ranks.iter().map(|(&(engine, _), passes)| {
            (
                engine,
                Rank {
                    passes: Passes(passes),
                    left: Passes(passes).section(section),
                },
            )
        });
        let mut ranks: Vec<_> = ranks.filter(|(_, rank)| !rank.left.is_empty()).collect();
        let mut totals = Totals::default();
        for engine in ranks.chunk_by_mut(|a, b| lockstep && a.0 == b.0) {
            let mut engine: Vec<_> = engine.iter().map(|(_, rank)| rank.clone()).collect();
            totals.add_engine(&mut engine, section, reading, self.data_parallel);
        }
        (totals.engines > 0).then_some(totals)
    }

    /// Whether the log shows attention data parallelism, but has the lines of only one rank.
    pub fn lacks_ranks(&self, totals: &Totals) -> bool {
        self.has_peers && totals.ranks == 1
    }
}

/// One rank's passes that are still to be added.
#[derive(Clone)]
struct Rank<'a> {
    passes: Passes<'a>,
    left: Range<usize>,
}

impl Rank<'_> {
    fn next_iteration(&mut self) -> Option<u64> {
        self.left.start = self
            .left
            .clone()
            .find(|&index| !self.passes.0[index].is_empty())?;
        Some(self.passes.0[self.left.start].iteration)
    }
}

impl Totals {
    fn add_engine(&mut self, ranks: &mut [Rank<'_>], section: u32, reading: Reading, dp: bool) {
        let first = ranks[0].passes;
        let overlap = match reading.step_time {
            Some(line) => line == StepTimeLine::NextLine,
            None => first.overlaps(section),
        };
        let typical = reading
            .sleeps
            .then(|| first.typical_context(section, overlap))
            .flatten();
        let (mut clock, mut batches) = (Nanos::ZERO, vec![Pass::default(); ranks.len()]);
        while let Some(iteration) = ranks.iter_mut().filter_map(Rank::next_iteration).min() {
            // The lowest rank that ran gives the time.
            let (mut ms, mut waking) = (None, true);
            for (rank, batch) in ranks.iter_mut().zip(&mut batches) {
                *batch = Pass {
                    kv_use: f32::NAN,
                    ..Pass::default()
                };
                if rank.next_iteration() == Some(iteration) {
                    let index = rank.left.start;
                    (*batch, rank.left.start) = (rank.passes.0[index], index + 1);
                    ms = ms.or_else(|| rank.passes.time_ms(index, overlap));
                    let is_dummy = dp && batch.gen_tokens == 1 && !batch.has_context();
                    waking &= is_dummy || rank.passes.is_waking(index);
                }
            }
            let ctx_tokens = batches
                .iter()
                .map(|batch| batch.ctx_tokens)
                .max()
                .unwrap_or(0);
            if let Some((ms, typical)) = ms
                .as_mut()
                .zip(typical)
                .filter(|_| waking && ctx_tokens > 0)
            {
                *ms -= self.book_sleep(typical.sleep_ms(*ms, ctx_tokens), *ms);
            }
            // Tensor-parallel ranks all log the one batch that they share.
            let counts = |pass: &Pass| (pass.requests, pass.ctx_tokens, pass.gen_tokens);
            let distinct = dp
                || batches
                    .iter()
                    .any(|batch| counts(batch) != counts(&batches[0]));
            clock = self.add_step(if distinct { &batches } else { &batches[..1] }, ms, clock);
        }
        self.overlap |= overlap;
        self.ranks = self.ranks.max(ranks.len());
        self.engines += 1;
    }

    fn book_sleep(&mut self, sleep_ms: f64, step_ms: f64) -> f64 {
        self.idle_ms += sleep_ms;
        self.slept += u64::from(sleep_ms > 0.0);
        self.doubtful += u64::from(sleep_ms == 0.0 && step_ms > DOUBTFUL_MS);
        sleep_ms
    }

    /// Adds a step that starts at `start`, and says when it ends.
    fn add_step(&mut self, batches: &[Pass], ms: Option<f64>, start: Nanos) -> Nanos {
        let sum =
            |of: fn(&Pass) -> u32| batches.iter().map(|pass| u64::from(of(pass))).sum::<u64>();
        let (context, requests) = (
            batches.iter().any(Pass::has_context),
            sum(|pass| pass.requests),
        );
        let phase = if context {
            &mut self.ctx
        } else {
            &mut self.generation
        };
        self.untimed += u64::from(ms.is_none());
        let ms = ms.or(phase.last_ms).unwrap_or(batches[0].host_ms);
        (phase.iterations, phase.ms, phase.last_ms) =
            (phase.iterations + 1, phase.ms + ms, Some(ms));
        if context {
            phase.requests += sum(|pass| pass.ctx_requests);
            phase.tokens += sum(|pass| pass.ctx_tokens);
            self.first_rank_requests += u64::from(batches[0].ctx_requests);
        } else {
            phase.requests += requests;
        }

        let known = || {
            batches
                .iter()
                .map(|pass| pass.kv_use)
                .filter(|share| !share.is_nan())
        };
        self.peak_kv_use = known().chain(self.peak_kv_use).reduce(f32::max);
        let kv_use = f64::from(known().sum::<f32>()) / known().count().max(1) as f64;
        let running = requests.min(u32::MAX.into()) as u32;
        let gauges = Gauges {
            context,
            waiting: 0,
            running,
            kv_use,
        };
        let tokens = batches
            .iter()
            .map(|pass| pass.ctx_tokens.saturating_add(pass.gen_tokens));
        let duration = Nanos::from_millis(ms);
        self.timeline
            .add(self.engines, start + duration, duration, gauges, tokens);
        start + duration
    }

    /// Gives `round` its figures, with a note on each time that is not simply the log's.
    pub fn describe(self, round: &mut Round) {
        let Self {
            ctx, generation, ..
        } = self;
        round.set("steps", ctx.iterations + generation.iterations);
        round.set("ctx_phase_ratio", ratio(ctx.ms, ctx.ms + generation.ms));
        for (name, phase) in [("ctx", ctx), ("gen", generation)] {
            round.set(&format!("{name}_iterations"), phase.iterations);
            round.set(&format!("{name}_time_ms"), phase.ms);
            round.set(&format!("{name}_requests"), phase.requests);
        }
        round.set("ctx_tokens", ctx.tokens);
        round.set("ranks", self.ranks);
        round.set("engines", self.engines);
        round.set(
            "peak_kv_cache_usage",
            self.peak_kv_use.map(|s| (f64::from(s) * 1e6).round() / 1e6),
        );
        if self.slept > 0 {
            round.set("idle_time_ms", self.idle_ms);
            round.note(format!(
                "About {} of sleep before {} of the context steps is left out, judging by the \
                 other context steps. --keep-idle counts it.",
                millis(self.idle_ms),
                count(self.slept),
            ));
        }
        if self.doubtful > 0 {
            round.note(format!(
                "{} of the context steps took over a second just after a quiet spell, and may \
                 include sleep. That would overstate the ctx-phase ratio.",
                count(self.doubtful),
            ));
        }
        if self.untimed > 0 {
            round.note(format!(
                "The line with its time is missing for {} of the steps. Each has the time of the \
                 step of its phase before it.",
                count(self.untimed),
            ));
        }
        round.plotted.timeline = self.timeline;
    }
}
