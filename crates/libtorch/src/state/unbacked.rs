//! Paged blocks that count as resident, but may have no memory yet.
//!
//! The kernel gives memory to a mapped checkpoint or to `torch.empty` only as it is touched. The
//! rest of the process is measured by subtracting the blocks, so it seems smaller by as much, and
//! other state would take room that is not there. So such blocks get their memory ahead of use.

use ebbtide_arena::Arena;
use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Unbacked(Mutex<Vec<usize>>);

impl Unbacked {
    pub(super) fn note(&self, addresses: impl IntoIterator<Item = usize>) {
        self.0.lock().extend(addresses);
    }

    /// Gives the blocks memory bit by bit, for as long as `make_room` succeeds before each bit.
    pub(super) fn back(&self, arena: &Arena, mut make_room: impl FnMut() -> bool) {
        let addresses = std::mem::take(&mut *self.0.lock());
        for address in addresses {
            let mut next = Some(0);
            while let Some(offset) = next.filter(|_| make_room()) {
                next = arena.back_paged(address, offset);
            }
        }
    }
}
