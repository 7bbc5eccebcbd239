//! The files of `data/profiles/`. Each is parsed only when it is needed.

use std::sync::{LazyLock, OnceLock};

use serde::Deserialize;

use super::sheet::DataSheet;

/// The name and the text of each file, as `build.rs` lists them.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/profiles.rs"));

pub(super) const BUILT_IN_COUNT: usize = FILES.len();

/// Words of a product's full name that do not tell built-in GPUs apart.
const IGNORED_WORDS: [&str; 9] = [
    "nvidia", "geforce", "sxm", "sxm4", "sxm5", "80gb", "hbm3", "server", "rtx",
];

/// One of the files.
#[derive(Debug, Clone, Copy)]
pub(super) struct BuiltInGpu {
    /// Less than [`BUILT_IN_COUNT`].
    pub index: usize,
}

impl BuiltInGpu {
    /// The fastest first, and then in order of name.
    pub fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<BuiltInGpu>> = LazyLock::new(|| {
            let mut all: Vec<_> = (0..BUILT_IN_COUNT)
                .map(|index| BuiltInGpu { index })
                .collect();
            all.sort_by(|a, b| b.sheet().bf16_tflops.total_cmp(&a.sheet().bf16_tflops));
            all
        });
        &ALL
    }

    /// The GPU called `name`, as data sheets and drivers spell it too.
    pub fn find(name: &str) -> Option<Self> {
        let wanted = search_key(name);
        let index = FILES
            .iter()
            .position(|(file_name, _)| search_key(file_name) == wanted)?;
        Some(Self { index })
    }

    pub fn text(self) -> &'static str {
        let (_, text) = FILES[self.index];
        text
    }

    /// Parses only what stands before the kernels, which are nearly all of a file.
    pub fn sheet(self) -> &'static DataSheet {
        #[derive(Deserialize)]
        struct SheetOnly {
            gpu: DataSheet,
        }
        static SHEETS: [OnceLock<DataSheet>; BUILT_IN_COUNT] =
            [const { OnceLock::new() }; BUILT_IN_COUNT];

        SHEETS[self.index].get_or_init(|| {
            let text = self.text();
            let end = text.find("\n[[kernels]]").map_or(text.len(), |at| at + 1);
            let start: SheetOnly = toml::from_str(&text[..end]).expect("a test reads each profile");
            start.gpu
        })
    }
}

/// What is left of a name without its case, its separators and [`IGNORED_WORDS`].
fn search_key(name: &str) -> String {
    name.to_lowercase()
        .split(['-', '_', ' '])
        .filter(|word| !IGNORED_WORDS.contains(word))
        .map(|word| word.trim_start_matches("rtx"))
        .collect()
}
