//! `dryserve completions`.

use std::io::{self, Write};

use super::Answer;
use super::output::printed;
use crate::Error;

pub const EXAMPLES: &str = "Examples:
  source <(dryserve completions bash)
  dryserve completions fish > ~/.config/fish/completions/dryserve.fish";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn print(args: &Args, mut command: clap::Command) -> Result<Answer, Error> {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "dryserve", &mut script);
    printed(io::stdout().write_all(&script)).map(|()| Answer::Yes)
}
