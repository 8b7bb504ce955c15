//! A session's side of paging state: it holds the limit, and shares that out for each step.
//!
//! State moves only once the program cannot fit otherwise. From then on it leaves before any
//! activation does: a weight or a moment is written at most once for each update, and a frozen weight
//! once in all, where an activation is written in every step. So a step gets all the room that state
//! can give up, and state has whatever the step is not using at any moment.

use std::sync::{Arc, OnceLock};

use ebbtide_executor::{Ceiling, PagedState};
use ebbtide_ir::{Bytes, Trace};
use ebbtide_libtorch::manual::TensorRef;
use ebbtide_libtorch::{
    GpuLimit, GpuTerms, LimitTerms, MakeTier, RamLease, RamLimit, Shim, UNSEEN_RAM,
};
use ebbtide_residency::Tier;
use ebbtide_state::{Figures, Period, Shortfall, StatePager};
use ebbtide_tier_cuda::CudaTier;
use ebbtide_tier_disk::SpillFolder;
use parking_lot::Mutex;

use crate::config::Settings;
use crate::gauge::{Gauge, Memory, Reading};
use crate::hold::Hold;
use crate::memory_limit::MemoryLimit;
use crate::ranks::LocalRanks;
use crate::wiring::gpu_tier;
use crate::{DeviceId, Error, Stats};

/// By this step, ops have met all the tensors that are older than the session.
const STEPS_TO_MEET_ALL: u32 = 3;
/// State comes back for good after this many steps in a row that could have kept it, and each later
/// time takes longer, in case what does not fit comes in a cycle.
const FIRST_PATIENCE: u32 = 16;
const BACKOFF: u32 = 4;
/// The limit counts as held within one part in this many.
pub(crate) const LIMIT_PER_TOLERANCE: u64 = 100;

pub(crate) struct StateKeeper {
    shim: Shim,
    limit: Option<MemoryLimit>,
    min_bytes: Bytes,
    destination: Arc<Destination>,
    books: Mutex<Books>,
}

/// Where state goes. It has its own queues, so that its long runs of copies hold up no activation.
struct Destination {
    own_tier: Option<Arc<dyn Tier>>,
    folder: Option<SpillFolder>,
    ranks: Mutex<Option<LocalRanks>>,
    /// The one that was made last, for its warnings.
    tier: Mutex<Option<std::sync::Weak<dyn Tier>>>,
}

#[derive(Default)]
struct Books {
    /// Until the first step there is one for each GPU that it may run on.
    holds: Vec<Hold>,
    limit: Bytes,
    set_aside: Bytes,
    has_gpu: bool,
    has_met_all: bool,
    paged_steps: u32,
    /// How the pause before the running step went, and the step before that.
    pause: Shortfall,
    step_excess: i64,
    roomy_steps: u32,
    times_stopped: u32,
    figures: Figures,
    outcome: StateOutcome,
}

/// How the paging of state has gone in a whole run.
#[derive(Clone, Copy, Default)]
pub(crate) struct StateOutcome {
    /// The most that the process is known to have needed, if that was over its limit.
    pub(crate) most_needed: Bytes,
    /// State has had to move, and could not.
    pub(crate) has_failed: bool,
    pub(crate) stall_seconds: f64,
    pub(crate) written: Bytes,
    /// What was last copied from the end of one step to the end of the next, in the busier direction.
    pub(crate) traffic: Bytes,
}

impl Destination {
    fn name(&self) -> String {
        let own_tier = self.own_tier.as_ref().map(|it| Arc::as_ptr(it).addr());
        let folder = self.folder.as_ref().map(SpillFolder::path);
        format!("{own_tier:?} {folder:?}")
    }

