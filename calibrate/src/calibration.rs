//! Runs a plan, and turns what it measured into a profile.

use std::collections::BTreeMap;

use dryserve_cost::fit::{Row, Timing, fit_profile, quantile};
use dryserve_cost::{DataSheet, Profile, Tuning};
use dryserve_sim::Runtime;

use crate::{Device, Error, Job, Journal, Library, Measurement, Method, Plan, Result, Work};

/// Faster links than this are NVLink.
const FASTEST_PCIE_GB_S: f64 = 128.0;

/// Everything that has been measured on one GPU.
#[derive(Debug)]
pub struct Calibration {
    /// The GPU's data sheet.
    pub gpu: DataSheet,
    /// The measurements, those of earlier runs included.
    pub journal: Journal,
    /// Why jobs could not run, and how many for each reason.
    pub skipped: BTreeMap<String, usize>,
}

impl Calibration {
    /// What `journal` holds already, of a GPU that `gpu` describes.
    pub fn new(gpu: DataSheet, journal: Journal) -> Self {
        Self {
            gpu,
            journal,
            skipped: BTreeMap::new(),
        }
    }

    /// Times the jobs of `plan` that `journal` lacks, and calls `done` after each job.
    pub fn measure(
        device: &impl Device,
        gpu: DataSheet,
        plan: &Plan,
        mut journal: Journal,
        mut done: impl FnMut(&Job),
    ) -> Result<Self> {
        let mut skipped = BTreeMap::new();
        for job in &plan.jobs {
            if journal.get(job).is_none() {
                match job.measure(device, &gpu) {
                    Ok(measurement) => journal.add(measurement)?,
                    Err(Error::Unsupported(reason)) => *skipped.entry(reason).or_default() += 1,
                    Err(Error::Cuda(problem)) => {
                        return Err(Error::Cuda(format!(
                            "{problem}, while timing {:?}",
                            job.work
                        )));
                    }
                    Err(error) => return Err(error),
                }
            }
            done(job);
        }
        Ok(Self {
            gpu,
            journal,
            skipped,
        })
    }

    /// The measurements that were made by `method`.
    pub fn by(&self, method: Method) -> impl Iterator<Item = &Measurement> {
        self.journal
            .measurements()
            .filter(move |measured| measured.job.method == method)
    }

    /// Why engines would be much faster than `measured`, if they would. It is then not fitted.
    fn outdone(&self, measured: &Measurement) -> Option<&'static str> {
        let has_warpgroups = matches!(self.gpu.compute_capability as u32, 9 | 10);
        match measured.job.work {
            Work::Attention { batch, .. } if batch.prompts > 0 && has_warpgroups => {
                (measured.library != Library::Cudnn).then_some(
                    "Prefill attention that cuDNN did not run is left out of the fit, since on \
                     this GPU engines have faster kernels than dryserve's own.",
                )
            }
            Work::AllReduce { .. } if self.gpu.link_gb_s > FASTEST_PCIE_GB_S => Some(
                "NCCL's all-reduce is left out of the fit, since over NVLink engines use faster \
                 kernels of their own.",
            ),
            _ => None,
        }
    }

    /// The table of timings that the profile is fitted to.
    pub fn rows(&self) -> Vec<Row> {
        let fitted = self
            .by(Method::Burst)
            .filter(|measured| self.outdone(measured).is_none());
        fitted
            .filter_map(|measured| measured.job.work.row(measured.time_us))
            .collect()
    }

    /// The calls in [`rows`](Self::rows).
    pub fn timings(&self) -> Result<Vec<Timing>> {
        let timings: Result<_, _> = self.rows().iter().map(Row::timing).collect();
        Ok(timings.map_err(dryserve_cost::Error::Invalid)?)
    }

    /// A large GEMM's time under sustained load, over its time in a burst.
    pub fn sustained_ratio(&self) -> Option<f64> {
        let ratio = |sustained: &Measurement| {
            let burst = self.journal.get(&Job {
                method: Method::Burst,
                ..sustained.job
            })?;
            Some(sustained.time_us / burst.time_us)
        };
        quantile(
            &self
                .by(Method::Sustained)
                .filter_map(ratio)
                .collect::<Vec<_>>(),
            0.5,
        )
    }

    /// The mean time of a layer's small kernels for one token.
    pub(crate) fn small_kernel_us(&self) -> Option<f64> {
        use Work::{Activation, Norm, Rope};
        let is_least = |work| {
            matches!(
                work,
                Norm { tokens: 1, .. } | Rope { tokens: 1, .. } | Activation { tokens: 1, .. }
            )
        };
        let least = self
            .by(Method::Burst)
            .filter(|measured| is_least(measured.job.work));
        let times: Vec<_> = least.map(|measured| measured.time_us).collect();
        (!times.is_empty()).then(|| times.iter().sum::<f64>() / times.len() as f64)
    }

    /// The profile: the fit to [`timings`](Self::timings), the device's part of each engine's
    /// parameters, and the provenance.
    pub fn profile(&self) -> Result<Profile> {
        let mut profile = fit_profile(self.gpu.clone(), &self.timings()?);
        let rounded = |value: Option<f64>| value.map(|value| (value * 1e3).round() / 1e3);
        for runtime in [Runtime::Vllm, Runtime::TrtLlm, Runtime::SgLang] {
            let usual = Tuning::built_in(runtime);
            let tuning = Tuning {
                // The calls read from a cold cache, as they do in a model.
                memory_scale: 1.0,
                blackwell_memory_scale: 1.0,
                compute_scale: rounded(self.sustained_ratio()).unwrap_or(usual.compute_scale),
                // An engine has more small kernels than ours, and none is faster.
                small_kernel_us: usual
                    .small_kernel_us
                    .max(rounded(self.small_kernel_us()).unwrap_or(0.0)),
                ..usual
            };
            profile.engines.insert(runtime, tuning);
        }
        let card = self.journal.card();
        let origin = [
            ("card", card.name.as_str()),
            ("date", self.journal.date()),
            (
                "measured_by",
                concat!("dryserve ", env!("CARGO_PKG_VERSION")),
            ),
        ];
        profile
            .provenance
            .extend(origin.map(|(key, value)| (key.into(), value.into())));
        profile.provenance.extend(card.software.clone());
        Ok(profile)
    }

    /// What was skipped or left out of the fit, a sentence each.
    pub fn notes(&self) -> Vec<String> {
        let mut outdone: Vec<_> = self
            .by(Method::Burst)
            .filter_map(|m| self.outdone(m))
            .collect();
        outdone.dedup();
        let skipped = self
            .skipped
            .iter()
            .map(|(why, jobs)| format!("Skipped {jobs}: {why}."));
        outdone
            .into_iter()
            .map(String::from)
            .chain(skipped)
            .collect()
    }
}
