//! The parts of blocks that nothing has written yet, as after `torch.empty`.
//!
//! They count as the arena's but have no memory, so the rest of the process seems smaller by as
//! much. Filling them takes no allocation, which is why room must be kept for them all along.

use std::time::Instant;

use super::{Arena, State};
use crate::pagemap::Pagemap;

impl Arena {
    /// Gives the estimate a sample that allows for those parts, before it forgets the last such.
    pub(super) fn allow_for_unfilled(&self, state: &mut State) {
        let now = Instant::now();
        if !(state.keeper.as_mut()).is_some_and(|it| it.estimate.take_turn_for_exact_sample(now)) {
            return;
        }
        // In this order, a page that another thread fills meanwhile is not counted twice.
        let level = self.keeping(state, |keeper, pages, _| keeper.level(pages));
        let unfilled = self.unfilled_bytes(state);
        if let Some((keeper, level)) = state.keeper.as_mut().zip(level.flatten()) {
            (keeper.estimate).sample(level + unfilled as i64, 0, now);
        }
    }

    fn unfilled_bytes(&self, state: &mut State) -> usize {
        let Some(pagemap) = Pagemap::open() else {
            return 0;
        };
        let State { blocks, claims, .. } = state;
        let suspects = (blocks.iter_mut()).filter(|(address, block)| {
            !block.is_filled && self.contains(**address) && !claims.contains_key(address)
        });
        let count = suspects.filter_map(|(&address, block)| {
            let (pages, _) = self.extent(address, block.size)?;
            let absent = pagemap.absent_bytes(pages, state.has_forked);
            block.is_filled = absent == 0;
            Some(absent)
        });
        count.sum()
    }
}
