//! What differs between ext4, XFS and btrfs.

mod btrfs_identity;
pub mod check;
mod context;
mod ext4_layout;
pub mod ext4_offline;
pub mod ext4_repair;
mod features;
mod format;
mod free_space;
mod undo;

use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::Path,
};

use nix::{errno::Errno, sys::statvfs::statvfs};
use rustix::fs::{ext4_ioc_resize_fs, getxattr};

use super::command::CommandError;
use super::{Device, Doing, Mount, SysError, sys};
use crate::volume::{AccessType, Bytes, Filesystem, Volume};
pub(super) use context::FilesystemContext;
pub use features::oldest_kernel;
pub use format::{FormatError, format, kernel_version};
pub use free_space::{used_at_rest, used_while_mounted};
pub use undo::UndoFiles;

/// Whether the superblock of `filesystem` is there. A failed read is an error, never a "no".
fn is_present(filesystem: Filesystem, device: &Path) -> Result<bool, SysError> {
    let (offset, magic): (u64, &[u8]) = match filesystem {
        Filesystem::Ext4 => (1024 + 0x38, &[0x53, 0xEF]),
        Filesystem::Xfs => (0, b"XFSB"),
        Filesystem::Btrfs => (0x1_0040, b"_BHRfS_M"),
    };
    Ok(read_at::<8>(device, offset)?.starts_with(magic))
}

#[derive(PartialEq)]
pub enum Superblock {
    Missing,
    Sound,
    /// Only an ext4 does, and it counts only while nothing has that mounted.
    AsksForRepair,
}

/// With one read, since a device that nothing holds open has no cache.
pub fn examine(filesystem: Filesystem, device: &Path) -> Result<Superblock, SysError> {
    if filesystem != Filesystem::Ext4 {
        return Ok(if is_present(filesystem, device)? { Superblock::Sound } else { Superblock::Missing });
    }
    Ok(match ext4_layout::Layout::read(device)? {
        layout if !layout.has_magic() => Superblock::Missing,
        layout if layout.has_errors() || !layout.was_unmounted_cleanly() => Superblock::AsksForRepair,
        _ => Superblock::Sound,
    })
}

fn read_at<const N: usize>(device: &Path, offset: u64) -> Result<[u8; N], SysError> {
    let mut found = [0; N];
    File::open(device).and_then(|file| file.read_exact_at(&mut found, offset)).at("read", device)?;
    Ok(found)
}

/// Whether it needs a device with sectors under 4096 bytes, which a copy in another pool may not have.
fn needs_small_sectors(filesystem: Filesystem, device: &Path) -> Result<bool, SysError> {
    Ok(match filesystem {
        // The block size, as a shift of 1024.
        Filesystem::Ext4 => u32::from_le_bytes(read_at(device, 1024 + 0x18)?) < 2,
        Filesystem::Xfs => u16::from_be_bytes(read_at(device, 102)?) < 4096,
        Filesystem::Btrfs => false,
    })
}

/// Lets a copy be mounted beside its source. ext4 needs nothing, and XFS only a mount option.
/// `data` has its stored bytes, so an encrypted one waits for `renew_decrypted_uuid`.
pub fn renew_uuid(copy: &Volume, data: &Path) -> Result<(), SysError> {
    if copy.is_encrypted() { Ok(()) } else { renew_decrypted_uuid(copy, data) }
}

/// It changes nothing the second time.
pub fn renew_decrypted_uuid(copy: &Volume, data: &Path) -> Result<(), SysError> {
    if copy.kind == AccessType::Mount(Filesystem::Btrfs) && copy.is_copy() {
        btrfs_identity::renew(data, copy.capacity(), copy.id)
    } else {
        Ok(())
    }
}

/// Whether this kernel has the filesystem at all, if need be as a module.
pub fn is_supported(filesystem: Filesystem) -> bool {
    FilesystemContext::open(filesystem.name()).err() != Some(Errno::ENODEV)
}

/// Whether this kernel accepts the filesystem's features and geometry.
pub fn is_mountable(filesystem: Filesystem, device: &Path) -> Result<bool, SysError> {
    match FilesystemContext::load(filesystem.name(), device, &[]) {
        // XFS says ENOSYS to a sector that is smaller than the device's.
        Err(Errno::EINVAL | Errno::ENOSYS | Errno::EOPNOTSUPP | Errno::EUCLEAN) => Ok(false),
        other => other.map(|_| true).at("try the filesystem on", device),
    }
}

