//! A profile fitted to a user's kernel timings, and how well it fits.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dryserve_cost::fit::{KernelTiming, fit_profile, published, read_table};
use dryserve_cost::{DataSheet, Kernel, Profile};
use dryserve_reports::plot::{Axis, Chart, Series};
use dryserve_reports::text::{count, optional};
use dryserve_reports::{Page, Table};

use dryserve_studies::Error;

/// A profile, and the timings that it was fitted to.
#[derive(Debug, Clone)]
pub struct KernelFit {
    /// The GPU's data sheet, with a fitted surface for each kernel and precision.
    pub profile: Profile,
    timings: Vec<KernelTiming>,
}

/// Fits a profile of `gpu` to `sources`: timings tables, or folders of published tables.
pub fn fit_kernels(gpu: &DataSheet, sources: &[PathBuf]) -> Result<KernelFit, Error> {
    let mut timings = Vec::new();
    for path in sources {
        if path.is_dir() {
            for row in published::read_folder(path)? {
                timings.push(row.timing().map_err(|problem| Error::file(path, problem))?);
            }
        } else {
            timings.extend(read_table(path)?);
        }
    }
    let mut fit = KernelFit::new(gpu, timings);
    let names: Vec<_> = sources
        .iter()
        .map(|path| path.file_name().unwrap_or_default().to_string_lossy())
        .collect();
    fit.profile
        .provenance
        .insert("timings".into(), names.join(", "));
    Ok(fit)
}

impl KernelFit {
    /// Fits a profile of `gpu` to `timings`.
    pub fn new(gpu: &DataSheet, timings: Vec<KernelTiming>) -> Self {
        Self {
            profile: fit_profile(gpu.clone(), &timings),
            timings,
        }
    }

    /// Each surface, with its error on shapes that a trial fit did not see.
    pub fn table(&self) -> Table {
        let mut table = Table::new([
            "Kernel",
            "Timings",
            "Median error, left out",
            "p90 error, left out",
        ]);
        for surface in &self.profile.kernels {
            let error = |pct| optional(pct, |pct: f64| format!("{pct:.1}%"));
            table.row([
                surface.name(),
                count(surface.timings.into()),
                error(surface.median_error_pct),
                error(surface.p90_error_pct),
            ]);
        }
        table
    }

    /// Adds the table to `page`, with a plot of fitted against measured for each kernel.
    pub fn add_to(&self, page: &mut Page) -> Result<(), Error> {
        let mut series = BTreeMap::<Kernel, Vec<Series>>::new();
        for surface in &self.profile.kernels {
            let mut calls = Vec::new();
            let mut measured_us = Vec::new();
            for timing in &self.timings {
                if timing.belongs_to(surface) {
                    calls.push(timing.call);
                    measured_us.push(timing.time_us);
                }
            }
            let fitted_us = surface
                .times_us(&self.profile.gpu, &calls)
                .map_err(Error::Input)?;
            let scatter = Series::scatter(surface.name(), measured_us.into_iter().zip(fitted_us));
            series.entry(surface.kernel).or_default().push(scatter);
        }
        let figures = series.into_iter().map(|(kernel, series)| {
            let chart = Chart::new(
                kernel.to_string(),
                Axis::log("Measured (µs)"),
                Axis::log("Fitted (µs)"),
            );
            chart.all_series(series).figure(&kernel.to_string())
        });
        page.section("Fit to the kernel timings")
            .table(self.table())
            .figures(figures);
        Ok(())
    }
}
