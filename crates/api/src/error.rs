//! Everything that a session can refuse or fail with.

use ebbtide_executor::ExecutorError;
use ebbtide_ir::FileError;
use ebbtide_libtorch::ShimError;
use ebbtide_planner::UnknownPlanner;
use ebbtide_tier_cuda::CudaError;
use ebbtide_tier_disk::DiskError;

/// A session's failure. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size is negative, infinite or NaN.
    #[error("{setting} is {value}; give a number of MiB that is zero or more, such as 4096")]
    BadSize {
        /// The setting's name.
        setting: &'static str,
        /// What it was given.
        value: f64,
    },
    /// No budget was given.
    #[error("no budget was given; set max_resident_activation_mb to the MiB that a step may take")]
    NoBudget,
    /// The environment's count of ranks is not a positive whole number.
    #[error(
        "LOCAL_WORLD_SIZE is {0:?}; set it to the number of ranks on this host, such as 8, or unset it"
    )]
    BadLocalWorldSize(String),
    /// No planner has the name.
    #[error(transparent)]
    UnknownPlanner(#[from] UnknownPlanner),
    /// The spill folder cannot be used.
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// The CUDA driver cannot be used.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// libtorch failed.
    #[error(transparent)]
    Torch(#[from] ShimError),
    /// A step could not start, or could not be planned, or broke a rule of `strict`.
    #[error(transparent)]
    Step(#[from] ExecutorError),
    /// A swapped tensor's storage changed size before backward.
    #[error("a swapped tensor was resized before backward used it; resize a clone instead")]
    Resized,
    /// The session has been closed.
    #[error("this session is closed; make a new one")]
    Closed,
    /// There is no trace to save.
    #[error("this session has no trace yet; finish a step in it first")]
    NoTrace,
    /// The trace could not be written.
    #[error(transparent)]
    File(#[from] FileError),
}
