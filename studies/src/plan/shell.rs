//! Commands for a POSIX shell.

/// `text` as one word of a shell's.
fn quoted(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,+@%".contains(c);
    match !text.is_empty() && text.chars().all(is_plain) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// `program` and its arguments, with each flag on a line of its own.
pub(super) fn command_line(program: &str, args: &[String]) -> String {
    let word = |arg: &String| {
        format!(
            " {}{}",
            if arg.starts_with("--") { "\\\n  " } else { "" },
            quoted(arg)
        )
    };
    [program.to_owned()]
        .into_iter()
        .chain(args.iter().map(word))
        .collect()
}

/// Arguments, as they are put together.
#[derive(Default)]
pub(super) struct Args(pub Vec<String>);

impl Args {
    pub fn flag(&mut self, flag: &str, value: impl ToString) {
        self.0.extend([flag.to_owned(), value.to_string()]);
    }

    pub fn size(&mut self, flag: &str, size: u32) {
        if size > 1 {
            self.flag(flag, size);
        }
    }

    pub fn switch(&mut self, flag: &str, on: bool) {
        self.0.extend(on.then(|| flag.to_owned()));
    }
}
