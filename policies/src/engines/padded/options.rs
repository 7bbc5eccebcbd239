//! The padded batcher's option table. `hibachi` is a library, so its options have no flags.

use std::ops::RangeInclusive;

use dryserve_sim::{MAX_TOKENS, Version};

use super::releases::RELEASES;
use crate::setup::SharedFlag;
use crate::setup::option_table::{Integer, option, option_table};

option_table! {
    /// The release whose defaults and behaviour apply
    VERSION: RangeInclusive<Version> = option("version", &RELEASES.versions());

    /// Rows of the batch tensor
    SLOTS: Integer = option("slots", &(1..=4096))
        .same_as(SharedFlag::MaxNumSeqs);

    /// The longest prompt plus output; at most the model's
    MAX_MODEL_LEN: Integer = option("max_model_len", &(2..=MAX_TOKENS))
        .same_as(SharedFlag::MaxModelLen);
}
