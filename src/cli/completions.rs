//! `dryserve completions`.

use std::io::{self, Write};

use super::output::printed;
use crate::Error;

#[derive(Debug, clap::Args)]
pub struct CompletionsArgs {
    /// The shell
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl CompletionsArgs {
    /// Prints the script that completes `command`.
    pub fn print(&self, mut command: clap::Command) -> Result<(), Error> {
        // The generator panics on a closed pipe, so it writes to memory.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "dryserve", &mut script);
        printed(io::stdout().write_all(&script))
    }
}
