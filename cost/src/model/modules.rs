//! The names that checkpoints give their modules, and the lists by which configs select them.

use std::collections::HashSet;

use fancy_regex::Regex;

use super::{Matrix, Model};

/// Where checkpoints keep their layers. The last two are those of multimodal models.
const LAYER_PREFIXES: [&str; 3] = [
    "model.layers",
    "language_model.model.layers",
    "model.language_model.layers",
];

/// One matrix of one layer, as a checkpoint names it.
pub(super) struct Module {
    pub matrix: Matrix,
    /// The path of its parent within the layer.
    parent: String,
    /// The projections that it is made of.
    parts: &'static [&'static str],
    /// Their name in a checkpoint or an engine that has fused them.
    fused: Option<&'static str>,
}

impl Module {
    /// The modules of a dense layer of `model`, or of a MoE layer.
    pub fn of_layer(model: &Model, family: &str, is_moe: bool) -> Vec<Self> {
        let mut modules = Vec::new();
        let mut add = |matrix, parent: &str, parts, fused| {
            modules.push(Self {
                matrix,
                parent: parent.to_owned(),
                parts,
                fused,
            });
        };
        let attention = "self_attn";
        match model.attention.latent {
            None => add(
                Matrix::Qkv,
                attention,
                &["q_proj", "k_proj", "v_proj"],
                Some("qkv_proj"),
            ),
            Some(latent) => {
                if latent.q_rank.is_some() {
                    let parts = &["q_a_proj", "kv_a_proj_with_mqa"];
                    add(
                        Matrix::LatentDown,
                        attention,
                        parts,
                        Some("fused_qkv_a_proj"),
                    );
                    add(Matrix::LatentQuery, attention, &["q_b_proj"], None);
                } else {
                    add(Matrix::LatentDown, attention, &["kv_a_proj_with_mqa"], None);
                    add(Matrix::LatentQuery, attention, &["q_proj"], None);
                }
                add(Matrix::LatentKv, attention, &["kv_b_proj"], None);
            }
        }
        add(Matrix::AttentionOutput, attention, &["o_proj"], None);

        let mlp = match family {
            "llama4_text" => "feed_forward",
            "mixtral" | "minimax_m2" => "block_sparse_moe",
            _ => "mlp",
        };
        let gate_up = &["gate_proj", "up_proj"];
        let Some(experts) = model.experts.filter(|_| is_moe) else {
            add(Matrix::MlpUp, mlp, gate_up, Some("gate_up_proj"));
            add(Matrix::MlpDown, mlp, &["down_proj"], None);
            return modules;
        };
        // Engines run a layer's experts as one kernel, so the first stands for all.
        let parts = match mlp {
            "block_sparse_moe" => &["w1", "w2", "w3"],
            _ => &["gate_proj", "up_proj", "down_proj"],
        };
        add(Matrix::Experts, &format!("{mlp}.experts.0"), parts, None);
        if experts.shared_width > 0 {
            let shared = match family {
                "llama4_text" | "qwen2_moe" => format!("{mlp}.shared_expert"),
                _ => format!("{mlp}.shared_experts"),
            };
            add(Matrix::SharedUp, &shared, gate_up, Some("gate_up_proj"));
            add(Matrix::SharedDown, &shared, &["down_proj"], None);
        }
        modules
    }

    /// For each of its parts in `layer`, every name that the part may go by.
    pub fn names(&self, layer: u32) -> Vec<Vec<String>> {
        let mut names_of_parts = Vec::new();
        for &part in self.parts {
            let mut names = Vec::new();
            for prefix in LAYER_PREFIXES {
                for leaf in [part].into_iter().chain(self.fused) {
                    names.push(format!("{prefix}.{layer}.{}.{leaf}", self.parent));
                }
            }
            names_of_parts.push(names);
        }
        names_of_parts
    }
}

/// A config's list of modules: names, globs, and regular expressions that start with `re:`.
///
/// A name or a glob selects every module whose dotted path holds it as whole components. So
/// `self_attn` selects all of attention, and `mlp.gate` does not select `mlp.gate_proj`.
pub(super) struct ModuleList {
    names: HashSet<String>,
    expressions: Vec<Regex>,
}

impl ModuleList {
    pub fn new(entries: &[impl AsRef<str>]) -> Result<Self, String> {
        let mut names = HashSet::new();
        let mut expressions = Vec::new();
        let mut globs = Vec::new();
        for entry in entries {
            let entry = entry.as_ref();
            if let Some(expression) = entry.strip_prefix("re:") {
                // Python's `re.match` holds a pattern to the start of the name.
                let anchored = Regex::new(&format!("^(?:{expression})"));
                expressions.push(anchored.map_err(|error| {
                    format!("`{entry}` is not a valid regular expression: {error}")
                })?);
            } else if entry.contains(['*', '?']) {
                let escaped = fancy_regex::escape(entry.trim_matches('.'));
                globs.push(escaped.replace(r"\*", ".*").replace(r"\?", "."));
            } else {
                names.insert(
                    entry
                        .trim_matches('.')
                        .trim_end_matches(".weight")
                        .to_owned(),
                );
            }
        }
        if !globs.is_empty() {
            let any = Regex::new(&format!(r"(?:^|\.)(?:{})(?:\.|$)", globs.join("|")));
            expressions.push(any.map_err(|error| format!("its globs cannot be read: {error}"))?);
        }
        Ok(Self { names, expressions })
    }

    /// Whether it selects the module that goes by `names`.
    pub fn selects(&self, names: &[String]) -> Result<bool, String> {
        for name in names {
            if self.has_part_of(name) {
                return Ok(true);
            }
            for expression in &self.expressions {
                let failed = |error| format!("`{expression}` cannot be matched: {error}");
                if expression.is_match(name).map_err(failed)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Whether any run of the components of `name` is listed. Lists can have tens of thousands of
    /// names, so the runs are looked up, and not the other way round.
    fn has_part_of(&self, name: &str) -> bool {
        if self.names.is_empty() {
            return false;
        }
        let mut rest = name;
        loop {
            let mut ends = rest
                .match_indices('.')
                .map(|(end, _)| end)
                .chain([rest.len()]);
            if ends.any(|end| self.names.contains(&rest[..end])) {
                return true;
            }
            match rest.split_once('.') {
                Some((_, after)) => rest = after,
                None => return false,
            }
        }
    }
}
