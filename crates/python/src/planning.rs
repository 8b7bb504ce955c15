//! Traces and schedules as plain tuples, for planners written in Python.

use std::path::PathBuf;

use ebbtide::Planner;
use ebbtide::ir::{self, ActionKind, Bytes, Limits, OpIdx, ResidencySchedule, StorageId};
use ebbtide::planner::{PlanError, plan, planner_by_name};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors;

/// The budget, the host cap and the link's speed.
type PlainLimits = (u64, Option<u64>, f64);
/// The op, the kind's name and the storage.
type PlainAction<Name> = (u32, Name, u32);
type PlainOp = (String, f64, Vec<u32>, Vec<u32>, u64, bool);
type PlainStorage = (u64, bool, Vec<(u32, u32)>, u32, u32);

const KINDS: [(ActionKind, &str); 6] = [
    (ActionKind::CopyH2D, "copy_h2d"),
    (ActionKind::Recompute, "recompute"),
    (ActionKind::CopyD2H, "copy_d2h"),
    (ActionKind::ReleaseDevice, "release_device"),
    (ActionKind::ReleaseHost, "release_host"),
    (ActionKind::Drop, "drop"),
];

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Trace(ir::Trace);

#[pymethods]
impl Trace {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| ir::Trace::load(path))
            .map(Self)
            .map_err(errors::from_file)
    }

    fn backward_from(&self) -> usize {
        self.0.backward_from()
    }

    fn ops(&self) -> Vec<PlainOp> {
        let ids = |ids: &[StorageId]| ids.iter().map(|id| id.0).collect();
        let plain = |(index, op): (usize, &ir::Op)| {
            let rerunnable = self.0.is_rerunnable(OpIdx::new(index));
            (
                op.name.clone(),
                op.seconds,
                ids(&op.reads),
                ids(&op.creates),
                op.scratch_bytes.0,
                rerunnable,
            )
        };
        self.0.ops().iter().enumerate().map(plain).collect()
    }

    fn storages(&self) -> Vec<PlainStorage> {
        let plain = |(index, storage): (usize, &ir::Storage)| {
            let id = StorageId::new(index);
            let held = storage
                .held
                .iter()
                .map(|hold| (hold.first.0, hold.last.0))
                .collect();
            (
                storage.bytes.0,
                storage.movable,
                held,
                self.0.created_by(id).0,
                self.0.dies_after(id).0,
            )
        };
        self.0.storages().iter().enumerate().map(plain).collect()
    }

    fn plan(
        &self,
        py: Python<'_>,
        planner: &str,
        limits: PlainLimits,
    ) -> PyResult<Vec<PlainAction<&'static str>>> {
        let planner =
            planner_by_name(planner).map_err(|error| errors::from_session(error.into()))?;
        let (budget, host_cap, link_bytes_per_second) = limits;
        let limits = Limits {
            budget: Bytes(budget),
            host_cap: host_cap.map(Bytes),
            link_bytes_per_second,
        };
        let plan = py
            .detach(|| plan(&*planner, &self.0, &limits))
            .map_err(errors::from_planner)?;
        let mut actions = Vec::new();
        for (op, lists) in (0..).zip(&plan.schedule().ops) {
            for action in lists.before.iter().chain(&lists.after) {
                let name = KINDS.iter().find(|(kind, _)| *kind == action.kind);
                actions.extend(name.map(|&(_, name)| (op, name, action.storage.0)));
            }
        }
        Ok(actions)
    }
}

/// A function from a trace and its limits to a list of actions.
pub(crate) struct PythonPlanner(pub(crate) Py<PyAny>);

impl PythonPlanner {
    fn call(
        &self,
        py: Python<'_>,
        trace: &ir::Trace,
        limits: &Limits,
    ) -> PyResult<ResidencySchedule> {
        let limits: PlainLimits = (
            limits.budget.0,
            limits.host_cap.map(|cap| cap.0),
            limits.link_bytes_per_second,
        );
        let actions: Vec<PlainAction<String>> = self
            .0
            .call1(py, (Trace(trace.clone()), limits))?
            .extract(py)?;
        let op_count = trace.ops().len();
        let mut schedule = ResidencySchedule::empty(op_count);
        for (op, name, storage) in actions {
            match KINDS.iter().find(|(_, known)| *known == name) {
                Some(&(kind, _)) if OpIdx(op).index() < op_count => {
                    schedule.push(OpIdx(op), kind, StorageId(storage))
                }
                _ => {
                    return Err(PyValueError::new_err(format!(
                        "the planner's schedule has {name} at op{op}, but the trace has {op_count} ops"
                    )));
                }
            }
        }
        Ok(schedule)
    }
}

impl Planner for PythonPlanner {
    fn build(&self, trace: &ir::Trace, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
        Python::attach(|py| self.call(py, trace, limits))
            .map_err(|raised| PlanError::Custom(raised.into()))
    }
}
