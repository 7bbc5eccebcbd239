//! Holds a calibration to published timings, and its profile to whole steps.

use dryserve_cost::fit::quantile;
use dryserve_cost::{Deployment, Tuning};
use dryserve_sim::{CostModel, EngineFacts, Graphs, KvRule, Runtime, RuntimeFeatures, Version};
use serde::Serialize;

use crate::{Calibration, Job, Method, Plan, Result, Work};

/// Fewer whole steps than this show too little.
const FEWEST_STEPS: usize = 30;

/// Two times of the same work.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Pair {
    /// The work.
    pub work: Work,
    /// The published time of a kernel, or the measured time of a step.
    pub reference_us: f64,
    /// The measured time of a kernel, or the predicted time of a step.
    pub time_us: f64,
}

impl Pair {
    /// How far the time lies above the reference.
    pub fn difference_pct(&self) -> f64 {
        100.0 * (self.time_us / self.reference_us - 1.0)
    }
}

/// Times beside their references.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Comparison {
    /// What is compared.
    pub name: &'static str,
    /// The median absolute difference.
    pub median_pct: Option<f64>,
    /// The greatest.
    pub worst_pct: Option<f64>,
    /// What the median should stay under.
    pub median_limit_pct: f64,
    /// What the greatest should stay under, if anything.
    pub worst_limit_pct: Option<f64>,
    /// Whether they do, on enough pairs.
    pub passed: bool,
    /// The pairs.
    pub pairs: Vec<Pair>,
}

impl Comparison {
    fn new(name: &'static str, pairs: Vec<Pair>, median: f64, worst: Option<f64>) -> Self {
        let sizes: Vec<_> = pairs
            .iter()
            .map(|pair| pair.difference_pct().abs())
            .collect();
        let (median_pct, worst_pct) = (quantile(&sizes, 0.5), quantile(&sizes, 1.0));
        let passed = median_pct.is_some_and(|pct| pct < median)
            && worst.zip(worst_pct).is_none_or(|(limit, pct)| pct < limit);
        let (median_limit_pct, worst_limit_pct) = (median, worst);
        Self {
            name,
            median_pct,
            worst_pct,
            median_limit_pct,
            worst_limit_pct,
            passed,
            pairs,
        }
    }
}

impl Calibration {
    /// Our GEMMs and our attention beside the published timings in `plan`, if it has any.
    pub fn against_published(&self, plan: &Plan) -> Vec<Comparison> {
        if plan.published.is_empty() {
            return Vec::new();
        }
        let pairs = plan.published.iter().filter_map(|&(work, reference_us)| {
            let time_us = self
                .journal
                .get(&Job {
                    method: Method::Published,
                    work,
                })?
                .time_us;
            Some(Pair {
                work,
                reference_us,
                time_us,
            })
        });
        let (gemms, attention) = pairs.partition(|pair| matches!(pair.work, Work::Gemm { .. }));
        vec![
            Comparison::new("GEMM against published", gemms, 10.0, None),
            Comparison::new("Attention against published", attention, 20.0, None),
        ]
    }

    /// The whole steps in `plan`, if it has any, beside this calibration's price for `deployment`.
    pub fn against_steps(
        &self,
        plan: &Plan,
        deployment: &Deployment,
    ) -> Result<Option<Comparison>> {
        let steps = plan.jobs.iter().filter_map(|job| match job.work {
            Work::Step { batch, .. } => Some((job, batch)),
            _ => None,
        });
        if steps.clone().next().is_none() {
            return Ok(None);
        }
        // A step is one graph with no padding, and like SGLang it splits long decodes in any batch.
        let facts = EngineFacts {
            runtime: Runtime::SgLang,
            version: Version(1, 0, 0),
            features: RuntimeFeatures::NONE,
            overlap: false,
            pipeline_stages: 1,
            page_size: 16,
            max_num_seqs: 0,
            max_num_batched_tokens: u32::MAX,
            max_model_len: u32::MAX,
            kv_rule: KvRule::StaticShare(1.0),
            kv_groups: vec![None],
            graphs: Graphs::default(),
            speculation: None,
        };
        // It runs the very kernels that were timed, with nothing of an engine's around them.
        let mut bare = self.profile()?;
        bare.kernels
            .iter_mut()
            .for_each(|surface| surface.engine = Some(facts.runtime));
        let deployment = deployment.with_profile(bare.into())?;
        let usual = deployment.tuning(facts.runtime);
        let small_kernel_us = self.small_kernel_us().unwrap_or(usual.small_kernel_us);
        let tuning = Tuning {
            eager_layer_us: 0.0,
            floor_share: 1.0,
            small_kernel_us,
            ..usual
        };
        let model = deployment.with_tuning(tuning).step_model(&facts)?;
        let pairs = steps.filter_map(|(job, batch)| {
            let time_us = 1e3 * model.price(&[batch.shape()]).device.as_millis();
            Some(Pair {
                work: job.work,
                reference_us: self.journal.get(job)?.time_us,
                time_us,
            })
        });
        let all = Comparison::new("Whole steps, predicted", pairs.collect(), 3.0, Some(10.0));
        Ok(Some(Comparison {
            passed: all.passed && all.pairs.len() >= FEWEST_STEPS,
            ..all
        }))
    }
}
