//! The sentences of a plan's report.

use dryserve_reports::text::{count, fixed, number, percent};

use super::candidate::{dollars, plural};
use super::targets::QUEUE;
use super::{Binding, Candidate, Evidence, ModelError, OutOfReach, Plan, Tally};

impl Plan {
    /// The answer.
    pub(super) fn sentence(&self) -> String {
        let Some(best) = &self.best else {
            let reason = self.out_of_reach.as_ref().map_or("", |reach| &reach.reason);
            return format!("The targets are out of reach: {reason}.");
        };
        let price = best.usd_per_hour.map(|usd| {
            let tokens = best
                .usd_per_million_output_tokens
                .map(|usd| format!(", or {} per million output tokens", dollars(usd)));
            format!(" at {} an hour{}", dollars(usd), tokens.unwrap_or_default())
        });
        let (hardware, price) = (best.hardware(), price.unwrap_or_default());
        if let Some(rate) = best.max_request_rate {
            let within = if self.targets.is_empty() { "" } else { " within the targets" };
            return format!(
                "{hardware} sustains {} requests a second{within}{}.",
                floored(rate),
                price.replacen(" at", ", at", 1)
            );
        }
        let room = self.headroom().map(|share| match share {
            ..0.01 => ", with no room for more traffic".to_owned(),
            share => format!(", with room for {} more traffic", whole_percent(share)),
        });
        let room = room.unwrap_or_default();
        if best.usd_per_hour.is_some() {
            return format!(
                "The cheapest fleet that meets the targets is {hardware}{price}{room}."
            );
        }
        let others: Vec<_> = self.leaders().skip(1).map(Candidate::hardware).collect();
        match &others[..] {
            [] => format!("The smallest fleet that meets the targets is {hardware}{room}."),
            _ => format!(
                "The fewest GPUs that meet the targets are {hardware}{room}. The smallest fleets of the other types are {}; which costs least depends on your prices.",
                others.join(" and ")
            ),
        }
    }

    /// How much more traffic the best fleet takes, as a share.
    pub(super) fn headroom(&self) -> Option<f64> {
        let most = self
            .evidence
            .as_ref()?
            .max_rate
            .filter(|_| self.best.as_ref().is_some_and(|best| best.max_request_rate.is_none()));
        Some(most?.factor - 1.0)
    }

    /// A line each on the layout, the targets, the doubts and the limit.
    pub(super) fn findings(&self) -> Vec<String> {
        let Some((best, evidence)) = self.best.as_ref().zip(self.evidence.as_ref()) else {
            let asked = (!self.targets.is_empty())
                .then(|| format!("Targets: {}.", self.targets.join("; ")));
            return [format!("Load: {}.", self.load)]
                .into_iter()
                .chain(asked)
                .chain(self.out_of_reach.iter().flat_map(|reach| self.ways_out(reach)))
                .collect();
        };
        let results = best.checks.iter().filter(|check| !check.is_queue());
        let results: Vec<_> = results
            .map(|check| format!("{} is {} ({})", check.name, check.result, check.target))
            .collect();
        let rate = self.request_rate.filter(|_| best.max_request_rate.is_none());
        let full = evidence
            .max_rate
            .and_then(|most| most.full_throughput)
            .filter(|&full| Some(full) < rate);
        let rate = rate.map(|rate| format!(", at {} a second", number(rate))).unwrap_or_default();
        let lost = ["rejected", "aborted", "dropped"]
            .iter()
            .filter_map(|key| best.number(key))
            .sum::<f64>();
        let lines = [
            Some(format!("Layout: {}.", best.layout)),
Some(format!("Load: {}{rate}.", self.load)),
            (!results.is_empty())
                .then(|| format!("Targets: {}.", results.join("; "))),
            (lost > 0.0).then(|| {
                format!(
                    "Not served: {} requests are rejected, are dropped or time out, which the targets allow.",
                    count(lost as u64)
                )
            }),
            full.map(|full| format!("Caution: this load is short. The fleet's full throughput is about {} requests a second, so it may fall behind on a longer one.", floored(full))),
spread(evidence),
            evidence.model_error.as_ref().map(model_error),
            Some(format!("What binds: {}.", evidence.binds.resource)),
        ];
        lines.into_iter().flatten().collect()
    }

    fn ways_out(&self, reach: &OutOfReach) -> Vec<String> {
        let nearest = reach.nearest.as_ref().map(|nearest| {
            format!(
                "The nearest that can be met: {}, by {}.",
                nearest.targets.join("; "),
                nearest.fleet.describe()
            )
        });
        let slower = reach.max_rate.zip(self.near_misses.first()).map(|(most, fleet)| {
            format!(
                "{} meets them up to {} requests a second, {} of this load.",
                fleet.hardware(),
                floored(most.request_rate),
                whole_percent(most.factor)
            )
        });
        nearest.into_iter().chain(slower).collect()
    }

