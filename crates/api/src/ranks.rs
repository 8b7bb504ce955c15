//! Equal shares of the host for the ranks that run on it. Ranks never talk about them.

use std::ffi::OsStr;
use std::num::NonZeroU64;

use ebbtide_executor::Warning;
use ebbtide_ir::Bytes;

use crate::Error;

/// How many training processes share this host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalRanks(NonZeroU64);

impl LocalRanks {
    /// Reads what `torchrun` sets.
    pub(crate) fn from_environment() -> Result<Self, Error> {
        Self::parse(std::env::var_os("LOCAL_WORLD_SIZE").as_deref())
    }

    fn parse(value: Option<&OsStr>) -> Result<Self, Error> {
        let value = value.map_or("1".into(), OsStr::to_string_lossy);
        let count = value.trim().parse();
        count
            .map(Self)
            .map_err(|_| Error::BadLocalWorldSize(value.into_owned()))
    }

    /// One rank's share of the cap, and of the room that the tier has, if that is known.
    pub(crate) fn share(self, cap: Bytes, room: impl FnOnce() -> Option<Bytes>) -> Bytes {
        if self.is_alone() {
            // With nobody to starve, it may use whatever is freed later.
            return cap;
        }
        self.divide(room().map_or(cap, |room| room.min(cap)))
    }

    pub(crate) fn divide(self, bytes: Bytes) -> Bytes {
        Bytes(bytes.0 / self.0)
    }

    /// Says why the cap that a warning names is not the one that the user set.
    pub(crate) fn explain(self, mut warning: Warning) -> Warning {
        if let Warning::CouldNotOffload { cause } = &mut warning
            && !self.is_alone()
        {
            *cause = format!(
                "{cause} (this host's {} ranks share the cap, and the free space, equally)",
                self.0
            );
        }
        warning
    }

    fn is_alone(self) -> bool {
        self.0.get() == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_the_smaller_of_the_cap_and_the_room() {
        let share = |ranks: Option<&str>, room: Option<u64>| {
            let ranks = LocalRanks::parse(ranks.map(OsStr::new)).unwrap();
            ranks.share(Bytes(800), || room.map(Bytes)).0
        };
        assert_eq!(share(None, Some(40)), 800);
        assert_eq!(share(Some("4"), None), 200);
        assert_eq!(share(Some("4"), Some(4000)), 200);
        assert_eq!(share(Some("4"), Some(40)), 10);
    }
}
