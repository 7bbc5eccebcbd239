//! What a [group of decodes](super::group) keeps in place of its members' progress.

use crate::acceptance::Acceptance;
use crate::scheduler::Foresight;

/// One request's place in its group. All but `foresight` holds only while it is a member.
///
/// A request's *position* is the number of its tokens that are in the KV cache when a step starts.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct GroupMember {
    pub foresight: Foresight,
    /// Its position in a step of the group, less the number of that step. Accepted drafts raise it.
    pub offset: i64,
    /// The position from which it may end, and so must leave the group.
    pub exit_position: u32,
    /// The first end of a step that its own page table has no room for.
    pub outgrows_table_at: u32,
    /// The step, in a cycle as long as a page, in which it starts a new page. Drafts break the cycle.
    pub page_phase: u32,
    /// How often its drafts have been verified.
    pub verified: u32,
}

impl GroupMember {
    #[inline]
    pub(super) fn position(&self, step: i64) -> u32 {
        (step + self.offset) as u32
    }

    /// Its position in the step before `step`.
    #[inline]
    pub(super) fn previous_position(&self, step: i64, drafts: u8, acceptance: &Acceptance) -> u32 {
        let accepted = if drafts == 0 {
            0
        } else {
            acceptance.accepted(self.foresight.draws, self.verified - 1)
        };
        self.position(step) - 1 - accepted
    }

    /// The first step of the group in which it may end, unless drafts are accepted before.
    #[inline]
    pub(super) fn exit_step(&self) -> i64 {
        i64::from(self.exit_position) - self.offset
    }

    /// The pages that its table lacks for a step up to token `end`.
    #[inline]
    pub(super) fn missing_pages(&self, end: u32, page_size: u32) -> u32 {
        (end + page_size).saturating_sub(self.outgrows_table_at) / page_size
    }
}

/// In which of the latest passes a group ran. Bit n stands for n passes before the current one.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct RunHistory(u64);

impl RunHistory {
    pub(super) const PREVIOUS_PASS_ONLY: Self = Self(0b10);

    #[inline]
    pub(super) fn ran_passes_ago(self, passes_ago: u32) -> bool {
        (self.0 >> passes_ago) & 1 == 1
    }

    /// How many passes ago it last ran: 0 if it has run in the current one.
    #[inline]
    pub(super) fn passes_since_run(self) -> u32 {
        self.0.trailing_zeros()
    }

    #[inline]
    pub(super) fn set_current_pass(&mut self, ran: bool) {
        self.0 = (self.0 & !1) | u64::from(ran);
    }

    #[inline]
    pub(super) fn next_pass(&mut self) {
        self.0 <<= 1;
    }
}
