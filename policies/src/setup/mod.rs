//! Settling a policy's options.
//!
//! A policy declares each option where it reads it. That one line gives the parsing, the error for
//! a wrong key, the entry in `dryserve policies`, and the resolved value in reports.

mod flags;
mod kind;
mod releases;
mod spec;

use std::ops::RangeInclusive;

use dryserve_sim::{KvRule, MAX_TOKENS, Nanos, Platform, UnknownName, Version, Workload};
pub use flags::EngineOptions;
pub use kind::{Kind, Switch};
pub(crate) use releases::{Release, ReleaseTable};
pub use spec::PolicySpec;

use crate::{Blueprint, Configured};

/// The range of a count of tokens or requests.
pub(crate) const COUNT: RangeInclusive<u32> = 1..=MAX_TOKENS;
/// The range of a page's size.
pub(crate) const PAGE_SIZE: RangeInclusive<u32> = 1..=1 << 16;
/// The range of a share of memory.
pub(crate) const SHARE: RangeInclusive<f64> = 0.01..=1.0;

/// `--num-gpu-blocks-override` counts vLLM's blocks, which may differ from an engine's own pages.
pub(crate) fn blocks_in_pages(blocks: u32, block_size: Option<u32>, page_size: u32) -> u32 {
    let tokens = u64::from(blocks) * u64::from(block_size.unwrap_or(16));
    u32::try_from(tokens / u64::from(page_size)).unwrap_or(u32::MAX)
}

/// Options that cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SetupError {
    /// No policy or option has this name.
    #[error(transparent)]
    Unknown(#[from] UnknownName),
    /// A value is out of range, or conflicts with another.
    #[error("policy `{policy}`: {problem}")]
    Invalid {
        /// The policy.
        policy: String,
        /// What is wrong, and the cure.
        problem: String,
    },
}

/// What an operator knows of the load when choosing limits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The longest prompt.
    pub longest_prompt: u32,
    /// The longest prompt plus output.
    pub longest_context: u32,
    /// Whether every request runs to its limit, as under a benchmark's `ignore_eos`.
    pub exact_lengths: bool,
    /// Whether some requests are more urgent than others.
    pub has_priorities: bool,
    /// The target for time to first token, if the user gave one.
    pub ttft_target: Option<Nanos>,
    /// The target for time per output token, if the user gave one.
    pub tpot_target: Option<Nanos>,
}

impl Traffic {
    /// The traffic of a workload, with no targets.
    pub fn of(workload: &Workload) -> Self {
        let classes = &workload.classes;
        let has_priorities = classes
            .iter()
            .any(|class| class.priority != classes[0].priority);
        workload.requests.iter().fold(
            Self {
                exact_lengths: true,
                has_priorities,
                ..Self::default()
            },
            |traffic, request| Self {
                longest_prompt: traffic.longest_prompt.max(request.prompt_len),
                longest_context: traffic
                    .longest_context
                    .max(request.prompt_len + request.output_len),
                exact_lengths: traffic.exact_lengths && request.max_tokens <= request.output_len,
                ..traffic
            },
        )
    }
}

/// Everything beside its own options that a policy's defaults depend on.
#[derive(Debug, Clone, Copy)]
pub struct Context<'a> {
    /// The hardware and the model.
    pub platform: &'a Platform,
    /// The flags that all policies share. They replace a policy's defaults, and its options replace them.
    pub flags: &'a EngineOptions,
    /// The load.
    pub traffic: Traffic,
    /// A recorded case's settings. They act like options, but need not mean anything to the policy.
    pub case: &'a [(String, String)],
}

/// One option, settled.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Setting {
    /// Its key.
    pub key: &'static str,
    /// Its value.
    pub value: String,
    /// What it does.
    pub help: &'static str,
}

