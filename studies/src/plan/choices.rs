//! The settings of a scenario, as `plan` takes them.

use schemars::{JsonSchema, Schema};
use serde::Deserialize;

use crate::Scenario;

/// A scenario in which `--gpu` may repeat.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = describe_policy)]
pub struct Choices {
    /// All its other settings.
    #[serde(flatten)]
    pub scenario: Scenario,
    /// A GPU type to try, built in or a profile file; may repeat [default: those with a --price, or
    /// h100]
    #[schemars(extend("value_name" = "GPU", "heading" = "Model and hardware"))]
    #[schemars(extend("comma_separated" = true))]
    #[serde(rename = "gpu")]
    pub gpus: Vec<String>,
}

fn describe_policy(schema: &mut Schema) {
    if let Some(help) = schema.pointer_mut("/properties/policy/description") {
        *help = "A policy to try, with its options; may repeat [default: vllm, trtllm and sglang]"
            .into();
    }
}
