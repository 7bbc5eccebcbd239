//! A dry run for LLM serving.
