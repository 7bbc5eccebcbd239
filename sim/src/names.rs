//! The error for a name that is not known, shared by every crate that looks one up.

/// A name that matches nothing. Its message suggests the nearest known one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} `{name}`{}", self.advice())]
pub struct UnknownName {
    /// What was looked for, such as `"policy"`.
    pub kind: String,
    /// The name as it was given.
    pub name: String,
    /// The names that would have worked.
    pub known: Vec<String>,
}

impl UnknownName {
    /// The error for `name`, which is not among `known`.
    pub fn new(kind: &str, name: &str, known: impl IntoIterator<Item: ToString>) -> Self {
        let known = known.into_iter().map(|name| name.to_string()).collect();
        Self {
            kind: kind.to_owned(),
            name: name.to_owned(),
            known,
        }
    }

    /// The known name that looks most like the given one, if any is close.
    pub fn nearest(&self) -> Option<&str> {
        let name = self.name.to_lowercase();
        let scored = self.known.iter().rev().map(|known| {
            let other = known.to_lowercase();
            let edits = strsim::normalized_damerau_levenshtein(&name, &other);
            (edits + strsim::jaro_winkler(&name, &other), known.as_str())
        });
        scored
            .filter(|(score, _)| *score > 1.0)
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, name)| name)
    }

    fn advice(&self) -> String {
        match self.nearest() {
            Some(nearest) => {
                format!(
                    "; did you mean `{nearest}`? Known: {}",
                    self.known.join(", ")
                )
            }
            None if self.known.is_empty() => "; there are none".to_owned(),
            None => format!("; use one of: {}", self.known.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_only_a_name_that_is_close() {
        let error = |name| UnknownName::new("policy", name, ["vllm", "trtllm", "sglang"]);
        assert_eq!(error("vlm").nearest(), Some("vllm"));
        assert_eq!(error("TRT-LLM").nearest(), Some("trtllm"));
        assert_eq!(
            error("orca").to_string(),
            "unknown policy `orca`; use one of: vllm, trtllm, sglang"
        );
    }
}