    fn make_tier(
        &self,
        device: DeviceId,
    ) -> Result<(Arc<dyn Tier>, Bytes), Box<dyn std::error::Error>> {
        const PAGED: &str =
            "the program does not fit, so weights, gradients and optimizer state are paged to";
        if let Some(tier) = &self.own_tier {
            return Ok((Arc::clone(tier), Trace::MAX_BYTES));
        }
        let ranks = (*self.ranks.lock()).map_or_else(LocalRanks::from_environment, Ok)?;
        let folder = (self.folder.clone()).map_or_else(SpillFolder::find_default, Ok);
        let folder = folder.map(SpillFolder::for_state);
        let (tier, cap) = if let DeviceId::Cuda(index) = device {
            tracing::info!("{PAGED} pinned host memory");
            gpu_tier(index, ranks, Trace::MAX_BYTES, folder.ok())?
        } else {
            let folder = folder?;
            tracing::info!(
                "{PAGED} {:?} (spill_dir), which wears an SSD",
                folder.path()
            );
            let (disk, cap) = ranks.share_disk(folder, Trace::MAX_BYTES);
            (disk as _, cap)
        };
        *self.tier.lock() = Some(Arc::downgrade(&tier));
        Ok((tier, cap))
    }
}

/// Holding the limit.
impl StateKeeper {
    pub(crate) fn new(shim: Shim, settings: &Settings) -> Self {
        let destination = Destination {
            own_tier: settings.own_tier.as_ref().map(|own| Arc::clone(&own.tier)),
            folder: settings.spill_folder.clone(),
            ranks: Mutex::default(),
            tier: Mutex::default(),
        };
        Self {
            shim,
            limit: settings.limit,
            min_bytes: settings.min_storage,
            destination: Arc::new(destination),
            books: Mutex::default(),
        }
    }

    /// Before the first step. Whatever fails here fails again then, and is raised.
    pub(crate) fn hold_early(&self, limit: MemoryLimit, device: Option<DeviceId>, gpus: usize) {
        let books = &mut *self.books.lock();
        books.has_gpu = gpus > 0;
        if device.map_or(gpus == 0, |it| it == DeviceId::Cpu) {
            let mut hold = || {
                let _ram = RamLease::new(self.shim, self.min_bytes)?;
                let memory = Memory::Ram(LocalRanks::from_environment()?);
                self.hold(books, DeviceId::Cpu, &Gauge::new(limit, memory).read()?)
            };
            let _: Result<_, Error> = hold();
        }
        let chosen = (0..gpus).filter(|&index| device.is_none_or(|it| it == DeviceId::Cuda(index)));
        (books.holds).extend(chosen.filter_map(|index| self.hold_gpu(index).ok()));
    }

    fn hold(&self, books: &mut Books, device: DeviceId, reading: &Reading) -> Result<(), Error> {
        let (limit, set_aside) = (reading.ceiling.limit, reading.set_aside);
        (books.limit, books.set_aside) = (limit, set_aside);
        if books.hold().is_none() {
            books.holds = vec![match device {
                DeviceId::Cuda(index) => self.hold_gpu(index)?,
                _ => self.hold_ram(books)?,
            }];
        }
        match books.hold().expect("it has just been made") {
            Hold::Ram(hold) => hold.update(|it| (it.limit, it.set_aside) = (limit, set_aside)),
            Hold::Gpu(hold) => hold.set(limit),
        }
        Ok(())
    }

    fn hold_ram(&self, books: &Books) -> Result<Hold, Error> {
        let terms = LimitTerms {
            limit: books.limit,
            set_aside: books.set_aside,
            min_bytes: self.min_bytes,
            has_gpu: books.has_gpu,
            make_tier: self.tier_maker(DeviceId::Cpu),
            tier_name: self.destination.name(),
        };
        Ok(Hold::Ram(RamLimit::new(self.shim, terms)?))
    }

    fn hold_gpu(&self, index: usize) -> Result<Hold, Error> {
        let (named, driver) = (
            self.limit.filter(|&it| it != MemoryLimit::Automatic),
            OnceLock::new(),
        );
        let is_capturing = move |stream| {
            let driver = driver.get_or_init(|| CudaTier::new(index).ok());
            driver.as_ref().is_some_and(|it| it.is_capturing(stream))
        };
        let terms = GpuTerms {
            named: named.map(|it| Arc::new(move |total| it.within(total)) as _),
            min_bytes: self.min_bytes,
            make_tier: self.tier_maker(DeviceId::Cuda(index)),
            is_capturing: Arc::new(is_capturing),
        };
        Ok(Hold::Gpu(GpuLimit::new(self.shim, index, terms)?))
    }

    fn tier_maker(&self, device: DeviceId) -> Arc<MakeTier> {
        let destination = Arc::clone(&self.destination);
        Arc::new(move || destination.make_tier(device))
    }

