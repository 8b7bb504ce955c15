//! Actions that are due, and those that had to be deferred.

use std::collections::VecDeque;

use ebbtide_ir::ActionKind;
use ebbtide_residency::BufferId;
use rustc_hash::FxHashMap;

use crate::Pager;
use crate::pager::Attempt;

/// The most deferred actions tried per event, so that storages held for good cost little.
const RETRIES: usize = 8;

type Due = (ActionKind, BufferId);

/// A queue from which all of a storage's actions can be cancelled in constant time.
#[derive(Default)]
struct Queue {
    /// Each with the number of times that its storage had been cancelled when it was added.
    actions: VecDeque<(Due, u32)>,
    cancellations: FxHashMap<BufferId, u32>,
}

impl Queue {
    fn push(&mut self, due: Due) {
        self.actions.push_back((due, self.times_cancelled(due.1)));
    }

    fn cancel(&mut self, id: BufferId) {
        if !self.actions.is_empty() {
            *self.cancellations.entry(id).or_default() += 1;
        }
    }

    fn front(&mut self) -> Option<Due> {
        loop {
            let &(due, stamp) = self.actions.front()?;
            if stamp == self.times_cancelled(due.1) {
                return Some(due);
            }
            self.actions.pop_front();
        }
    }

    fn pop(&mut self) -> Option<Due> {
        self.front().inspect(|_| _ = self.actions.pop_front())
    }

    fn append(&mut self, mut later: Self) {
        std::iter::from_fn(|| later.pop()).for_each(|due| self.push(due));
    }

    fn times_cancelled(&self, id: BufferId) -> u32 {
        self.cancellations.get(&id).copied().unwrap_or(0)
    }
}

/// Storages may be let go in any order, but loads keep theirs: it is the order of need.
#[derive(Default)]
pub(super) struct Backlog {
    waiting_for_program: Queue,
    waiting_for_room: Queue,
    extra_retries: usize,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting_for_program.actions.is_empty() && self.waiting_for_room.actions.is_empty()
    }

    /// A block that returns lets go of many storages at once.
    pub(super) fn retry_more_next(&mut self, count: usize) {
        self.extra_retries = count;
    }

    /// Retries what was deferred, then runs what is due.
    pub(super) fn run(&mut self, pager: &Pager, due: &[Due]) {
        let retries = RETRIES + std::mem::take(&mut self.extra_retries);
        for _ in 0..self.waiting_for_program.actions.len().min(retries) {
            if let Some((kind, id)) = self.waiting_for_program.pop() {
                self.send_away(pager, kind, id);
            }
        }
        for &(kind, id) in due {
            match kind {
                ActionKind::CopyH2D | ActionKind::Recompute => {
                    self.waiting_for_program.cancel(id);
                    self.waiting_for_room.push((kind, id));
                    self.bring_back(pager);
                }
                _ => {
                    self.waiting_for_room.cancel(id);
                    self.send_away(pager, kind, id);
                }
            }
        }
        self.bring_back(pager);
    }

    /// Takes over what another thread deferred meanwhile.
    pub(super) fn append(&mut self, later: Self) {
        self.waiting_for_program.append(later.waiting_for_program);
        self.waiting_for_room.append(later.waiting_for_room);
    }

    fn send_away(&mut self, pager: &Pager, kind: ActionKind, id: BufferId) {
        if pager.attempt(kind, id) == Attempt::NotYet {
            self.waiting_for_program.push((kind, id));
        }
    }

    fn bring_back(&mut self, pager: &Pager) {
        while let Some((kind, id)) = self.waiting_for_room.front()
            && pager.attempt(kind, id) != Attempt::NotYet
        {
            self.waiting_for_room.pop();
        }
    }
}
