//! What each release of eSurge changed.

use dryserve_sim::Version;

use crate::engines::vllm::rules::OversizedPrompt;
use crate::setup::{Release, ReleaseTable};

/// The defaults and features of one release.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct EsurgeBehavior {
    /// The default of `async_scheduling`.
    pub async_scheduling: bool,
    /// The default of `long_prefill_token_threshold`. `None` is the token budget.
    pub long_prefill_threshold: Option<u32>,
    /// What happens to a long prompt with chunked prefill off.
    pub oversized: OversizedPrompt,
}

pub(crate) const RELEASES: ReleaseTable<'_, EsurgeBehavior> = ReleaseTable {
    default: Version(0, 3, 0),
    oldest: Version(0, 2, 0),
    oldest_behavior: EsurgeBehavior {
        async_scheduling: false,
        long_prefill_threshold: Some(256),
        oversized: OversizedPrompt::SkipUnlessHugeAndAlone,
    },
    later: &[Release {
        version: Version(0, 3, 0),
        changes: |esurge| {
            esurge.async_scheduling = true;
            esurge.long_prefill_threshold = None;
            esurge.oversized = OversizedPrompt::SkipUnlessHugeOrAlone;
        },
    }],
};
