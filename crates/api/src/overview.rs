//! Gathers what is known of a whole run.

use ebbtide_executor::Totals;
use ebbtide_ir::{Bytes, Footprint, Moment, Stage};
use ebbtide_libtorch::usage::Highs;
use ebbtide_libtorch::{Sightings, TorchDevice};
use ebbtide_residency::BlockCache;

use crate::DeviceId;
use crate::advice::{self, AdvisedLimit, Evidence, Link, WithoutCheckpointing};
use crate::config::Settings;
use crate::runtime::Runtime;
use crate::state::StateOutcome;

/// No smaller block of RAM is paged.
const SMALLEST_PAGED: Bytes = Bytes(64 << 10);
/// Samples are taken to have seen a peak if they come within one part in this many of it.
const PEAK_PER_TOLERANCE: u64 = 50;

/// What a runtime keeps for its report.
pub(crate) struct Notes {
    /// The latest step's.
    pub(crate) limit: Option<Bytes>,
    sightings: Sightings,
    /// The highest so far. There is none until a step has not fitted.
    advised: Option<AdvisedLimit>,
    peak_before_steps: Bytes,
    smallest_paged: Bytes,
    budget: Bytes,
    host_cap: Bytes,
}

impl Notes {
    pub(crate) fn new(device: &TorchDevice, settings: &Settings) -> Self {
        Self {
            limit: None,
            sightings: Sightings::default(),
            advised: None,
            peak_before_steps: high_water_mark(device),
            smallest_paged: settings.min_storage.max(SMALLEST_PAGED),
            budget: settings.engine.budget,
            host_cap: settings.engine.host_cap,
        }
    }

    pub(crate) fn add(&mut self, new: Sightings) {
        self.sightings.batch_size = new.batch_size;
        self.sightings.weight_users.extend(new.weight_users);
    }
}

/// What the kernel or torch's allocator says. The program may have reset it.
fn high_water_mark(device: &TorchDevice) -> Bytes {
    match device.gpu_cache() {
        Some(cache) => cache.most_reserved(),
        None => ebbtide_host::peak_memory().unwrap_or_default(),
    }
}

#[derive(Clone)]
pub(crate) struct Overview {
    pub(crate) device: DeviceId,
    /// On the whole process. Without one, `budget` is on what a step adds.
    pub(crate) limit: Option<Bytes>,
    pub(crate) is_automatic: bool,
    pub(crate) budget: Bytes,
    pub(crate) peak: Footprint,
    /// `None` if no sample has caught the peak, which was then of something that is no tensor.
    pub(crate) peak_stage: Option<Stage>,
    /// A higher one, from before the first step.
    pub(crate) earlier_peak: Option<Bytes>,
    pub(crate) highs: Highs,
    pub(crate) totals: Totals,
    pub(crate) state: StateOutcome,
    /// Activations and state. A GPU's copies are not told apart, so there it is zero.
    pub(crate) written_to_disk: Bytes,
    pub(crate) advised: Option<AdvisedLimit>,
    pub(crate) without_checkpointing: Option<WithoutCheckpointing>,
    pub(crate) iteration: Vec<Moment>,
}

