//! What a session holds to its limit: the process's RAM, or a GPU.

use ebbtide_arena::Arena;
use ebbtide_ir::Bytes;
use ebbtide_libtorch::manual::TensorRef;
use ebbtide_libtorch::{GpuLimit, RamLimit};
use ebbtide_state::StatePager;

use crate::{DeviceId, Error};

pub(crate) enum Hold {
    Ram(RamLimit),
    Gpu(GpuLimit),
}

/// The memory that is in use and that no pager can move.
pub(crate) struct Unpaged {
    pub(crate) all: Bytes,
    /// The part that is sure to be no tensor which has yet to be met.
    pub(crate) known: Bytes,
}

/// Calls a method that both kinds have.
macro_rules! either {
    ($hold:expr, $method:ident) => {
        match $hold {
            Hold::Ram(limit) => limit.$method(),
            Hold::Gpu(limit) => limit.$method(),
        }
    };
}

impl Hold {
    pub(crate) fn device(&self) -> DeviceId {
        match self {
            Self::Ram(_) => DeviceId::Cpu,
            Self::Gpu(limit) => limit.device(),
        }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        either!(self, is_inherited)
    }

    pub(crate) fn pager(&self) -> Option<StatePager> {
        either!(self, pager)
    }

    pub(crate) fn running_pager(&self) -> Option<StatePager> {
        either!(self, running_pager)
    }

    pub(crate) fn free(&self) -> i64 {
        either!(self, free)
    }

    pub(crate) fn take_refusal(&self) -> Option<String> {
        either!(self, take_refusal)
    }

    pub(crate) fn stop_paging(&self) {
        either!(self, stop_paging);
    }

    pub(crate) fn make_room(&self, pager: &StatePager) {
        pager.make_room(Bytes::ZERO);
        if let Self::Ram(limit) = self {
            limit.back_new_blocks(pager);
        }
    }

    pub(crate) fn adopt(&self, tensors: &[TensorRef<'_>]) {
        match self {
            Self::Ram(limit) => tensors.iter().for_each(|&tensor| limit.adopt(tensor)),
            Self::Gpu(limit) => limit.adopt(tensors),
        }
    }

    pub(crate) fn unpaged(&self, pager: &StatePager) -> Result<Unpaged, Error> {
        if let Self::Gpu(limit) = self {
            let (all, known) = (limit.unpaged(), Bytes::ZERO);
            return Ok(Unpaged { all, known });
        }
        let arena = Arena::global().map_err(|_| Error::UnknownMemory)?;
        let process = arena.process_memory().ok_or(Error::UnknownMemory)?;
        Ok(Unpaged {
            all: Bytes(process.in_use as u64).saturating_sub(pager.figures().resident),
            known: Bytes(process.of_files as u64),
        })
    }
}
