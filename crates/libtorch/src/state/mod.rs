//! Holds the process's RAM to a limit, by paging its state. [`gpu`] does the same for a GPU.
//!
//! *State* is every large block of the arena but those that a running step has made, and a step's
//! gradients. Until the process outgrows its limit, an allocation only checks that it has not. From
//! then on the gate stays up, and each use on any thread is told to a [`StatePager`]. Tensors from
//! before the arena join as ops meet them. Blocks are known by their address, which never changes.

mod blocks;
mod governor;
pub(crate) mod gpu;
mod gradient_sizes;
mod guests;
mod limit;
mod loans;
mod older_weights;
mod only_parks;
mod unbacked;

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;

use ebbtide_arena::{Life, PagedBlock};
use ebbtide_host::Process;
use ebbtide_ir::{StorageKey, StorageRef};
use ebbtide_state::{InUse, Operand, StatePager};
use smallvec::SmallVec;

use governor::Governor;
pub(crate) use governor::Step;
pub use gpu::{GpuLimit, GpuTerms};
pub use limit::{LimitTerms, MakeTier, RamLimit, UNSEEN_RAM};
use loans::Loan;

use crate::abi::{self, CPU, Handle, StorageFacts, Verdict};
use crate::gate::Call;
use crate::listener::Outcome;
use crate::object::Object;
use crate::{Shim, ram};

thread_local! {
    /// Code such as `torch.load` fills a block with system calls, which fail while it is moving.
    /// It is taken to have finished by the thread's next allocation or op.
    static BEING_FILLED: RefCell<Option<Filling>> = const { RefCell::new(None) };
}

struct Filling(Option<InUse>, Process);

impl Drop for Filling {
    fn drop(&mut self) {
        // A forked child may have been left the pager's lock held.
        std::mem::forget(self.0.take_if(|_| !self.1.is_current()));
    }
}

/// What a call has for as long as it runs.
struct Claim {
    _in_use: Option<InUse>,
    loan: Option<Loan>,
    _on_gpus: gpu::Claims,
}

/// Whether state is being paged in this process.
pub fn is_paged() -> bool {
    Governor::get().is_paging() || gpu::is_paged()
}

/// Makes the state that a call uses resident, and keeps it so until [`end_claim`].
pub(crate) fn claim(call: &Call<'_>, verdict: &mut Verdict) -> Outcome {
    let (governor, _on_gpus) = (Governor::get(), gpu::claim_operands(call, verdict)?);
    if !governor.is_paging() && call.op.collective.is_none() && _on_gpus.is_empty() {
        return Ok(());
    }
    let in_ram = |operand: &abi::Operand| operand.storage.get().filter(|_| operand.device == CPU);
    let lent = call.lent_operands().filter_map(in_ram);
    let lent = lent.filter(|&it| governor.has_limit() && governor.is_large(it));
    let loan = governor.loans.lend(lent.map(address_of));
    let operands = call.operands.iter().filter_map(|it| {
        let is_weight = || call.facts(it).is_weight;
        Some((in_ram(it)?, call.writes(it), is_weight))
    });
    let in_use = begin_use(governor, call.op.number(), operands)?;
    if in_use.is_some() || loan.is_some() || !_on_gpus.is_empty() {
        let claim = Claim {
            _in_use: in_use,
            loan,
            _on_gpus,
        };
        verdict.claim = Box::into_raw(Box::new(claim)).cast();
    }
    Ok(())
}

/// The same for a live storage that is used with no op. The result may be null.
pub(crate) fn claim_on_gpu(
    device: i32,
    storage: StorageRef,
    is_written: bool,
) -> Result<*mut c_void, Box<dyn std::error::Error>> {
    let claim = gpu::claim_storages(device, &[storage], is_written)?.map(|on_gpu| Claim {
        _in_use: None,
        loan: None,
        _on_gpus: [on_gpu].into(),
    });
    Ok(claim.map_or(ptr::null_mut(), |it| Box::into_raw(Box::new(it)).cast()))
}

/// # Safety
///
/// The claim must be from this module, and `work` null or the shim's. Neither may be used again.
pub(crate) unsafe fn end_claim(claim: *mut c_void, work: Handle) {
    // SAFETY: `claim` made it from a box.
    let mut claim = unsafe { Box::from_raw(claim.cast::<Claim>()) };
    let (shim, pointer) = (Shim::found(), work);
    let work = (!work.is_null()).then(|| Object { shim, pointer });
    if let Some((loan, work)) = claim.loan.take().zip(work) {
        loan.extend_over(work);
    }
}

