//! A plan for a terminal, as a page, and as a Markdown summary.

use dryserve_reports::text::{count, optional, percent, printable, remarks};
use dryserve_reports::{OutFile, PAGE_FILE, Page, Table};

use super::candidate::dollars;
use super::layout::router_name;
use super::margins::worst_of;
use super::shell::command_line;
use super::words::{binding, capitalised, floored, whole_percent};
use super::{Candidate, Evidence, Plan, plots};
use crate::verdict::Check;

const SUMMARY_FILE: &str = "summary.md";
/// The most fleets that pass which a table lists, beside the best of each GPU type.
const RUNNERS_UP: usize = 6;
const SURENESS: &str = "These are simulated results, not measurements. Each row is the same fleet under other conditions, and ✗ marks a miss.";

impl Plan {
    /// The names that [`files`](Self::files) may use.
    pub fn file_names() -> Vec<String> {
        let plots = plots::NAMES.map(|name| format!("{name}.svg"));
        [PAGE_FILE, SUMMARY_FILE]
            .map(String::from)
            .into_iter()
            .chain(plots)
            .collect()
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
        self.best.as_ref().or(self
            .out_of_reach
            .as_ref()
            .and_then(|reach| Some(&reach.nearest.as_ref()?.fleet)))
    }

    /// For a terminal.
    pub fn text(&self) -> String {
        let findings: String = self
            .findings()
            .iter()
            .map(|line| format!("  {}\n", printable(line)))
            .collect();
        let fleets = Some(self.fleet_table(str::to_owned))
            .filter(|table| !table.is_empty())
            .map(|table| table.text() + "\n");
        let run = self
            .subject()
            .map(|fleet| command_line("dryserve run", &fleet.run_args).replace("\\\n  ", ""));
        [
            format!(
                "{}\n\n{}\n",
                printable(&self.title),
                printable(&self.answer)
            ),
            self.bare_sentence()
                .map(|bare| printable(&bare) + "\n")
                .unwrap_or_default(),
            format!("\n{findings}\n"),
            fleets.unwrap_or_default(),
            format!("{}\n", self.search.sentence()),
            remarks("Warning", self.warnings.clone()),
            remarks("Note", self.notes.clone()),
            run.map(|run| format!("Reproduce: {}\n", printable(&run)))
                .unwrap_or_default(),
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
            if evidence.after_loss.is_some() {
                page.paragraph("The replica is lost half way through and not replaced. Its requests start again elsewhere.");
            }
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
                "The same kind of fleet, with the fewest replicas that still meet the targets with every margin.",
            );
            page.table(what_if_table(best, evidence));
        }
        self.add_launch(&mut page);
        page.section("How this was found")
            .paragraph(self.search.sentence());
        if !self.notes.is_empty() {
            page.list(self.notes.clone());
        }
        page
    }

    /// The best fleet of each GPU type.
    pub(super) fn leaders(&self) -> impl Iterator<Item = &Candidate> {
        let is_first = |&(index, fleet): &(usize, &Candidate)| {
            self.candidates[..index]
                .iter()
                .all(|other| other.gpu != fleet.gpu)
        };
        self.candidates
            .iter()
            .enumerate()
            .filter(is_first)
            .map(|(_, fleet)| fleet)
    }

    /// The title, the answer and the few facts that whoever signs for it needs.
    fn opening(&self) -> Page {
        let mut page = Page::new(&self.title);
        page.lead(&self.answer);
        if let Some(bare) = self.bare_sentence() {
            page.paragraph(bare);
        }
        for warning in &self.warnings {
            page.warning(warning);
        }
        if let Some(best) = &self.best {
            let most = self
                .evidence
                .as_ref()
                .and_then(|evidence| evidence.max_rate);
            let tiles = [
                ("Fleet", Some(best.hardware())),
                ("Per hour", best.usd_per_hour.map(dollars)),
                (
                    "Per million output tokens",
                    best.usd_per_million_output_tokens.map(dollars),
                ),
                ("Headroom", self.headroom().map(whole_percent)),
                (
                    "Sustains",
                    most.map(|most| format!("{} req/s", floored(most.request_rate))),
                ),
            ];
            page.tiles(
                tiles
                    .into_iter()
                    .filter_map(|(name, value)| Some((name.to_owned(), value?))),
            );
        }
        page.list(self.findings());
        page
    }

    fn add_fleets(&self, page: &mut Page) {
        let table = self.fleet_table(unbroken);
        if !table.is_empty() || !self.ruled_out.is_empty() {
            page.section(if self.best.is_some() {
                "The runners-up"
            } else {
                "What came closest"
            });
        }
        if !table.is_empty() {
            page.table(table);
        }
    }

    /// The fleets that pass and those that nearly do. `name` writes their hardware.
    fn fleet_table(&self, name: fn(&str) -> String) -> Table {
        let mut table = Table::new(["Fleet", "Outcome", "Layout"]).left_aligned();
        let is_shown = |&(index, fleet): &(usize, &Candidate)| {
            index <= RUNNERS_UP && fleet.gpus <= 2 * self.candidates[0].gpus
                || self.leaders().any(|leader| leader == fleet)
        };
        let passing = self
            .candidates
            .iter()
            .enumerate()
            .filter(is_shown)
            .map(|(_, fleet)| fleet);
        let bare = self.bare_minimum.iter().filter(|bare| {
            let mut listed = self.candidates.iter().chain(&self.near_misses);
            bare.max_request_rate.is_none() && listed.all(|fleet| fleet.run_args != bare.run_args)
        });
        for fleet in passing.chain(bare).chain(&self.near_misses) {
            let price = fleet
                .usd_per_hour
                .map(|usd| format!(", {}/h", dollars(usd)))
                .unwrap_or_default();
            table.row([
                name(&fleet.hardware()) + &price,
                self.outcome(fleet),
                fleet.layout.clone(),
            ]);
            if self.best.as_ref() == Some(fleet) {
                table.highlight(1);
            }
        }
        table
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

/// Each target, and the result under each seed or window and with slower steps.
fn sureness_table(best: &Candidate, evidence: &Evidence) -> Table {
    let mut table = Table::new(
        [""].into_iter()
            .chain(best.checks.iter().map(|check| &*check.name)),
    );
    let limit = |check: &Check| {
        check
            .target
            .replace("at most", "≤")
            .replace("at least", "≥")
    };
    table.row(
        ["Target".to_owned()]
            .into_iter()
            .chain(best.checks.iter().map(limit)),
    );
    let mut rows = vec![("As predicted".to_owned(), best.checks.clone())];
    let samples = evidence.spread.iter();
    if evidence.spread.iter().any(|sample| sample.is_seed) {
        let name = format!("Worst of {} other seeds", evidence.spread.len());
        rows.push((name, worst_of(samples.map(|sample| sample.checks.clone()))));
    } else {
        rows.extend(samples.map(|sample| (sample.name.clone(), sample.checks.clone())));
    }
    rows.push((
        "Model error".to_owned(),
        evidence.model_error.checks.clone(),
    ));
    rows.extend(
        evidence
            .after_loss
            .clone()
            .map(|checks| ("Lost replica".to_owned(), checks)),
    );
    for (name, checks) in rows {
        let cell = |wanted: &Check| {
            let check = checks.iter().find(|check| check.has_same_target(wanted));
            optional(check, |check| {
                format!("{}{}", if check.met { "" } else { "✗ " }, check.result)
            })
        };
        table.row(
            [unbroken(&name)]
                .into_iter()
                .chain(best.checks.iter().map(cell)),
        );
    }
    table
}

fn what_if_table(best: &Candidate, evidence: &Evidence) -> Table {
    let cost = best.usd_per_hour.map(|_| "Per hour");
    let mut table = Table::new(["", "Replicas", "GPUs"].into_iter().chain(cost));
    let cases = evidence
        .what_if
        .iter()
        .map(|case| (&*case.case, case.fleet.as_ref()));
    for (name, fleet) in [("As planned", Some(best))].into_iter().chain(cases) {
        let cells = fleet.map(|fleet| {
            [
                fleet
                    .prefill_replicas
                    .map(|prefill| format!("{prefill} + "))
                    .unwrap_or_default()
                    + &count(fleet.replicas.into()),
                count(fleet.gpus.into()),
                optional(fleet.usd_per_hour, dollars),
            ]
        });
        table.row([unbroken(name)].into_iter().chain(cells.unwrap_or([
            "none will do".to_owned(),
            String::new(),
            String::new(),
        ])));
    }
    table
}

/// `text` with spaces at which a narrow table does not wrap.
fn unbroken(text: &str) -> String {
    text.replace(' ', "\u{a0}")
}