    /// Steps will run on this device, so no other is held any more.
    pub(crate) fn settle_on(&self, device: DeviceId, ranks: LocalRanks) {
        *self.destination.ranks.lock() = Some(ranks);
        (self.books.lock().holds).retain(|hold| hold.device() == device);
    }

    pub(crate) fn expect_growth(&self) {
        for hold in &self.books.lock().holds {
            match hold {
                Hold::Gpu(hold) if !hold.is_inherited() => hold.expect_growth(),
                Hold::Gpu(_) | Hold::Ram(_) => {}
            }
        }
    }

    /// Until the next step, if there is one.
    pub(crate) fn release(&self) {
        self.books.lock().holds.clear();
    }

    pub(crate) fn release_if_hopeless(&self) {
        let books = &mut *self.books.lock();
        if books
            .pager()
            .is_some_and(|pager| books.check(&pager).is_err())
        {
            books.holds.clear();
        }
    }

    pub(crate) fn wants_older_tensors(&self) -> bool {
        let books = self.books.lock();
        !books.has_met_all && books.pager().is_some()
    }

    pub(crate) fn adopt(&self, tensors: &[TensorRef<'_>]) {
        let books = &mut *self.books.lock();
        if let Some(hold) = books.hold() {
            hold.adopt(tensors);
            books.has_met_all = true;
        }
    }

    pub(crate) fn last_period(&self) -> Option<Period> {
        self.running_pager()?.1.last_period()
    }

    pub(crate) fn running_pager(&self) -> Option<(DeviceId, StatePager)> {
        let books = self.books.lock();
        let mut holds = books.holds.iter().filter(|hold| !hold.is_inherited());
        holds.find_map(|hold| Some((hold.device(), hold.running_pager()?)))
    }

    pub(crate) fn outcome(&self) -> StateOutcome {
        self.books.lock().outcome
    }

    /// The paged state that takes RAM.
    pub(crate) fn paged_in_ram(&self) -> Bytes {
        match self.running_pager() {
            Some((DeviceId::Cpu, pager)) => pager.figures().resident,
            _ => Bytes::ZERO,
        }
    }

    /// It is `None` until state has been copied.
    pub(crate) fn link_speed(&self) -> Option<f64> {
        let tier = self.destination.tier.lock().as_ref()?.upgrade()?;
        tier.bytes_per_second()
    }

    pub(crate) fn take_warnings(&self) -> Vec<String> {
        let tier = self
            .destination
            .tier
            .lock()
            .as_ref()
            .and_then(|it| it.upgrade());
        tier.map(|tier| tier.take_warnings()).unwrap_or_default()
    }
}

/// Steps.
impl StateKeeper {
    /// A step is about to begin. This may bring all state back, so read the memory afterwards.
    pub(crate) fn end_pause(&self, last_step: impl FnOnce() -> Stats) {
        let books = &mut *self.books.lock();
        if let Some(pager) = books.pager() {
            books.pause = pager.take_shortfall();
            if books.has_room_again(&last_step()) {
                books.hold().into_iter().for_each(Hold::stop_paging);
            }
        }
    }

    /// The step's ceiling, if state is paged.
    pub(crate) fn begin_step(
        &self,
        device: DeviceId,
        reading: &Reading,
    ) -> Result<Option<Ceiling>, Error> {
        let books = &mut *self.books.lock();
        self.hold(books, device, reading)?;
        let Some(pager) = books.pager() else {
            return Ok(None);
        };
        books.paged_steps += 1;
        books.has_met_all |= books.paged_steps >= STEPS_TO_MEET_ALL;
        if reading.too_low.is_some() {
            books.check(&pager).inspect_err(|_| books.holds.clear())?;
        }
        let hold = books.hold().expect("it has just been made");
        hold.make_room(&pager);
        let Figures { resident, away, .. } = pager.figures();
        let room = Bytes(resident.0.saturating_add_signed(hold.free()));
        let for_state = pager.working_memory().min(resident + away);
        let room = room - for_state.min(Bytes(room.0 / 2));
        Ok(Some(Ceiling {
            limit: books.limit,
            in_use: books.limit.saturating_sub(room),
        }))
    }

