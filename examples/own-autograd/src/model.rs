//! A residual MLP that learns to cancel a function of its input.

use std::sync::Arc;

use crate::Result;
use crate::autograd::{Runtime, Tape};
use crate::ops::Op;
use crate::tensor::{Heap, Tensor};

const ROWS: usize = 512;
const WIDTH: usize = 8;
const BLOCKS: usize = 16;
const LEARNING_RATE: f32 = 0.2;

/// The weights, and the one batch that they are trained on.
pub struct Model {
    /// Two for each block.
    pub weights: Vec<Tensor>,
    input: Tensor,
    negated_target: Tensor,
    one: Tensor,
}

impl Model {
    /// The same model and batch every time.
    pub fn new(heap: &Arc<Heap>) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let mut uniform = |shape, bound: f32| {
            Tensor::from_fn(heap, shape, |_| bound * (2.0 * random.f32() - 1.0))
        };
        let input = uniform([ROWS, WIDTH], 1.0);
        let negated_target =
            input.read(|x| Tensor::from_fn(heap, input.shape, |at| -(2.0 * x[at]).sin()));
        Self {
            weights: (0..2 * BLOCKS)
                .map(|_| uniform([WIDTH, WIDTH], 0.3))
                .collect(),
            input,
            negated_target,
            one: Tensor::from_fn(heap, [1, 1], |_| 1.0),
        }
    }

    /// One step of gradient descent. It gives the loss before the step.
    pub fn train(&mut self, runtime: &impl Runtime) -> Result<f32> {
        let mut tape = Tape::new(runtime);
        let weights: Vec<_> = self
            .weights
            .iter()
            .map(|weight| tape.leaf(weight))
            .collect();
        let mut x = tape.leaf(&self.input);
        for block in weights.chunks(2) {
            let mut hidden = tape.matmul(&x, &block[0])?;
            hidden = tape.tanh(&hidden)?;
            hidden = tape.matmul(&hidden, &block[1])?;
            x = tape.add(&x, &hidden)?;
        }
        let negated_target = tape.leaf(&self.negated_target);
        x = tape.add(&x, &negated_target)?;
        x = tape.mean_square(&x)?;

        let gradients = tape.backward(&x, self.one.clone(), &weights)?;
        for (weight, gradient) in self.weights.iter_mut().zip(gradients) {
            *weight = runtime.run(Op::Add(-LEARNING_RATE), &[weight, &gradient])?;
        }
        Ok(x.tensor.read(|loss| loss[0]))
    }
}
