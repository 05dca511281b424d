//! Mounting, binding and unmounting.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::statvfs::statvfs,
};

use rustix::{
    fs::CWD,
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};

use super::{
    Doing, MountFlags, SysError,
    filesystem::FilesystemContext,
    mount_flags::{NOSYMFOLLOW, name_of},
    sys,
};
use crate::volume::{Filesystem, Quoted};

/// Each per-mount flag with its `MOUNT_ATTR_*` value.
const ATTRIBUTES: [(MsFlags, u64); 6] = [
    (MsFlags::MS_RDONLY, 0x1),
    (MsFlags::MS_NOSUID, 0x2),
    (MsFlags::MS_NODEV, 0x4),
    (MsFlags::MS_NOEXEC, 0x8),
    (MsFlags::MS_NODIRATIME, 0x80),
    (NOSYMFOLLOW, 0x20_0000),
];
const ATIME_MODES: [(MsFlags, u64); 3] =
    [(MsFlags::MS_STRICTATIME, 0x20), (MsFlags::MS_NOATIME, 0x10), (MsFlags::MS_RELATIME, 0)];
const ATIME_MASK: u64 = 0x70;
/// A passing statfs, or a child between fork and exec, keeps a mount or a device busy for a moment.
const BUSY_WAIT: Duration = Duration::from_millis(500);
const NONE: Option<&str> = None;

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error("mount_flags: {filesystem} on this node does not take the flag {}, or its value", Quoted(.name))]
    Flag { filesystem: Filesystem, name: String },
    #[error("the kernel refused the mount_flags for {0}; its log (dmesg) names the flag")]
    Flags(Filesystem),
    /// The fault is in the filesystem, or under it.
    #[error("the kernel cannot mount the {filesystem}: {}; its log (dmesg) has more", .errno.desc())]
    Refused { filesystem: Filesystem, errno: Errno },
    #[error(transparent)]
    System(#[from] SysError),
}

impl MountError {
    /// The filesystem itself has found its metadata wrong.
    pub fn is_corruption(&self) -> bool {
        matches!(self, Self::Refused { errno: Errno::EUCLEAN | Errno::EBADMSG, .. })
    }

    fn flag(filesystem: Filesystem, option: &str) -> Self {
        Self::Flag { filesystem, name: name_of(option) }
    }
}

pub fn filesystem(
    device: &Path,
    target: &Path,
    filesystem: Filesystem,
    flags: &MountFlags,
    is_copy: bool,
) -> Result<(), MountError> {
    // A copy of an XFS has its source's UUID, which cannot be changed while its log is dirty.
    let own = Vec::from_iter((is_copy && filesystem == Filesystem::Xfs).then(|| "nouuid".to_owned()));
    let options = flags.kernel_options();
    let data = [own.as_slice(), &options].concat().join(",");
    match while_busy(|| mount(Some(device), target, Some(filesystem.name()), flags.bits, Some(data.as_str()))) {
        Err(Errno::EINVAL) if !options.is_empty() => {
            expect_known(filesystem, &options)?;
            let own = own.into_iter().chain(flags.is_read_only().then(|| "ro".into()));
            Err(find_cause(device, filesystem, &own.collect::<Vec<_>>(), &options))
        }
        Err(errno @ (Errno::EINVAL | Errno::EUCLEAN | Errno::EBADMSG | Errno::EIO)) => {
            Err(MountError::Refused { filesystem, errno })
        }
        other => Ok(other.doing(|| format!("mount {device:?} on {target:?}"))?),
    }
}

/// Refuses an option that this kernel takes on no such filesystem. Old kernels cannot tell without a device.
pub fn expect_known(filesystem: Filesystem, options: &[String]) -> Result<(), MountError> {
    // A path would be opened, and only mount(2) takes a long or empty value.
    let can_be_asked = |option: &&String| option.len() < 256 && !option.contains('/') && !option.ends_with('=');
    let is_refused = |option: &&String| {
        FilesystemContext::open(filesystem.name()).is_ok_and(|context| context.set(option) == Err(Errno::EINVAL))
    };
    options
        .iter()
        .filter(can_be_asked)
        .find(is_refused)
        .map_or(Ok(()), |option| Err(MountError::flag(filesystem, option)))
}

/// The kernel says EINVAL to a bad option and to a bad superblock alike. So the options are tried one by one.
fn find_cause(device: &Path, filesystem: Filesystem, own: &[String], options: &[String]) -> MountError {
    let failure =
        |count: usize| FilesystemContext::load(filesystem.name(), device, &[own, &options[..count]].concat()).err();
    match failure(0) {
        None => (0..options.len())
            .find(|last| failure(last + 1).is_some())
            .map_or(MountError::Flags(filesystem), |last| MountError::flag(filesystem, &options[last])),
        // A seccomp filter.
        Some(Errno::ENOSYS | Errno::EPERM) => MountError::Flags(filesystem),
        Some(errno) => MountError::Refused { filesystem, errno },
    }
}

/// Adds the per-mount flags among `flags` to those of `source`.
pub fn bind(source: &Path, target: &Path, flags: &MountFlags) -> Result<(), SysError> {
    let given = |(flag, _): &&(MsFlags, u64)| flags.bits.contains(*flag);
    let set = ATTRIBUTES.iter().filter(given).map(|(_, attribute)| attribute).sum::<u64>();
    let (atime, clear) = ATIME_MODES.iter().find(given).map_or((0, 0), |(_, mode)| (*mode, ATIME_MASK));
    // One step where possible: a later remount would not reach the copies in other namespaces.
    match bind_with_attributes(source, target, set | atime, clear) {
        Err(Errno::ENOSYS | Errno::EPERM) => bind_then_remount(source, target, flags.bits),
        other => other,
    }
    .and_then(|()| {
        let propagate =
            |propagation| mount(NONE, target, NONE, propagation, NONE).inspect_err(|_| drop(unmount(target)));
        flags.propagation.map_or(Ok(()), propagate)
    })
    .doing(|| format!("bind {source:?} on {target:?}"))
}

/// For kernels before 5.12, and for seccomp filters that predate the newer calls.
fn bind_then_remount(source: &Path, target: &Path, bits: MsFlags) -> nix::Result<()> {
    let restrictions = MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    let inherited = MsFlags::from_bits_truncate(statvfs(source)?.flags().bits()) & restrictions;
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)?;
    mount(NONE, target, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | inherited | bits, NONE)
        .inspect_err(|_| drop(unmount(target)))
}

/// Never lazily: a filesystem that is still in use must not look released.
/// The attributes are set before anyone can see the mount.
fn bind_with_attributes(source: &Path, target: &Path, set: u64, clear: u64) -> nix::Result<()> {
    let tree = open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
        .map_err(sys::errno)?;
    sys::set_mount_attributes(&tree, set, clear)?;
    move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).map_err(sys::errno)
}

pub fn unmount(target: &Path) -> Result<(), SysError> {
    while_busy(|| umount2(target, MntFlags::UMOUNT_NOFOLLOW)).at("unmount", target)
}

fn while_busy(attempt: impl Fn() -> nix::Result<()>) -> nix::Result<()> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(Errno::EBUSY) if start.elapsed() < BUSY_WAIT => thread::sleep(Duration::from_millis(2)),
            other => return other,
        }
    }
}
