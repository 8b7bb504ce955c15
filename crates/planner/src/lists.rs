//! Many short lists in one allocation.

use std::ops::{Index, Range};

/// A list for each of the keys `0..n`.
pub(crate) struct Lists<T> {
    starts: Vec<usize>,
    items: Vec<T>,
}

impl<T: Clone> Lists<T> {
    /// Items with the same key keep their order.
    pub fn group(keys: usize, entries: Vec<(usize, T)>) -> Self {
        let mut starts = vec![0; keys + 1];
        entries.iter().for_each(|(key, _)| starts[*key] += 1);
        (1..=keys).for_each(|key| starts[key] += starts[key - 1]);
        let mut items: Vec<_> = entries.iter().map(|(_, item)| item.clone()).collect();
        for (key, item) in entries.into_iter().rev() {
            starts[key] -= 1;
            items[starts[key]] = item;
        }
        Self { starts, items }
    }
}

impl<T> Lists<T> {
    pub fn sort_each_by_key<K: Ord>(&mut self, key: impl Fn(&T) -> K) {
        for ends in self.starts.windows(2) {
            self.items[ends[0]..ends[1]].sort_by_key(&key);
        }
    }

    /// The lists of several keys, end to end.
    pub fn span(&self, keys: Range<usize>) -> &[T] {
        &self.items[self.starts[keys.start]..self.starts[keys.end]]
    }
}

impl<T> Index<usize> for Lists<T> {
    type Output = [T];

    fn index(&self, key: usize) -> &[T] {
        self.span(key..key + 1)
    }
}
