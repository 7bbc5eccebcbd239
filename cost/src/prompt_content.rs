//! The value of `--prompt-content`.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the prompts of a load hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PromptContent {
    /// Random tokens, as benchmarks send. The outputs are much alike, and crowd on few experts
    Random,
    /// Real text
    #[default]
    Text,
}

impl fmt::Display for PromptContent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
