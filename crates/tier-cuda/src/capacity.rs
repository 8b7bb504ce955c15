//! How much memory there is, on either side of the link.

use ebbtide_ir::Bytes;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The size of a memory, and how much of it can still be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// All of it.
    pub total: Bytes,
    /// What no process has taken.
    pub free: Bytes,
}

impl Capacity {
    /// The RAM that both the machine and the process's control group allow, if the system says.
    pub fn of_host() -> Option<Self> {
        let mut system = System::new().ok()?;
        system.refresh_memory();
        let on_machine = (system.total_memory() > 0).then(|| Self {
            total: Bytes(system.total_memory()),
            free: Bytes(system.available_memory()),
        });

        let pid = sysinfo::get_current_pid().ok()?;
        let no_details = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, no_details);
        let in_group = (system.process(pid))
            .and_then(|process| process.cgroup_limits())
            .map(|limits| Self {
                total: Bytes(limits.total_memory),
                // Not `free_memory`, which counts the page cache as used although it would give way.
                free: Bytes(limits.total_memory.saturating_sub(limits.rss)),
            });

        on_machine.into_iter().chain(in_group).reduce(|a, b| Self {
            total: a.total.min(b.total),
            free: a.free.min(b.free),
        })
    }
}
