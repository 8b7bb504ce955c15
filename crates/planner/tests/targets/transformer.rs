//! Transformers of random shape, so that the planners meet models that nobody tuned them on.

use ebbtide_ir::{StorageId, Trace};
use fastrand::Rng;

use crate::tape::{Saves, Tape};

struct Model {
    tape: Tape,
    tokens: u64,
    context: u64,
    width: u64,
    rotary: Option<StorageId>,
    /// An RMS norm spelled out in single precision, instead of one fused op.
    has_eager_norm: bool,
    has_eager_attention: bool,
    has_gated_mlp: bool,
    has_dropout: bool,
}

pub fn transformer(seed: u64) -> Trace {
    deepened(seed, 1)
}

/// The same model with `factor` times the layers.
pub fn deepened(seed: u64, factor: u32) -> Trace {
    let mut rng = Rng::with_seed(seed);
    let (context, width) = (256 << rng.u32(0..5), 256 * rng.u64(3..=20));
    let mut tape = Tape::default();
    let mut model = Model {
        tokens: context.max(4096 << rng.u32(0..3)),
        context,
        width,
        rotary: rng.bool().then(|| tape.constant(256 * context)),
        has_eager_norm: rng.bool(),
        has_eager_attention: rng.bool() && context <= 1024,
        has_gated_mlp: rng.bool(),
        has_dropout: rng.u32(0..3) == 0,
        tape,
    };
    let layout = rng.u32(0..4);
    let mut x = (model.tape).apply(&[], 2 * model.tokens * width, 0, Saves::Nothing);
    for _ in 0..factor * rng.u32(12..=40) {
        x = match layout {
            0 => model.post_norm_layer(x),
            1 => model.parallel_layer(x),
            _ => model.pre_norm_layer(x),
        };
    }
    let x = model.norm(x);
    let logits = model.linear(x, width, 1000 << rng.u32(0..6));
    let scores = model.tape.pointwise(&[logits], Saves::Output);
    model.tape.apply(&[scores], 4, 0, Saves::Inputs);
    model.tape.finish()
}

impl Model {
    fn pre_norm_layer(&mut self, x: StorageId) -> StorageId {
        [Self::attention, Self::mlp].iter().fold(x, |x, branch| {
            let normed = self.norm(x);
            let update = branch(self, normed);
            self.add(x, update)
        })
    }

    fn post_norm_layer(&mut self, x: StorageId) -> StorageId {
        [Self::attention, Self::mlp].iter().fold(x, |x, branch| {
            let update = branch(self, x);
            let sum = self.add(x, update);
            self.norm(sum)
        })
    }

    fn parallel_layer(&mut self, x: StorageId) -> StorageId {
        let normed = self.norm(x);
        let updates = [self.attention(normed), self.mlp(normed)];
        updates.iter().fold(x, |x, &update| self.add(x, update))
    }

    fn add(&mut self, x: StorageId, mut update: StorageId) -> StorageId {
        if self.has_dropout {
            let mask = self.tape.constant(self.tape.bytes(update) / 2);
            update = self.tape.scale(update, mask);
        }
        self.tape.pointwise(&[x, update], Saves::Nothing)
    }

    fn norm(&mut self, x: StorageId) -> StorageId {
        let (bytes, tape) = (self.tape.bytes(x), &mut self.tape);
        if !self.has_eager_norm {
            return tape.pointwise(&[x], Saves::Inputs);
        }
        let wide = tape.apply(&[x], 2 * bytes, 0, Saves::Nothing);
        let squares = tape.pointwise(&[wide], Saves::Inputs);
        let mean = tape.apply(&[squares], 4 * self.tokens, 0, Saves::Nothing);
        let scale = tape.pointwise(&[mean], Saves::Output);
        let scaled = tape.pointwise(&[wide, scale], Saves::Inputs);
        let narrow = tape.apply(&[scaled], bytes, 0, Saves::Nothing);
        tape.pointwise(&[narrow], Saves::Inputs)
    }

    fn linear(&mut self, x: StorageId, from: u64, to: u64) -> StorageId {
        let bytes = 2 * self.tokens * to;
        self.tape.apply(&[x], bytes, bytes * from, Saves::Inputs)
    }

    fn attention(&mut self, x: StorageId) -> StorageId {
        let [mut query, mut key, value] = [(); 3].map(|()| self.linear(x, self.width, self.width));
        let tape = &mut self.tape;
        if let Some(angles) = self.rotary {
            [query, key] = [query, key].map(|x| {
                let halves = [tape.scale(x, angles), tape.scale(x, angles)];
                tape.pointwise(&halves, Saves::Nothing)
            });
        }
        let bytes = tape.bytes(value);
        let flops = bytes * self.context;
        let mixed = if self.has_eager_attention {
            let scores = tape.apply(
                &[query, key],
                bytes / 64 * self.context,
                flops,
                Saves::Inputs,
            );
            let weights = tape.pointwise(&[scores], Saves::Output);
            tape.apply(&[weights, value], bytes, flops, Saves::Inputs)
        } else {
            tape.apply(&[query, key, value], bytes, 2 * flops, Saves::Both)
        };
        self.linear(mixed, self.width, self.width)
    }

    fn mlp(&mut self, x: StorageId) -> StorageId {
        let hidden = self.width * if self.has_gated_mlp { 3 } else { 4 };
        let raised = self.linear(x, self.width, hidden);
        let mut active = self.tape.pointwise(&[raised], Saves::Inputs);
        if self.has_gated_mlp {
            let gate = self.linear(x, self.width, hidden);
            active = self.tape.pointwise(&[active, gate], Saves::Inputs);
        }
        self.linear(active, hidden, self.width)
    }
}
