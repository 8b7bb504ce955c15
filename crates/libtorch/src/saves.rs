//! How many saves each storage has, and the streams that have touched it.

use ebbtide_ir::{Bytes, StorageKey, StorageRef};
use rustc_hash::FxHashMap;

use crate::abi::Stream;

/// The shim's saves keep a storage alive for as long as it has one of these.
#[derive(Clone, Copy)]
pub(crate) struct Saved {
    pub(crate) count: u32,
    pub(crate) bytes: Bytes,
    /// The stream of its first save, which orders its moves.
    pub(crate) stream: Stream,
}

/// A program may rely on a save to keep a storage alive for another stream, and an eviction waits
/// for one stream only. So a storage that two have touched stays resident.
#[derive(Default)]
pub(crate) struct Saves {
    saved: FxHashMap<StorageKey, Saved>,
    /// `None` stands for several streams, or for one that is unknown.
    touched_by: FxHashMap<StorageKey, Option<Stream>>,
    op_inputs: Vec<StorageKey>,
    op_stream: Option<Stream>,
}

impl Saves {
    pub(crate) fn get(&self, key: StorageKey) -> Saved {
        *self.saved.get(&key).expect("only saved storages are bound")
    }

    pub(crate) fn is_on_one_stream(&self, key: StorageKey) -> bool {
        self.touched_by.get(&key) == Some(&Some(self.get(key).stream))
    }

    pub(crate) fn add(&mut self, StorageRef { key, bytes }: StorageRef, stream: Option<Stream>) {
        let saved = self.saved.entry(key).or_insert(Saved {
            count: 0,
            bytes,
            stream: stream.unwrap_or_default(),
        });
        saved.count += 1;
        saved.bytes = bytes;
        self.touch(key, stream);
    }

    /// Says whether that was the last.
    pub(crate) fn remove_one(&mut self, key: StorageKey) -> bool {
        self.saved.get_mut(&key).is_some_and(|saved| {
            saved.count -= 1;
            saved.count == 0
        })
    }

    pub(crate) fn forget_if_unsaved(&mut self, key: StorageKey) {
        if self.saved.get(&key).is_some_and(|saved| saved.count == 0) {
            self.saved.remove(&key);
            self.touched_by.remove(&key);
        }
    }

    pub(crate) fn forget_unsaved(&mut self) {
        self.touched_by
            .retain(|key, _| self.saved.contains_key(key));
    }

    pub(crate) fn begin_op(&mut self, inputs: &[StorageRef], stream: Option<Stream>) {
        self.op_stream = stream;
        self.op_inputs.clear();
        for input in inputs {
            self.op_inputs.push(input.key);
            self.touch(input.key, stream);
        }
    }

    /// A new storage owes nothing to the dead one whose key it has.
    pub(crate) fn end_op(&mut self, outputs: &[Option<StorageRef>]) {
        let new = outputs
            .iter()
            .flatten()
            .filter(|output| !self.op_inputs.contains(&output.key));
        self.touched_by
            .extend(new.map(|output| (output.key, self.op_stream)));
    }

    fn touch(&mut self, key: StorageKey, stream: Option<Stream>) {
        let only = self.touched_by.entry(key).or_insert(stream);
        *only = only.filter(|_| *only == stream);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORAGE: StorageRef = StorageRef {
        key: StorageKey(1),
        bytes: Bytes(1),
    };
    const MAIN: Option<Stream> = Some(Stream { id: 0, handle: 0 });
    const SIDE: Option<Stream> = Some(Stream { id: 1, handle: 1 });

    #[test]
    fn a_read_on_another_stream_pins_a_storage_before_or_after_its_save() {
        for (before, after, moves) in [(MAIN, MAIN, true), (SIDE, MAIN, false), (MAIN, SIDE, false)]
        {
            let mut saves = Saves::default();
            saves.begin_op(&[STORAGE], before);
            saves.add(STORAGE, MAIN);
            saves.forget_unsaved();
            saves.begin_op(&[STORAGE], after);
            assert_eq!(saves.is_on_one_stream(STORAGE.key), moves);
        }
    }

    #[test]
    fn a_reused_key_starts_afresh() {
        let mut saves = Saves::default();
        saves.begin_op(&[STORAGE], SIDE);
        saves.begin_op(&[], MAIN);
        saves.add(STORAGE, MAIN);
        saves.end_op(&[Some(STORAGE)]);
        assert!(saves.is_on_one_stream(STORAGE.key));
    }
}
