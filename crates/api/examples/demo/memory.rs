//! Peak memory as the operating system or the GPU's driver sees it, not as ebbtide counts it.

use std::fs;

use anyhow::{Context, Result};
use cudarc::driver::CudaContext;
use tch::Device;

/// Measures how far memory grows from the moment it starts.
pub struct Meter {
    device: Device,
    baseline: u64,
}

impl Meter {
    pub fn start(device: Device) -> Result<Self> {
        // This lowers the kernel's high-water mark to what is resident now.
        fs::write("/proc/self/clear_refs", "5").context("could not reset the peak memory")?;
        Ok(Self {
            device,
            baseline: high_water_mark(device)?,
        })
    }

    pub fn peak_growth(&self) -> Result<u64> {
        Ok(high_water_mark(self.device)?.saturating_sub(self.baseline))
    }
}

fn high_water_mark(device: Device) -> Result<u64> {
    if let Device::Cuda(index) = device {
        // Torch's allocator keeps all that it takes, so what is in use now is the peak.
        let (free, total) = CudaContext::new(index)?.mem_get_info()?;
        return Ok((total - free) as u64);
    }
    let status = fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = field
        .context("/proc/self/status has no VmHWM")?
        .trim_end_matches("kB");
    Ok(kib.trim().parse::<u64>()? * 1024)
}
