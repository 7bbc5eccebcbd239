//! What moves a replica's time.

use crate::{CostModel, FrontEnd, Nanos};

/// Where the length of a step comes from.
#[derive(Clone, Copy)]
pub enum Clock<'a> {
    /// Each step takes what a cost model says.
    Priced(&'a dyn CostModel),
    /// Each pass of the loop takes one [`Clock::STEP`], as in a recorded case.
    Steps,
}

impl Clock<'_> {
    /// The length of a pass under [`Clock::Steps`]: 10 ms.
    pub const STEP: Nanos = Nanos(10_000_000);

    pub(crate) fn sliding_window(self) -> Option<u32> {
        match self {
            Self::Priced(cost) => cost.sliding_window(),
            Self::Steps => None,
        }
    }

    pub(crate) fn front_end(self, prompt_len: u32) -> FrontEnd {
        match self {
            Self::Priced(cost) => cost.front_end(prompt_len),
            Self::Steps => FrontEnd::default(),
        }
    }
}
