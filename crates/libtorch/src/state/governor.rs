//! The process's one pager: when it starts and stops, and which blocks it is given.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use ebbtide_arena::{Arena, Life, ProcessMemory};
use ebbtide_host::{Process, private_copies_of_files};
use ebbtide_ir::{Bytes, StorageKey, StorageRef};
use ebbtide_residency::ResidencyManager;
use ebbtide_state::StatePager;
use parking_lot::Mutex;

use super::blocks::{Blocks, storage_of};
use super::gradient_sizes::GradientSizes;
use super::guests::Guests;
use super::limit::{LimitTerms, UNSEEN_RAM};
use super::loans::Loans;
use super::older_weights::OlderWeights;
use super::unbacked::Unbacked;
use super::{adopt, finish_filling, inspect};
use crate::gate::GateLease;
use crate::ledger::Escape;
use crate::{Shim, abi, ram, usage};

/// No smaller block can be parked.
const SMALLEST: usize = 64 << 10;
/// Smaller mappings of files are libraries' data.
const SMALLEST_CHECKPOINT: usize = 4 << 20;
/// Once the rest of the process has grown by this much, the cause may be writes to parked blocks.
const SUSPICIOUS_GROWTH: usize = 8 << 20;
/// Storages that NumPy has been given may keep one part in this many of the room for tensors.
const ROOM_PER_EXPORTS: usize = 8;
const NO_LIMIT: usize = usize::MAX;
const NO_STEP: u64 = u64::MAX;

pub(super) struct Governor {
    process: Process,
    /// The tightest of the limits, and that less what it leaves free.
    limit: AtomicUsize,
    aim: AtomicUsize,
    smallest: AtomicUsize,
    is_paging: AtomicBool,
    /// Blocks with this number or a higher one are a running step's.
    step_began: AtomicU64,
    outside_when_checked: AtomicUsize,
    has_tidied: AtomicBool,
    pub(super) loans: Loans,
    guests: Guests,
    pub(super) older_weights: OlderWeights,
    pub(super) unbacked: Unbacked,
    /// It is taken before the pager's lock.
    pub(super) control: Mutex<Control>,
}

#[derive(Default)]
pub(super) struct Control {
    pub(super) limits: Vec<Arc<Mutex<LimitTerms>>>,
    /// It outlasts the limits for as long as blocks are parked.
    pub(super) pager: Option<StatePager>,
    tier_name: String,
    gate: Option<GateLease>,
    steps: usize,
    /// Those of the running steps, while nothing is paged.
    gradients: Vec<usize>,
    gradient_sizes: GradientSizes,
    /// Why paging could not start. It is not tried again until this has been taken.
    pub(super) refusal: Option<String>,
}

/// A step that is running on the CPU.
pub(crate) struct Step(&'static Governor);

fn arena() -> &'static Arena {
    ram::arena().expect("a session on the CPU has an arena")
}

