//! The figures that a sweep shows, and how it names and marks its points.

use crate::jobs::Figures;
use crate::sweep::results::{Point, Sweep};
use crate::verdict::CheckSubject;

/// A figure of a run's summary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ShownFigure {
    pub key: &'static str,
    pub title: &'static str,
    /// Its heading in the table, whose legend gives the unit of times.
    pub heading: &'static str,
    pub axis_label: &'static str,
}

pub(super) const P99_TTFT: ShownFigure = ShownFigure {
    key: "p99_ttft_ms",
    title: "TTFT p99",
    heading: "TTFT p99",
    axis_label: "TTFT p99 (ms)",
};
pub(super) const MEDIAN_TTFT: ShownFigure = ShownFigure {
    key: "median_ttft_ms",
    title: "TTFT median",
    heading: "TTFT median",
    axis_label: "TTFT median (ms)",
};
pub(super) const P99_TPOT: ShownFigure = ShownFigure {
    key: "p99_tpot_ms",
    title: "TPOT p99",
    heading: "TPOT p99",
    axis_label: "TPOT p99 (ms)",
};
pub(super) const MEDIAN_TPOT: ShownFigure = ShownFigure {
    key: "median_tpot_ms",
    title: "TPOT median",
    heading: "TPOT median",
    axis_label: "TPOT median (ms)",
};
pub(super) const THROUGHPUT: ShownFigure = ShownFigure {
    key: "output_throughput",
    title: "Throughput",
    heading: "Output tokens/s",
    axis_label: "Output tokens/s",
};
pub(super) const CTX_PHASE_RATIO: ShownFigure = ShownFigure {
    key: "ctx_phase_ratio",
    title: "Ctx-phase ratio",
    heading: "Ctx-phase ratio",
    axis_label: "Ctx-phase ratio",
};

impl Sweep {
    pub(super) fn all_runs(&self) -> impl Iterator<Item = &Figures> {
        self.points.iter().flat_map(Point::all_runs)
    }

    /// The points whose settings go together.
    pub(super) fn points_that_ran(&self) -> impl Iterator<Item = &Point> {
        self.points.iter().filter(|point| point.refusal.is_none())
    }

    /// A point's name, as its policy and its values. That on `hidden_axis` is left out.
    pub(super) fn label(&self, point: &Point, hidden_axis: Option<usize>) -> String {
        let mut parts = Vec::new();
        for (index, axis) in self.axes.iter().enumerate() {
            if let Some(value) = &point.values[index]
                && Some(index) != hidden_axis
            {
                parts.push(format!("{}={value}", axis.key));
            }
        }
        if self.scenario.policy.len() > 1 || parts.is_empty() {
            parts.insert(0, point.policy.clone());
        }
        parts.join(", ")
    }
}

impl Point {
    pub(super) fn all_runs(&self) -> impl Iterator<Item = &Figures> {
        self.runs.iter().map(|run| &run.figures)
    }

    /// What makes its figures unfit to set against others', in a few words.
    pub(super) fn flaws(&self) -> Vec<&'static str> {
        let fails = |subject: CheckSubject| {
            let mut checks = self.all_runs().flat_map(|run| &run.judgement.checks);
            checks.any(|check| check.subject == subject && !check.met)
        };
        let leaves_requests = self.all_runs().any(|run| run.summary.not_served() > 0);
        let mut flaws = Vec::new();
        if fails(CheckSubject::Queue) {
            flaws.push("overloaded");
        }
        if fails(CheckSubject::ConcurrencyCap) {
            flaws.push("held back");
        }
        if fails(CheckSubject::RequestLength) || leaves_requests {
            flaws.push("not all served");
        }
        flaws
    }
}
