//! The kernels. Each allocates its one result, and nothing else.

use std::sync::Arc;

use crate::tensor::{Heap, Shape, Tensor};

/// A function of one tensor, `a`, or of two, `a` and `b`.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// The matrix product.
    MatMul,
    /// Swaps rows and columns.
    Transpose,
    /// `a + factor * b`.
    Add(f32),
    /// `tanh(a)`.
    Tanh,
    /// The gradient at tanh's input, from its result `a` and the gradient `b` there.
    TanhBackward,
    /// The mean of the squares, as a 1 by 1 matrix.
    MeanSquare,
    /// The gradient at that op's input `a`, from the gradient `b` at its result.
    MeanSquareBackward,
}

impl Op {
    /// The shape of its result.
    pub fn shape(self, inputs: &[&Tensor]) -> Shape {
        let [rows, columns] = inputs[0].shape;
        match self {
            Self::MatMul => [rows, inputs[1].shape[1]],
            Self::Transpose => [columns, rows],
            Self::MeanSquare => [1, 1],
            _ => [rows, columns],
        }
    }

    /// Computes its result.
    pub fn compute(self, heap: &Arc<Heap>, inputs: &[&Tensor]) -> Tensor {
        let (shape, inner) = (self.shape(inputs), inputs[0].shape[1]);
        let value = |a: &[f32], b: &[f32], at: usize| {
            let (row, column) = (at / shape[1], at % shape[1]);
            match self {
                Self::MatMul => (0..inner)
                    .map(|k| a[row * inner + k] * b[k * shape[1] + column])
                    .sum(),
                Self::Transpose => a[column * inner + row],
                Self::Add(factor) => a[at] + factor * b[at],
                Self::Tanh => a[at].tanh(),
                Self::TanhBackward => (1.0 - a[at] * a[at]) * b[at],
                Self::MeanSquare => a.iter().map(|a| a * a).sum::<f32>() / a.len() as f32,
                Self::MeanSquareBackward => 2.0 * a[at] / a.len() as f32 * b[0],
            }
        };
        let (first, last) = (inputs[0], inputs[inputs.len() - 1]);
        first.read(|a| last.read(|b| Tensor::from_fn(heap, shape, |at| value(a, b, at))))
    }
}
