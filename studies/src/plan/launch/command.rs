//! A server's command line, as it is put together.

use dryserve_policies::CommandSyntax;

use crate::plan::shell::command_line;

/// Flags are named as in the engine's oldest modelled release, and written as in the simulated one.
pub(super) struct ServerCommand {
    syntax: CommandSyntax,
    args: Vec<String>,
}

impl ServerCommand {
    pub fn new(syntax: CommandSyntax) -> Self {
        Self {
            syntax,
            args: Vec::new(),
        }
    }

    pub fn positional(&mut self, value: String) {
        self.args.push(value);
    }

    pub fn flag(&mut self, flag: &str, value: impl ToString) {
        for spelling in self.spellings(flag) {
            self.args.push(spelling);
            self.args.push(value.to_string());
        }
    }

    /// A flag that takes no value.
    pub fn switch(&mut self, flag: &str) {
        self.args.extend(self.spellings(flag));
    }

    /// A degree of parallelism, which is left out if it is 1.
    pub fn parallel_size(&mut self, flag: &str, size: u32) {
        if size > 1 {
            self.flag(flag, size);
        }
    }

    pub fn shell_text(&self) -> String {
        command_line(self.syntax.program, &self.args)
    }

    fn spellings(&self, flag: &str) -> Vec<String> {
        let mut renamings = self.syntax.renamed_flags.iter();
        match renamings.find(|renamed| renamed.old == flag) {
            Some(renamed) => renamed.new.iter().map(|&new| new.to_owned()).collect(),
            None => vec![flag.to_owned()],
        }
    }
}
