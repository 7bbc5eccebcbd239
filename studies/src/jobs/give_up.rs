//! Stopping a run that can no longer meet its targets.

use dryserve_reports::{Slo, Statistic};
use dryserve_sim::{Detail, Observer, Record, RequestId, Workload};

use crate::Load;
use crate::verdict::{is_cut_short, is_too_long};

/// The fewest of `count` values that put a percentile over a limit by being over it themselves.
pub(crate) fn decisive_misses(count: usize, percent: f64) -> usize {
    count - (count.saturating_sub(1) as f64 * percent / 100.0) as usize
}

/// How much more a run may miss an `--slo` by.
struct SloBudget {
    slo: Slo,
    /// Requests over the limit for a percentile, or milliseconds in all for a mean.
    left: f64,
}

impl SloBudget {
    fn new(slo: Slo, requests: usize) -> Self {
        let left = match slo.key.statistic {
            // The excess allows for rounding.
            Statistic::Mean => slo.limit_ms * requests as f64 * (1.0 + 1e-9),
            Statistic::Percentile(percent) => decisive_misses(requests, percent) as f64 - 1.0,
        };
        Self { slo, left }
    }

    fn spend(&mut self, record: &Record) {
        let latency_ms = if record.outcome.is_completed() {
            self.slo.key.latency.of(record).unwrap_or(0.0)
        } else {
            f64::INFINITY
        };
        match self.slo.key.statistic {
            Statistic::Mean => self.left -= latency_ms,
            Statistic::Percentile(_) if latency_ms > self.slo.limit_ms => self.left -= 1.0,
            Statistic::Percentile(_) => {}
        }
    }
}

/// Counts misses, and stops the run only when no outcome of the other requests could make up for them.
pub(super) struct GiveUp<'a> {
    workload: &'a Workload,
    slo_budgets: Vec<SloBudget>,
    /// The misses that each class can still afford.
    class_misses_left: Vec<f64>,
    is_hopeless: bool,
    /// Requests that have an outcome so far.
    pub ended: u64,
}

impl<'a> GiveUp<'a> {
    pub fn new(load: &'a Load) -> Self {
        let requests = &load.workload.requests;
        let mut share_that_may_miss = vec![1.0; load.workload.classes.len()];
        for goodput in &load.targets.goodputs {
            share_that_may_miss[usize::from(goodput.index)] = 1.0 - goodput.share;
        }
        // They start above zero to allow for rounding.
        let mut class_misses_left = vec![1e-6; share_that_may_miss.len()];
        for request in requests {
            let class = usize::from(request.class);
            class_misses_left[class] += share_that_may_miss[class];
        }
        let slos = load.targets.slos.iter();
        Self {
            workload: &load.workload,
            slo_budgets: slos
                .map(|&slo| SloBudget::new(slo, requests.len()))
                .collect(),
            class_misses_left,
            is_hopeless: false,
            ended: 0,
        }
    }
}

impl Observer for GiveUp<'_> {
    fn detail(&self) -> Detail {
        Detail::Requests
    }

    fn on_finish(&mut self, id: RequestId, record: &Record) {
        self.ended += 1;
        for budget in &mut self.slo_budgets {
            budget.spend(record);
            self.is_hopeless |= budget.left < 0.0;
        }
        let request = &self.workload.requests[id as usize];
        let index = usize::from(request.class);
        let class = &self.workload.classes[index];
        let is_good =
            record.outcome.is_completed() && class.meets_ttft(record) && class.meets_tpot(record);
        if !is_good {
            self.class_misses_left[index] -= 1.0;
        }
        self.is_hopeless |= self.class_misses_left[index] < 0.0;
        self.is_hopeless |= is_cut_short(request, record) || is_too_long(record);
    }

    fn wants_to_stop(&self) -> bool {
        self.is_hopeless
    }
}
