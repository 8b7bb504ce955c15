//! An open session: its engine, and the torch device that reports each step to it.

use std::sync::{Arc, Once};

use ebbtide_executor::{Ceiling, Engine, ExecutorError, Mode, Warning, Watch};
use ebbtide_ir::Bytes;
use ebbtide_libtorch::usage::UsageLog;
use ebbtide_libtorch::{EventSink, Locator, Observation, Shim, TorchDevice};
use ebbtide_tier_cuda::CudaError;
use parking_lot::Mutex;

use crate::Error;
use crate::config::Settings;
use crate::gauge::{Gauge, Memory};
use crate::memory_limit::MemoryLimit;
use crate::overview::Notes;
use crate::ranks::LocalRanks;
use crate::state::StateKeeper;
use crate::wiring::{Parts, Wiring, wire};

/// Made at the first step, when the model is on its device.
pub(crate) struct Runtime {
    pub(crate) engine: Arc<Engine>,
    shim: Shim,
    pub(crate) device: Arc<TorchDevice>,
    ranks: LocalRanks,
    /// `None` if the budget is fixed.
    pub(crate) gauge: Option<Mutex<Gauge>>,
    /// So is this.
    pub(crate) state: Option<Arc<StateKeeper>>,
    first_ceiling: Once,
    first_spill: Once,
    pub(crate) wiring: Wiring,
    pub(crate) usage: Arc<UsageLog>,
    pub(crate) notes: Mutex<Notes>,
}

/// A step on both sides: torch stops reporting before the engine stops listening.
pub(crate) struct RunningStep {
    observation: Observation,
    logged: LoggedStep,
    step: ebbtide_executor::Step,
}

struct LoggedStep(Arc<UsageLog>);

impl Drop for LoggedStep {
    fn drop(&mut self) {
        self.0.end_step();
    }
}

impl Runtime {
    pub(crate) fn new(
        shim: Shim,
        settings: &Settings,
        ranks: LocalRanks,
        state: &Arc<StateKeeper>,
    ) -> Result<Self, Error> {
        let id = settings.device.map_or_else(|| shim.busiest_device(), Ok)?;
        let mut config = settings.engine.clone();
        config.verify_reruns = settings.verify_reruns.unwrap_or_default();
        config.ceilings_keep_reserve = settings.limit == Some(MemoryLimit::Automatic);
        let parts = Parts {
            shim,
            id,
            min_storage: settings.min_storage,
            ranks,
            host_cap: config.host_cap,
            own_tier: settings.own_tier.as_ref(),
            spill_folder: settings.spill_folder.clone(),
        };
        let manage = |device: Arc<TorchDevice>, tier, cap| {
            config.host_cap = cap;
            Engine::new(device, tier, config)
        };
        let (engine, wiring) = wire(
            parts,
            TorchDevice::watching_allocations,
            manage,
            Engine::on_offer,
        )?;
        wiring.sink.engine.get_or_init(|| Arc::clone(&engine));
        let device = Arc::clone(&wiring.sink.device);
        let memory = match device.gpu_cache() {
            Some(cache) => Memory::Gpu(Arc::clone(cache)),
            None => Memory::Ram(ranks),
        };
        state.settle_on(id, ranks);
        Ok(Self {
            state: settings.limit.map(|_| Arc::clone(state)),
            usage: Arc::new(UsageLog::open(id, engine.absence())),
            notes: Mutex::new(Notes::new(&device, settings)),
            engine,
            shim,
            device,
            ranks,
            gauge: (settings.limit).map(|limit| Mutex::new(Gauge::new(limit, memory))),
            first_ceiling: Once::new(),
            first_spill: Once::new(),
            wiring,
        })
    }

    pub(crate) fn is_capturing(&self) -> bool {
        self.wiring.sink.is_capturing()
    }

