//! Attention as a graph of plain operations, in the pattern that cuDNN fuses into one kernel.
//!
//! cuDNN's single attention operation has no causal mask before release 9.21, and PyTorch installs
//! older ones.

use std::rc::Rc;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendDescriptorType_t::*, cudnnDataType_t as DataType,
    cudnnDataType_t::*, cudnnPointwiseMode_t as Mode, cudnnPointwiseMode_t::*,
    cudnnReduceTensorOp_t as Reduce, cudnnReduceTensorOp_t::*,
};

use super::backend::{AttributeValue::*, Descriptor};
use crate::cuda::layout::PAGE;
use crate::{HeadShape, Result, TimedBatch};

/// The ids of the queries, the keys, the values and the output.
pub(super) const OPERANDS: [i64; 4] = [1, 2, 3, 4];

struct Tensor {
    descriptor: Rc<Descriptor>,
    columns: i64,
}

/// A tensor of one value, which the host passes with each call.
pub(super) struct Scalar {
    pub id: i64,
    pub bits: u32,
}

/// Where a tensor's values are.
#[derive(PartialEq)]
enum Storage {
    Device,
    Host,
    /// Only inside the fused kernel.
    Virtual,
}

/// Tensors are (batch, heads, rows, columns).
pub(super) struct AttentionGraph {
    pub operations: Vec<Rc<Descriptor>>,
    pub scalars: Vec<Scalar>,
    /// The first three sizes of every virtual tensor.
    rows: [i64; 3],
    last_id: i64,
}

impl AttentionGraph {
    /// The attention of the prompts of `batch`.
    pub fn attention(heads: HeadShape, batch: TimedBatch) -> Result<Self> {
        let key_count = batch.prefix + batch.chunk;
        let [prompts, chunk, keys, slots] = [
            batch.prompts,
            batch.chunk,
            key_count,
            key_count.next_multiple_of(PAGE),
        ]
        .map(i64::from);
        let [query, kv, dim] = [heads.query, heads.kv, heads.dim].map(i64::from);
        let [qkv_width, out_width, kv_width] =
            [heads.qkv_width(), heads.query_width(), heads.kv_width()].map(i64::from);
        let operand = |index: usize, sizes, strides| {
            tensor(
                OPERANDS[index],
                CUDNN_DATA_BFLOAT16,
                sizes,
                strides,
                Storage::Device,
            )
        };
        let rows = [prompts, query, chunk, dim];
        let cache = slots * kv_width;
        let queries = operand(0, rows, [chunk * qkv_width, dim, qkv_width, 1])?;
        let transposed_keys = operand(1, [prompts, kv, dim, keys], [cache, dim, 1, kv_width])?;
        let values = operand(2, [prompts, kv, keys, dim], [cache, dim, kv_width, 1])?;
        let out = operand(3, rows, [chunk * out_width, dim, out_width, 1])?;

        let mut graph = Self {
            operations: Vec::new(),
            scalars: Vec::new(),
            rows: [prompts, query, chunk],
            last_id: OPERANDS[3],
        };
        let scores = graph.virtual_tensor(CUDNN_DATA_FLOAT, keys)?;
        graph.multiply(&queries, &transposed_keys, &scores)?;
        let scale = graph.scalar(
            CUDNN_DATA_FLOAT,
            (heads.dim as f32).sqrt().recip().to_bits(),
        )?;
        let scores = graph.apply(CUDNN_POINTWISE_MUL, &[&scores, &scale], CUDNN_DATA_FLOAT)?;
        let scores = graph.mask(&scores, batch)?;
        let weights = graph.softmax(&scores)?;
        graph.multiply(&weights, &values, &out)?;
        Ok(graph)
    }

    /// Hides the keys after each query. cuDNN skips their tiles only if it is written this way.
    fn mask(&mut self, scores: &Tensor, batch: TimedBatch) -> Result<Tensor> {
        let mut index =
            |axis| self.pointwise(CUDNN_POINTWISE_GEN_INDEX, axis, &[scores], CUDNN_DATA_INT32);
        let mut row = index(2)?;
        let column = index(3)?;
        if batch.prefix > 0 {
            let keys = batch.prefix + batch.chunk;
            for (mode, count) in [
                (CUDNN_POINTWISE_ADD, keys),
                (CUDNN_POINTWISE_SUB, batch.chunk),
            ] {
                let count = self.scalar(CUDNN_DATA_INT32, count)?;
                row = self.apply(mode, &[&row, &count], CUDNN_DATA_INT32)?;
            }
        }
        let visible = self.apply(CUDNN_POINTWISE_CMP_GE, &[&row, &column], CUDNN_DATA_BOOLEAN)?;
        let hidden = self.scalar(CUDNN_DATA_FLOAT, f32::NEG_INFINITY.to_bits())?;
        self.apply(
            CUDNN_POINTWISE_BINARY_SELECT,
            &[scores, &hidden, &visible],
            CUDNN_DATA_FLOAT,
        )
    }

    fn softmax(&mut self, scores: &Tensor) -> Result<Tensor> {
        let row_max = self.reduce(CUDNN_REDUCE_TENSOR_MAX, scores)?;
        let shifted = self.apply(CUDNN_POINTWISE_SUB, &[scores, &row_max], CUDNN_DATA_FLOAT)?;
        let exponentials = self.apply(CUDNN_POINTWISE_EXP, &[&shifted], CUDNN_DATA_FLOAT)?;
        let sum = self.reduce(CUDNN_REDUCE_TENSOR_ADD, &exponentials)?;
        // Nothing reads the log of the sum, but cuDNN knows a softmax by it.
        let log = self.apply(CUDNN_POINTWISE_LOG, &[&sum], CUDNN_DATA_FLOAT)?;
        self.apply(CUDNN_POINTWISE_ADD, &[&row_max, &log], CUDNN_DATA_FLOAT)?;
        self.apply(
            CUDNN_POINTWISE_DIV,
            &[&exponentials, &sum],
            CUDNN_DATA_BFLOAT16,
        )
    }

