//! Whether the spill folder takes copies, gives them back, and how fast.

use std::path::Path;

use ebbtide_ir::Bytes;
use ebbtide_residency::{DeviceMemory, HostRange, RawMemory, Stream, Tier, TierError};
use ebbtide_tier_disk::{DiskTier, SpillFolder};

use super::{Finding, Verdict};

const SAMPLE: Bytes = Bytes::mib(64);
const LITTLE_SPACE: Bytes = Bytes::mib(1024);
/// Below what a hard disk does.
const SLOW_BYTES_PER_SECOND: f64 = 1e8;

pub(super) fn check_folder(chosen: Option<&Path>) -> (Finding, Option<SpillFolder>) {
    match chosen.map_or_else(SpillFolder::find_default, SpillFolder::open) {
        Ok(folder) => (review(&folder), Some(folder)),
        Err(error) => (Verdict::Failed.because(error), None),
    }
}

fn review(folder: &SpillFolder) -> Finding {
    let path = folder.path().display();
    match (folder.caveat(), folder.free_space()) {
        (Some(caveat), _) => Verdict::Warning.because(caveat),
        (None, Some(free)) if free < LITTLE_SPACE => Verdict::Warning.because(format!(
            "{path} has only {free} free; free some space there, or set spill_dir to another disk"
        )),
        (None, Some(free)) => Verdict::Ok.because(format!("{path}, with {free} free")),
        (None, None) => Verdict::Ok.because(path),
    }
}

pub(super) fn check_speed(folder: SpillFolder) -> Finding {
    match round_trip(folder) {
        Ok(speed) if speed < SLOW_BYTES_PER_SECOND => Verdict::Warning.because(format!(
            "only {:.3} GB/s the slower way, so steps will wait for copies or rerun more; \
             set spill_dir to a folder on a local SSD",
            speed / 1e9
        )),
        Ok(speed) => Verdict::Ok.because(format!("{:.2} GB/s the slower way", speed / 1e9)),
        Err(error) => Verdict::Failed.because(error),
    }
}

/// Saves and loads a sample through a session's own tier, and gives the speed that it measured.
fn round_trip(folder: SpillFolder) -> Result<f64, TierError> {
    let (size, alignment) = (SAMPLE.0 as usize, HostRange::ALIGNMENT as usize);
    // Aligned as tensors are, since other memory takes a slower path.
    let mut space = vec![0_u8; 2 * size + alignment];
    let start = space.as_ptr().align_offset(alignment);
    let (sent, received) = space[start..][..2 * size].split_at_mut(size);
    // Random, so that a file system cannot compress it.
    fastrand::Rng::with_seed(0).fill(sent);
    // Touched now, so that page faults are not timed.
    received.fill(1);

    #[allow(unsafe_code, reason = "lends memory to the tier")]
    // SAFETY: both ranges are RAM in `space`, which is not touched or freed until the tier has
    // been dropped, and that waits for every copy.
    let [from, to] = [&mut *sent, &mut *received]
        .map(|half| DeviceMemory::Raw(unsafe { RawMemory::new(half.as_mut_ptr() as usize, size) }));
    let tier = DiskTier::new(folder);
    let range = HostRange {
        slab: tier.reserve(SAMPLE)?,
        offset: 0,
        bytes: SAMPLE,
    };
    let saved = tier.save(from, range, Stream::Host)?;
    tier.wait(saved, Stream::Host)?;
    tier.wait(tier.load(range, to, Stream::Host, saved)?, Stream::Host)?;
    let speed = tier.bytes_per_second().expect("both copies have ended");
    drop(tier);

    match sent == received {
        true => Ok(speed),
        false => Err("what was written came back changed; set spill_dir to another disk".into()),
    }
}
