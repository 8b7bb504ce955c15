//! `checkpoint` and `swap` for tch, which has neither.

mod checkpoint;
mod swap;
mod tensors;

pub use checkpoint::checkpoint;
pub use swap::swap;
