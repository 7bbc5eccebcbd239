//! Launch flags as people note them down beside a measurement.

use dryserve_cost::MoeBackend;
use dryserve_policies::OptionRow;

/// The words of text such as `--max-model-len 4096` or `max_model_len=4096; CPU KV offload 8 GiB`.
/// They are in lower case, with underscores for dashes and none in front.
pub(crate) struct NotedFlags {
    words: Vec<String>,
}

impl NotedFlags {
    pub fn new(text: &str) -> Self {
        let text = text.to_lowercase().replace('-', "_");
        let words = text
            .split([' ', ';', ',', '=', ':', '{', '}', '"', '\''])
            .map(|word| word.trim_start_matches('_'))
            .filter(|word| !word.is_empty())
            .map(str::to_owned)
            .collect();
        Self { words }
    }

    /// The words that follow the first occurrence of `phrase`.
    fn words_after(&self, phrase: &str) -> Option<&[String]> {
        let wanted: Vec<_> = phrase.split(' ').collect();
        let start = self
            .words
            .windows(wanted.len())
            .position(|window| window == wanted)?;
        Some(&self.words[start + wanted.len()..])
    }

    pub fn has(&self, phrase: &str) -> bool {
        self.words_after(phrase).is_some()
    }

    /// The number after `phrase`.
    pub fn number<T: std::str::FromStr>(&self, phrase: &str) -> Option<T> {
        self.words_after(phrase)?.first()?.parse().ok()
    }

    /// The setting of a switch, by its name with or without `no`.
    pub fn switch(&self, name: &str) -> Option<bool> {
        if self.has(&format!("no_{name}")) || self.has(&format!("{name} false")) {
            Some(false)
        } else if self.has(name) {
            Some(true)
        } else {
            None
        }
    }

    /// The value of an engine's option, as `--policy` would take it. A choice that is not modelled
    /// is left out, and a number that is out of range is passed on for the policy to refuse.
    pub fn option(&self, row: &OptionRow) -> Option<String> {
        if row.is_switch() {
            return self.switch(row.key).map(|is_on| is_on.to_string());
        }
        if let Some(number) = self.number::<f64>(row.key) {
            return Some(number.to_string());
        }
        let word = self.words_after(row.key)?.first()?;
        row.accepts(word).then(|| word.clone())
    }

    pub fn moe_backend(&self) -> Option<MoeBackend> {
        if self.has("vllm_mxfp4_use_marlin 1") {
            return Some(MoeBackend::Marlin);
        }
        let words = ["moe backend", "moe_backend", "moe_runner_backend"]
            .iter()
            .find_map(|phrase| self.words_after(phrase))?;
        dryserve_settings::choice_named("MoE backend", words.first()?).ok()
    }

    /// The CPU memory of the engine's own KV offloading. A bare number is in GiB.
    pub fn offloaded_gib(&self) -> Option<f64> {
        if self.has("lmcache") {
            return None;
        }
        let words = ["kv_offloading_size", "kv offload"]
            .iter()
            .find_map(|phrase| self.words_after(phrase))?;
        // The unit is either joined to the number, or the next word.
        let size = words[..words.len().min(2)].join(" ");
        let unit = size.trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
        let mut gib: f64 = size.strip_suffix(unit)?.parse().ok()?;
        if unit.trim().starts_with("mib") {
            gib /= 1024.0;
        }
        (gib > 0.0).then_some(gib)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_any_spelling() {
        let flags = NotedFlags::new(
            "vllm serve m --max-model-len 32768 --no-async-scheduling; timeout_iters=60",
        );
        assert_eq!(flags.number("max_model_len"), Some(32768));
        assert_eq!(flags.number("timeout_iters"), Some(60));
        assert_eq!(flags.number::<u32>("batch_wait_timeout_iters"), None);
        assert_eq!(flags.switch("async_scheduling"), Some(false));
        assert_eq!(flags.switch("enable_chunked_prefill"), None);
    }

    #[test]
    fn an_option_is_read_by_its_row() {
        use dryserve_policies::engines::vllm::options::{
            BLOCK_SIZE, CUDAGRAPH_MODE, ENFORCE_EAGER,
        };

        let read = |text, row: &OptionRow| NotedFlags::new(text).option(row);
        assert_eq!(read("--block-size 64", &BLOCK_SIZE).unwrap(), "64");
        assert_eq!(
            read("--enforce-eager --block-size 64", &ENFORCE_EAGER).unwrap(),
            "true"
        );
        assert_eq!(
            read("enforce_eager=False", &ENFORCE_EAGER).unwrap(),
            "false"
        );
        assert_eq!(
            read(r#"{"cudagraph_mode": "PIECEWISE"}"#, &CUDAGRAPH_MODE).unwrap(),
            "piecewise"
        );
        assert_eq!(read("cudagraph_mode=FULL", &CUDAGRAPH_MODE), None);
    }

    #[test]
    fn kv_is_offloaded_only_where_a_size_is_given() {
        let gib = |text| NotedFlags::new(text).offloaded_gib();
        assert_eq!(gib("--kv-offloading-size=2.5"), Some(2.5));
        assert_eq!(gib("max_model_len=4096; CPU KV offload 8 GiB"), Some(8.0));
        assert_eq!(gib("--kv-offloading-size 4 --max-model-len 100"), Some(4.0));
        assert_eq!(gib("KV offload 32GiB"), Some(32.0));
        assert_eq!(gib("KV offload: 512 MiB"), Some(0.5));
        assert_eq!(
            gib("--kv-offloading-size 8 --kv-offloading-backend lmcache"),
            None
        );
        assert_eq!(gib("CPU KV offload; tracing on"), None);
        assert_eq!(gib("--kv-offloading-size 0 --cpu-offload-gb 4"), None);
    }
}
