//! What each event needs, whatever the plan.

use ebbtide_ir::Event;

use super::Pager;
use crate::{Executor, ExecutorError};

/// Paging on demand. It fails only if a use cannot have its bytes.
impl Executor for Pager {
    fn on_event(&self, event: Event<'_>) -> Result<(), ExecutorError> {
        match event {
            Event::OpBegin { .. } => {
                self.state.lock().victims.count_op();
                self.poll(0);
                self.make_room_unannounced();
            }
            Event::Allocating(bytes) => self.make_room(bytes),
            Event::GradientKept(storage) => self.measure().meter.exempt_gradient(storage.bytes),
            Event::Saved(storage) => {
                let id = self.residency.bind(storage);
                self.state.lock().victims.note_save(id, storage.key);
                self.make_room_unannounced();
            }
            Event::Unmovable(storage, obstacle) => {
                self.on_step(|step| {
                    if step.counted_as_unmovable.insert(storage.key) {
                        step.unmovable.add(obstacle, storage.bytes);
                    }
                });
            }
            Event::Used(key) => {
                if let Some(id) = self.residency.lookup(key) {
                    self.restore(id)?;
                }
            }
            Event::Written(key) => {
                if let Some(id) = self.residency.lookup(key) {
                    self.waiting_for(id, || self.residency.release_host(id))?;
                }
            }
            Event::Died(key) => {
                if let Some(id) = self.residency.lookup(key) {
                    self.state.lock().victims.remove(id);
                    self.paging(|| self.waiting_for(id, || self.residency.forget(id)));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
