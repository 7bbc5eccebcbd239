//! The format in which each matrix of a model is stored.

use super::Model;
use crate::Precision;

/// A kind of weight matrix. Projections that engines fuse into one GEMM are one matrix.
///
/// They are in rising order of size, as far as that is the same in every model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Matrix {
    /// The output head.
    Head,
    /// MLA's projections down to the compressed query and KV.
    LatentDown,
    /// MLA's projection up to the queries.
    LatentQuery,
    /// MLA's projection up to the keys and values.
    LatentKv,
    /// The query, key and value projections.
    Qkv,
    /// Attention's output projection.
    AttentionOutput,
    /// The down projection of the shared experts.
    SharedDown,
    /// Their gate and up projections.
    SharedUp,
    /// The down projection of a dense MLP.
    MlpDown,
    /// Its gate and up projections.
    MlpUp,
    /// All three projections of every routed expert.
    Experts,
}

/// How the weights of a matrix are stored and multiplied.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WeightFormat {
    /// Their number format.
    pub precision: Precision,
    /// Bytes for each weight, with its share of the scales and zero points.
    pub bytes: f64,
    /// Whether activations stay in 16 bits, and a kernel such as Marlin widens the weights.
    pub is_weight_only: bool,
}

impl From<Precision> for WeightFormat {
    fn from(precision: Precision) -> Self {
        Self {
            precision,
            bytes: precision.bytes(),
            is_weight_only: precision == Precision::Int4,
        }
    }
}

impl WeightFormat {
    /// The precision whose kernels price it. Weight-only formats all run on those for INT4.
    pub(crate) fn kernel_precision(self) -> Precision {
        if self.is_weight_only {
            Precision::Int4
        } else {
            self.precision
        }
    }
}

/// The layers in which one kind of matrix has one format.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WeightGroup {
    /// The kind of matrix.
    pub matrix: Matrix,
    /// Its format.
    pub format: WeightFormat,
    /// How many layers have it so. The output head counts as one.
    pub layers: u32,
}

/// Counts `group` in with any of its matrix and format.
pub(super) fn add_group(groups: &mut Vec<WeightGroup>, group: WeightGroup) {
    let is_alike =
        |other: &&mut WeightGroup| other.matrix == group.matrix && other.format == group.format;
    match groups.iter_mut().find(is_alike) {
        Some(alike) => alike.layers += group.layers,
        None => groups.push(group),
    }
}

/// The precision that a checkpoint is known by: that of its largest quantized matrices.
pub(super) fn main_precision(groups: &[WeightGroup]) -> Precision {
    let quantized = groups
        .iter()
        .filter(|group| group.format.precision != Precision::Bf16);
    let largest = quantized.max_by_key(|group| (group.matrix, group.layers));
    largest.map_or(Precision::Bf16, |group| group.format.precision)
}

/// Whether quantizing a whole model to `precision` includes `matrix`.
pub(super) fn is_covered(matrix: Matrix, precision: Precision, has_experts: bool) -> bool {
    if precision == Precision::Mxfp4 && has_experts {
        matrix == Matrix::Experts
    } else {
        matrix != Matrix::Head
    }
}

impl Model {
    /// The formats of `matrix`. There are none if the model has no such matrix.
    pub(crate) fn groups_of(&self, matrix: Matrix) -> impl Iterator<Item = &WeightGroup> {
        self.weights
            .iter()
            .filter(move |group| group.matrix == matrix)
    }

    /// The model as `--quantization` serves it.
    ///
    /// What a quantized checkpoint keeps in 16 bits stays so. As in vLLM, `fp8` keeps its blocks.
    pub(crate) fn quantized(self, precision: Precision) -> Self {
        let keeps_blocks = precision == Precision::Fp8 && self.precision == Precision::Fp8Block;
        if precision == self.precision || keeps_blocks {
            return self;
        }
        let mut weights = Vec::new();
        for &group in &self.weights {
            let is_excluded =
                self.precision != Precision::Bf16 && group.format.precision == Precision::Bf16;
            let is_quantized =
                !is_excluded && is_covered(group.matrix, precision, self.experts.is_some());
            let format = if is_quantized {
                precision
            } else {
                Precision::Bf16
            }
            .into();
            add_group(&mut weights, WeightGroup { format, ..group });
        }
        Self {
            precision: main_precision(&weights),
            weights,
            ..self
        }
    }
}
