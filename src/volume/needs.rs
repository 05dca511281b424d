//! What a volume's data needs of the pool and the kernel that it is copied to.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Encryption;

/// A device's logical block size, in bytes. Partition tables and filesystems inside a block volume depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SectorSize(pub u32);

impl SectorSize {
    /// Smaller sectors silently turn a loop device's direct I/O off on 4K disks and on reflinked files.
    pub const OF_LOOPS: Self = Self(4096);
    /// What a loop device can be given.
    pub const ALL: [Self; 4] = [Self(512), Self(1024), Self(2048), Self::OF_LOOPS];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KernelVersion(pub u32, pub u32);

impl KernelVersion {
    pub const OLDEST_SUPPORTED: Self = Self(5, 8);
}

impl fmt::Display for KernelVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Linux {}.{}", self.0, self.1)
    }
}

/// `None` is no need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Needs {
    /// Only a plain block volume has one. Berth's filesystems mount with any, and dm-crypt has its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sector_size: Option<SectorSize>,
    /// The first that mounts its filesystem, as of its creation or its last transfer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest_kernel: Option<KernelVersion>,
    #[serde(default, skip_serializing_if = "Encryption::is_none")]
    pub encryption: Encryption,
    /// It has held nothing yet, and gets its LUKS header and filesystem from the first call with a passphrase.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_format: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Unmet {
    #[error(
        "its data is laid out for sectors of {} bytes, and the pool's disks have {}; choose a dir pool, or disks with such sectors",
        .needed.0, .offered.first().map_or("several sizes".into(), |size| size.0.to_string())
    )]
    SectorSize { needed: SectorSize, offered: Vec<SectorSize> },
    #[error("its filesystem needs {needed} to mount, and the node has {running}; choose or upgrade to a newer one")]
    Kernel { needed: KernelVersion, running: KernelVersion },
    #[error("the node's kernel has no {0}; choose another node")]
    Filesystem(super::Filesystem),
    #[error("an encrypted volume needs {0}, which the node lacks; install that, or choose another node")]
    Encryption(&'static str),
}

impl Needs {
    /// Those of a copy that is used as `kind`. As a block device, a filesystem need not mount.
    pub fn as_kind(self, kind: super::AccessType) -> Self {
        Self { oldest_kernel: self.oldest_kernel.filter(|_| kind != super::AccessType::Block), ..self }
    }

    /// What is `None` is unknown, and taken on trust.
    pub fn check(&self, sector_sizes: Option<&[SectorSize]>, kernel: Option<KernelVersion>) -> Result<(), Unmet> {
        if let Some((needed, offered)) = self.sector_size.zip(sector_sizes)
            && !offered.contains(&needed)
        {
            return Err(Unmet::SectorSize { needed, offered: offered.into() });
        }
        let too_old = self.oldest_kernel.zip(kernel).filter(|(needed, running)| needed > running);
        too_old.map_or(Ok(()), |(needed, running)| Err(Unmet::Kernel { needed, running }))
    }
}
