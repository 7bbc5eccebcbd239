//! The flags of a scenario, as `plan` takes them.

use clap::{ArgAction, ArgMatches, Command, FromArgMatches};

use crate::Scenario;

/// A scenario in which `--gpu` may repeat.
#[derive(Debug)]
pub struct Choices {
    /// All its other flags.
    pub scenario: Scenario,
    /// The GPU types, for [`Options::gpus`](super::Options::gpus).
    pub gpus: Vec<String>,
}

impl clap::Args for Choices {
    fn augment_args(command: Command) -> Command {
        let gpu = "A GPU type to try, built in or a profile file; may repeat [default: those with a --price, or h100]";
        let policy =
            "A policy to try, with its options; may repeat [default: vllm, trtllm and sglang]";
        Scenario::augment_args(command)
            .mut_arg("gpu", |arg| {
                arg.action(ArgAction::Append).value_delimiter(',').help(gpu)
            })
            .mut_arg("policy", |arg| arg.help(policy))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Choices {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let gpus = matches
            .get_many("gpu")
            .into_iter()
            .flatten()
            .cloned()
            .collect();
        Ok(Self {
            scenario: Scenario::from_arg_matches(matches)?,
            gpus,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|choices| *self = choices)
    }
}
