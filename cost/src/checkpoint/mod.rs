//! Reads what a Hugging Face checkpoint says about itself: its config and its quantization.

mod config;
mod families;
mod files;
mod formats;
mod modules;
mod quantization;

pub(crate) use config::ModelConfig;
pub(crate) use families::QkNorm;
pub(crate) use files::CheckpointFiles;
pub(crate) use modules::CheckpointModule;
pub(crate) use quantization::Quantization;
