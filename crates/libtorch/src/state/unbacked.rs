//! Paged blocks that count as resident, but may have no memory yet.
//!
//! The kernel gives memory to a mapped checkpoint or to `torch.empty` only as it is touched. The
//! rest of the process is measured by subtracting the blocks, so it seems smaller by as much, and
//! other state would take room that is not there. So such blocks get their memory ahead of use.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ebbtide_arena::Arena;
use parking_lot::Mutex;

/// Most new blocks are filled or freed within this time, by many threads at once. The arena
/// remembers the size of the rest of the process for longer.
const TIME_TO_FILL: Duration = Duration::from_millis(250);

/// The blocks' addresses, in the order of the times from which they are due.
#[derive(Default)]
pub(super) struct Unbacked(Mutex<VecDeque<(Instant, usize)>>);

impl Unbacked {
    /// For blocks that have been there for some time.
    pub(super) fn note_older(&self, addresses: impl IntoIterator<Item = usize>) {
        let (mut blocks, now) = (self.0.lock(), Instant::now());
        (addresses.into_iter()).for_each(|address| blocks.push_front((now, address)));
    }

    pub(super) fn note_allocation(&self, address: usize) {
        (self.0.lock()).push_back((Instant::now() + TIME_TO_FILL, address));
    }

    /// Gives memory to those that are due, bit by bit, while `make_room` succeeds before each bit.
    pub(super) fn back(&self, arena: &Arena, mut make_room: impl FnMut() -> bool) {
        while let Some(address) = self.take_due() {
            let mut next = arena.paged(address).map(|_| 0);
            while let Some(offset) = next.filter(|_| make_room()) {
                next = arena.back_paged(address, offset);
            }
        }
    }

    fn take_due(&self) -> Option<usize> {
        let mut blocks = self.0.lock();
        let (due, _) = *blocks.front()?;
        (due <= Instant::now()).then(|| Some(blocks.pop_front()?.1))?
    }
}
