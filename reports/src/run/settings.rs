//! The settings that runs share, and those in which they differ.

use super::view::RunView;
use crate::page::{Page, Table};
use crate::text::optional;

/// The names of the runs' settings, in the order of their first appearance.
#[derive(Default)]
pub(super) struct SettingNames<'a> {
    pub differing: Vec<&'a str>,
    pub shared: Vec<&'a str>,
}

impl<'a> SettingNames<'a> {
    pub fn of(runs: &[RunView<'a>]) -> Self {
        let mut names = Self::default();
        for (name, _) in runs.iter().flat_map(|run| run.settings) {
            let name = name.as_str();
            if names.differing.contains(&name) || names.shared.contains(&name) {
                continue;
            }
            let first_value = setting(&runs[0], name);
            if runs.iter().all(|run| setting(run, name) == first_value) {
                names.shared.push(name);
            } else {
                names.differing.push(name);
            }
        }
        names
    }
}

pub(super) fn setting<'a>(run: &RunView<'a>, name: &str) -> Option<&'a str> {
    let (_, value) = run.settings.iter().find(|(key, _)| key == name)?;
    Some(value)
}

/// Adds a section for the settings that differ and one for the rest, unless it would be empty.
pub(super) fn add_tables(page: &mut Page, runs: &[RunView<'_>]) {
    let names = SettingNames::of(runs);
    if !names.differing.is_empty() {
        let mut header = vec!["Setting"];
        header.extend(runs.iter().map(|run| run.label));
        page.section("Settings that differ");
        page.table(table(&header, &names.differing, runs));
    }
    if !names.shared.is_empty() {
        let heading = if runs.len() > 1 {
            "Shared settings"
        } else {
            "Settings"
        };
        page.section(heading);
        page.table(table(&["Setting", "Value"], &names.shared, &runs[..1]));
    }
}

fn table(header: &[&str], names: &[&str], runs: &[RunView<'_>]) -> Table {
    let mut table = Table::new(header.iter().copied()).left_aligned();
    for &name in names {
        let mut cells = vec![name.to_owned()];
        for run in runs {
            cells.push(optional(setting(run, name), str::to_owned));
        }
        table.row(cells);
    }
    table
}