/// A policy's options, while it reads them.
#[derive(Debug)]
pub struct Setup<'a> {
    /// The hardware and the model.
    pub platform: &'a Platform,
    /// The load.
    pub traffic: Traffic,
    /// The shared flags that the policy has not yet applied. It takes each one that it can.
    pub flags: EngineOptions,
    spec: &'a PolicySpec,
    case: &'a [(String, String)],
    settings: Vec<Setting>,
    notes: Vec<String>,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(spec: &'a PolicySpec, context: Context<'a>) -> Self {
        let Context {
            platform,
            flags,
            traffic,
            case,
        } = context;
        Self {
            platform,
            traffic,
            flags: flags.clone(),
            spec,
            case,
            settings: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Declares an option, and returns the value given for it or else `default`.
    pub fn get<K: Kind>(
        &mut self,
        key: &'static str,
        kind: K,
        default: K::Value,
        help: &'static str,
    ) -> Result<K::Value, SetupError> {
        // A default may come from a flag, so it is checked too.
        let text = self
            .given(key)
            .map_or_else(|| kind.show(&default), str::to_owned);
        let value = kind.parse(&text).ok_or_else(|| {
            self.error(format!("{key} must be {}, not `{text}`", kind.expected()))
        })?;
        self.settings.push(Setting {
            key,
            value: kind.show(&value),
            help,
        });
        Ok(value)
    }

    /// Whether the option was given, rather than left to its default.
    pub fn is_given(&self, key: &str) -> bool {
        self.given(key).is_some()
    }

    /// The options that are settled so far.
    pub fn settings(&self) -> &[Setting] {
        &self.settings
    }

    /// Tells the user of something that was changed on their behalf.
    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// Changes an option that was left unset and is declared already, as an operator would, and says why.
    pub fn change(&mut self, key: &str, value: impl ToString, reason: &str) {
        for setting in self
            .settings
            .iter_mut()
            .filter(|setting| setting.key == key)
        {
            let old = std::mem::replace(&mut setting.value, value.to_string());
            self.notes.push(format!(
                "{key} is changed from {old} to {}, {reason}",
                setting.value
            ));
        }
    }

    /// Declares the option that orders requests by priority. If the classes differ in priority it is
    /// on by default, as an operator would have it.
    pub fn by_priority<K: Kind<Value = bool>>(
        &mut self,
        key: &'static str,
        kind: K,
        help: &'static str,
    ) -> Result<bool, SetupError> {
        let is_wanted = self.traffic.has_priorities;
        let on = kind.show(&true);
        let is_on = self.get(key, kind, is_wanted, help)?;
        if is_on && !self.is_given(key) {
            self.note(format!(
                "{key}={on} is turned on, since the classes differ in priority"
            ));
        } else if !is_on {
            self.ignore_priorities(&format!("without {key}={on}"));
        }
        Ok(is_on)
    }

    /// Tells the user, if the classes differ in priority, that this has no effect, and `why`.
    pub fn ignore_priorities(&mut self, why: &str) {
        if self.traffic.has_priorities {
            self.note(format!("The classes' priority has no effect {why}"));
        }
    }

    /// An error about this policy's options.
    pub fn error(&self, problem: impl Into<String>) -> SetupError {
        SetupError::Invalid {
            policy: self.spec.name.clone(),
            problem: problem.into(),
        }
    }

    /// Fails with `problem` unless `condition` holds.
    pub fn require(&self, condition: bool, problem: &str) -> Result<(), SetupError> {
        if condition {
            Ok(())
        } else {
            Err(self.error(problem))
        }
    }

    /// Fails if the user set `key` although it has no effect without what `needs` names.
    pub fn require_for(&self, key: &str, has_effect: bool, needs: &str) -> Result<(), SetupError> {
        if has_effect || self.spec.option(key).is_none() {
            Ok(())
        } else {
            Err(self.error(format!("{key} has no effect without {needs}")))
        }
    }

    /// Declares `version`, one of the releases that are `modelled`.
    pub fn version(
        &mut self,
        modelled: RangeInclusive<Version>,
        default: Version,
    ) -> Result<Version, SetupError> {
        self.get(
            "version",
            modelled,
            default,
            "The release whose defaults and behaviour apply",
        )
    }

    /// Declares the option for the longest context, which `--max-model-len` also sets.
    pub fn max_model_len(&mut self, key: &'static str, default: u32) -> Result<u32, SetupError> {
        let default = self.flags.max_model_len.take().unwrap_or(default);
        let most = self.platform.max_model_len.clamp(2, MAX_TOKENS);
        self.get(
            key,
            2..=most,
            default,
            "The longest prompt plus output; at most the model's",
        )
    }

    /// The pool that the shared flags ask for, if any, in pages of `page_size`. `block_size` is the
    /// value that `--block-size` had.
    pub fn flagged_pool(
        &mut self,
        block_size: Option<u32>,
        page_size: u32,
    ) -> Result<Option<KvRule>, SetupError> {
        if let Some(blocks) = self.flags.num_gpu_blocks_override.take() {
            let pages = Some(blocks_in_pages(blocks, block_size, page_size))
                .filter(|pages| COUNT.contains(pages));
            let problem = || {
                self.error(format!("--num-gpu-blocks-override must come to 1 to {MAX_TOKENS} pages of {page_size} tokens"))
            };
            return pages
                .map(|pages| Some(KvRule::Pages(pages)))
                .ok_or_else(problem);
        }
        let share = self.flags.gpu_memory_utilization.take();
        self.require(
            share.is_none_or(|share| SHARE.contains(&share)),
            "--gpu-memory-utilization must be from 0.01 to 1",
        )?;
        Ok(share.map(KvRule::ShareOfTotal))
    }

    /// Declares the option of a policy whose real engine has states that it never leaves.
    pub(crate) fn breaks_deadlocks(&mut self) -> Result<bool, SetupError> {
        self.get(
            "break_deadlocks",
            Switch,
            true,
            "Not the engine's own: go on where its rules would hang",
        )
    }

    /// Whether overlap can be on. Under pipeline parallelism the batches in flight hide host time instead.
    pub fn overlap(&self, wanted: bool) -> bool {
        wanted && self.platform.pipeline_parallel_size == 1
    }

    fn given(&self, key: &str) -> Option<&'a str> {
        let from_case = || {
            self.case
                .iter()
                .find(|(other, _)| other == key)
                .map(|(_, value)| value.as_str())
        };
        self.spec.option(key).or_else(from_case)
    }

    pub(crate) fn finish(self, blueprint: Blueprint) -> Result<Configured, SetupError> {
        let keys = self.settings.iter().map(|setting| setting.key);
        if let Some((key, _)) = self
            .spec
            .options
            .iter()
            .find(|(key, _)| !keys.clone().any(|known| known == key))
        {
            return Err(
                UnknownName::new(&format!("option of `{}`", self.spec.name), key, keys).into(),
            );
        }
        Ok(Configured {
            blueprint,
            settings: self.settings,
            notes: self.notes,
            unused_flags: self.flags.given(),
        })
    }
}
