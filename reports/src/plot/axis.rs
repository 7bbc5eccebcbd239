//! Axes: their ranges, and ticks at round values.

use super::style::WIDTH;
use super::text_width::text_width;
use crate::text::fixed;

/// The most steps between the ticks of an axis.
const MAX_TICK_STEPS: f64 = 6.0;
/// Larger values are not plotted, so that no range overflows.
const LARGEST: f64 = 1e100;

/// One axis of a plot. Its range is the least round one that holds the data.
#[derive(Debug, Clone)]
pub struct Axis {
    pub(super) label: String,
    kind: AxisKind,
    included: Vec<f64>,
    tight: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum AxisKind {
    Linear,
    Percent,
    Log,
}

impl Axis {
    /// A linear axis that includes zero. `label` should name the unit.
    pub fn linear(label: impl Into<String>) -> Self {
        Self {
            label: label.into(),
            kind: AxisKind::Linear,
            included: vec![0.0],
            tight: false,
        }
    }

    /// A linear axis for shares from 0 to 1, with ticks in percent.
    pub fn percent(label: impl Into<String>) -> Self {
        Self {
            kind: AxisKind::Percent,
            ..Self::linear(label)
        }
    }

    /// A logarithmic axis. Values that are not positive are left out.
    pub fn log(label: impl Into<String>) -> Self {
        Self {
            kind: AxisKind::Log,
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
        value.abs() < LARGEST && (self.kind != AxisKind::Log || value > 1.0 / LARGEST)
    }

    /// Fits the axis to `values`. The scale has yet to be [placed](AxisScale::between).
    pub(super) fn scale(&self, values: impl IntoIterator<Item = f64>) -> AxisScale {
        let (mut low, mut high) = self.data_range(values);
        let mut ticks = if self.kind == AxisKind::Log && high / low > 2.0 {
            log_ticks(low, high)
        } else {
            linear_ticks(low, high)
        };
        if self.kind == AxisKind::Log {
            ticks.retain(|&tick| tick > 0.0);
        }
        if !self.tight {
            low = ticks[0].min(low);
            high = ticks[ticks.len() - 1].max(high);
        }
        ticks.retain(|tick| (low..=high).contains(tick));
        AxisScale {
            kind: self.kind,
            low,
            high,
            ticks,
            ends: (0.0, 1.0),
        }
    }

    /// The least and the greatest value to show, moved apart if they are nearly equal.
    fn data_range(&self, values: impl IntoIterator<Item = f64>) -> (f64, f64) {
        let mut shown: Vec<f64> = values.into_iter().collect();
        shown.extend_from_slice(&self.included);
        shown.retain(|&value| self.shows(value));
        let low = shown.iter().copied().reduce(f64::min).unwrap_or(1.0);
        let high = shown.iter().copied().reduce(f64::max).unwrap_or(1.0);
        if high - low > high.abs() * 1e-6 + 1.0 / LARGEST {
            (low, high)
        } else if self.kind == AxisKind::Log {
            (low / 1.5, high * 1.5)
        } else if high.abs() < 1e-9 {
            (0.0, 1.0)
        } else {
            (low - low.abs() / 2.0, high + high.abs() / 2.0)
        }
    }
}

/// Multiples of 1, 2 or 5 times a power of ten, from at most `low` to at least `high`.
fn linear_ticks(low: f64, high: f64) -> Vec<f64> {
    let least_step = (high - low) / MAX_TICK_STEPS;
    let power = 10f64.powf(least_step.log10().floor());
    let round_steps = [power, 2.0 * power, 5.0 * power];
    let step = round_steps
        .into_iter()
        .find(|&step| step >= least_step)
        .unwrap_or(10.0 * power);
    // The slack keeps a rounding error from adding a step.
    let first = (low / step + 1e-9).floor() as i64;
    let last = (high / step - 1e-9).ceil() as i64;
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
    let stride = (decades / MAX_TICK_STEPS).ceil() as i32;
    let powers = low.log10().floor() as i32..=high.log10().ceil() as i32 + stride;
    let mut ticks = Vec::new();
    for power in powers.step_by(stride as usize) {
        for multiple in multiples {
            ticks.push(multiple * 10f64.powi(power));
        }
    }
    let first = ticks.partition_point(|&tick| tick <= low).saturating_sub(1);
    let last = ticks.partition_point(|&tick| tick < high);
    ticks[first..=last].to_vec()
}

/// An axis that is fitted to its data.
#[derive(Debug, Clone)]
pub(super) struct AxisScale {
    kind: AxisKind,
    low: f64,
    high: f64,
    ticks: Vec<f64>,
    /// Where `low` and `high` lie on the canvas.
    ends: (f64, f64),
}

impl AxisScale {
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
        self.between(left.max(overhang), right.min(WIDTH - overhang))
    }

    pub fn ends(&self) -> (f64, f64) {
        self.ends
    }

    /// The position of `value`.
    pub fn place(&self, value: f64) -> f64 {
        let linearise = |value: f64| {
            if self.kind == AxisKind::Log {
                value.ln()
            } else {
                value
            }
        };
        let share =
            (linearise(value) - linearise(self.low)) / (linearise(self.high) - linearise(self.low));
        let (from, to) = self.ends;
        from + (to - from) * share.clamp(0.0, 1.0)
    }

    /// The position and the label of each tick.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> + '_ {
        self.ticks
            .iter()
            .map(|&tick| (self.place(tick), self.label(tick)))
    }

    pub fn widest_label(&self) -> f64 {
        self.ticks()
            .map(|(_, label)| text_width(&label))
            .fold(0.0, f64::max)
    }

    fn label(&self, tick: f64) -> String {
        let size = if self.kind == AxisKind::Log {
            tick
        } else {
            self.high.max(-self.low)
        };
        let (value, suffix) = match size {
            _ if self.kind == AxisKind::Percent => (tick * 100.0, "%"),
            _ if tick == 0.0 => (0.0, ""),
            ..1e-4 | 1e12.. => return format!("{:e}", tick as f32),
            1e9.. => (tick / 1e9, "G"),
            1e6.. => (tick / 1e6, "M"),
            1e4.. => (tick / 1e3, "k"),
            _ => (tick, ""),
        };
        let digits = fixed(value, 8);
        let digits = digits.trim_end_matches('0').trim_end_matches('.');
        format!("{digits}{suffix}")
    }

    /// Whether values are shares from 0 to 1.
    pub fn is_percent(&self) -> bool {
        self.kind == AxisKind::Percent
    }
}
