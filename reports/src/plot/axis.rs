//! Axes: their ranges, and ticks at round values.

use crate::text::fixed;

/// The most steps between the ticks of an axis.
const STEPS: f64 = 6.0;
/// Larger values are not plotted, so that no range overflows.
const LARGEST: f64 = 1e100;

/// One axis of a plot. Its range is the least round one that holds the data.
#[derive(Debug, Clone)]
pub struct Axis {
    pub(super) label: String,
    kind: Kind,
    included: Vec<f64>,
    tight: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Linear,
    Percent,
    Log,
}

impl Axis {
    /// A linear axis that includes zero. `label` should name the unit.
    pub fn linear(label: impl Into<String>) -> Self {
        Self {
            label: label.into(),
            kind: Kind::Linear,
            included: vec![0.0],
            tight: false,
        }
    }

    /// A linear axis for shares from 0 to 1, with ticks in percent.
    pub fn percent(label: impl Into<String>) -> Self {
        Self {
            kind: Kind::Percent,
            ..Self::linear(label)
        }
    }

    /// A logarithmic axis. Values that are not positive are left out.
    pub fn log(label: impl Into<String>) -> Self {
        Self {
            kind: Kind::Log,
            ..Self::linear(label)
        }
    }

    /// With a range that holds `value`, whatever the data.
    pub fn including(mut self, value: f64) -> Self {
        self.included.push(value);
        self
    }

    /// With a range that need not hold zero.
    pub fn without_zero(mut self) -> Self {
        self.included.retain(|&value| value != 0.0);
        self
    }

    /// With a range that ends where the data do, rather than at a tick.
    pub fn tight(self) -> Self {
        Self {
            tight: true,
            ..self
        }
    }

    /// Whether `value` has a place on the axis.
    pub(super) fn shows(&self, value: f64) -> bool {
        value.abs() < LARGEST && (self.kind != Kind::Log || value > 1.0 / LARGEST)
    }

    /// Fits the axis to `values`. The scale has yet to be [placed](Scale::between).
    pub(super) fn scale(&self, values: impl IntoIterator<Item = f64>) -> Scale {
        let values = values.into_iter().chain(self.included.iter().copied());
        let range = values
            .filter(|&value| self.shows(value))
            .map(|value| (value, value));
        let (low, high) = range
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            .unwrap_or((1.0, 1.0));
        let (low, high) = match self.kind {
            _ if high - low > high.abs() * 1e-6 + 1.0 / LARGEST => (low, high),
            Kind::Log => (low / 1.5, high * 1.5),
            _ if high.abs() < 1e-9 => (0.0, 1.0),
            _ => (low - low.abs() / 2.0, high + high.abs() / 2.0),
        };
        let mut ticks = match self.kind {
            Kind::Log if high / low > 2.0 => log_ticks(low, high),
            _ => linear_ticks(low, high),
        };
        ticks.retain(|&tick| self.kind != Kind::Log || tick > 0.0);
        let range = match self.tight {
            true => (low, high),
            false => (ticks[0].min(low), ticks[ticks.len() - 1].max(high)),
        };
        ticks.retain(|tick| (range.0..=range.1).contains(tick));
        Scale {
            kind: self.kind,
            range,
            ticks,
            ends: (0.0, 1.0),
        }
    }
}

/// Multiples of 1, 2 or 5 times a power of ten, from at most `low` to at least `high`.
fn linear_ticks(low: f64, high: f64) -> Vec<f64> {
    let least = (high - low) / STEPS;
    let power = 10f64.powf(least.log10().floor());
    let step = [1.0, 2.0, 5.0]
        .map(|m| m * power)
        .into_iter()
        .find(|&step| step >= least);
    let step = step.unwrap_or(10.0 * power);
    // The slack keeps a rounding error from adding a step.
    let (first, last) = (
        (low / step + 1e-9).floor() as i64,
        (high / step - 1e-9).ceil() as i64,
    );
    (first..=last).map(|index| index as f64 * step).collect()
}

/// Round values, about evenly spaced in their logarithms, from at most `low` to at least `high`.
fn log_ticks(low: f64, high: f64) -> Vec<f64> {
    let decades = (high / low).log10();
    let multiples: &[f64] = match decades {
        ..0.9 => &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
        ..2.0 => &[1.0, 2.0, 5.0],
        ..3.2 => &[1.0, 3.0],
        _ => &[1.0],
    };
    let stride = (decades / STEPS).ceil() as i32;
    let powers = low.log10().floor() as i32..=high.log10().ceil() as i32 + stride;
    let at_power = |power| {
        multiples
            .iter()
            .map(move |multiple| multiple * 10f64.powi(power))
    };
    let all: Vec<f64> = powers.step_by(stride as usize).flat_map(at_power).collect();
    let first = all.partition_point(|&tick| tick <= low).saturating_sub(1);
    all[first..=all.partition_point(|&tick| tick < high)].to_vec()
}

/// An axis that is fitted to its data.
#[derive(Debug, Clone)]
pub(super) struct Scale {
    kind: Kind,
    range: (f64, f64),
    ticks: Vec<f64>,
    ends: (f64, f64),
}

impl Scale {
    /// With its least value at `from` and its greatest at `to`.
    pub fn between(self, from: f64, to: f64) -> Self {
        Self {
            ends: (from, to),
            ..self
        }
    }

    /// Placed from `left` to `right`, less what its outer tick labels need to stay on the canvas.
    pub fn across(self, left: f64, right: f64) -> Self {
        let overhang = self.widest_label() / 2.0 + 4.0;
        self.between(
            left.max(overhang),
            right.min(super::canvas::WIDTH - overhang),
        )
    }

    pub fn ends(&self) -> (f64, f64) {
        self.ends
    }

    /// The position of `value`.
    pub fn place(&self, value: f64) -> f64 {
        let warp = |value: f64| {
            if self.kind == Kind::Log {
                value.ln()
            } else {
                value
            }
        };
        let share = (warp(value) - warp(self.range.0)) / (warp(self.range.1) - warp(self.range.0));
        self.ends.0 + (self.ends.1 - self.ends.0) * share.clamp(0.0, 1.0)
    }

    /// The position and the label of each tick.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> + '_ {
        self.ticks
            .iter()
            .map(|&tick| (self.place(tick), self.label(tick)))
    }

    pub fn widest_label(&self) -> f64 {
        self.ticks()
            .map(|(_, label)| super::canvas::text_width(&label))
            .fold(0.0, f64::max)
    }

    fn label(&self, tick: f64) -> String {
        let size = if self.kind == Kind::Log {
            tick
        } else {
            self.range.1.max(-self.range.0)
        };
        let (value, suffix) = match size {
            _ if self.kind == Kind::Percent => (tick * 100.0, "%"),
            _ if tick == 0.0 => (0.0, ""),
            ..1e-4 | 1e12.. => return format!("{:e}", tick as f32),
            1e9.. => (tick / 1e9, "G"),
            1e6.. => (tick / 1e6, "M"),
            1e4.. => (tick / 1e3, "k"),
            _ => (tick, ""),
        };
        format!(
            "{}{suffix}",
            fixed(value, 8).trim_end_matches('0').trim_end_matches('.')
        )
    }

    /// Whether `value` is to be read as a share.
    pub fn is_percent(&self) -> bool {
        self.kind == Kind::Percent
    }
}
