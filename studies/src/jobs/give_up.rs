//! Stopping a run that can no longer meet its targets.

use dryserve_reports::{Latency, Slo, Statistic};
use dryserve_sim::{Detail, Observer, Record, RequestId, Workload};

use crate::Load;
use crate::verdict::{is_cut_short, is_too_long};

/// The fewest of `count` values that put a percentile over a limit by being over it themselves.
pub(crate) fn decisive_misses(count: usize, percent: f64) -> usize {
    count - (count.saturating_sub(1) as f64 * percent / 100.0) as usize
}

/// Counts misses, and stops the run only when no outcome of the other requests could make up for them.
pub(super) struct GiveUp<'a> {
    workload: &'a Workload,
    /// Each target with what is left of its budget: misses, or milliseconds for a mean.
    slos: Vec<(Slo, f64)>,
    /// The misses that each class can still afford.
    classes: Vec<f64>,
    hopeless: bool,
    pub ended: u64,
}

impl<'a> GiveUp<'a> {
    pub fn new(load: &'a Load) -> Self {
        let requests = &load.workload.requests;
        let budget = |slo: &Slo| match slo.key.statistic {
            Statistic::Mean => slo.limit_ms * requests.len() as f64 * (1.0 + 1e-9),
            Statistic::Percentile(percent) => decisive_misses(requests.len(), percent) as f64 - 1.0,
        };
        let mut may_miss = vec![1.0; load.workload.classes.len()];
        for goodput in &load.targets.goodputs {
            may_miss[usize::from(goodput.index)] = 1.0 - goodput.share;
        }
        let mut classes = vec![1e-6; may_miss.len()];
        for request in requests {
            classes[usize::from(request.class)] += may_miss[usize::from(request.class)];
        }
        let slos = load
            .targets
            .slos
            .iter()
            .map(|slo| (*slo, budget(slo)))
            .collect();
        Self {
            workload: &load.workload,
            slos,
            classes,
            hopeless: false,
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
        let value = |latency: Latency| match record.outcome.is_completed() {
            true => latency.of(record).unwrap_or(0.0),
            false => f64::INFINITY,
        };
        for (slo, left) in &mut self.slos {
            *left -= match slo.key.statistic {
                Statistic::Mean => value(slo.key.latency),
                Statistic::Percentile(_) => f64::from(value(slo.key.latency) > slo.limit_ms),
            };
            self.hopeless |= *left < 0.0;
        }
        let request = &self.workload.requests[id as usize];
        let index = usize::from(request.class);
        let class = &self.workload.classes[index];
        let is_good =
            record.outcome.is_completed() && class.meets_ttft(record) && class.meets_tpot(record);
        self.classes[index] -= f64::from(!is_good);
        self.hopeless |= self.classes[index] < 0.0;
        self.hopeless |= is_cut_short(request, record) || is_too_long(record);
    }

    fn wants_to_stop(&self) -> bool {
        self.hopeless
    }
}