impl Runtime {
    /// `None` until a step has ended.
    pub(crate) fn overview(&self) -> Option<Overview> {
        // A forked child has no log, and must not ask the driver.
        let iteration = Some(self.usage.iteration()).filter(|it| !it.is_empty())?;
        let totals = Some(self.engine.totals()).filter(|it| it.steps > 0)?;
        let (mut highs, state) = (self.usage.highs(), self.state_outcome());
        if self.state.is_none() {
            // It pages none, though an earlier session may have left some away.
            highs.state_away = Bytes::ZERO;
        }
        let is_automatic = (self.gauge.as_ref()).is_some_and(|it| it.lock().is_automatic());
        let state_speed = self.state.as_ref().and_then(|it| it.link_speed());
        let (is_gpu, mark) = (
            self.device.gpu_cache().is_some(),
            high_water_mark(&self.device),
        );
        let notes = self.notes.lock();

        let seen = highs.held + Bytes(highs.held.0 / PEAK_PER_TOLERANCE);
        let earlier_peak = (mark == notes.peak_before_steps && mark > seen).then_some(mark);
        let peak = match earlier_peak {
            Some(_) => highs.held,
            // In RAM a sample counts pages that have yet to be touched.
            None if !is_gpu && mark >= notes.peak_before_steps && mark > Bytes::ZERO => mark,
            None => mark.max(highs.held),
        };
        let spare = match notes.limit {
            Some(limit) => limit.saturating_sub(advice::roomy_limit(&highs, is_gpu)),
            None => notes
                .budget
                .saturating_sub(advice::roomy_budget(totals.unmanaged_peak)),
        };
        let link = Link {
            spare,
            bytes_per_second: self.wiring.tier.bytes_per_second().or(state_speed),
            state_traffic: state.traffic,
            host_cap: notes.host_cap,
        };
        let written_to_disk = match !is_gpu && self.wiring.tier.wears() {
            true => self.engine.total_written_bytes() + state.written,
            false => Bytes::ZERO,
        };
        Some(Overview {
            device: self.device.id(),
            limit: notes.limit,
            is_automatic,
            budget: notes.budget,
            peak: highs.peak.footprint.within(peak),
            peak_stage: (peak <= seen).then_some(highs.peak.stage),
            earlier_peak,
            highs,
            state,
            written_to_disk,
            advised: notes.advised.clone(),
            without_checkpointing: (totals.checkpointing.as_ref())
                .and_then(|it| advice::without_checkpointing(it, &link)),
            totals,
            iteration,
        })
    }

    /// For a step that has just ended, and has not fitted. It is `None` if the budget is fixed.
    pub(crate) fn advise_limit(&self) -> Option<AdvisedLimit> {
        let (in_use, attainable) = {
            let gauge = self.gauge.as_ref()?.lock();
            (gauge.in_use()?, gauge.attainable())
        };
        let (state, cache) = (self.state_outcome(), self.device.gpu_cache());
        let paged = self.state.as_ref()?.paged_in_ram();
        let floor = match self.engine.totals() {
            totals if totals.has_failed_to_offload => Some(totals.unmanaged_peak),
            totals => totals.floor.map(|(floor, _)| floor),
        };
        let reserved = cache.map(|it| it.reserved()).unwrap_or_default();

        let notes = &mut *self.notes.lock();
        let evidence = Evidence {
            is_gpu: cache.is_some(),
            unpaged: in_use.saturating_sub(paged),
            floor: floor.unwrap_or_default(),
            needed: state.most_needed.max(reserved).max(notes.limit?),
            can_page_state: !state.has_failed,
            highs: self.usage.highs(),
            weights: self.usage.weight_sizes(notes.smallest_paged),
        };
        let before = notes
            .advised
            .as_ref()
            .map(|it| it.enough)
            .unwrap_or_default();
        let Sightings {
            batch_size,
            weight_users,
            ..
        } = &notes.sightings;
        let (largest, grows) = (evidence.highs.largest_gradient, evidence.grows_with_batch());
        let user = weight_users.get(&largest).filter(|_| !grows);
        notes.advised = Some(AdvisedLimit {
            enough: evidence.enough().max(before),
            attainable,
            has_other_needs: evidence.has_other_needs(),
            can_shrink_batch: grows && batch_size.is_some_and(|size| size > 1),
            largest_weight: user.map(|origin| (largest, origin.site.clone())),
        });
        notes.advised.clone()
    }

    /// A warning comes once, but later steps may need more, and the summary is for all of them.
    pub(crate) fn review_advised_limit(&self) {
        let Some(enough) = self.notes.lock().advised.as_ref().map(|it| it.enough) else {
            return;
        };
        let needed = self
            .usage
            .highs()
            .held
            .max(self.state_outcome().most_needed);
        if needed > enough {
            self.advise_limit();
        }
    }

    fn state_outcome(&self) -> StateOutcome {
        (self.state.as_ref().map(|it| it.outcome())).unwrap_or_default()
    }
}