    fn multiply(&mut self, a: &Tensor, b: &Tensor, product: &Tensor) -> Result<()> {
        let precision = [(CUDNN_ATTR_MATMUL_COMP_TYPE, Type(CUDNN_DATA_FLOAT))];
        let operation = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR, &precision)?;
        self.operations.push(Descriptor::new(
            CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATION_MATMUL_DESC, Part(&operation)),
                (CUDNN_ATTR_OPERATION_MATMUL_ADESC, Part(&a.descriptor)),
                (CUDNN_ATTR_OPERATION_MATMUL_BDESC, Part(&b.descriptor)),
                (CUDNN_ATTR_OPERATION_MATMUL_CDESC, Part(&product.descriptor)),
            ],
        )?);
        Ok(())
    }

    fn apply(&mut self, mode: Mode, inputs: &[&Tensor], dtype: DataType) -> Result<Tensor> {
        self.pointwise(mode, -1, inputs, dtype)
    }

    /// An operation on each value. `axis` is the one to count along, or -1.
    fn pointwise(
        &mut self,
        mode: Mode,
        axis: i64,
        inputs: &[&Tensor],
        dtype: DataType,
    ) -> Result<Tensor> {
        let is_float = dtype == CUDNN_DATA_BFLOAT16 || mode == CUDNN_POINTWISE_GEN_INDEX;
        let operation = Descriptor::new(
            CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
            &[
                (CUDNN_ATTR_POINTWISE_MODE, Pointwise(mode)),
                (
                    CUDNN_ATTR_POINTWISE_MATH_PREC,
                    Type(if is_float { CUDNN_DATA_FLOAT } else { dtype }),
                ),
                (CUDNN_ATTR_POINTWISE_AXIS, Integers(&[axis])),
            ],
        )?;
        let out = self.virtual_tensor(dtype, inputs[0].columns)?;
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let mut attributes = vec![
            (
                CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
                Part(&operation),
            ),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, Part(&out.descriptor)),
        ];
        attributes.extend(
            names
                .into_iter()
                .zip(inputs.iter().map(|input| Part(&input.descriptor))),
        );
        let kind = CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR;
        self.operations.push(Descriptor::new(kind, &attributes)?);
        Ok(out)
    }

    /// Joins each row into one value.
    fn reduce(&mut self, mode: Reduce, rows: &Tensor) -> Result<Tensor> {
        let operation = Descriptor::new(
            CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
            &[
                (CUDNN_ATTR_REDUCTION_OPERATOR, Reduction(mode)),
                (CUDNN_ATTR_REDUCTION_COMP_TYPE, Type(CUDNN_DATA_FLOAT)),
            ],
        )?;
        let out = self.virtual_tensor(CUDNN_DATA_FLOAT, 1)?;
        self.operations.push(Descriptor::new(
            CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATION_REDUCTION_DESC, Part(&operation)),
                (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, Part(&rows.descriptor)),
                (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, Part(&out.descriptor)),
            ],
        )?);
        Ok(out)
    }

    /// A virtual tensor with a row for each query.
    fn virtual_tensor(&mut self, dtype: DataType, columns: i64) -> Result<Tensor> {
        let [prompts, heads, rows] = self.rows;
        let strides = [heads * rows * columns, rows * columns, columns, 1];
        self.last_id += 1;
        tensor(
            self.last_id,
            dtype,
            [prompts, heads, rows, columns],
            strides,
            Storage::Virtual,
        )
    }

    fn scalar(&mut self, dtype: DataType, bits: u32) -> Result<Tensor> {
        self.last_id += 1;
        self.scalars.push(Scalar {
            id: self.last_id,
            bits,
        });
        tensor(self.last_id, dtype, [1; 4], [1; 4], Storage::Host)
    }
}

fn tensor(
    id: i64,
    dtype: DataType,
    sizes: [i64; 4],
    strides: [i64; 4],
    storage: Storage,
) -> Result<Tensor> {
    let descriptor = Descriptor::new(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        &[
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Integers(&[id])),
            (CUDNN_ATTR_TENSOR_DATA_TYPE, Type(dtype)),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Integers(&sizes)),
            (CUDNN_ATTR_TENSOR_STRIDES, Integers(&strides)),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Integers(&[16])),
            (
                CUDNN_ATTR_TENSOR_IS_VIRTUAL,
                Flag(storage == Storage::Virtual),
            ),
            (
                CUDNN_ATTR_TENSOR_IS_BY_VALUE,
                Flag(storage == Storage::Host),
            ),
        ],
    )?;
    Ok(Tensor {
        descriptor,
        columns: sizes[3],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// cuDNN checks descriptors without a GPU. Only planning and running need one.
    #[test]
    #[ignore = "needs cuDNN on LD_LIBRARY_PATH"]
    fn cudnn_accepts_the_attention_graph() {
        let heads = HeadShape {
            query: 32,
            kv: 8,
            dim: 128,
        };
        for batch in [
            TimedBatch::prefill(1, 16, 0),
            TimedBatch::prefill(3, 75, 40),
            TimedBatch::prefill(1, 8192, 32_768),
        ] {
            let graph = AttentionGraph::attention(heads, batch).unwrap();
            let operations = [(CUDNN_ATTR_OPERATIONGRAPH_OPS, Parts(&graph.operations))];
            Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &operations).unwrap();
        }
        assert!(Descriptor::new(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, &[]).is_err());
    }
}
