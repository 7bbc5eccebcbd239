//! A GPU's profile: its data sheet, and its kernels' fitted times.

mod call;
mod sheet;
mod surface;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use dryserve_sim::{Runtime, UnknownName, Version};
use serde::{Deserialize, Serialize};

pub use call::{Call, Heads, Kernel, MoeBackend};
use sheet::BUILT_IN;
pub use sheet::DataSheet;
pub(crate) use surface::Grid;
pub use surface::Surface;

use crate::error::read_text;
use crate::{Error, Tuning};

/// The format that this release writes.
const VERSION: u32 = 1;

/// The data sheet of the built-in GPU called `name`.
pub(crate) fn built_in_sheet(name: &str) -> Option<&'static DataSheet> {
    sheet::position(name).map(|index| &BUILT_IN[index].sheet)
}

/// What `--gpu` names. Only `version` and `gpu` are needed: missing kernels are borrowed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    version: u32,
    /// The data sheet.
    pub gpu: DataSheet,
    /// Who measured the timings, when, and with which driver and libraries. Free text by key.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub provenance: BTreeMap<String, String>,
    /// The release of each engine whose kernels were timed. Older releases are priced as slower.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub releases: BTreeMap<Runtime, String>,
    /// End-to-end parameters fitted to one deployment, in place of the built-in ones.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub engines: BTreeMap<Runtime, Tuning>,
    /// The fitted kernels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernels: Vec<Surface>,
    /// The file that it was read from.
    #[serde(skip)]
    pub path: Option<PathBuf>,
}

impl Profile {
    /// A profile with nothing but a data sheet.
    pub fn new(gpu: DataSheet) -> Self {
        let (provenance, releases, engines, kernels) = Default::default();
        Self {
            version: VERSION,
            gpu,
            provenance,
            releases,
            engines,
            kernels,
            path: None,
        }
    }

    /// The data sheets of the built-in GPUs.
    pub fn data_sheets() -> impl Iterator<Item = &'static DataSheet> {
        BUILT_IN.iter().map(|gpu| &gpu.sheet)
    }

    /// Finds a profile by a built-in name or a path. A path may leave out `.toml`.
    pub fn find(name: &str) -> Result<Arc<Self>, Error> {
        if let Some(index) = sheet::position(name) {
            return Ok(Self::built_in(index).clone());
        }
        let paths = [
            name.into(),
            format!("{name}.toml").into(),
            Path::new(name).join("profile.toml"),
        ];
        match paths.iter().find(|path: &&PathBuf| path.is_file()) {
            Some(path) => Self::read(path).map(Arc::new),
            None if name.contains(['/', '.']) => Self::read(Path::new(name)).map(Arc::new),
            None => Err(UnknownName::new("GPU", name, Self::data_sheets().map(|g| &g.name)).into()),
        }
    }

    fn built_in(index: usize) -> &'static Arc<Self> {
        static PARSED: [OnceLock<Arc<Profile>>; BUILT_IN.len()] =
            [const { OnceLock::new() }; BUILT_IN.len()];
        let parse = || toml::from_str(BUILT_IN[index].profile).expect("a test reads every profile");
        PARSED[index].get_or_init(|| Arc::new(parse()))
    }

    /// The built-in profiles, those most like this GPU first.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = &Self> {
        let mut order: Vec<_> = (0..BUILT_IN.len()).collect();
        let distance = |index: usize| self.gpu.distance(&BUILT_IN[index].sheet);
        order.sort_by(|&a, &b| distance(a).total_cmp(&distance(b)));
        order.into_iter().map(|index| &**Self::built_in(index))
    }

    /// Reads and checks a profile file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let profile = Self::parse(&read_text(path, 16)?).map_err(|text| Error::file(path, text))?;
        Ok(Self {
            path: Some(path.to_owned()),
            ..profile
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let Header { version } = toml::from_str(text).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!(
                "is a version {version} profile; this release reads version {VERSION}"
            ));
        }
        let profile: Self = toml::from_str(text).map_err(|error| error.to_string())?;
        profile.gpu.check()?;
        for release in profile.releases.values() {
            release
                .parse::<Version>()
                .map_err(|error| format!("`releases`: {error}"))?;
        }
        profile
            .kernels
            .iter()
            .try_for_each(|surface| surface.grid().map(drop))?;
        let mut values = profile.engines.values().flat_map(|tuning| tuning.values());
        match values.find(|(_, value)| !(0.0..=1e9).contains(value)) {
            Some((name, value)) => Err(format!("`{name}` is {value}; it must be from 0 to 1e9")),
            None => Ok(profile),
        }
    }

    /// The text of its file.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a profile has only tables, numbers and strings")
    }

    /// The key in [`provenance`](Self::provenance) that says how `runtime` was calibrated.
    pub fn calibration_key(runtime: Runtime) -> String {
        format!("{runtime:?}_calibrated_to").to_lowercase()
    }

    /// Where it came from, for reports.
    pub fn origin(&self) -> String {
        match &self.path {
            Some(path) => path.display().to_string(),
            None => format!("built-in {}", self.gpu.name),
        }
    }

    /// The best surface for `runtime` among those that `suit`: its own, or else another engine's.
    /// Of several backends, the usual one is the one that was timed on the most shapes.
    pub(crate) fn surface(
        &self,
        runtime: Runtime,
        suit: impl Fn(&Surface) -> bool,
    ) -> Option<&Surface> {
        self.kernels
            .iter()
            .filter(|surface| suit(surface))
            .min_by_key(|surface| {
                let rank = match surface.engine {
                    Some(engine) if engine == runtime => 0,
                    None => 1,
                    // vLLM and SGLang share most of their kernel libraries.
                    Some(Runtime::Vllm | Runtime::SgLang) => 2,
                    Some(Runtime::TrtLlm) => 3,
                };
                (rank, std::cmp::Reverse(surface.timings))
            })
    }
}
