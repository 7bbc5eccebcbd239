//! `dryserve run` and `dryserve compare`.

use dryserve_formats::read::Accuracy;
use dryserve_formats::write::Finished;
use dryserve_policies::Registry;
use dryserve_reports::{
    Draft, OutDir, OutError, OutFile, PAGE_FILE, Timeline, report_file_names, report_files,
    text_table, write_requests_csv,
};
use dryserve_settings::Flags;
use dryserve_sim::Observer;
use serde_json::{Value, json};

use super::Answer;
use super::inspect::Against;
use super::output::{Common, JSON_FILE};
use super::progress::{Progress, WithProgress};
use crate::emit::{EmitKind, EmitSpec};
use crate::jobs::Local;
use crate::sweep::Noise;
use crate::{Comparison, Error, Fleet, Load, Run, Scenario};
use dryserve_studies::in_parallel;

pub const EXAMPLES: &str = "Examples:
  dryserve compare --trace trace.csv --policy vllm --policy trtllm --policy sglang
  dryserve compare --request-rate 20 --policy vllm --policy vllm:max_num_batched_tokens=1024";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    scenario: Flags<Scenario>,
    #[command(flatten)]
    common: Common,
    /// Write an extra stream, into --out unless a file is named; may repeat. Kinds:
    /// scheduler-output, scheduler-output-tokens, trtllm-log, prometheus, bench-json, perfetto, breakdown
    #[arg(long, value_name = "KIND[=FILE]")]
    emit: Vec<EmitSpec>,
    /// Hold every batch to the invariants, and fail at the first that breaks one
    #[arg(long)]
    check: bool,
    /// For compare: over how many seeds, or windows of a trace, differences are told from noise
    /// [default: 5, or 3 for over 20,000 requests]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeats: Option<u32>,
    #[command(flatten)]
    against: Against,
}

pub fn run(args: &Args, registry: &Registry) -> Result<Answer, Error> {
    execute(
        args,
        registry,
        &Comparison::single(&args.scenario, registry)?,
        |runs| json!(runs[0].to_json()),
    )
}

pub fn compare(args: &Args, registry: &Registry) -> Result<Answer, Error> {
    let document =
        |runs: &[Run]| json!({"runs": runs.iter().map(Run::to_json).collect::<Vec<_>>()});
    execute(
        args,
        registry,
        &Comparison::new(&args.scenario, registry)?,
        document,
    )
}

/// One run, and the files that it writes as it goes.
struct Job<'a> {
    fleet: &'a Fleet,
    streams: Vec<(EmitKind, Draft)>,
    requests_csv: Option<Draft>,
}

fn execute(
    args: &Args,
    registry: &Registry,
    comparison: &Comparison,
    document: impl Fn(&[Run]) -> Value,
) -> Result<Answer, Error> {
    let (common, load) = (&args.common, &comparison.load);
    let measured = args.against.read()?;
    let mut out = common.out_dir(args.scenario.inputs().iter().chain(&args.against.against));
    if common.writes_files() {
        out.check(
            report_file_names(comparison.fleets.len())
                .into_iter()
                .chain([JSON_FILE.to_owned()]),
        )?;
    }
    let jobs = (0..comparison.fleets.len())
        .map(|index| Job::new(args, comparison, index, &mut out))
        .collect::<Result<Vec<_>, _>>()?;
    let progress = Progress::new(
        (jobs.len() * load.workload.requests.len()) as u64,
        "requests",
    );
    let done =
        common.with_jobs(|| in_parallel(jobs, |job| job.run(load, args.check, &progress)))?;
    drop(progress);
    let (runs, drafts): (Vec<_>, Vec<_>) = done.into_iter().unzip();
    let (views, mut document) = (
        runs.iter().map(Run::view).collect::<Vec<_>>(),
        document(&runs),
    );
    let against = Accuracy::new(measured, &views);
    if !against.is_empty() {
        document["against"] = json!(against);
    }
    let executor = WithProgress(Local::new(registry));
    let noise = common.with_jobs(|| Noise::measure(comparison, &runs, args.repeats, &executor))?;
    if let Some(noise) = &noise {
        document["noise"] = json!(noise);
    }
    let mut files = Vec::new();
    if common.writes_files() {
        let mut page = comparison.page(&views);
        noise.iter().for_each(|noise| noise.add_to(&mut page));
        files = report_files(against.add_to(&mut page), &views);
        files.push(OutFile::new(JSON_FILE, format!("{document:#}\n")));
        files.push(super::output::resolved_file(
            comparison.scenario.resolved().to_toml(),
        ));
    }
    out.commit(&files, drafts.into_iter().flatten().collect())?;
    common.print(
        || &document,
        || {
            format!(
                "{}\n\n{}\nReport: {}",
                comparison.title(),
                text_table(&views)
                    + &noise.as_ref().map(Noise::text).unwrap_or_default()
                    + &against.text(),
                out.path(PAGE_FILE).display()
            )
        },
    )?;
    Ok(runs.iter().any(Run::meets_targets).into())
}