/// The kernel grows a mounted ext4 only for a process with CAP_SYS_RESOURCE.
pub fn grows_while_mounted(filesystem: Filesystem) -> bool {
    const CAP_SYS_RESOURCE: u64 = 1 << 24;
    let capabilities = || {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("CapEff:"))?.trim(), 16).ok()
    };
    filesystem != Filesystem::Ext4 || capabilities().is_some_and(|held| held & CAP_SYS_RESOURCE != 0)
}

/// Grows the filesystem mounted at `path`, through its journal, and flushes the result.
pub fn grow_mounted(filesystem: Filesystem, path: &Path, size: Bytes) -> Result<(), SysError> {
    let root = File::open(path).at("open", path)?;
    match filesystem {
        Filesystem::Ext4 => {
            statvfs(path).and_then(|stats| ext4_ioc_resize_fs(&root, size.0 / stats.block_size()).map_err(sys::errno))
        }
        Filesystem::Xfs => sys::xfs_grow(&root, size.0),
        Filesystem::Btrfs => sys::btrfs_grow_to_device(&root),
    }
    .and_then(|()| nix::unistd::syncfs(&root))
    .at("grow the filesystem at", path)
}

/// As `grow_mounted`, through a writable mount that nobody else can see.
pub fn grow_unseen(filesystem: Filesystem, device: &Path, size: Bytes) -> Result<(), SysError> {
    let options = Vec::from_iter((filesystem == Filesystem::Xfs).then(|| "nouuid".to_owned()));
    let root = FilesystemContext::load(filesystem.name(), device, &options).and_then(|context| context.mount());
    let root = root.at("mount", device)?;
    grow_mounted(filesystem, Path::new(&format!("/proc/self/fd/{}", root.as_raw_fd())), size)
}

/// Removes an empty `lost+found` from a new ext4, and one that e2fsck has made again. initdb and Kafka stop at it.
pub fn remove_lost_and_found(root: &Path) {
    let path = root.join("lost+found");
    // mkfs gives it several blocks, and e2fsck one.
    let is_from_e2fsck = |meta: &fs::Metadata| meta.len() == ext4_layout::BLOCK && meta.uid() == 0;
    let is_alone = || fs::read_dir(root).is_ok_and(|mut entries| entries.nth(1).is_none());
    if path.symlink_metadata().is_ok_and(|meta| is_from_e2fsck(&meta) || is_alone()) {
        let _ = fs::remove_dir(path);
    }
}

/// Why a mounted filesystem is of no use until it is mounted afresh, if that is so.
pub fn stoppage(mount: &Mount) -> Option<String> {
    // Once shut down, XFS answers every call with EIO, and ext4 those for attributes.
    if getxattr(&mount.path, "trusted.berth", &mut [0; 0]) == Err(rustix::io::Errno::IO)
        || mount.has_superblock_option("shutdown")
    {
        return Some("the filesystem has shut down".into());
    }
    if let Err(error) = fs::metadata(&mount.path) {
        return Some(format!("the filesystem does not answer: {error}"));
    }
    let has_stopped =
        mount.has_superblock_option("emergency_ro") || (mount.has_superblock_option("ro") && !mount.read_only);
    has_stopped.then(|| "the filesystem has stopped writing after an error".into())
}

/// What has gone wrong with a mounted filesystem, if anything, and the remedy.
pub fn fault(mount: &Mount, device: &Device) -> Option<String> {
    if device.displaced {
        return Some("its data file was replaced while in use, so writes no longer reach the pool's copy".into());
    }
    if let Some(why) = stoppage(mount) {
        return Some(format!(
            "{why}; restart its workload to mount it afresh, and if it stops again run `berth volume check`"
        ));
    }
    let errors = fs::read_to_string(format!("/sys/fs/ext4/{}/errors_count", device.name)).ok()?;
    let remedy = "stop its workload, and the next stage repairs it";
    (errors.trim() != "0").then(|| format!("the filesystem has recorded {} errors; {remedy}", errors.trim()))
}
