//! Reads the ways in which quantization tools name a number format. Any other is refused by name.

use serde_json::Value;

use crate::precision::{INT4_GROUP_SIZE, Precision, int4_bytes};
use crate::weights::WeightFormat;

/// The values of `quant_method`, and of Model Optimizer's `quant_algo`, in lower case.
const METHODS: &[(&str, Precision)] = &[
    ("fp8", Precision::Fp8),
    ("fbgemm_fp8", Precision::Fp8),
    ("fp8_per_channel_per_token", Precision::Fp8),
    ("fp8_block", Precision::Fp8Block),
    ("fp8_pb_wo", Precision::Fp8Block),
    ("mxfp4", Precision::Mxfp4),
    ("nvfp4", Precision::Nvfp4),
    ("nvfp4_awq", Precision::Nvfp4),
    ("modelopt_fp4", Precision::Nvfp4),
    ("w4a16_nvfp4", Precision::Nvfp4),
    ("awq", Precision::Int4),
    ("gptq", Precision::Int4),
    ("int4_awq", Precision::Int4),
    ("w4a16_awq", Precision::Int4),
];

/// The weights that share a scale in the MX formats.
const MX_GROUP_SIZE: i64 = 32;

pub(super) fn not_modelled(name: &str) -> String {
    format!(
        "the quantization {name} is not modelled; bf16, fp8, block fp8, mxfp4, nvfp4 and \
         weight-only INT4 are"
    )
}

/// The format that `method` names, with the settings that stand beside it.
pub(super) fn of_method(method: &str, settings: &Value) -> Result<WeightFormat, String> {
    let key = method.to_lowercase();
    let Some(&(_, precision)) = METHODS.iter().find(|(name, _)| *name == key) else {
        return Err(not_modelled(&format!("`{method}`")));
    };
    match precision {
        Precision::Fp8 if settings["weight_block_size"].is_array() => {
            Ok(Precision::Fp8Block.into())
        }
        Precision::Int4 => int4_of_method(method, settings),
        _ => Ok(WeightFormat {
            is_weight_only: key.starts_with("w4a16"),
            ..precision.into()
        }),
    }
}

/// AWQ, GPTQ and Model Optimizer each have their own keys for the same settings.
fn int4_of_method(method: &str, settings: &Value) -> Result<WeightFormat, String> {
    let bits = settings["bits"].as_u64().or(settings["w_bit"].as_u64());
    if let Some(bits) = bits
        && bits != 4
    {
        return Err(not_modelled(&format!("INT{bits} (`{method}`)")));
    }
    let group_size = settings["group_size"]
        .as_i64()
        .or(settings["q_group_size"].as_i64())
        .unwrap_or(INT4_GROUP_SIZE);
    let is_asymmetric = match settings["sym"].as_bool() {
        Some(is_symmetric) => !is_symmetric,
        None => method.eq_ignore_ascii_case("awq"),
    };
    let has_zero_points = settings["zero_point"]
        .as_bool()
        .or(settings["has_zero_point"].as_bool())
        .unwrap_or(is_asymmetric);
    Ok(int4(group_size, has_zero_points))
}

/// The format of one of the `config_groups` of compressed-tensors.
pub(super) fn of_group(group: &Value) -> Result<WeightFormat, String> {
    let weights = &group["weights"];
    let kind = weights["type"].as_str().unwrap_or("int");
    let bits = weights["num_bits"].as_u64().unwrap_or(8);
    let group_size = weights["group_size"].as_i64().unwrap_or(0);
    let activation_bits = group["input_activations"]["num_bits"]
        .as_u64()
        .unwrap_or(16);
    let is_weight_only = activation_bits == 16;
    let name = match kind {
        "float" if group_size == MX_GROUP_SIZE => format!("MXFP{bits}"),
        "float" => format!("FP{bits}"),
        _ => format!("{}{bits}", kind.to_uppercase()),
    };
    let precision = match name.as_str() {
        "INT4" if is_weight_only => return Ok(int4(group_size, weights["symmetric"] == false)),
        "MXFP4" => return Ok(Precision::Mxfp4.into()),
        "FP8" if weights["strategy"] == "block" => Precision::Fp8Block,
        "FP8" => Precision::Fp8,
        "FP4" if is_weight_only || activation_bits == 4 => Precision::Nvfp4,
        _ => return Err(not_modelled(&format!("{name} (W{bits}A{activation_bits})"))),
    };
    Ok(WeightFormat {
        is_weight_only,
        ..precision.into()
    })
}

fn int4(group_size: i64, has_zero_points: bool) -> WeightFormat {
    WeightFormat {
        bytes: int4_bytes(group_size, has_zero_points),
        ..Precision::Int4.into()
    }
}

/// The precision of the KV cache, if `settings` state one.
pub(super) fn of_kv_cache(settings: &Value) -> Result<Option<Precision>, String> {
    let scheme = &settings["kv_cache_scheme"];
    let name = match settings["kv_cache_quant_algo"].as_str().or(scheme.as_str()) {
        Some(name) => name.to_uppercase(),
        None => match scheme["num_bits"].as_u64() {
            Some(bits) if scheme["type"] == "int" => format!("INT{bits}"),
            Some(bits) => format!("FP{bits}"),
            None => return Ok(None),
        },
    };
    match name.as_str() {
        "FP8" => Ok(Some(Precision::Fp8)),
        "NONE" => Ok(None),
        _ => Err(format!(
            "a KV cache in {name} is not modelled; bf16 and fp8 are"
        )),
    }
}
