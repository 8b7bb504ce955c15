//! Reverse-mode differentiation on a tape, over the three hooks of a [`Runtime`].

use std::sync::Arc;

use crate::Result;
use crate::ops::Op;
use crate::tensor::{Heap, Tensor};

/// Runs ops, and keeps what backward will need.
pub trait Runtime {
    /// A tensor that is being kept. Dropping it says that backward is done with it.
    type Saved;

    /// Runs an op of either pass.
    fn run(&self, op: Op, inputs: &[&Tensor]) -> Result<Tensor>;

    /// Keeps a tensor for backward.
    fn save(&self, tensor: &Tensor) -> Result<Self::Saved>;

    /// Gives it back.
    fn load(&self, saved: &Self::Saved) -> Result<Tensor>;
}

/// The runtime that keeps every saved tensor where it is.
pub struct Plain(pub Arc<Heap>);

impl Runtime for Plain {
    type Saved = Tensor;

    fn run(&self, op: Op, inputs: &[&Tensor]) -> Result<Tensor> {
        Ok(op.compute(&self.0, inputs))
    }

    fn save(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.clone())
    }

    fn load(&self, saved: &Tensor) -> Result<Tensor> {
        Ok(saved.clone())
    }
}

/// A tensor and its place on a tape.
pub struct Var {
    /// Its value.
    pub tensor: Tensor,
    node: usize,
}

/// How a variable was made: the nodes of the op's inputs, and what its derivative needs.
enum Node<Saved> {
    Leaf,
    MatMul([usize; 2], [Saved; 2]),
    Add([usize; 2]),
    Tanh(usize, Saved),
    MeanSquare(usize, Saved),
}

/// The record of one forward pass.
pub struct Tape<'a, R: Runtime> {
    runtime: &'a R,
    nodes: Vec<Node<R::Saved>>,
}

impl<'a, R: Runtime> Tape<'a, R> {
    /// An empty tape.
    pub fn new(runtime: &'a R) -> Self {
        let nodes = Vec::new();
        Self { runtime, nodes }
    }

    /// A weight or an input.
    pub fn leaf(&mut self, tensor: &Tensor) -> Var {
        self.push(tensor.clone(), Node::Leaf)
    }

    /// The matrix product.
    pub fn matmul(&mut self, a: &Var, b: &Var) -> Result<Var> {
        let result = self.runtime.run(Op::MatMul, &[&a.tensor, &b.tensor])?;
        let saved = [self.runtime.save(&a.tensor)?, self.runtime.save(&b.tensor)?];
        Ok(self.push(result, Node::MatMul([a.node, b.node], saved)))
    }

    /// The sum.
    pub fn add(&mut self, a: &Var, b: &Var) -> Result<Var> {
        let result = self.runtime.run(Op::Add(1.0), &[&a.tensor, &b.tensor])?;
        Ok(self.push(result, Node::Add([a.node, b.node])))
    }

    /// The hyperbolic tangent.
    pub fn tanh(&mut self, a: &Var) -> Result<Var> {
        let result = self.runtime.run(Op::Tanh, &[&a.tensor])?;
        let saved = self.runtime.save(&result)?;
        Ok(self.push(result, Node::Tanh(a.node, saved)))
    }

    /// The mean of the squares.
    pub fn mean_square(&mut self, a: &Var) -> Result<Var> {
        let result = self.runtime.run(Op::MeanSquare, &[&a.tensor])?;
        let saved = self.runtime.save(&a.tensor)?;
        Ok(self.push(result, Node::MeanSquare(a.node, saved)))
    }

    /// The gradient at each of `leaves`, given the gradient `seed` at `output`.
    pub fn backward(mut self, output: &Var, seed: Tensor, leaves: &[Var]) -> Result<Vec<Tensor>> {
        let mut gradients = vec![None; self.nodes.len()];
        gradients[output.node] = Some(seed);
        while let Some(node) = self.nodes.pop() {
            let is_needed = |_: &mut Tensor| !matches!(node, Node::Leaf);
            let Some(gradient) = gradients[self.nodes.len()].take_if(is_needed) else {
                continue;
            };
            for (input, part) in self.differentiate(&node, gradient)? {
                gradients[input] = Some(match gradients[input].take() {
                    Some(sum) => self.runtime.run(Op::Add(1.0), &[&sum, &part])?,
                    None => part,
                });
            }
        }
        let at = |leaf: &Var| Ok(gradients[leaf.node].take().ok_or("a leaf is unused")?);
        leaves.iter().map(at).collect()
    }

    fn differentiate(&self, node: &Node<R::Saved>, at: Tensor) -> Result<Vec<(usize, Tensor)>> {
        let run = |op, inputs: &[&Tensor]| self.runtime.run(op, inputs);
        let load = |saved| self.runtime.load(saved);
        let transposed = |saved| run(Op::Transpose, &[&load(saved)?]);
        Ok(match *node {
            Node::Leaf => vec![],
            Node::MatMul([a, b], [ref saved_a, ref saved_b]) => {
                let at_b = run(Op::MatMul, &[&transposed(saved_a)?, &at])?;
                let at_a = run(Op::MatMul, &[&at, &transposed(saved_b)?])?;
                vec![(a, at_a), (b, at_b)]
            }
            Node::Add([a, b]) => vec![(a, at.clone()), (b, at)],
            Node::Tanh(a, ref result) => vec![(a, run(Op::TanhBackward, &[&load(result)?, &at])?)],
            Node::MeanSquare(a, ref input) => {
                vec![(a, run(Op::MeanSquareBackward, &[&load(input)?, &at])?)]
            }
        })
    }

    fn push(&mut self, tensor: Tensor, node: Node<R::Saved>) -> Var {
        self.nodes.push(node);
        let node = self.nodes.len() - 1;
        Var { tensor, node }
    }
}
