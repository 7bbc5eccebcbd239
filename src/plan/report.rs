//! A plan in words: for a terminal, as a page, and as a Markdown summary.

use dryserve_reports::text::{count, fixed, number, optional, percent, printable, remarks};
use dryserve_reports::{OutFile, PAGE_FILE, Page, Table};

use super::candidate::{dollars, router_name};
use super::launch::command_line;
use super::{Candidate, Check, Evidence, ModelError, OutOfReach, Plan, Tally, plots};

const SUMMARY_FILE: &str = "summary.md";
/// The most fleets that pass which a table lists, beside the best of each GPU type.
const RUNNERS_UP: usize = 6;

impl Plan {
    /// The names that [`files`](Self::files) may use.
    pub fn file_names() -> Vec<String> {
        let plots = plots::NAMES.map(|name| format!("{name}.svg"));
        [PAGE_FILE, SUMMARY_FILE].map(String::from).into_iter().chain(plots).collect()
    }

    /// Its page, its plots and its Markdown summary.
    pub fn files(&self) -> Vec<OutFile> {
        let mut summary = self.opening();
        self.add_fleets(&mut summary);
        self.add_launch(&mut summary);
        self.page()
            .files()
            .into_iter()
            .chain([OutFile::new(SUMMARY_FILE, summary.markdown())])
            .collect()
    }

    /// The fleet that its report is about: the best, or else the one that meets the nearest targets.
    pub fn subject(&self) -> Option<&Candidate> {
        self.best
            .as_ref()
            .or(self.out_of_reach.as_ref().and_then(|reach| Some(&reach.nearest.as_ref()?.fleet)))
    }

    /// For a terminal.
    pub fn text(&self) -> String {
        let findings: String =
            self.findings().iter().map(|line| format!("  {}\n", printable(line))).collect();
        let fleets = Some(self.fleet_table())
            .filter(|table| !table.is_empty())
            .map(|table| table.text() + "\n");
        let run = self
            .subject()
            .map(|fleet| command_line("dryserve run", &fleet.run_args).replace("\\\n  ", ""));
        [
            format!("{}\n\n{}\n\n{findings}\n", printable(&self.title), printable(&self.answer)),
            fleets.unwrap_or_default(),
            format!("{}\n", self.search.sentence()),
            remarks("Note", self.notes.clone()),
            run.map(|run| format!("Reproduce: {}\n", printable(&run))).unwrap_or_default(),
        ]
        .concat()
    }

    /// The whole report.
    pub fn page(&self) -> Page {
        let mut page = self.opening();
        let subject = self.best.as_ref().zip(self.evidence.as_ref());
        if let Some((best, evidence)) = subject {
            let marked = best.max_request_rate.map(|rate| (rate, "highest rate"));
            let marked = marked.or(self.request_rate.map(|rate| (rate, "your load")));
            let curves = marked.map(|rate| plots::against_load(evidence, &best.scenario.slo, rate));
            let figures: Vec<_> = plots::frontier(self, best, evidence)
                .into_iter()
                .chain(curves.unwrap_or_default())
                .collect();
            if !figures.is_empty() {
                page.figures(figures);
            }
            page.section("How sure this is")
                .paragraph(SURENESS)
                .table(sureness_table(best, evidence));
            let kv = percent(evidence.diagnosis.peak_kv_use);
            page.section("What binds").paragraph(format!(
                "{} At the planned load the KV cache peaks at {kv} full.",
                binding(evidence)
            ));
            page.figures(plots::breakdowns(&evidence.diagnosis));
        }
        self.add_fleets(&mut page);
        if !self.ruled_out.is_empty() {
            let mut table = Table::new(["Ruled out", "Why"]).left_aligned();
            for layout in &self.ruled_out {
                let why = if layout.fits {
                    capitalised(&layout.reason)
                } else {
                    "The model does not fit".to_owned()
                };
                table.row([format!("{} at {}", layout.gpu, layout.parallelism), why]);
            }
            page.table(table);
        }
        if let Some((best, evidence)) = subject.filter(|(_, evidence)| !evidence.what_if.is_empty())
        {
            page.section("If things change").paragraph(
                "The same kind of fleet, with the fewest replicas that still meet the targets.",
            );
            page.table(what_if_table(best, evidence));
        }
        self.add_launch(&mut page);
        page.section("How this was found").paragraph(self.search.sentence());
        if !self.notes.is_empty() {
            page.list(self.notes.clone());
        }
        page
    }

