//! What a Python policy is told of its rank.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dryserve::policies::Resources;
use dryserve::sim::{BatchShape, Chunk, CostModel, EngineFacts};
use pyo3::prelude::*;

/// Tells ranks apart, so that one's objects cannot act on another's batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner(u64);

#[pyclass(frozen, module = "dryserve")]
pub struct Engine {
    pub(super) owner: Owner,
    pub(super) facts: EngineFacts,
    cost: Arc<dyn CostModel>,
    #[pyo3(get)]
    total_pages: u32,
}

impl Engine {
    pub(super) fn new(facts: &EngineFacts, resources: &Resources) -> Self {
        static RANKS: AtomicU64 = AtomicU64::new(0);
        Self {
            owner: Owner(RANKS.fetch_add(1, Ordering::Relaxed)),
            facts: facts.clone(),
            cost: resources.cost.clone(),
            total_pages: resources.pages.saturating_sub(1),
        }
    }
}

#[pymethods]
impl Engine {
    #[getter]
    fn max_num_seqs(&self) -> u32 {
        self.facts.max_num_seqs
    }

    #[getter]
    fn max_num_batched_tokens(&self) -> u32 {
        self.facts.max_num_batched_tokens
    }

    #[getter]
    fn max_model_len(&self) -> u32 {
        self.facts.max_model_len
    }

    #[getter]
    fn page_size(&self) -> u32 {
        self.facts.page_size
    }

    #[getter]
    fn overlap(&self) -> bool {
        self.facts.overlap
    }

    #[pyo3(signature = (*, prefill_tokens=0, decodes=0, mean_context=0))]
    fn step_time(&self, prefill_tokens: u32, decodes: u32, mean_context: u32) -> f64 {
        let tokens = prefill_tokens.saturating_add(decodes);
        if tokens == 0 {
            return 0.0;
        }
        let kv_tokens = |each: u32| u64::from(decodes) * u64::from(each);
        let window = self.cost.sliding_window().unwrap_or(u32::MAX);
        let chunk = (prefill_tokens > 0).then_some(Chunk {
            tokens: prefill_tokens,
            prefix: 0,
        });
        let time = self.cost.price(&[BatchShape {
            tokens,
            decodes,
            sampled: decodes + u32::from(chunk.is_some()),
            chunks: chunk.into_iter().collect(),
            kv_tokens: kv_tokens(mean_context),
            windowed_kv_tokens: kv_tokens(mean_context.min(window)),
            longest_kv: mean_context,
            ..BatchShape::default()
        }]);
        if self.facts.overlap {
            time.host.max(time.device)
        } else {
            time.host + time.device
        }
        .as_secs()
    }
}
