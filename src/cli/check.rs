//! `dryserve check`.

use std::path::PathBuf;

use dryserve_policies::{EngineOptions, PolicySpec, Registry};
use dryserve_reports::OutFile;
use serde_json::json;

use super::Answer;
use super::output::Common;
use crate::Error;
use crate::case::{Case, Replay};
use crate::check::{Audit, Promise, Report, Search};

pub const EXAMPLES: &str = "Examples:
  dryserve check --policy sglang --cases 100000
  dryserve check --policy sglang:schedule_policy=lpm --promise bounded-wait=1
  dryserve check --steps recorded.steps.jsonl --case recorded.case.json";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The policy to test. Options that it names, and scheduler flags, are fixed; the rest are
    /// drawn [default: vllm]
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]")]
    policy: Option<PolicySpec>,
    /// How many cases to draw [default: 10000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    cases: Option<u64>,
    /// The seed that they are drawn from [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Also hold it to never-preempts, first-come-first-served, decodes-never-stall or
    /// bounded-wait=N; may repeat
    #[arg(long, value_name = "PROMISE")]
    promise: Vec<Promise>,
    /// Audit these recorded steps instead: JSON lines as `replay` prints them, or in eSurge's shape
    #[arg(long, value_name = "FILE")]
    steps: Option<PathBuf>,
    /// The case that --steps were recorded from; without --steps, the one case to check
    #[arg(long, value_name = "FILE")]
    case: Option<PathBuf>,
    /// For --steps with no case: each KV group's sliding window, or 0 for full attention
    #[arg(long, value_name = "WINDOWS", value_delimiter = ',')]
    kv_groups: Vec<u32>,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    common: Common,
}

pub fn check(args: &Args, registry: &Registry) -> Result<Answer, Error> {
    let report = args.common.with_jobs(|| find(args, registry))?;
    let (mut document, mut text) = (report.to_json(), report.to_string());
    let found = report
        .violation
        .as_ref()
        .and_then(|violation| Some((violation.invariant, violation.case.as_ref()?)));
    if let Some((invariant, case)) =
        found.filter(|_| args.common.writes_files() && args.case.is_none())
    {
        let (out, name) = (args.common.out_dir(&args.case), format!("{invariant}.case.json"));
        out.commit(&[OutFile::new(&name, format!("{}\n", json!(case)))], Vec::new())?;
        text += &format!(
            "\nThe case is saved. To see all its steps: dryserve replay {}",
            out.path(&name).display()
        );
        document["violation"]["file"] = json!(out.path(&name).to_string_lossy());
    }
    args.common.print(|| document, || text)?;
    Ok(report.violation.is_none().into())
}

fn find(args: &Args, registry: &Registry) -> Result<Report, Error> {
    let case = args.case.as_deref().map(Case::read).transpose()?;
    let (flags, promises) = (args.engine.clone(), args.promise.clone());
    if (args.steps.is_some() || case.is_some()) && (args.cases.is_some() || args.seed.is_some()) {
        return Err(Error::Input(
            "--cases and --seed are for drawn cases; leave them out with --steps or --case"
                .to_owned(),
        ));
    }
    if !args.kv_groups.is_empty() && (args.steps.is_none() || case.is_some()) {
        return Err(Error::Input("--kv-groups is for --steps with no --case".to_owned()));
    }
    if let Some(steps) = args.steps.clone() {
        let kv_groups =
            args.kv_groups.iter().map(|&window| (window > 0).then_some(window)).collect();
        return Audit { steps, case, policy: args.policy.clone(), flags, kv_groups, promises }
            .run(registry);
    }
    let of_case = || case.as_ref().map_or(Ok(PolicySpec::new("vllm")), Replay::policy_of);
    let usual = Search::new(args.policy.clone().map_or_else(of_case, Ok)?);
    let search = Search {
        flags,
        promises,
        cases: args.cases.unwrap_or(usual.cases),
        seed: args.seed.unwrap_or(0),
        ..usual
    };
    case.as_ref().map_or_else(|| search.run(registry), |case| search.try_case(case, registry))
}