    /// The best fleet of each GPU type.
    pub(super) fn leaders(&self) -> impl Iterator<Item = &Candidate> {
        let is_first = |&(index, fleet): &(usize, &Candidate)| {
            self.candidates[..index].iter().all(|other| other.gpu != fleet.gpu)
        };
        self.candidates.iter().enumerate().filter(is_first).map(|(_, fleet)| fleet)
    }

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
    fn headroom(&self) -> Option<f64> {
        let most = self
            .evidence
            .as_ref()?
            .max_rate
            .filter(|_| self.best.as_ref().is_some_and(|best| best.max_request_rate.is_none()));
        Some(most?.factor - 1.0)
    }

    /// The title, the answer and the few facts that whoever signs for it needs.
    fn opening(&self) -> Page {
        let mut page = Page::new(&self.title);
        page.lead(&self.answer);
        if let Some(best) = &self.best {
            let most = self.evidence.as_ref().and_then(|evidence| evidence.max_rate);
            let tiles = [
                ("Fleet", Some(best.hardware())),
                ("Per hour", best.usd_per_hour.map(dollars)),
                ("Per million output tokens", best.usd_per_million_output_tokens.map(dollars)),
                ("Headroom", self.headroom().map(whole_percent)),
                ("Sustains", most.map(|most| format!("{} req/s", floored(most.request_rate)))),
            ];
            page.tiles(
                tiles.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))),
            );
        }
        page.list(self.findings());
        page
    }

    /// A line each on the layout, the targets, the doubts and the limit.
    fn findings(&self) -> Vec<String> {
        let Some((best, evidence)) = self.best.as_ref().zip(self.evidence.as_ref()) else {
            let asked = format!("Targets: {}.", self.targets.join("; "));
            return [asked]
                .into_iter()
                .chain(self.out_of_reach.iter().flat_map(|reach| self.ways_out(reach)))
                .collect();
        };
        let results = best.checks.iter().filter(|check| !check.is_queue());
        let results: Vec<_> = results
            .map(|check| format!("{} is {} ({})", check.name, check.result, check.target))
            .collect();
        let rate = best
            .max_request_rate
            .or(self.request_rate)
            .map(|rate| format!(" at {} requests a second", floored(rate)));
        let lost = best.number("rejected").unwrap_or(0.0) + best.number("aborted").unwrap_or(0.0);
        let lines = [
            Some(format!("Layout: {}.", best.layout)),
            (!results.is_empty())
                .then(|| format!("Targets{}: {}.", rate.unwrap_or_default(), results.join("; "))),
            (lost > 0.0).then(|| {
                format!(
                    "Not served: {} requests are rejected or time out, which the targets allow.",
                    count(lost as u64)
                )
            }),
            spread(evidence),
            evidence.model_error.as_ref().map(model_error),
            Some(format!("Limit: {}.", evidence.binds.resource)),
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

    fn add_fleets(&self, page: &mut Page) {
        let table = self.fleet_table();
        if !table.is_empty() || !self.ruled_out.is_empty() {
            page.section(if self.best.is_some() { "The runners-up" } else { "What came closest" });
        }
        if !table.is_empty() {
            page.table(table);
        }
    }

    fn fleet_table(&self) -> Table {
        let mut table = Table::new(["Fleet", "Layout", "Outcome"]).left_aligned();
        let is_shown = |&(index, fleet): &(usize, &Candidate)| {
            index <= RUNNERS_UP || self.leaders().any(|leader| leader == fleet)
        };
        let passing = self.candidates.iter().enumerate().filter(is_shown).map(|(_, fleet)| fleet);
        for fleet in passing.chain(&self.near_misses) {
            let price =
                fleet.usd_per_hour.map(|usd| format!(", {}/h", dollars(usd))).unwrap_or_default();
            table.row([fleet.hardware() + &price, fleet.layout.clone(), self.outcome(fleet)]);
            if self.best.as_ref() == Some(fleet) {
                table.highlight(2);
            }
        }
        table
    }

    /// Why a fleet won or lost.
    fn outcome(&self, fleet: &Candidate) -> String {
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
                format!("Needs {} more", super::candidate::plural(fleet.gpus - best.gpus, "GPU"))
            }
            _ if fleet.strain() >= best.strain() => {
                format!("Ties, with less to spare: {}", fleet.tightest())
            }
            _ => "Ties, but needs more tuning".to_owned(),
        }
    }

    fn add_launch(&self, page: &mut Page) {
        let Some(fleet) = self.subject() else { return };
        if let Some(evidence) = &self.evidence {
            page.section("Launch");
            let router = router_name(fleet.scenario.router.unwrap_or_default());
            match (&evidence.launch, fleet.replicas) {
                (None, _) => page.paragraph(format!(
                    "No engine that dryserve knows has the policy {}, so there is no command.",
                    fleet.policy
                )),
                (Some(command), _) if fleet.prefill_replicas.is_some() => page.paragraph(format!("Put a proxy for disaggregated serving in front of these, with a {router} router.")).code(command),
(Some(command), 1) => page.code(command),
                (Some(command), replicas) => page
                    .paragraph(format!("Start {replicas} of these, behind a {router} router."))
                    .code(command),
            };
        }
        page.section("Reproduce").paragraph("This run gives the figures above. The scenario.toml beside this file holds the same settings.");
        page.code(command_line("dryserve run", &fleet.run_args));
    }
}

