//! A batch from its scheduling to its result.

use super::device::Timing;
use crate::{BatchShape, Graphs, Launch, Nanos, Scheduled, SchedulerOutput, StepTime, Totals};

/// The outputs of all ranks in one pass.
#[derive(Debug, Clone)]
pub struct Batch {
    pub outputs: Vec<SchedulerOutput>,
    pub shapes: Vec<BatchShape>,
    pub timing: Timing,
    pub counts: Counts,
    /// Whether its pass gave up on any request.
    pub drops: bool,
}

/// What one step of a batch adds to the totals.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub tokens: u64,
    pub padding_tokens: u64,
    pub balance: f64,
    pub has_context: bool,
}

/// The sizes that batches are padded to.
#[derive(Debug)]
pub struct Padding<'a> {
    graphs: &'a Graphs,
    /// By their tokens: those of the small batches of decodes so far, which saves most searches.
    small: Vec<Option<u32>>,
}

impl<'a> Padding<'a> {
    const SMALL_TOKENS: u32 = 256;

    pub fn new(graphs: &'a Graphs) -> Self {
        Self {
            graphs,
            small: Vec::new(),
        }
    }

    #[inline]
    fn size_for(&mut self, tokens: u32, has_context: bool) -> Option<u32> {
        let search = |tokens| {
            self.graphs
                .size_for(tokens, has_context)
                .filter(|_| self.graphs.padding)
        };
        if has_context || tokens > Self::SMALL_TOKENS {
            return search(tokens);
        }
        if tokens as usize >= self.small.len() {
            self.small
                .extend((self.small.len() as u32..=tokens).map(search));
        }
        self.small[tokens as usize]
    }
}

impl Batch {
    pub fn new(ranks: usize) -> Self {
        let (outputs, shapes) = (
            vec![SchedulerOutput::default(); ranks],
            vec![BatchShape::default(); ranks],
        );
        Self {
            outputs,
            shapes,
            timing: Timing::default(),
            counts: Counts::default(),
            drops: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.counts.tokens == 0
    }

    pub fn preempts(&self) -> bool {
        self.outputs
            .iter()
            .any(|output| !output.preempted_req_ids.is_empty())
    }

    /// How observers see it, if `replica` scheduled it `at` this time and it has that price.
    #[inline]
    pub fn launch(&self, replica: u32, at: Nanos, time: StepTime) -> Launch<'_> {
        let (Timing { end, duration, .. }, outputs, shapes) =
            (self.timing, &self.outputs, &self.shapes);
        Launch {
            replica,
            at,
            end,
            duration,
            time,
            outputs,
            shapes,
        }
    }

    /// Leaves only the decodes that are `wanted`, and returns whether there were others.
    pub fn retain(&mut self, wanted: impl Fn(&Scheduled) -> bool) -> bool {
        let mut any = false;
        for output in &mut self.outputs {
            let before = output.scheduled.len();
            output.scheduled.retain(&wanted);
            output.total_num_scheduled_tokens -= (before - output.scheduled.len()) as u32;
            any |= output.scheduled.len() < before;
        }
        any
    }

    /// Derives the shapes and counts from the outputs.
    pub fn measure(&mut self, sliding_window: Option<u32>, padding: &mut Padding<'_>) {
        let (mut counts, mut most) = (Counts::default(), 0);
        for (shape, output) in self.shapes.iter_mut().zip(&self.outputs) {
            shape.measure(output, sliding_window);
            counts.tokens += u64::from(shape.tokens);
            counts.padding_tokens += u64::from(shape.padding_tokens);
            counts.has_context |= shape.has_context();
            most = most.max(shape.tokens);
        }
        let ranks = self.shapes.len() as u64;
        if ranks > 1 && most > 0 {
            counts.balance = counts.tokens as f64 / (ranks * u64::from(most)) as f64;
        }
        // Ranks in lockstep all run the graph that the fullest needs.
        if most > 0
            && let Some(size) = padding.size_for(most, counts.has_context)
        {
            counts.padding_tokens += ranks * u64::from(size) - counts.tokens;
            counts.tokens = ranks * u64::from(size);
        }
        self.counts = counts;
    }
}

impl Totals {
    #[inline]
    pub(super) fn add_steps(&mut self, counts: &Counts, steps: u32, duration: Nanos) {
        self.steps += u64::from(steps);
        self.step_time += duration;
        self.tokens += counts.tokens * u64::from(steps);
        self.padding_tokens += counts.padding_tokens * u64::from(steps);
        if counts.balance > 0.0 {
            // One at a time, so that the sum rounds alike however steps are grouped.
            (0..steps).for_each(|_| self.balance_sum += counts.balance);
        }
        if counts.has_context {
            self.context_steps += u64::from(steps);
            self.context_time += duration;
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.steps += other.steps;
        self.context_steps += other.context_steps;
        self.step_time += other.step_time;
        self.context_time += other.context_time;
        self.preemptions += other.preemptions;
        self.prefix_queries += other.prefix_queries;
        self.prefix_hits += other.prefix_hits;
        self.host_tokens += other.host_tokens;
        self.transferred_tokens += other.transferred_tokens;
        self.retries += other.retries;
        self.tokens += other.tokens;
        self.padding_tokens += other.padding_tokens;
        self.drafts += other.drafts;
        self.accepted_drafts += other.accepted_drafts;
        self.balance_sum += other.balance_sum;
    }
}
