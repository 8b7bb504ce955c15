//! How full a memory is at each op, with updates and searches over ranges in logarithmic time.

use std::ops::Range;

use ebbtide_ir::{Bytes, Trace};

/// A segment tree. Node 1 covers every op, and node `n` is split between `2n` and `2n + 1`.
#[derive(Clone)]
pub(crate) struct Occupancy {
    capacity: i64,
    leaves: usize,
    /// By how much each node's highest op exceeds its parent's, so never above zero; the root
    /// holds the peak itself. An update then touches only the nodes along its two edges.
    offsets: Vec<i64>,
}

/// Sizes fit, since a trace holds at most [`Trace::MAX_BYTES`], and a larger limit never binds.
fn signed(bytes: Bytes) -> i64 {
    bytes.0.min(2 * Trace::MAX_BYTES.0) as i64
}

impl Occupancy {
    pub fn new(used: &[Bytes], capacity: Bytes) -> Self {
        let leaves = used.len().next_power_of_two();
        let mut offsets = vec![0; 2 * leaves];
        for (leaf, &bytes) in offsets[leaves..].iter_mut().zip(used) {
            *leaf = signed(bytes);
        }
        let mut tree = Self {
            capacity: signed(capacity),
            leaves,
            offsets,
        };
        (1..leaves).rev().for_each(|node| tree.rebalance(node));
        tree
    }

    /// A memory that has room for anything, and so keeps no count.
    pub fn unlimited() -> Self {
        Self {
            capacity: i64::MAX,
            leaves: 0,
            offsets: vec![0; 2],
        }
    }

    pub fn is_within_capacity(&self) -> bool {
        self.offsets[1] <= self.capacity
    }

    pub fn take(&mut self, ops: Range<usize>, bytes: Bytes) {
        self.add(ops, signed(bytes));
    }

    pub fn free(&mut self, ops: Range<usize>, bytes: Bytes) {
        self.add(ops, -signed(bytes));
    }

    /// Takes `bytes` if every op of the range has room for them.
    pub fn try_take(&mut self, ops: Range<usize>, bytes: Bytes) -> bool {
        let fits = self.first_full(ops.clone(), bytes).is_none();
        if fits {
            self.take(ops, bytes);
        }
        fits
    }

    /// The first op of the range that has no room for `bytes` more.
    pub fn first_full(&self, ops: Range<usize>, bytes: Bytes) -> Option<usize> {
        self.search::<false>(1, 0..self.leaves, &ops, self.capacity - signed(bytes))
    }

    /// The start of the longest tail of the range that has room for `bytes` more throughout.
    pub fn room_from(&self, ops: Range<usize>, bytes: Bytes) -> usize {
        self.search::<true>(1, 0..self.leaves, &ops, self.capacity - signed(bytes))
            .map_or(ops.start, |full| full + 1)
    }

    /// The first op above `limit` in both `span`, which `node` covers, and `ops`; or the last.
    fn search<const LAST: bool>(
        &self,
        node: usize,
        span: Range<usize>,
        ops: &Range<usize>,
        limit: i64,
    ) -> Option<usize> {
        let limit = limit - self.offsets[node];
        if limit >= 0 || span.start.max(ops.start) >= span.end.min(ops.end) {
            return None;
        }
        if node >= self.leaves {
            return Some(span.start);
        }
        let middle = span.start.midpoint(span.end);
        let left = || self.search::<LAST>(2 * node, span.start..middle, ops, limit);
        let right = || self.search::<LAST>(2 * node + 1, middle..span.end, ops, limit);
        match LAST {
            true => right().or_else(left),
            false => left().or_else(right),
        }
    }

    fn add(&mut self, ops: Range<usize>, change: i64) {
        if ops.is_empty() || self.leaves == 0 {
            return;
        }
        let (first, last) = (self.leaves + ops.start, self.leaves + ops.end - 1);
        let (mut low, mut high) = (first, last + 1);
        while low < high {
            if low % 2 == 1 {
                self.offsets[low] += change;
            }
            if high % 2 == 1 {
                self.offsets[high - 1] += change;
            }
            (low, high) = (low.div_ceil(2), high / 2);
        }
        for level in 1..=self.leaves.ilog2() {
            self.rebalance(first >> level);
            self.rebalance(last >> level);
        }
    }

    /// Moves the larger offset of a node's children up into the node.
    fn rebalance(&mut self, node: usize) {
        let highest = self.offsets[2 * node].max(self.offsets[2 * node + 1]);
        self.offsets[2 * node] -= highest;
        self.offsets[2 * node + 1] -= highest;
        self.offsets[node] += highest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ebbtide_ir::testing::config(256))]

        #[test]
        fn agrees_with_a_plain_list(
            mut used in vec((0..60u64).prop_map(Bytes), 0..20),
            requests in vec((0..=20usize, 0..=20usize, (0..40u64).prop_map(Bytes)), 1..30),
        ) {
            let capacity = Bytes(100);
            let mut tree = Occupancy::new(&used, capacity);
            for (a, b, bytes) in requests {
                let ops = a.min(b).min(used.len())..a.max(b).min(used.len());
                let full: Vec<_> = ops.clone().filter(|&op| used[op] + bytes > capacity).collect();
                prop_assert_eq!(tree.first_full(ops.clone(), bytes), full.first().copied());
                let room_from = full.last().map_or(ops.start, |op| op + 1);
                prop_assert_eq!(tree.room_from(ops.clone(), bytes), room_from);
                if tree.try_take(ops.clone(), bytes) {
                    used[ops].iter_mut().for_each(|used| *used += bytes);
                }
            }
        }
    }
}
