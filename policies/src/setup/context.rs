//! What a policy is told, beside its own options, before it settles them.

use dryserve_sim::{Nanos, Platform, Workload};

use super::flags::EngineOptions;

/// Everything beside its own options that a policy's defaults depend on.
#[derive(Debug, Clone, Copy)]
pub struct Context<'a> {
    /// The hardware and the model.
    pub platform: &'a Platform,
    /// The flags that all policies share. They win over a policy's defaults, and lose to its options.
    pub flags: &'a EngineOptions,
    /// What the limits must allow for.
    pub traffic: Traffic,
    /// A recorded case's keys and values. They act like options, but a policy may ignore them.
    pub case: &'a [(String, String)],
}

/// What an operator knows of the load when choosing limits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The tokens of the longest prompt.
    pub longest_prompt: u32,
    /// The tokens of the longest prompt plus output.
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
        let mut traffic = Self {
            exact_lengths: true,
            has_priorities: classes
                .iter()
                .any(|class| class.priority != classes[0].priority),
            ..Self::default()
        };
        for request in &workload.requests {
            let context = request.prompt_len + request.output_len;
            traffic.longest_prompt = traffic.longest_prompt.max(request.prompt_len);
            traffic.longest_context = traffic.longest_context.max(context);
            traffic.exact_lengths &= request.max_tokens <= request.output_len;
        }
        traffic
    }
}
