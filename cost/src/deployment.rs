//! One replica: a model spread over GPUs.

pub(crate) mod accuracy;
pub(crate) mod shapes;

use std::sync::Arc;

use dryserve_sim::{EngineFacts, Platform, Runtime};

use crate::shard::{Parallelism, Shard};
use crate::step::Kernels;
use crate::{Error, Model, MoeBackend, Profile, PromptContent, StepModel, Tuning, memory};

/// The routing skew of real text, as a share of that of random tokens. With it a batch touches up
/// to 13% fewer experts than even routing would, as LLMServingSim's authors found of a trained router.
const TEXT_SKEW_SHARE: f64 = 0.45;

/// A model on its GPUs, before an engine is chosen. Clones share their data.
#[derive(Debug, Clone)]
pub struct Deployment {
    shard: Arc<Shard>,
    profile: Arc<Profile>,
    moe_backend: Option<MoeBackend>,
    prompt_content: Option<PromptContent>,
    tuning: Option<Tuning>,
    is_disaggregated: bool,
}

impl Deployment {
    pub(crate) fn new(
        shard: Shard,
        profile: Arc<Profile>,
        moe_backend: Option<MoeBackend>,
        prompt_content: Option<PromptContent>,
    ) -> Result<Self, Error> {
        if let Some(backend) = moe_backend {
            Kernels::check_backend(&shard.model, &profile, backend)?;
        }
        if prompt_content.is_some() && shard.model.experts.is_none() {
            let name = &shard.model.name;
            return Err(Error::Invalid(format!(
                "{name} has no experts; leave out --prompt-content"
            )));
        }
        Ok(Self {
            shard: Arc::new(shard),
            profile,
            moe_backend,
            prompt_content,
            tuning: None,
            is_disaggregated: false,
        })
    }

    /// The same deployment under a benchmark, which sends random tokens unless the options say
    /// otherwise.
    pub fn under_benchmark(self) -> Self {
        Self {
            prompt_content: self.prompt_content.or(Some(PromptContent::Random)),
            ..self
        }
    }

    /// The same deployment as one side of prefill/decode disaggregation, which widens its error.
    pub fn disaggregated(self) -> Self {
        Self {
            is_disaggregated: true,
            ..self
        }
    }

    /// `None` for a model whose speed does not depend on it.
    fn prompt_content(&self) -> Option<PromptContent> {
        self.model()
            .experts
            .map(|_| self.prompt_content.unwrap_or_default())
    }

    fn kernels(&self, facts: &EngineFacts) -> Result<Kernels<'_>, Error> {
        Kernels::choose(&self.shard, &self.profile, self.moe_backend, facts)
    }

    /// The model, in the precision that it is served in.
    pub fn model(&self) -> &Model {
        &self.shard.model
    }

    /// The GPU's profile.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The same deployment, priced by another profile.
    pub fn with_profile(&self, profile: Arc<Profile>) -> Result<Self, Error> {
        self.moe_backend
            .map(|it| Kernels::check_backend(self.model(), &profile, it))
            .transpose()?;
        Ok(Self {
            profile,
            ..self.clone()
        })
    }

    /// The GPUs of one replica.
    pub fn gpus(&self) -> u32 {
        let Parallelism {
            tensor,
            pipeline,
            data,
            ..
        } = self.shard.parallelism;
        tensor * pipeline * data
    }

    /// What a policy needs to settle its defaults.
    pub fn platform(&self) -> Platform {
        let (gpu, parallelism) = (&self.profile.gpu, self.shard.parallelism);
        Platform {
            gpu_name: gpu.name.to_lowercase(),
            gpu_memory_bytes: (gpu.memory_gib * f64::from(1 << 30)) as u64,
            tensor_parallel_size: parallelism.tensor,
            pipeline_parallel_size: parallelism.pipeline,
            data_parallel_size: parallelism.data,
            max_model_len: self.model().max_model_len,
            kv_groups: self.model().kv_groups(),
        }
    }

    /// The resolved settings, by the names of their flags, and the profile that prices them.
    pub fn settings(&self) -> Vec<(String, String)> {
        let (model, parallelism) = (self.model(), self.shard.parallelism);
        let settings = [
            ("model", model.name.clone()),
            ("gpu", self.profile.gpu.name.to_string()),
            ("tensor_parallel_size", parallelism.tensor.to_string()),
            ("pipeline_parallel_size", parallelism.pipeline.to_string()),
            ("data_parallel_size", parallelism.data.to_string()),
            ("enable_expert_parallel", parallelism.expert.to_string()),
            ("quantization", model.precision.to_string()),
            ("kv_cache_dtype", model.kv_precision.to_string()),
            ("profile", self.profile.origin()),
        ];
        let backend = self
            .moe_backend
            .map(|backend| ("moe_backend", backend.to_string()));
        let content = self
            .prompt_content()
            .map(|content| ("prompt_content", content.to_string()));
        settings
            .into_iter()
            .chain(backend)
            .chain(content)
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }

    /// What a reader should know about the times predicted for this engine, a sentence each.
    pub fn notes(&self, facts: &EngineFacts) -> Vec<String> {
        let kernels = self.kernels(facts);
        let mut notes = vec![self.accuracy_note(facts)];
        notes.extend(kernels.map(|kernels| kernels.notes).unwrap_or_default());
        if self.model().experts.is_some() && self.prompt_content.is_none() {
            notes.push(
                "Experts are priced for real text. A benchmark's random tokens touch fewer of \
                 them, and are faster: to match one, pass --prompt-content random."
                    .to_owned(),
            );
        }
        notes
    }

    /// The weights on the fullest GPU.
    pub fn weight_bytes(&self) -> u64 {
        self.shard.weight_bytes() as u64
    }

    /// What one token adds to the KV cache, over all layers and all the GPUs of its rank.
    pub fn kv_bytes_per_token(&self) -> u64 {
        let copies = self.model().layers * self.shard.parallelism.tensor;
        self.shard.kv_bytes_per_layer() as u64 * u64::from(copies)
    }

    /// The pages in each rank's pool. A page holds `page_size` tokens of one KV group.
    pub fn kv_pages(&self, facts: &EngineFacts) -> Result<u32, Error> {
        memory::kv_pages(&self.shard, &self.profile.gpu, facts)
    }

    /// The end-to-end parameters for `runtime`: those set here, the profile's, or the built-in ones.
    pub fn tuning(&self, runtime: Runtime) -> Tuning {
        let calibrated = self.profile.engines.get(&runtime).copied();
        self.tuning
            .or(calibrated)
            .unwrap_or_else(|| Tuning::built_in(runtime))
    }

    /// The same deployment, priced with other end-to-end parameters.
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        Self {
            tuning: Some(tuning),
            ..self.clone()
        }
    }

    /// Tabulates the price of a step under this engine.
    pub fn step_model(&self, facts: &EngineFacts) -> Result<StepModel, Error> {
        let kernels = self.kernels(facts)?;
        let mut tuning = self.tuning(facts.runtime);
        if self.prompt_content() == Some(PromptContent::Text) {
            tuning.routing_skew *= TEXT_SKEW_SHARE;
        }
        Ok(StepModel::new(&self.shard, &kernels, facts, tuning))
    }
}
