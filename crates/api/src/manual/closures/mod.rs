//! `checkpoint` and `swap` for tch, which has neither.

mod checkpoint;
mod swap;
pub(crate) mod tensors;

pub use checkpoint::checkpoint;
pub use swap::swap;
