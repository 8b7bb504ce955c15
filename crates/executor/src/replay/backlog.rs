//! Actions that are due, and those that had to be deferred.

use std::collections::VecDeque;

use ebbtide_ir::ActionKind;
use ebbtide_residency::BufferId;

use crate::Pager;
use crate::pager::Attempt;

/// The most deferred actions tried per event, so that storages held for good cost little.
const RETRIES: usize = 8;

/// Storages may be let go in any order, but loads keep theirs: it is the order of need.
#[derive(Default)]
pub(super) struct Backlog {
    waiting_for_program: VecDeque<(ActionKind, BufferId)>,
    waiting_for_room: VecDeque<(ActionKind, BufferId)>,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting_for_program.is_empty() && self.waiting_for_room.is_empty()
    }

    /// Retries what was deferred, then runs what is due.
    pub(super) fn run(&mut self, pager: &Pager, due: &[(ActionKind, BufferId)]) {
        for _ in 0..self.waiting_for_program.len().min(RETRIES) {
            if let Some((kind, id)) = self.waiting_for_program.pop_front() {
                self.send_away(pager, kind, id);
            }
        }
        for &(kind, id) in due {
            match kind {
                ActionKind::CopyH2D | ActionKind::Recompute => {
                    self.waiting_for_program.retain(|&(_, other)| other != id);
                    self.waiting_for_room.push_back((kind, id));
                    self.bring_back(pager);
                }
                _ => {
                    self.waiting_for_room.retain(|&(_, other)| other != id);
                    self.send_away(pager, kind, id);
                }
            }
        }
        self.bring_back(pager);
    }

    /// Takes over what another thread deferred meanwhile.
    pub(super) fn append(&mut self, mut later: Self) {
        self.waiting_for_program
            .append(&mut later.waiting_for_program);
        self.waiting_for_room.append(&mut later.waiting_for_room);
    }

    fn send_away(&mut self, pager: &Pager, kind: ActionKind, id: BufferId) {
        if pager.attempt(kind, id) == Attempt::NotYet {
            self.waiting_for_program.push_back((kind, id));
        }
    }

    fn bring_back(&mut self, pager: &Pager) {
        while let Some(&(kind, id)) = self.waiting_for_room.front()
            && pager.attempt(kind, id) != Attempt::NotYet
        {
            self.waiting_for_room.pop_front();
        }
    }
}
