//! What every command returns.

use std::path::{Path, PathBuf};

use dryserve_reports::{Draft, OutFile, PAGE_FILE};
use serde::Serialize;

use super::finished_run::FinishedRun;
use super::folder::{JSON_FILE, ResultFolder};
use super::plugins::PolicySource;
use super::runtime::CommandRuntime;
use crate::Error;

/// A command with its options.
pub trait Study {
    /// What the command line calls it.
    const NAME: &'static str;

    /// Imports the plug-ins that it names. [`execute`](Self::execute) does so too, but a front end
    /// may need to know of them before it chooses its threads.
    fn import_policies(&mut self, _source: &dyn PolicySource) -> Result<(), Error> {
        Ok(())
    }

    /// Does the work, and writes the result to the runtime's destination.
    fn execute(self, runtime: &CommandRuntime<'_>) -> Result<Report, Error>;
}

/// What a study found, in each of the forms that a [`Report`] has. A form is made only on demand.
pub trait Render: Send + Sync {
    /// For a terminal.
    fn text(&self) -> String;

    /// One document, from [`pretty_json`].
    fn json(&self) -> String;

    /// The HTML page, its plots, and any other files but `results.json`.
    fn files(&self, _runtime: &CommandRuntime<'_>) -> Result<Vec<OutFile>, Error> {
        Ok(Vec::new())
    }

    /// Writes the files that may be too large to hold in memory.
    fn large_files(&self, _folder: &mut ResultFolder) -> Result<Vec<Draft>, Error> {
        Ok(Vec::new())
    }

    /// False for a violation, or for targets that nothing meets.
    fn passed(&self) -> bool {
        true
    }

    /// The runs that it keeps whole.
    fn runs(&self) -> &[FinishedRun] {
        &[]
    }
}

/// A command's result, as text, as JSON, and as a folder with an HTML page.
pub struct Report {
    command: &'static str,
    /// The files that saving must not replace.
    inputs: Vec<PathBuf>,
    findings: Box<dyn Render>,
    /// Lines after the text, which say where the files are.
    footer: Vec<String>,
}

impl Report {
    /// The report of `command`, which read `inputs`.
    pub fn new(
        command: &'static str,
        inputs: Vec<PathBuf>,
        findings: impl Render + 'static,
    ) -> Self {
        Self {
            command,
            inputs,
            findings: Box::new(findings),
            footer: Vec::new(),
        }
    }

    /// What the command prints.
    pub fn text(&self) -> String {
        let mut text = self.findings.text();
        for line in &self.footer {
            text += line;
            text.push('\n');
        }
        text
    }

    /// What the command prints with `--json`.
    pub fn json(&self) -> String {
        self.findings.json()
    }

    /// False for a violation, or for targets that nothing meets. The exit status is then 1.
    pub fn passed(&self) -> bool {
        self.findings.passed()
    }

    /// Each policy's run, for `run` and `compare`.
    pub fn runs(&self) -> &[FinishedRun] {
        self.findings.runs()
    }

    /// The HTML page, its plots, and its other small files.
    ///
    /// Plots over time may need a run to be simulated again, which `runtime` can cancel.
    pub fn files(&self, runtime: &CommandRuntime<'_>) -> Result<Vec<OutFile>, Error> {
        self.findings.files(runtime)
    }

    /// Writes all its files into `folder`, as `--out` would have.
    pub fn save(&self, folder: &Path, runtime: &CommandRuntime<'_>) -> Result<(), Error> {
        let folder = ResultFolder::named(folder, self.command, &self.inputs)?;
        self.write(folder, Vec::new(), runtime).map(drop)
    }

    /// Ends a command: writes the report and `drafts` if there is a folder, and says so in the text.
    pub fn saved_in(
        mut self,
        folder: Option<ResultFolder>,
        drafts: Vec<Draft>,
        runtime: &CommandRuntime<'_>,
    ) -> Result<Self, Error> {
        if let Some(folder) = folder
            && let Some(page) = self.write(folder, drafts, runtime)?
        {
            self.footer.push(format!("Report: {}", page.display()));
        }
        Ok(self)
    }

    /// Adds a line to the end of the text.
    pub fn add_footer(&mut self, line: String) {
        self.footer.push(line);
    }

    pub(super) fn without_footer(mut self) -> Self {
        self.footer.clear();
        self
    }

    /// Returns the path of the HTML page, if there is one.
    fn write(
        &self,
        mut folder: ResultFolder,
        mut drafts: Vec<Draft>,
        runtime: &CommandRuntime<'_>,
    ) -> Result<Option<PathBuf>, Error> {
        let mut files = self.files(runtime)?;
        files.push(OutFile::new(JSON_FILE, self.json()));
        drafts.extend(self.findings.large_files(&mut folder)?);
        folder.commit(&files, drafts, runtime)?;
        let has_page = files.iter().any(|file| file.name == PAGE_FILE);
        Ok(has_page.then(|| folder.path(PAGE_FILE)))
    }
}

/// `document` as `--json` prints it, with a final newline.
///
/// # Panics
///
/// If it has a map whose keys are not strings, which no input can cause.
pub fn pretty_json(document: &impl Serialize) -> String {
    serde_json::to_string_pretty(document).expect("a report's maps have string keys") + "\n"
}