    pub(crate) fn begin_step(
        &self,
        locator: impl FnOnce() -> Option<Box<dyn Locator>>,
    ) -> Result<RunningStep, Error> {
        if self.is_capturing() {
            return Err(CudaError::Capturing.into());
        }
        let terms = self.ceiling()?;
        let step = match terms {
            Some((ceiling, false)) => self.engine.enter_under(ceiling),
            Some((ceiling, true)) => self.engine.enter_beside_paged_state(ceiling),
            None => self.engine.enter(),
        }?;
        // New gradients are state, and only a step whose ops are watched tells of them.
        let watch_ops = step.watch() == Watch::Ops || matches!(terms, Some((_, true)));
        let observation = self
            .shim
            .observe(&self.device, self.wiring.sink.clone(), watch_ops)?;
        if step.is_recorded() {
            observation.name_ops(locator());
        }
        self.usage.begin_step();
        let logged = LoggedStep(Arc::clone(&self.usage));
        Ok(RunningStep {
            observation,
            logged,
            step,
        })
    }

    pub(crate) fn finish_step(
        &self,
        RunningStep {
            observation,
            logged,
            step,
        }: RunningStep,
    ) -> Result<(), Error> {
        if let Some(sightings) = observation.take_sightings() {
            self.notes.lock().add(sightings);
        }
        observation.end()?;
        drop(logged);
        if let Some(gauge) = &self.gauge
            && self.engine.mode() == Mode::Warmup
        {
            // The first plan and the first optimizer step take memory that no cached page can give.
            gauge.lock().trim_cache(Bytes::ZERO);
        }
        let finished = match self.state.as_ref().and_then(|state| state.end_step()) {
            Some(paged) => step.finish_beside(paged),
            None => step.finish(),
        };
        finished.map_err(|error| match error {
            ExecutorError::Strict(warning) => ExecutorError::Strict(self.explain(warning)),
            other => other,
        })?;
        self.announce_first_spill();
        self.review_advised_limit();
        Ok(())
    }

    /// It comes with whether state is paged.
    fn ceiling(&self) -> Result<Option<(Ceiling, bool)>, Error> {
        let Some(gauge) = &self.gauge else {
            return Ok(None);
        };
        if let Some(state) = &self.state {
            state.end_pause(|| self.engine.stats());
        }
        let reading = gauge.lock().read()?;
        self.device.set_aside(reading.set_aside);
        let paged = self
            .state
            .as_ref()
            .map(|it| it.begin_step(self.device.id(), &reading));
        let paged = paged.transpose()?.flatten();
        if let (None, Some(error)) = (paged, reading.too_low) {
            self.state.iter().for_each(|state| state.release());
            return Err(error);
        }
        let ceiling @ Ceiling { limit, in_use } = paged.unwrap_or(reading.ceiling);
        self.notes.lock().limit = Some(limit);
        self.first_ceiling.call_once(|| {
            let (device, room) = (self.device.id(), ceiling.room());
            tracing::info!(
                "the limit on {device} is {limit}; {in_use} is in use, which leaves {room} for the first step"
            );
        });
        Ok(Some((ceiling, paged.is_some())))
    }

    fn announce_first_spill(&self) {
        let written = self.engine.written_bytes();
        let destination = &self.wiring.destination;
        if written > Bytes::ZERO {
            self.first_spill.call_once(|| {
            tracing::info!(
                "activations are spilled to {destination}: this step wrote {written}, and stats().offloaded_bytes has the figure for each later one"
            );
});
        }
    }

    fn explain(&self, mut warning: Warning) -> Warning {
        if let Some((remedy, advised)) = warning
            .remedy_mut()
            .and_then(|it| Some((it, self.advise_limit()?)))
        {
            *remedy = advised.to_string();
        }
        self.ranks.explain(warning)
    }

    pub(crate) fn take_warnings(&self) -> Vec<String> {
        let mut warnings = self.wiring.tier.take_warnings();
        warnings.extend(self.state.iter().flat_map(|state| state.take_warnings()));
        let explain = |warning| self.explain(warning).to_string();
        warnings.extend(self.engine.take_warnings().into_iter().map(explain));
        warnings
    }
}