impl Governor {
    /// A forked child gets its own, since it has none of the threads or the sessions.
    pub(super) fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Governor> = AtomicPtr::new(ptr::null_mut());
        loop {
            let seen = CURRENT.load(Acquire);
            // SAFETY: it is null or leaked.
            if let Some(governor) = unsafe { seen.as_ref() }.filter(|it| it.process.is_current()) {
                return governor;
            }
            let new = Box::leak(Box::new(Self {
                process: Process::current(),
                limit: NO_LIMIT.into(),
                aim: NO_LIMIT.into(),
                smallest: SMALLEST.into(),
                is_paging: false.into(),
                step_began: NO_STEP.into(),
                outside_when_checked: 0.into(),
                has_tidied: false.into(),
                loans: Loans::default(),
                guests: Guests::default(),
                older_weights: OlderWeights::default(),
                unbacked: Unbacked::default(),
                control: Mutex::default(),
            }));
            let _ = CURRENT.compare_exchange(seen, new, AcqRel, Acquire);
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub(super) fn has_limit(&self) -> bool {
        self.limit.load(Relaxed) != NO_LIMIT
    }

    pub(super) fn is_paging(&self) -> bool {
        self.is_paging.load(Acquire)
    }

    pub(super) fn pager(&self) -> Option<StatePager> {
        self.is_paging()
            .then(|| self.control.lock().pager.clone())?
    }

    /// What may still be allocated.
    pub(super) fn free(&self) -> i64 {
        match self.aim.load(Relaxed) {
            NO_LIMIT => i64::from(i32::MAX),
            aim => aim as i64 - arena().taken() as i64,
        }
    }

    pub(super) fn is_large(&self, storage: StorageRef) -> bool {
        storage.bytes.0 >= self.smallest.load(Relaxed) as u64
    }
}

/// Starting and stopping.
impl Governor {
    /// Call it after any change to the limits.
    pub(super) fn apply_limits(&self, control: &mut Control) {
        let tightest = control.tightest();
        let limit = tightest.as_ref().map_or(NO_LIMIT, |it| it.limit.0 as usize);
        let aim = |it: &LimitTerms| limit.saturating_sub((UNSEEN_RAM + it.set_aside).0 as usize);
        self.limit.store(limit, Relaxed);
        self.aim
            .store(tightest.as_ref().map_or(NO_LIMIT, aim), Relaxed);
        self.has_tidied.store(false, Relaxed);
        match tightest {
            Some(terms) if self.is_paging() => arena().set_cap(Some(aim(&terms))),
            Some(terms) => (self.smallest).store(SMALLEST.max(terms.min_bytes.0 as usize), Relaxed),
            None => self.stop(control),
        }
    }

    /// The pager, which this starts if the process would outgrow its limit with `new` more.
    pub(super) fn pager_if_short(&'static self, new: usize) -> Option<StatePager> {
        let limit = self.limit.load(Relaxed);
        if limit == NO_LIMIT || self.is_paging() {
            return self.pager();
        }
        // A step has made what room it can. It comes close to the limit, and goes by no estimate.
        let is_over = |it: ProcessMemory| it.in_use.saturating_add(new) > limit;
        let is_short = self.free() < new as i64
            && (self.step_began.load(Relaxed) == NO_STEP
                || arena().process_memory().is_some_and(is_over));
        is_short.then(|| self.start(&mut self.control.lock()))?
    }

    pub(super) fn start(&'static self, control: &mut Control) -> Option<StatePager> {
        let terms = control.tightest().filter(|_| control.refusal.is_none())?;
        if !self.is_paging() {
            let refusal = self.try_to_start(control, &terms).err();
            control.refusal = refusal.map(|error| error.to_string());
        }
        control.pager.clone().filter(|_| self.is_paging())
    }

    fn try_to_start(
        &'static self,
        control: &mut Control,
        terms: &LimitTerms,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let pager = match &control.pager {
            Some(pager) if control.tier_name == terms.tier_name => pager.clone(),
            _ => self.new_pager(terms)?,
        };
        control.gate = Some(GateLease::new(Shim::found())?);
        let (arena, smallest) = (arena(), self.smallest.load(Relaxed));
        if let Some(old) = control
            .pager
            .take_if(|_| control.tier_name != terms.tier_name)
        {
            move_over(&old, &pager);
        }
        control.tier_name.clone_from(&terms.tier_name);
        let older = arena.page_all(smallest, self.step_began.load(Relaxed));
        self.unbacked
            .note_older(older.iter().map(|block| block.address));
        let gradients = control.gradients.drain(..);
        let gradients = gradients.filter_map(|address| arena.page(address, smallest, NO_STEP));
        (older.into_iter().chain(gradients)).for_each(|block| adopt(&pager, block, false));
        bring_back_written(&pager);
        // Taking over is no fault of the program's.
        pager.take_shortfall();
        // Ops may have read a mapped checkpoint before they were watched.
        arena
            .measure_afresh(private_copies_of_files().filter(|it| it.len() >= SMALLEST_CHECKPOINT));
        arena.set_cap(Some(self.aim.load(Relaxed)));
        self.outside_when_checked
            .store(arena.taken_outside(), Relaxed);
        control.pager = Some(pager);
        self.is_paging.store(true, Release);
        tracing::debug!(limit = %terms.limit, "paging state");
        Ok(())
    }