const SURENESS: &str = "These are simulated results, not measurements. Each row runs the same fleet under other conditions.";

impl Tally {
    fn sentence(&self) -> String {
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
            if reasons.is_empty() { String::new() } else { format!(": {}", reasons.join(", ")) };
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
    format!(
        "Model error: if every step takes {} longer, {}, {outcome}.",
        whole_percent(error.share + 0.005),
        error.source
    )
}

fn binding(evidence: &Evidence) -> String {
    let super::Binding { resource, target, evidence: shown } = &evidence.binds;
    let gives = match evidence.max_rate {
        Some(most) if most.saturated => format!(
            "At {} requests a second the fleet is at its full throughput",
            floored(most.request_rate)
        ),
        Some(most) if target == super::targets::QUEUE => {
            format!("Past {} requests a second the queue keeps growing", floored(most.request_rate))
        }
        Some(most) => {
            format!("Past {} requests a second, {target} gives way", floored(most.request_rate))
        }
        None => format!("{target} is the first to give way"),
    };
    format!("{}. {gives}: {shown}.", capitalised(resource))
}

/// Each target, and the result under each seed or window and with slower steps.
fn sureness_table(best: &Candidate, evidence: &Evidence) -> Table {
    let mut table =
        Table::new([""].into_iter().chain(best.checks.iter().map(|check| &*check.name)));
    table.row(["Target"].into_iter().chain(best.checks.iter().map(|check| &*check.target)));
    let slower = evidence.model_error.iter().map(|error| {
        (format!("Steps {} slower", whole_percent(error.share + 0.005)), &error.checks)
    });
    let whole = evidence
        .spread
        .first()
        .is_none_or(|first| !first.is_seed)
        .then(|| ("Whole run".to_owned(), &best.checks));
    let samples = evidence.spread.iter().map(|sample| (sample.name.clone(), &sample.checks));
    for (name, checks) in whole.into_iter().chain(samples).chain(slower) {
        let cell = |wanted: &Check| {
            let check = checks
                .iter()
                .find(|check| (&check.name, &check.target) == (&wanted.name, &wanted.target));
            optional(check, |check| {
                format!("{}{}", if check.met { "" } else { "✗ " }, check.result)
            })
        };
        table.row([name].into_iter().chain(best.checks.iter().map(cell)));
    }
    table
}

fn what_if_table(best: &Candidate, evidence: &Evidence) -> Table {
    let cost = best.usd_per_hour.map(|_| "Per hour");
    let mut table = Table::new(["", "Replicas", "GPUs"].into_iter().chain(cost));
    let cases = evidence.what_if.iter().map(|case| (&*case.case, case.fleet.as_ref()));
    for (name, fleet) in [("As planned", Some(best))].into_iter().chain(cases) {
        let cells = fleet.map(|fleet| {
            [
                fleet.prefill_replicas.map(|prefill| format!("{prefill} + ")).unwrap_or_default()
                    + &count(fleet.replicas.into()),
                count(fleet.gpus.into()),
                optional(fleet.usd_per_hour, dollars),
            ]
        });
        table.row([name.to_owned()].into_iter().chain(cells.unwrap_or([
            "none will do".to_owned(),
            String::new(),
            String::new(),
        ])));
    }
    table
}

/// A rate to three digits, never rounded up.
fn floored(rate: f64) -> String {
    let unit = 10f64.powf(rate.log10().floor().min(2.0) - 2.0);
    number((rate / unit + 1e-6).floor() * unit)
}

/// A share as a whole percentage, never rounded up.
fn whole_percent(share: f64) -> String {
    format!("{}%", fixed((share * 100.0 + 1e-9).floor(), 0))
}

fn capitalised(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
}
