//! What a Python policy is told of its rank.

use std::sync::Arc;

use dryserve::policies::{Resources, Traffic};
use dryserve::sim::{BatchShape, Chunk, CostModel, EngineFacts, Nanos};
use pyo3::prelude::*;

use super::lent_step::RankId;

/// The limits of one rank. A policy that exceeds one fails `check`.
#[pyclass(frozen, name = "Engine", module = "dryserve")]
pub struct PyEngine {
    pub(super) rank: RankId,
    pub(super) facts: EngineFacts,
    pub(super) traffic: Traffic,
    cost: Arc<dyn CostModel>,
    usable_pages: u32,
}

impl PyEngine {
    pub(super) fn new(facts: &EngineFacts, resources: &Resources, traffic: Traffic) -> Self {
        Self {
            rank: RankId::unique(),
            facts: facts.clone(),
            traffic,
            cost: resources.cost.clone(),
            // vLLM keeps one null block.
            usable_pages: resources.pages.saturating_sub(1),
        }
    }
}

#[pymethods]
impl PyEngine {
    /// The most requests in one batch.
    #[getter]
    fn max_num_seqs(&self) -> u32 {
        self.facts.max_num_seqs
    }

    /// The token budget of one batch.
    #[getter]
    fn max_num_batched_tokens(&self) -> u32 {
        self.facts.max_num_batched_tokens
    }

    /// The longest prompt plus output that is served, in tokens.
    #[getter]
    fn max_model_len(&self) -> u32 {
        self.facts.max_model_len
    }

    /// The tokens in one page (block) of KV cache.
    #[getter]
    fn page_size(&self) -> u32 {
        self.facts.page_size
    }

    /// The pages of KV cache that requests can hold.
    #[getter]
    fn total_pages(&self) -> u32 {
        self.usable_pages
    }

    /// Async scheduling: whether a batch is built before the last one's tokens are known.
    #[getter]
    fn overlap(&self) -> bool {
        self.facts.overlap
    }

    /// The loosest TTFT target that `slo` sets, in seconds.
    #[getter]
    fn ttft_target(&self) -> Option<f64> {
        self.traffic.ttft_target.map(Nanos::as_secs)
    }

    /// The loosest TPOT target that `slo` sets, in seconds.
    #[getter]
    fn tpot_target(&self) -> Option<f64> {
        self.traffic.tpot_target.map(Nanos::as_secs)
    }

    /// The seconds of a step with one new prompt, and decodes with that mean context.
    #[pyo3(signature = (*, prefill_tokens=0, decodes=0, mean_context=0))]
    fn step_time(&self, prefill_tokens: u32, decodes: u32, mean_context: u32) -> f64 {
        let tokens = prefill_tokens.saturating_add(decodes);
        if tokens == 0 {
            return 0.0;
        }
        let window = self.cost.sliding_window().unwrap_or(u32::MAX);
        let mut shape = BatchShape {
            tokens,
            decodes,
            sampled: decodes,
            kv_tokens: u64::from(decodes) * u64::from(mean_context),
            windowed_kv_tokens: u64::from(decodes) * u64::from(mean_context.min(window)),
            longest_kv: mean_context,
            ..BatchShape::default()
        };
        if prefill_tokens > 0 {
            shape.sampled = decodes.saturating_add(1);
            shape.chunks.push(Chunk {
                tokens: prefill_tokens,
                prefix: 0,
            });
        }
        let time = self.cost.price(&[shape]);
        let period = if self.facts.overlap {
            time.host.max(time.device)
        } else {
            time.host + time.device
        };
        period.as_secs()
    }
}
