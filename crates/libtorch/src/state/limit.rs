//! A session's handle to the paging of state.

use std::error::Error;
use std::sync::Arc;

use ebbtide_ir::Bytes;
use ebbtide_residency::Tier;
use ebbtide_state::StatePager;
use parking_lot::Mutex;

use super::governor::Governor;
use crate::manual::TensorRef;
use crate::{RamLease, Shim, ShimError, abi};

/// RAM that the process can take before that is seen: a huge page at each end of a block.
pub const UNSEEN_RAM: Bytes = Bytes::mib(4);

/// Gives a tier for RAM and the most that may be put in it. It is called when state first has to move.
pub type MakeTier = dyn Fn() -> Result<(Arc<dyn Tier>, Bytes), Box<dyn Error>> + Send + Sync;

/// What a session asks of the process.
#[derive(Clone)]
pub struct LimitTerms {
    /// The most that it may have resident.
    pub limit: Bytes,
    /// The part of that to leave for what is no tensor, and comes unannounced.
    pub set_aside: Bytes,
    /// Smaller storages stay.
    pub min_bytes: Bytes,
    /// Whether torch could use a GPU. Storages whose address the program has then stay.
    pub has_gpu: bool,
    /// Where state goes.
    pub make_tier: Arc<MakeTier>,
    /// It tells that place from others. What an earlier session left elsewhere is moved there.
    pub tier_name: String,
}

/// While any lives, the process is held to the tightest of them.
pub struct RamLimit {
    governor: &'static Governor,
    terms: Arc<Mutex<LimitTerms>>,
    _ram: RamLease,
}

impl RamLimit {
    /// Holds the process from now on.
    pub fn new(shim: Shim, terms: LimitTerms) -> Result<Self, ShimError> {
        let limit = Self {
            _ram: RamLease::new(shim, terms.min_bytes)?,
            governor: Governor::get(),
            terms: Arc::new(Mutex::new(terms)),
        };
        let mut control = limit.governor.control.lock();
        control.limits.push(Arc::clone(&limit.terms));
        limit.governor.apply_limits(&mut control);
        // What an earlier session left parked is slow to use until it is paged again.
        if control.pager.is_some() {
            limit.governor.start(&mut control);
        }
        drop(control);
        Ok(limit)
    }

    /// Whether it is a parent's, in a forked child. Then it holds nothing, and may only be dropped.
    pub fn is_inherited(&self) -> bool {
        self.governor.is_inherited()
    }

    /// Changes the terms.
    pub fn update(&self, change: impl FnOnce(&mut LimitTerms)) {
        let control = &mut *self.governor.control.lock();
        change(&mut self.terms.lock());
        self.governor.apply_limits(control);
    }

    /// The pager, if state is being paged. That starts now if the process is over its limit.
    pub fn pager(&self) -> Option<StatePager> {
        self.governor.pager_if_short(0)
    }

    /// The same, but it starts nothing.
    pub fn running_pager(&self) -> Option<StatePager> {
        self.governor.pager()
    }

    /// What may still be allocated. It is negative over the limit.
    pub fn free(&self) -> i64 {
        self.governor.free()
    }

    /// Why state could not be paged, if it had to be since the last call.
    pub fn take_refusal(&self) -> Option<String> {
        self.governor.control.lock().refusal.take()
    }

    /// While state is paged, takes over a tensor that is older than the limit.
    pub fn adopt(&self, tensor: TensorRef<'_>) {
        let tensor = (Shim::found().0.storages.describe)(tensor.get());
        let storage = tensor
            .storage
            .get()
            .filter(|&it| tensor.device == abi::CPU && self.governor.is_large(it));
        if let Some((storage, pager)) = storage.zip(self.governor.pager()) {
            self.governor
                .find_or_adopt(&pager, storage, || tensor.is_weight);
        }
    }

    /// Gives memory to the paged blocks that count as resident and have none yet.
    pub fn back_new_blocks(&self, pager: &StatePager) {
        self.governor.back_new_blocks(pager);
    }

    /// Brings all state back, and watches it no more until the process outgrows its limit again.
    pub fn stop_paging(&self) {
        if let Some(pager) = self.governor.pager() {
            // One whose load fails stays parked, which loses nothing.
            pager
                .away()
                .into_iter()
                .for_each(|key| _ = pager.bring_back(key));
            self.governor.stop(&mut self.governor.control.lock());
        }
    }
}

impl Drop for RamLimit {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let mut control = self.governor.control.lock();
            control.limits.retain(|it| !Arc::ptr_eq(it, &self.terms));
            self.governor.apply_limits(&mut control);
            drop(control);
            if !self.governor.has_limit() {
                self.governor.loans.clear_all();
            }
        }
    }
}