    fn new_pager(
        &'static self,
        terms: &LimitTerms,
    ) -> Result<StatePager, Box<dyn std::error::Error>> {
        let (tier, cap) = (terms.make_tier)()?;
        if !tier.has_views() {
            return Err("spill files there cannot be mapped; set spill_dir to a local disk".into());
        }
        let device = Blocks {
            arena: arena(),
            loans: &self.loans,
            has_gpu: terms.has_gpu,
        };
        let residency = ResidencyManager::new(Arc::new(device), tier, cap);
        Ok(StatePager::new(residency, || self.free()).observed_by(usage::observer_of(abi::CPU)))
    }

    /// What is parked stays so, and is then the kernel's to page.
    pub(super) fn stop(&self, control: &mut Control) {
        if !self.is_paging.swap(false, AcqRel) {
            return;
        }
        control.gate = None;
        finish_filling(None);
        let resident = control
            .pager
            .iter()
            .flat_map(StatePager::let_go_of_resident);
        resident.for_each(|StorageKey(address)| arena().stop_paging(address));
        arena().set_cap(None);
        control.drop_idle_pager();
        tracing::debug!("paging state no more");
    }
}

/// Gives what an earlier session left parked to a pager with another tier, one block at a time.
fn move_over(old: &StatePager, new: &StatePager) {
    for key in old.away() {
        match arena().paged(key.0).filter(|_| old.let_go(key)) {
            Some(block) => adopt(new, block, false),
            // The kernel can still read it from where it is.
            None => {
                old.abandon(key);
                arena().never_page(key.0);
                arena().stop_paging(key.0);
            }
        }
        new.make_room(Bytes::ZERO);
    }
}

impl Control {
    fn tightest(&self) -> Option<LimitTerms> {
        let terms = self.limits.iter().map(|terms| terms.lock().clone());
        terms.min_by_key(|terms| terms.limit)
    }

    /// That closes its files.
    fn drop_idle_pager(&mut self) {
        self.pager.take_if(|pager| pager.is_empty());
    }
}

/// Choosing blocks.
impl Governor {
    pub(super) fn expected_life(&self, bytes: usize) -> Life {
        if !self.has_limit() {
            Life::Short
        } else if self.step_began.load(Relaxed) == NO_STEP {
            Life::Unknown
        } else if self.is_paging() && self.control.lock().gradient_sizes.note_request(bytes) {
            Life::Long
        } else {
            Life::Short
        }
    }

    /// A block that has just been allocated, if it is state.
    pub(super) fn new_state(&self, address: usize) -> Option<StorageRef> {
        let (smallest, before) = (self.smallest.load(Relaxed), self.step_began.load(Relaxed));
        arena().page(address, smallest, before).map(storage_of)
    }

    /// The key of a live storage's block, if it is state.
    pub(super) fn find_or_adopt(
        &self,
        pager: &StatePager,
        storage: StorageRef,
        is_weight: impl FnOnce() -> bool,
    ) -> Option<StorageKey> {
        let memory = inspect(storage);
        let page = |before| arena().page(memory.address, self.smallest.load(Relaxed), before);
        let block = page(self.step_began.load(Relaxed)).or_else(|| {
            // An activation that is away has no address.
            (memory.address != 0 && !arena().contains(memory.address)).then_some(())?;
            let escape = self.guests.invite(arena(), storage, &memory, is_weight);
            if escape.is_some_and(|it| it != Escape::default()) {
                arena().expose(memory.address);
            }
            if escape.is_some_and(|it| it.is_exported) {
                arena().keep_resident(memory.address, self.room_for_exports());
            }
            page(NO_STEP)
        })?;
        if block.is_new {
            adopt(pager, block, false);
            self.unbacked.note_older([block.address]);
        }
        Some(StorageKey(block.address))
    }

    pub(super) fn note_weight(&self, weight: StorageRef) {
        if self.has_limit()
            && !self.is_paging()
            && self.is_large(weight)
            && !arena().contains(inspect(weight).address)
        {
            self.older_weights.note(weight);
        }
    }

