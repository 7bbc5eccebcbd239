//! `dryserve check`.

use dryserve_policies::Registry;
use dryserve_reports::OutFile;
use dryserve_settings::Flags;
use serde_json::json;

use super::Answer;
use super::output::Common;
use crate::Error;
use crate::check::Options;

pub const EXAMPLES: &str = "Examples:
  dryserve check --policy sglang --cases 100000
  dryserve check --policy sglang:schedule_policy=lpm --promise bounded-wait=1
  dryserve check --steps recorded.steps.jsonl --case recorded.case.json";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Flags<Options>,
    #[command(flatten)]
    common: Common,
}

pub fn check(args: &Args, registry: &Registry) -> Result<Answer, Error> {
    let report = args.common.with_jobs(|| args.options.run(registry))?;
    let (mut document, mut text) = (report.to_json(), report.to_string());
    let found = report
        .violation
        .as_ref()
        .and_then(|violation| Some((violation.invariant, violation.case.as_ref()?)));
    if let Some((invariant, case)) =
        found.filter(|_| args.common.writes_files() && args.options.case.is_none())
    {
        let (out, name) = (
            args.common.out_dir(&args.options.case),
            format!("{invariant}.case.json"),
        );
        out.commit(
            &[OutFile::new(&name, format!("{}\n", json!(case)))],
            Vec::new(),
        )?;
        text += &format!(
            "\nThe case is saved. To see all its steps: dryserve replay {}",
            out.path(&name).display()
        );
        document["violation"]["file"] = json!(out.path(&name).to_string_lossy());
    }
    args.common.print(|| document, || text)?;
    Ok(report.violation.is_none().into())
}
