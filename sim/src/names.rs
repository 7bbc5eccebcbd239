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
        let mut nearest = None;
        // Each of the two measures runs from 0 to 1. Of equally near names, the first wins.
        let mut best_score = 1.0;
        for known in &self.known {
            let other = known.to_lowercase();
            let score = strsim::normalized_damerau_levenshtein(&name, &other)
                + strsim::jaro_winkler(&name, &other);
            if score > best_score {
                best_score = score;
                nearest = Some(known.as_str());
            }
        }
        nearest
    }

    fn advice(&self) -> String {
        let known = self.known.join(", ");
        match self.nearest() {
            Some(nearest) => format!("; did you mean `{nearest}`? Known: {known}"),
            None if self.known.is_empty() => "; there are none".to_owned(),
            None => format!("; use one of: {known}"),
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
