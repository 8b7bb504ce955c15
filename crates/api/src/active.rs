//! The session that is entered on this thread.

use std::cell::RefCell;
use std::sync::Arc;

use ebbtide_libtorch::Shim;

use crate::runtime::Runtime;
use crate::{DeviceId, OffloadSession};

thread_local! {
    static ACTIVE: RefCell<Option<OffloadSession>> = const { RefCell::new(None) };
}

pub(crate) fn get() -> Option<OffloadSession> {
    ACTIVE.with_borrow(Clone::clone)
}

/// The wiring of the active session, if that budgets this device.
pub(crate) fn runtime_on(device: DeviceId) -> Option<Arc<Runtime>> {
    (get()?.runtime()).filter(|runtime| runtime.device.id() == device)
}

/// Makes a session the active one until it is dropped.
pub(crate) struct Activation(());

impl Activation {
    pub(crate) fn new(session: OffloadSession) -> Self {
        ACTIVE.set(Some(session));
        Self(())
    }
}

impl Drop for Activation {
    fn drop(&mut self) {
        // A step may be dropped as its thread ends, after this variable.
        let _ = ACTIVE.try_with(RefCell::take);
    }
}

/// Runs `region`, keeping whatever it saves for backward on the device.
///
/// What it runs and saves may vary between steps. Outside a session it only runs `region`.
pub fn skip_offload<T>(region: impl FnOnce() -> T) -> T {
    let _skipping = get().and_then(|session| session.shim()).map(Shim::skip);
    region()
}