    /// `None` unless state has had to move.
    pub(crate) fn end_step(&self) -> Option<PagedState> {
        let books = &mut *self.books.lock();
        let mut paged = PagedState::default();
        let Some(pager) = books.pager() else {
            paged.fault = Some(books.hold()?.take_refusal()?);
            books.outcome.has_failed = true;
            return Some(paged);
        };
        let (pause, step) = (std::mem::take(&mut books.pause), pager.take_shortfall());
        books.step_excess = step.excess;
        let aim = match books.hold()? {
            Hold::Ram(_) => books.limit.saturating_sub(UNSEEN_RAM + books.set_aside),
            Hold::Gpu(hold) => hold.aim(),
        };
        let overrun = |unmet| {
            let tolerated = books.limit + Bytes(books.limit.0 / LIMIT_PER_TOLERANCE);
            (aim + unmet > tolerated).then_some((books.limit, books.limit + unmet))
        };
        // Until then the process is over its limit by tensors that are not known yet.
        let is_judged = books.has_met_all || books.paged_steps == 0;
        paged.has_held_step = !is_judged || overrun(step.unmet).is_none();
        paged.overrun = overrun(step.unmet.max(pause.unmet)).filter(|_| is_judged);
        paged.fault = pause.fault.or(step.fault).map(|fault| fault.to_string());

        let now = pager.figures();
        let before = std::mem::replace(&mut books.figures, now);
        paged.stats.resident_bytes = now.resident.0;
        paged.stats.offloaded_bytes = now.away.0;
        paged.stats.written_bytes = now.written.saturating_sub(before.written).0;
        paged.stats.read_bytes = now.read.saturating_sub(before.read).0;
        paged.stats.stall_seconds = now.stalled.saturating_sub(before.stalled).as_secs_f64();

        let outcome = &mut books.outcome;
        outcome.most_needed = (paged.overrun).map_or(outcome.most_needed, |(_, need)| {
            need.max(outcome.most_needed)
        });
        outcome.has_failed |= paged.fault.is_some();
        outcome.stall_seconds += paged.stats.stall_seconds;
        outcome.written += Bytes(paged.stats.written_bytes);
        outcome.traffic = Bytes(paged.stats.written_bytes.max(paged.stats.read_bytes));
        Some(paged)
    }
}

impl Books {
    /// Of several, one that pages.
    fn hold(&self) -> Option<&Hold> {
        let mut holds = self.holds.iter().filter(|hold| !hold.is_inherited());
        match self.holds.len() {
            1 => holds.next(),
            _ => holds.max_by_key(|hold| hold.pager().is_some()),
        }
    }

    fn pager(&self) -> Option<StatePager> {
        self.hold()?.pager()
    }

    /// Refuses a limit that is below what cannot move.
    fn check(&self, pager: &StatePager) -> Result<(), Error> {
        let hold = self.hold().expect("it has a pager");
        let limit = match hold {
            Hold::Ram(_) => self.limit,
            // It may have been outgrown before any step has read it.
            Hold::Gpu(hold) => hold.limit(),
        };
        let unpaged = hold.unpaged(pager)?;
        let surely_fixed = match self.has_met_all {
            true => unpaged.all,
            false => unpaged.known,
        };
        match surely_fixed < limit {
            true => Ok(()),
            false => Err(Error::LimitTooLow {
                limit,
                in_use: unpaged.all,
            }),
        }
    }

    /// Whether the program has long been able to do without paging, with its steps at their floor.
    fn has_room_again(&mut self, last_step: &Stats) -> bool {
        let (peak, floor) = (last_step.peak_resident_bytes, last_step.floor_bytes);
        let at_floor = [
            self.pause.excess.saturating_add_unsigned(floor),
            (self.step_excess).saturating_sub_unsigned(peak.saturating_sub(floor)),
        ];
        let fits = at_floor.iter().all(|&excess| excess < 0);
        self.roomy_steps = if fits { self.roomy_steps + 1 } else { 0 };
        let patience = FIRST_PATIENCE.saturating_mul(BACKOFF.saturating_pow(self.times_stopped));
        let is_time = self.roomy_steps >= patience;
        if is_time {
            (self.roomy_steps, self.times_stopped) = (0, self.times_stopped + 1);
            self.figures = Figures::default();
        }
        is_time
    }
}