    /// Why a fleet won or lost.
    pub(super) fn outcome(&self, fleet: &Candidate) -> String {
        let Some(best) = self.best.as_ref().filter(|_| fleet.meets_targets) else {
            return format!("Misses: {}", fleet.faults());
        };
        let extra =
            fleet.usd_per_hour.zip(best.usd_per_hour).map(|(ours, least)| ours / least - 1.0);
        match (fleet.max_request_rate, extra) {
            (Some(rate), _) => format!("Sustains {} requests a second", floored(rate)),
            _ if fleet == best => "Chosen".to_owned(),
            (_, Some(extra @ 1e-9..)) => format!(
                "Costs {} more",
                if extra < 0.01 { percent(extra) } else { format!("{}%", fixed(extra * 100.0, 0)) }
            ),
            _ if fleet.gpus > best.gpus => {
                format!("Needs {} more", plural(fleet.gpus - best.gpus, "GPU"))
            }
            _ if fleet.strain() >= best.strain() => {
                format!("Ties, with less to spare: {}", fleet.tightest())
            }
            _ => "Ties, but needs more tuning".to_owned(),
        }
    }
}

impl Tally {
    pub(super) fn sentence(&self) -> String {
        let reasons = [
            (self.pruned_by_memory, "do not fit in memory"),
            (self.pruned_by_bounds, "break a physical bound"),
            (self.pruned_by_cost, "are no better than one that passes"),
            (self.presumed_to_miss, "are smaller than one of their kind that misses"),
        ];
        let reasons: Vec<_> = reasons
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, why)| format!("{} {why}", count(*n)))
            .collect();
        let reasons =
            if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) };
        let [fleets, simulated, stopped, pruned] =
            [self.fleets, self.simulated, self.stopped_early, self.pruned].map(count);
        format!(
            "Candidate fleets: {fleets}. Simulated: {simulated}, of which {stopped} were stopped early. Pruned: {pruned}{reasons}."
        )
    }
}

fn spread(evidence: &Evidence) -> Option<String> {
    let (first, all) = (evidence.spread.first()?, evidence.spread.len());
    let held =
        evidence.spread.iter().filter(|sample| sample.checks.iter().all(|check| check.met)).count();
    let share = if held == all { format!("all {all}") } else { format!("{held} of {all}") };
    if !first.is_seed {
        return Some(format!(
            "Spread: the targets hold over the whole run, and in {share} windows of it taken alone."
        ));
    }
    let needs = evidence
        .what_if
        .iter()
        .filter(|case| evidence.spread.iter().any(|seed| seed.name == case.case));
    let worst = needs.filter_map(|case| case.fleet.as_ref()).max_by_key(|fleet| fleet.gpus);
    let worst = worst.map(|fleet| format!(" The worst needs {}.", fleet.hardware()));
    Some(format!("Spread: the targets hold under {share} seeds.{}", worst.unwrap_or_default()))
}

fn model_error(error: &ModelError) -> String {
    let outcome = match (&error.fleet, error.max_request_rate) {
        (_, Some(rate)) => format!("it sustains {} requests a second", floored(rate)),
        _ if error.survives => "it still meets the targets".to_owned(),
        (Some(fleet), _) => format!("it misses. The fleet that does not is {}", fleet.describe()),
        (None, _) => "it misses, and more replicas do not help".to_owned(),
    };
    let [prefill, decode] =
        [error.slowdown.prefill, error.slowdown.decode].map(|share| whole_percent(share + 0.005));
    let slower = match prefill == decode {
        true => format!("steps take {decode} longer than predicted"),
        false => format!("prompts take {prefill} longer than predicted and decoding {decode}"),
    };
    let source = if error.measured { "the measured error" } else { "--model-error" };
    format!("Model error: if {slower} ({source}), {outcome}.")
}

pub(super) fn binding(evidence: &Evidence) -> String {
    let Binding { resource, target, evidence: shown } = &evidence.binds;
    let gives = match evidence.max_rate {
        Some(most) if most.saturated => format!(
            "At {} requests a second the fleet is at its full throughput",
            floored(most.request_rate)
        ),
        Some(most) if target == QUEUE => {
            format!("Past {} requests a second the queue keeps growing", floored(most.request_rate))
        }
        Some(most) => {
            format!("Past {} requests a second, {target} gives way", floored(most.request_rate))
        }
        None => format!("{target} is the first to give way"),
    };
    format!("{}. {gives}: {shown}.", capitalised(resource))
}

/// A rate to three digits, never rounded up.
pub(super) fn floored(rate: f64) -> String {
    let unit = 10f64.powf(rate.log10().floor().min(2.0) - 2.0);
    number((rate / unit + 1e-6).floor() * unit)
}

/// A share as a whole percentage, never rounded up.
pub(super) fn whole_percent(share: f64) -> String {
    format!("{}%", fixed((share * 100.0 + 1e-9).floor(), 0))
}

pub(super) fn capitalised(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
}
