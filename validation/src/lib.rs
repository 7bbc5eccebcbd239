//! Holding the simulator to real servers.
//!
//! A [`Point`] is one measured run. Its [`Recipe`] alone makes a [`Case`], which predicts the
//! [`Figures`] that were measured, so no prediction can depend on a measurement.

mod case;
mod fit;
mod kernels;
mod load;
mod point;
mod recipe;
mod refit;
mod report;
mod score;
mod server;
mod steps;

use std::path::Path;

pub use case::Case;
pub use kernels::{KernelFit, fit_kernels};
pub use point::{Figures, Metric, Point, Recipe, read_points};
use rayon::prelude::*;
pub use refit::{Refit, refit};
pub use report::{page, server_page, server_text, text};
pub use score::{Errors, Group, Peer, Prediction, Score, Validation};
pub use server::{Benchmark, ServerFit, fit_server};
pub use steps::{PhaseError, Recording};

use dryserve_studies::Error;

/// Simulates every point of the file at `path` as it was run, prices the steps of
/// `recordings`, and scores the predictions.
pub fn validate(path: &Path, recordings: &[Recording]) -> Result<Validation, Error> {
    let predict = |point: Point| {
        let figures = point
            .recipe
            .case()
            .and_then(|case| case.predict(case.tuning()));
        Prediction {
            point,
            figures: figures.map_err(|error| error.to_string()),
        }
    };
    let steps = Recording::errors(recordings, Recording::tuning)?;
    Validation::new(
        path,
        read_points(path)?.into_par_iter().map(predict).collect(),
        steps,
    )
}
