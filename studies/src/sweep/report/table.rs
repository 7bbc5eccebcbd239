//! A sweep's table of results.

use dryserve_reports::Table;
use dryserve_reports::text::{count, number, optional};

use super::figures::{MEDIAN_TPOT, MEDIAN_TTFT, P99_TPOT, P99_TTFT, ShownFigure, THROUGHPUT};
use crate::sweep::interval::Interval;
use crate::sweep::results::{Point, Sweep};

const COLUMNS: [ShownFigure; 5] = [THROUGHPUT, MEDIAN_TTFT, P99_TTFT, MEDIAN_TPOT, P99_TPOT];

/// One row for each point. If only the policy varies it is a column, and otherwise a heading.
pub(super) fn results(sweep: &Sweep) -> Table {
    let has_policy_column = sweep.axes.is_empty();
    let mut header = Vec::new();
    if has_policy_column {
        header.push("Policy");
    }
    header.extend(sweep.axes.iter().map(|axis| axis.key.as_str()));
    header.extend(COLUMNS.map(|figure| figure.heading));
    header.push("");

    let mut table = Table::new(header);
    let mut last_policy = None;
    for point in sweep.points_that_ran() {
        // With spaces, a long name can wrap.
        let policy = point.policy.replace(',', ", ");
        let mut row = Vec::new();
        if has_policy_column {
            row.push(policy);
        } else if last_policy != Some(&point.policy) {
            table.heading(&policy);
            last_policy = Some(&point.policy);
        }
        for value in &point.values {
            row.push(optional(value.as_ref(), String::clone));
        }
        for figure in COLUMNS {
            row.push(optional(point.interval(figure.key), interval_text));
        }
        row.push(faults(point));
        table.row(row);
    }
    table
}

fn interval_text(interval: Interval) -> String {
    let mean = number(interval.mean);
    match interval.ci95 {
        Some(half_width) => format!("{mean} ± {}", two_digits(half_width)),
        None => mean,
    }
}

/// `value` to two significant digits, or to a whole number if that has more.
fn two_digits(value: f64) -> String {
    if value >= 10.0 {
        count(value.round() as u64)
    } else {
        format!("{value:.1e}").parse().unwrap_or(value).to_string()
    }
}

/// Whatever is wrong with a point, in a few words.
fn faults(point: &Point) -> String {
    let mut faults = point.flaws();
    if !point.meets_targets() {
        faults.push("misses a target");
    }
    faults.join(", ")
}
