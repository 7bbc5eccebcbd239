//! The sentences of a plan's report.

use dryserve_reports::text::{count, fixed, number, percent};

use super::candidate::dollars;
use super::layout::plural;
use super::{Binding, Candidate, Evidence, ModelError, OutOfReach, Plan, Tally};
use crate::Slowdown;
use crate::verdict::{all_met, faults};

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
        let hardware = format!("{} ({})", best.hardware(), best.layout);
        let price = price.unwrap_or_default();
        if let Some(rate) = best.max_request_rate {
            let within = if self.targets.is_empty() {
                ""
            } else {
                " within the targets"
            };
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
        let most = self.evidence.as_ref()?.max_rate.filter(|_| {
            self.best
                .as_ref()
                .is_some_and(|best| best.max_request_rate.is_none())
        });
        Some(most?.factor - 1.0)
    }

    /// The answer with no margin, and what is wrong with it.
    pub(super) fn bare_sentence(&self) -> Option<String> {
        let bare = self.bare_minimum.as_ref()?;
        let but = bare
            .shortfall
            .as_ref()
            .map(|shortfall| format!(" But {shortfall}."));
        let but = but.unwrap_or_default();
        Some(match bare.max_request_rate {
            Some(rate) => {
                format!(
                    "With no margin it reaches {} requests a second.{but}",
                    floored(rate)
                )
            }
            None if self.best.as_ref() == Some(bare) => {
                "The bare minimum, with no margin, is the same fleet.".to_owned()
            }
            None => format!(
                "The bare minimum, with no margin, is {}.{but}",
                bare.describe()
            ),
        })
    }

    /// A line each on the load, the targets, the margins and the limit.
    pub(super) fn findings(&self) -> Vec<String> {
        let Some((best, evidence)) = self.best.as_ref().zip(self.evidence.as_ref()) else {
            let mut lines = vec![format!("Load: {}.", self.load)];
            if !self.targets.is_empty() {
                lines.push(format!("Targets: {}.", self.targets.join("; ")));
            }
            lines.extend(
                self.out_of_reach
                    .iter()
                    .flat_map(|reach| self.ways_out(reach)),
            );
            return lines;
        };
        let rate = self
            .request_rate
            .filter(|_| best.max_request_rate.is_none());
        let rate = rate
            .map(|rate| format!(", at {} a second", number(rate)))
            .unwrap_or_default();
        let mut lines = vec![format!("Load: {}{rate}.", self.load)];
        let mut results = Vec::new();
        for check in best.checks.iter().filter(|check| check.latency().is_some()) {
            results.push(format!("{} ({})", check.clause(), check.target));
        }
        if !results.is_empty() {
            lines.push(format!(
                "Targets, in {}: {}.",
                self.windows,
                results.join("; ")
            ));
        }
        lines.push(model_error(&evidence.model_error));
        lines.extend(spread(evidence));
        lines.push(format!("What binds: {}.", evidence.binds.resource));
        lines
    }

    fn ways_out(&self, reach: &OutOfReach) -> Vec<String> {
        let nearest = reach.nearest.as_ref().map(|nearest| {
            format!(
                "The nearest that can be met: {}, by {}.",
                nearest.targets.join("; "),
                nearest.fleet.describe()
            )
        });
        let slower = reach
            .max_rate
            .zip(self.near_misses.first())
            .map(|(most, fleet)| {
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
        if fleet.shortfall.is_some() {
            return "Meets the targets, but with no margin".to_owned();
        }
        let Some(best) = self.best.as_ref().filter(|_| fleet.meets_targets) else {
            return format!("Misses: {}", faults(&fleet.checks));
        };
        let extra = fleet
            .usd_per_hour
            .zip(best.usd_per_hour)
            .map(|(ours, least)| ours / least - 1.0);
        match (fleet.max_request_rate, extra) {
            (Some(rate), _) => format!("Sustains {} requests a second", floored(rate)),
            _ if fleet == best => "Chosen".to_owned(),
            (_, Some(extra @ 1e-9..)) => format!(
                "Costs {} more",
                if extra < 0.01 {
                    percent(extra)
                } else {
                    format!("{}%", fixed(extra * 100.0, 0))
                }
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
            (
                self.presumed_to_miss,
                "are smaller than one of their kind that misses",
            ),
        ];
        let reasons: Vec<_> = reasons
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, why)| format!("{} {why}", count(*n)))
            .collect();
        let reasons = if reasons.is_empty() {
            String::new()
        } else {
            format!(" ({})", reasons.join("; "))
        };
        let [fleets, simulated, stopped, pruned] =
            [self.fleets, self.simulated, self.stopped_early, self.pruned].map(count);
        format!(
            "Candidate fleets: {fleets}. Simulated: {simulated}, of which {stopped} were stopped early. Pruned: {pruned}{reasons}."
        )
    }
}

fn spread(evidence: &Evidence) -> Option<String> {
    let all = evidence.spread.len();
    if evidence.spread.first()?.is_seed {
        return Some(format!(
            "Seeds: it holds on all {all} that the search did not use."
        ));
    }
    let held = evidence
        .spread
        .iter()
        .filter(|sample| all_met(&sample.checks))
        .count();
    let advice = if held < all {
        " Give a shorter --slo-window to plan for those."
    } else {
        ""
    };
    Some(format!(
        "Shorter windows: it holds in {held} of {all} equal parts of the run.{advice}"
    ))
}

fn model_error(error: &ModelError) -> String {
    if error.slowdown == Slowdown::default() {
        return "Model error: there is no margin for it, since --model-error is 0.".to_owned();
    }
    let prefill = format!("{}%", fixed(error.slowdown.prefill * 100.0, 0));
    let decode = format!("{}%", fixed(error.slowdown.decode * 100.0, 0));
    let slower = match prefill == decode {
        true => format!("steps take {decode} longer than predicted"),
        false => format!("prefill takes {prefill} longer than predicted and decoding {decode}"),
    };
    let source = match (error.measured, error.measured_on_this_kind) {
        (true, true) => "the measured error",
        (true, false) => "the wider margin, since this kind of deployment has no measured error",
        (false, _) => "--model-error",
    };
    format!("Model error: it holds if {slower} ({source}).")
}

pub(super) fn binding(evidence: &Evidence) -> String {
    let Binding {
        resource,
        target,
        evidence: shown,
    } = &evidence.binds;
    let gives = match evidence
        .bare_max_rate
        .map(|most| floored(most.request_rate))
    {
        Some(rate) if target == "Queue" => {
            format!("With no margin, past {rate} requests a second the queue keeps growing")
        }
        Some(rate) => format!("With no margin, past {rate} requests a second {target} gives way"),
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
    chars
        .next()
        .into_iter()
        .flat_map(char::to_uppercase)
        .chain(chars)
        .collect()
}
