//! One training run, with or without a budget. All the use of ebbtide is here.

use std::hash::{DefaultHasher, Hasher};
use std::time::Instant;

use anyhow::Result;
use ebbtide::{OffloadConfig, OffloadSession};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};
use tch::Device;
use tch::nn::{Adam, OptimizerConfig};

use crate::memory::Meter;
use crate::model::{Shape, Transformer};

/// What to run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    pub on_gpu: bool,
    pub steps: u64,
    pub budget_mb: Option<f64>,
}

/// What it measured.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub losses: Vec<f64>,
    pub step_seconds: Vec<f64>,
    pub peak_bytes: u64,
    /// In the last step.
    pub offloaded_bytes: u64,
    pub recomputed_bytes: u64,
    /// Of every loss and the last step's gradients, which depend on all the earlier ones.
    pub digest: u64,
}

pub fn train(run: Run) -> Result<Report> {
    let (device, shape, batch_size) = if run.on_gpu {
        (
            Device::Cuda(0),
            Shape {
                width: 768,
                depth: 12,
                length: 512,
            },
            8,
        )
    } else {
        (
            Device::Cpu,
            Shape {
                width: 256,
                depth: 8,
                length: 128,
            },
            16,
        )
    };
    let model = Transformer::new(shape, device);
    let mut optimizer = Adam::default().build(&model.weights, 1e-3)?;
    // Gradients and Adam's state are born in this small step, before the meter starts.
    let _ = model.backpropagate(&model.batch(1));
    optimizer.step();

    let session = run
        .budget_mb
        .map(|mb| open_session(mb, device))
        .transpose()?;
    let style = ProgressStyle::with_template("  {bar:30} {pos}/{len}  {msg}")?;
    let progress = ProgressBar::new(run.steps).with_style(style);
    let mut report = Report::default();
    let mut digest = DefaultHasher::new();
    let meter = Meter::start(device)?;
    for _ in 0..run.steps {
        let batch = model.batch(batch_size);
        model.zero_gradients();
        let started = Instant::now();
        let loss = match &session {
            Some(session) => session.step(|| model.backpropagate(&batch))?,
            None => model.backpropagate(&batch),
        };
        optimizer.step();
        let loss = loss.double_value(&[]); // On a GPU, this waits for the step.
        report.step_seconds.push(started.elapsed().as_secs_f64());
        report.losses.push(loss);
        digest.write_u64(loss.to_bits());
        progress.set_message(format!("loss {loss:.3}"));
        progress.inc(1);
    }
    progress.finish_and_clear();

    report.peak_bytes = meter.peak_growth()?;
    let stats = session.map(|session| session.stats()).unwrap_or_default();
    report.offloaded_bytes = stats.offloaded_bytes;
    report.recomputed_bytes = stats.recomputed_bytes;
    digest.write(&model.gradient_bytes());
    report.digest = digest.finish();
    Ok(report)
}

fn open_session(budget_mb: f64, device: Device) -> Result<OffloadSession> {
    let device = match device {
        Device::Cuda(index) => ebbtide::DeviceId::Cuda(index),
        _ => ebbtide::DeviceId::Cpu,
    };
    let config = OffloadConfig::new()
        .max_resident_activation_mb(budget_mb)
        .device(device);
    Ok(OffloadSession::new(config)?)
}