impl<'a> Job<'a> {
    fn new(
        args: &Args,
        comparison: &'a Comparison,
        index: usize,
        out: &mut OutDir,
    ) -> Result<Self, Error> {
        let (fleet, several) = (&comparison.fleets[index], comparison.fleets.len() > 1);
        let name = |file: &str| match several {
            true => format!("{}-{}-{file}", index + 1, fleet.policy.name.to_lowercase()),
            false => file.to_owned(),
        };
        let mut streams = Vec::new();
        for EmitSpec { kind, file } in &args.emit {
            let draft = match file {
                Some(_) if several => {
                    return Err(Error::Input(
                        "each policy emits its own file; leave out `=FILE`, and use --out"
                            .to_owned(),
                    ));
                }
                Some(path) if path.as_os_str() == "-" => {
                    return Err(Error::Input(
                        "--emit writes to a file; name one, or /dev/stderr".to_owned(),
                    ));
                }
                Some(path) => out.stream_to(path)?,
                None if args.common.writes_files() => out.stream(&name(kind.file_name()))?,
                None => {
                    return Err(Error::Input(
                        "with --json, --emit needs `KIND=FILE` or --out".to_owned(),
                    ));
                }
            };
            streams.push((*kind, draft));
        }
        let requests_csv = args
            .common
            .writes_files()
            .then(|| out.stream(&name("requests.csv")))
            .transpose()?;
        Ok(Self {
            fleet,
            streams,
            requests_csv,
        })
    }

    fn run(
        mut self,
        load: &Load,
        checked: bool,
        progress: &Progress,
    ) -> Result<(Run, Vec<Draft>), Error> {
        let paths: Vec<_> = self
            .streams
            .iter()
            .map(|(_, draft)| draft.path().to_owned())
            .collect();
        let mut emitters: Vec<_> = self
            .streams
            .iter_mut()
            .map(|(kind, draft)| kind.emitter(draft, self.fleet, load))
            .collect();
        let (mut timeline, mut finishes) = (Timeline::default(), progress.of_run());
        let mut observers: Vec<&mut dyn Observer> = vec![&mut finishes];
        observers.extend(
            self.requests_csv
                .is_some()
                .then_some(&mut timeline as &mut dyn Observer),
        );
        observers.extend(
            emitters
                .iter_mut()
                .map(|emitter| &mut **emitter as &mut dyn Observer),
        );
        let run = if checked {
            Run::checked(self.fleet, load, &mut observers)
        } else {
            Run::new(self.fleet, load, &mut observers)
        }?;
        let run = Run { timeline, ..run };
        let finished = Finished {
            workload: &load.workload,
            result: &run.result,
            summary: &run.summary,
        };
        for (emitter, path) in emitters.into_iter().zip(paths) {
            emitter
                .finish(finished)
                .map_err(|error| OutError::Io(path, error))?;
        }
        if let Some(draft) = &mut self.requests_csv {
            write_requests_csv(&mut *draft, &load.workload, &run.result)
                .map_err(|error| OutError::Io(draft.path().to_owned(), error))?;
        }
        Ok((
            run,
            self.streams
                .into_iter()
                .map(|(_, draft)| draft)
                .chain(self.requests_csv)
                .collect(),
        ))
    }
}
