//! Where spill files go, and how they are made.

use std::fs::{File, Permissions};
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ebbtide_ir::Bytes;
use rustix::fs::{self, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::DiskError;
use crate::room::Room;
use crate::slab::Slab;

/// By convention on a disk, even where the temporary folder is in RAM.
const PERSISTENT_TEMP: &str = "/var/tmp";

/// A folder that has been shown to take spill files.
#[derive(Clone, Debug)]
pub struct SpillFolder {
    path: PathBuf,
    caveat: Option<Caveat>,
    pub(crate) can_be_mapped: bool,
    pub(crate) processes: NonZeroU64,
    is_for_state: bool,
}

/// Why spilling to a folder, though it works, costs more than it should.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Caveat {
    /// The folder is on tmpfs.
    #[error(
        "the spill folder {0:?} is in RAM, so offloading frees no memory; set spill_dir to a folder on a disk"
    )]
    InRam(PathBuf),
    /// The folder's file system refuses `O_DIRECT`.
    #[error(
        "the spill folder {0:?} has no direct I/O, so copies take CPU time and fill the page cache; set spill_dir to a folder on a local disk"
    )]
    NoDirectIo(PathBuf),
    /// So many bytes a day are being written to the folder.
    #[error(
        "spilling to {:?} writes {:.1} TB a day at this rate, which wears an SSD out; allow more memory, or set spill_dir to a disk that can take it. planner=\"recompute\" writes fewer activations, and as many weights",
        .0, *.1 as f64 / 1e12
    )]
    Wears(PathBuf, u64),
}

impl SpillFolder {
    /// Tries the folder by making a file in it. A relative path is resolved now.
    pub fn open(path: &Path) -> Result<Self, DiskError> {
        let probe = || -> io::Result<Self> {
            let path = std::path::absolute(path)?;
            let (file, is_direct) = create_file(&path)?;
            let caveat = if fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC as fs::FsWord {
                Some(Caveat::InRam(path.clone()))
            } else {
                (!is_direct).then(|| Caveat::NoDirectIo(path.clone()))
            };
            Ok(Self {
                path,
                caveat,
                can_be_mapped: can_be_mapped(&file),
                processes: NonZeroU64::MIN,
                is_for_state: false,
            })
        };
        probe().map_err(|source| DiskError::UnusableFolder {
            folder: path.into(),
            source,
        })
    }

    /// The temporary folder, or `/var/tmp` if only that one is on a disk.
    pub fn find_default() -> Result<Self, DiskError> {
        let is_on_disk = |folder: &Self| !matches!(folder.caveat, Some(Caveat::InRam(_)));
        match Self::open(&std::env::temp_dir()) {
            Ok(temp) if is_on_disk(&temp) => Ok(temp),
            temp => Self::open(PERSISTENT_TEMP.as_ref())
                .ok()
                .filter(is_on_disk)
                .map_or(temp, Ok),
        }
    }

    /// Says how many processes like this one spill here, each with checkpoints of its own.
    #[must_use]
    pub fn shared_by(self, processes: NonZeroU64) -> Self {
        Self { processes, ..self }
    }

    /// Says that these files hold weights and optimizer state, which checkpoints need room for too.
    #[must_use]
    pub fn for_state(self) -> Self {
        Self {
            is_for_state: true,
            ..self
        }
    }

    /// The folder's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What a user should be told before anything is spilled here.
    pub fn caveat(&self) -> Option<&Caveat> {
        self.caveat.as_ref()
    }

    /// The space that is free now, if the file system says.
    pub fn free_space(&self) -> Option<Bytes> {
        // Some network and FUSE file systems give zero for every figure.
        let disk = fs::statvfs(&self.path)
            .ok()
            .filter(|disk| disk.f_blocks > 0)?;
        Some(Bytes(disk.f_bavail.saturating_mul(disk.f_frsize)))
    }

    /// The part of that which spills may take.
    pub fn spare_space(&self) -> Option<Bytes> {
        Some(self.room()?.spare(Bytes::ZERO))
    }

    pub(crate) fn room(&self) -> Option<Room> {
        Some(Room::new(self.free_space()?, self.processes))
    }

    pub(crate) fn create_slab(&self, bytes: Bytes) -> io::Result<Slab> {
        let (file, _) = create_file(&self.path)?;
        Slab::new(file, bytes, self.is_for_state)
    }
}

#[allow(unsafe_code)]
fn can_be_mapped(file: &File) -> bool {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, at an address of the kernel's choosing, and is never touched.
    unsafe {
        mm::mmap(std::ptr::null_mut(), 1, access, MapFlags::PRIVATE, file, 0)
            .and_then(|start| mm::munmap(start, 1))
            .is_ok()
    }
}

/// Also says whether the file has direct I/O.
fn create_file(folder: &Path) -> io::Result<(File, bool)> {
    let file = tempfile::tempfile_in(folder)?;
    // With no name it is private already, so a file system that has no modes may refuse.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    let is_direct = fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
    Ok((file, is_direct))
}
