//! Offers a closure over tch's tensors as a block.

use std::sync::Arc;

use ebbtide_libtorch::blocks::{BlockBody, BlockInputs, BlockOffer};
use ebbtide_residency::{DeviceError, RecipeError};
use parking_lot::Mutex;
use tch::Tensor;

use crate::Error;
use crate::manual::closures::tensors;

/// What a [`block`] returns.
pub trait BlockOutputs {
    /// The tensors in it.
    fn tensors(&self) -> Vec<&Tensor>;
}

impl BlockOutputs for Tensor {
    fn tensors(&self) -> Vec<&Tensor> {
        vec![self]
    }
}

impl<const COUNT: usize> BlockOutputs for [Tensor; COUNT] {
    fn tensors(&self) -> Vec<&Tensor> {
        self.iter().collect()
    }
}

impl BlockOutputs for Vec<Tensor> {
    fn tensors(&self) -> Vec<&Tensor> {
        self.iter().collect()
    }
}

/// Runs `function` on `inputs`, and lets the session's plan drop what it saves and run it again.
///
/// It is for code whose ops have no recipes. Unlike with [`checkpoint`](crate::checkpoint), the
/// planner decides for each call, and a rerun is checked against the bytes that were dropped.
/// `name` stands for the block in traces and errors. Outside a session it only runs `function`.
///
/// A rerun has the random state and the autocast settings of the first run, on whichever thread
/// autograd uses, so the closure must own what it uses: give it shallow clones of the weights. A
/// call that writes a tensor that it has not made, such as running statistics, is never rerun.
///
/// ```
/// # use tch::{Kind, Tensor, kind::FLOAT_CPU};
/// let weight = Tensor::randn([128, 128], FLOAT_CPU).requires_grad_(true);
/// let batch = Tensor::randn([64, 128], FLOAT_CPU);
/// let shared = weight.shallow_clone();
/// let output = ebbtide::block("layer 0", [&batch], move |[input]| input.matmul(&shared).tanh())?;
/// output.mean(Kind::Float).backward();
/// assert!(weight.grad().defined());
/// # Ok::<(), ebbtide::Error>(())
/// ```
pub fn block<const INPUTS: usize, T: BlockOutputs>(
    name: &str,
    inputs: [&Tensor; INPUTS],
    function: impl Fn([&Tensor; INPUTS]) -> T + Send + 'static,
) -> Result<T, Error> {
    let body = Arc::new(Closure {
        function: Mutex::new(function),
        need_gradients: inputs.map(|input| input.defined() && input.requires_grad()),
    });
    let offer = BlockOffer {
        name,
        inputs: &inputs.map(tensors::lend),
        state: &[],
        weights: &[],
        gathers_weights: false,
    };
    let running = super::begin(offer, body.clone())?;
    let result = body.function.lock()(inputs);
    if let Some(running) = running {
        let outputs: Vec<_> = result.tensors().into_iter().map(tensors::lend).collect();
        running.end(&outputs)?;
    }
    Ok(result)
}

struct Closure<const INPUTS: usize, F> {
    function: Mutex<F>,
    need_gradients: [bool; INPUTS],
}

impl<const INPUTS: usize, T, F> BlockBody for Closure<INPUTS, F>
where
    F: Fn([&Tensor; INPUTS]) -> T + Send,
{
    fn rerun(&self, inputs: &BlockInputs) -> Result<(), RecipeError> {
        let mut copies = Vec::new();
        for (index, &needs_gradient) in self.need_gradients.iter().enumerate() {
            let copy = tensors::receive(|slot| inputs.lend(index, slot));
            copies.push(
                copy.map_err(DeviceError::from)?
                    .set_requires_grad(needs_gradient),
            );
        }
        self.function.lock()(std::array::from_fn(|index| &copies[index]));
        Ok(())
    }
}
