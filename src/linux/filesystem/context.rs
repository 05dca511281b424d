//! A filesystem that is being set up, or is loaded, and is mounted nowhere. It is unloaded when this is dropped.

use std::{os::fd::OwnedFd, path::Path};

use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::linux::sys::errno;

pub struct FilesystemContext(OwnedFd);

impl FilesystemContext {
    pub fn open(fs_type: &str) -> nix::Result<Self> {
        mount::fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC).map(Self).map_err(errno)
    }

    /// `option` is `KEY` or `KEY=VALUE`.
    pub fn set(&self, option: &str) -> nix::Result<()> {
        match option.split_once('=') {
            Some((key, value)) => mount::fsconfig_set_string(&self.0, key, value.trim_matches('"')),
            None => mount::fsconfig_set_flag(&self.0, option),
        }
        .map_err(errno)
    }

    pub fn load(fs_type: &str, device: &Path, options: &[String]) -> nix::Result<Self> {
        let context = Self::open(fs_type)?;
        context.set(&format!("source={}", device.display()))?;
        options.iter().try_for_each(|option| context.set(option))?;
        mount::fsconfig_create(&context.0).map(|()| context).map_err(errno)
    }

    /// The root of a loaded filesystem, in a mount that no path leads to and that ends with the descriptor.
    pub fn mount(&self) -> nix::Result<OwnedFd> {
        mount::fsmount(&self.0, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()).map_err(errno)
    }
}
