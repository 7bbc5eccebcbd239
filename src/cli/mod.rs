//! The command line: a thin layer over the library.

mod calibrate;
mod check;
mod compare;
mod completions;
mod inspect;
mod measure;
mod output;
mod pasted;
mod plan;
mod policies;
mod progress;
mod replay;
mod sweep;
mod validate;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use dryserve_policies::Registry;
use dryserve_reports::text::printable;

use crate::Error;
use dryserve_studies::scenario::file;

/// A dry run for LLM serving: simulate schedulers, check them, and plan capacity
#[derive(Debug, Parser)]
#[command(
    name = "dryserve",
    version,
    args_override_self = true,
    max_term_width = 110
)]
#[command(after_help = "Start with `dryserve compare`, which runs a demo.\n\
    Exit status: 0 for an answer, 1 for a violation or a missed target, 2 for bad input.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Simulate one policy on a workload
    Run(Box<compare::Args>),
    /// Simulate several policies on the same requests, side by side
    #[command(after_help = compare::EXAMPLES)]
    Compare(Box<compare::Args>),
    /// Vary any settings over a grid, with repeats and confidence intervals
    #[command(after_help = sweep::EXAMPLES)]
    Sweep(Box<sweep::Args>),
    /// Find the cheapest fleet that meets the targets, or the highest rate that a fleet sustains
    #[command(after_help = plan::EXAMPLES)]
    Plan(Box<plan::Args>),
    /// Property-test a policy's batches, or audit a real engine's recorded steps
    #[command(after_help = check::EXAMPLES)]
    Check(Box<check::Args>),
    /// Run a recorded case, and print each step as a JSON line
    Replay(Box<replay::Args>),
    /// Describe a trace, an engine's log, metrics scrapes or a benchmark's result
    #[command(after_help = inspect::EXAMPLES)]
    Inspect(Box<inspect::Args>),
    /// Simulate measured runs of real servers, and report the errors
    Validate(Box<validate::Args>),
    /// Time this machine's GPU for a profile, or fit one to kernel timings or benchmark results
    #[command(after_help = calibrate::EXAMPLES)]
    Calibrate(Box<calibrate::Args>),
    /// List the policies, with their options and defaults
    Policies(Box<policies::Args>),
    /// Print the script that completes commands and flags in a shell
    #[command(after_help = completions::EXAMPLES)]
    Completions(completions::Args),
}

/// How a command that had good input ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Answer {
    Yes,
    /// It found a violation, or a target that nothing meets.
    No,
}

impl From<bool> for Answer {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
}

/// Runs the command in this process's arguments, with the policies in `registry`.
///
/// A crate with its own policy gets the whole command line from a `main` that calls this.
pub fn main(registry: Registry) -> ExitCode {
    ExitCode::from(run(std::env::args_os().skip(1), &registry))
}

/// Runs the command in `args`, which leave out the program's name, and returns its exit status.
pub fn run(args: impl IntoIterator<Item: Into<OsString>>, registry: &Registry) -> u8 {
    let mut args: Vec<_> = args
        .into_iter()
        .map(|arg| file::respell(arg.into()))
        .collect();
    match pasted::sift(&mut args) {
        Ok(dropped) if dropped.is_empty() => {}
        Ok(dropped) => output::say(&format!(
            "note: these change nothing that is simulated: {}",
            dropped.join(", ")
        )),
        Err(advice) => return report(&Error::Input(advice), None),
    }
    if args.is_empty() {
        args.push("compare".into());
    }
    let (command, scenario_file) = match parse(args) {
        Ok(parsed) => parsed,
        Err(Usage::Flags(error)) => return error.print().map_or(2, |()| error.exit_code() as u8),
        Err(Usage::File(error)) => return report(&error, None),
    };
    let answer = match command {
        Command::Run(args) => compare::run(&args, registry),
        Command::Compare(args) => compare::compare(&args, registry),
        Command::Sweep(args) => sweep::sweep(&args, registry),
        Command::Plan(args) => plan::plan(&args, registry),
        Command::Check(args) => check::check(&args, registry),
        Command::Replay(args) => replay::replay(&args, registry),
        Command::Inspect(args) => inspect::inspect(&args),
        Command::Validate(args) => validate::validate(&args),
        Command::Calibrate(args) => calibrate::calibrate(&args, registry),
        Command::Policies(args) => policies::list(&args, registry),
        Command::Completions(args) => completions::print(&args, Cli::command()),
    };
    answer.map_or_else(
        |error| report(&error, scenario_file),
        |answer| u8::from(answer == Answer::No),
    )
}

enum Usage {
    Flags(clap::Error),
    File(Error),
}

/// Parses the arguments, with those of any scenario file in front. Returns that file too.
fn parse(mut args: Vec<OsString>) -> Result<(Command, Option<PathBuf>), Usage> {
    let mut cli = Cli::command().no_binary_name(true).bin_name("dryserve");
    let mut matches = cli.try_get_matches_from_mut(&args).map_err(Usage::Flags)?;
    let mut scenario_file = None;
    if let Some((name, given)) = matches.subcommand()
        && let Ok(Some(path)) = given.try_get_one::<PathBuf>(output::SCENARIO_FILE)
        && let Some(command) = cli.find_subcommand(name)
    {
        let is_unset = |arg: &clap::Arg| {
            given.value_source(arg.get_id().as_str()) != Some(ValueSource::CommandLine)
        };
        let from_file = file::read(path, command, is_unset).map_err(Usage::File)?;
        scenario_file = Some(path.clone());
        args.splice(1..1, from_file.into_iter().map(OsString::from));
        matches = cli.try_get_matches_from_mut(&args).map_err(Usage::Flags)?;
    }
    Ok((
        Cli::from_arg_matches(&matches)
            .map_err(Usage::Flags)?
            .command,
        scenario_file,
    ))
}

/// Prints an error, with the line of the scenario file that has a wrong name. Returns the exit status.
fn report(error: &Error, scenario_file: Option<PathBuf>) -> u8 {
    let place = error
        .unknown_name()
        .zip(scenario_file)
        .and_then(|(name, path)| {
            let line = file::read_text(&path)
                .ok()?
                .lines()
                .position(|line| line.contains(name) && !line.starts_with('#'))?;
            Some(format!("{}, line {}: ", path.display(), line + 1))
        });
    let lines: Vec<_> = format!("{}{error}", place.unwrap_or_default())
        .lines()
        .map(printable)
        .collect();
    output::say(&format!("error: {}", lines.join("\n")));
    if matches!(error, Error::Violation { .. }) {
        1
    } else {
        2
    }
}
