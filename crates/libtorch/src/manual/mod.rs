//! What manual swapping and checkpointing need of libtorch.

pub(crate) mod abi;
mod holds;
mod regions;

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

pub use holds::{Hold, Keeper};
pub use regions::{Ambient, Packed, SaveHooks};

use crate::abi::Status;
use crate::{Shim, ShimError};

/// A borrowed `at::Tensor`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct TensorRef<'a>(*mut c_void, PhantomData<&'a ()>);

// SAFETY: a tensor may be used from any thread, and whoever lends it waits for the borrow to end.
unsafe impl Send for TensorRef<'_> {}

impl TensorRef<'_> {
    /// # Safety
    ///
    /// `tensor` must point at an `at::Tensor` that outlives the result.
    pub unsafe fn new(tensor: *mut c_void) -> Self {
        Self(tensor, PhantomData)
    }

    /// The address of the `at::Tensor`.
    pub fn as_ptr(self) -> *mut c_void {
        self.0
    }
}

/// A borrowed `at::Tensor` that an unpack may overwrite.
pub struct TensorSlot<'a>(TensorRef<'a>);

impl<'a> TensorSlot<'a> {
    /// # Safety
    ///
    /// `tensor` must be new: undefined, or an empty tensor that nothing else uses.
    pub unsafe fn new(tensor: TensorRef<'a>) -> Self {
        Self(tensor)
    }

    /// The address of the `at::Tensor`.
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr()
    }
}

/// Something that the shim made, and destroys when this is dropped.
pub(crate) struct Object {
    pub(crate) shim: Shim,
    pub(crate) pointer: abi::Object,
}

// SAFETY: these are saves, generator states and thread states, which autograd too reads and drops on any thread.
unsafe impl Send for Object {}
// SAFETY: no call changes one once another thread can use it.
unsafe impl Sync for Object {}

impl Object {
    fn make(shim: Shim, make: impl FnOnce(&mut abi::Object) -> Status) -> Result<Self, ShimError> {
        let mut pointer = ptr::null_mut();
        make(&mut pointer).check()?;
        Ok(Self { shim, pointer })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the shim gave the pointer to `make`, and this is its last use.
        unsafe { (self.shim.0.manual.destroy)(self.pointer) }
    }
}
