//! A plot, once it is drawn.

use crate::out_dir::OutFile;

/// A finished plot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Figure {
    /// Its file's name, without the extension.
    pub name: String,
    /// Its title, which the drawing shows too.
    pub title: String,
    /// How to read it. A page shows this underneath.
    pub caption: String,
    pub(super) svg: String,
}

impl Figure {
    /// With a sentence on how to read it.
    pub fn caption(self, caption: impl Into<String>) -> Self {
        Self {
            caption: caption.into(),
            ..self
        }
    }

    /// The drawing, which is empty without the `plots` feature.
    pub fn svg(&self) -> &str {
        &self.svg
    }

    /// The drawing as `NAME.svg`.
    pub fn file(&self) -> OutFile {
        OutFile::new(format!("{}.svg", self.name), self.svg.as_str())
    }
}