/// For live storages that code outside the gate is about to read.
pub(crate) fn bring_back(storages: &[StorageRef]) -> Outcome {
    let operands = storages.iter().map(|&storage| (storage, false, || false));
    begin_use(Governor::get(), 0, operands).map(drop)
}

/// For a live storage that a system call of this thread's is about to fill.
pub(crate) fn note_filling(storage: StorageRef) -> Outcome {
    let operand = std::iter::once((storage, true, || false));
    begin_use(Governor::get(), 0, operand).map(finish_filling)
}

/// Each operand comes with whether it is written, and whether it is a weight.
fn begin_use(
    governor: &Governor,
    op: u32,
    operands: impl Iterator<Item = (StorageRef, bool, impl FnOnce() -> bool)>,
) -> Result<Option<InUse>, Box<dyn std::error::Error>> {
    if !governor.is_paging() {
        return Ok(None);
    }
    finish_filling(None);
    let mut large = operands
        .filter(|(storage, ..)| governor.is_large(*storage))
        .peekable();
    let Some(pager) = large.peek().and_then(|_| governor.pager()) else {
        return Ok(None);
    };
    let find = |(storage, is_written, is_weight)| {
        let key = governor.find_or_adopt(&pager, storage, is_weight)?;
        Some(Operand { key, is_written })
    };
    let operands: SmallVec<[_; 8]> = large.filter_map(find).collect();
    governor.reclaim_written(&pager);
    let in_use = pager.begin_use(op, &operands)?;
    governor.back_new_blocks(&pager);
    Ok(Some(in_use))
}

/// Starts to page state, if this much more would not fit. Says how long the block may live.
pub(crate) fn note_request(bytes: usize, is_reload: bool) -> Life {
    let governor = Governor::get();
    // Loads and reruns allocate under locks that a tensor's death takes.
    if governor.loans.is_any() && !is_reload && !(Shim::found().0.position)().is_on_detour {
        governor.loans.clear_ended();
    }
    if !governor.is_paging() {
        governor.pager_if_short(bytes);
    }
    governor.expected_life(bytes)
}

/// State makes way only now, so that a request which fails moves nothing.
pub(crate) fn note_allocation(address: usize, is_reload: bool) {
    if is_reload && let Ok(arena) = ram::arena() {
        arena.never_page(address);
    }
    let governor = Governor::get();
    if let Some(pager) = governor.pager() {
        let new = governor.new_state(address);
        if new.is_some() {
            governor.unbacked.note_allocation(address);
        }
        finish_filling(new.map(|storage| pager.note_allocation(storage)));
        governor.keep_limit(&pager);
    }
}

/// Stops paging a block that is about to be freed, and then has it freed.
pub(crate) fn note_death<T>(address: usize, free: impl FnOnce() -> T) -> T {
    Governor::get().note_death(address, free)
}

/// For a live weight in RAM that a custom autograd function is given.
pub(crate) fn note_weight(weight: StorageRef) {
    Governor::get().note_weight(weight);
}

/// Torch must keep the storage's key and memory until this returns.
pub(crate) fn note_older_weights_death(key: StorageKey) {
    Governor::get().older_weights.forget(key);
}

/// For a live storage on any device.
pub(crate) fn note_gradient(gradient: StorageRef) {
    Governor::get().note_gradient(gradient);
}

/// The program has the address of a live storage on any device.
pub(crate) fn note_exposure(storage: StorageRef) {
    Governor::get().note_exposure(address_of(storage));
    gpu::note_exposure(storage);
}

/// NumPy or another library has been given a live storage on any device.
pub(crate) fn note_export(storage: StorageRef) {
    Governor::get().note_export(address_of(storage));
}

fn finish_filling(next: Option<InUse>) {
    let next = next.map(|it| Filling(Some(it), Process::current()));
    // A thread that is ending fills nothing more.
    let _ = BEING_FILLED.try_with(|slot| slot.replace(next));
}

/// The storage must be alive.
fn inspect(storage: StorageRef) -> StorageFacts {
    // SAFETY: every caller has it from a callback that keeps it alive.
    unsafe { (Shim::found().0.storages.inspect)(abi::key(storage.key)) }
}

fn address_of(storage: StorageRef) -> usize {
    inspect(storage).address
}

fn adopt(pager: &StatePager, block: PagedBlock, is_birth: bool) {
    match is_birth {
        true => pager.note_birth(blocks::storage_of(block)),
        false => pager.adopt(blocks::storage_of(block)),
    }
    if block.is_exposed {
        // It has no copy yet, so this cannot fail.
        let _ = pager.note_exposure(StorageKey(block.address));
    }
}