    pub(super) fn note_gradient(&self, gradient: StorageRef) {
        if !self.has_limit() {
            return;
        }
        let (address, control) = (inspect(gradient).address, &mut *self.control.lock());
        match control.pager.as_ref().filter(|_| self.is_paging()) {
            Some(pager) => {
                control.gradient_sizes.note_kept(gradient.bytes.0 as usize);
                let block = arena().page(address, self.smallest.load(Relaxed), NO_STEP);
                block
                    .into_iter()
                    .for_each(|block| adopt(pager, block, true));
            }
            None if control.steps > 0 => control.gradients.push(address),
            None => {}
        }
    }

    pub(super) fn note_exposure(&self, address: usize) {
        if Arena::global_if_made().is_some_and(|arena| arena.expose(address))
            && let Some(pager) = &self.control.lock().pager
        {
            // After a failure it is parked, which any code may write.
            let _ = pager.note_exposure(StorageKey(address));
        }
    }

    /// Another thread may have a system call write such a block, which fails while it is moving.
    /// Buffers for that are few, and a program may also export all its weights to look at them.
    pub(super) fn note_export(&self, address: usize) {
        if self.has_limit()
            && arena().keep_resident(address, self.room_for_exports())
            && (self.control.lock().pager.as_ref()).is_some_and(|it| it.let_go(StorageKey(address)))
        {
            arena().stop_paging(address);
        }
    }

    fn room_for_exports(&self) -> usize {
        (self.aim.load(Relaxed)).saturating_sub(arena().taken_outside()) / ROOM_PER_EXPORTS
    }

    pub(super) fn note_death<T>(&self, address: usize, free: impl FnOnce() -> T) -> T {
        let control = &mut *self.control.lock();
        let is_lasting = arena().paged(address).is_some_and(|it| it.is_lasting);
        match &control.pager {
            Some(pager) if is_lasting => pager.abandon(StorageKey(address)),
            Some(pager) => pager.note_death(StorageKey(address)),
            None => {}
        }
        if !self.is_paging() {
            control.drop_idle_pager();
        }
        arena().stop_paging(address);
        free()
    }
}

/// Keeping the limit.
impl Governor {
    pub(super) fn keep_limit(&self, pager: &StatePager) {
        (self.older_weights).hand_over(|weight| _ = self.find_or_adopt(pager, weight, || true));
        if !pager.make_room(Bytes::ZERO) && !self.has_tidied.swap(true, Relaxed) {
            arena().return_fragments();
            arena().trim_outside();
        }
        self.back_new_blocks(pager);
    }

    pub(super) fn back_new_blocks(&self, pager: &StatePager) {
        let make_room = || self.free() >= 0 || pager.make_room(Bytes::ZERO);
        self.unbacked.back(arena(), make_room);
    }

    /// A write with no op gives a parked block memory, which it keeps until it has been brought back.
    pub(super) fn reclaim_written(&self, pager: &StatePager) {
        let outside = arena().taken_outside();
        if outside < self.outside_when_checked.fetch_min(outside, Relaxed) + SUSPICIOUS_GROWTH {
            return;
        }
        self.outside_when_checked.store(outside, Relaxed);
        bring_back_written(pager);
    }
}

fn bring_back_written(pager: &StatePager) {
    for address in arena().written_while_away() {
        // Its next use will meet the same failure, and can raise it.
        let _ = pager.bring_back(StorageKey(address));
    }
}

impl Step {
    pub(crate) fn begin() -> Self {
        let governor = Governor::get();
        finish_filling(None);
        let control = &mut *governor.control.lock();
        control.steps += 1;
        (governor.step_began).fetch_min(arena().next_serial(), Relaxed);
        Self(governor)
    }
}

impl Drop for Step {
    /// What a step leaves behind is state.
    fn drop(&mut self) {
        let Self(governor) = *self;
        if governor.is_inherited() {
            return;
        }
        let control = &mut *governor.control.lock();
        control.steps -= 1;
        if control.steps > 0 {
            return;
        }
        governor.step_began.store(NO_STEP, Relaxed);
        control.gradients.clear();
        control.gradient_sizes.end_step();
        if let Some(pager) = control.pager.as_ref().filter(|_| governor.is_paging()) {
            let mut left = arena().page_all(governor.smallest.load(Relaxed), NO_STEP);
            left.retain(|it| it.is_new);
            left.iter().for_each(|&block| adopt(pager, block, true));
            (governor.unbacked).note_older(left.iter().map(|it| it.address));
        }
    }
}
