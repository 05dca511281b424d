//! How a volume is used: as a device or a filesystem, and by how many.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Bytes, Quoted, did_you_mean};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filesystem {
    #[default]
    Ext4,
    Xfs,
    Btrfs,
}

impl Filesystem {
    pub const ALL: [Self; 3] = [Self::Ext4, Self::Xfs, Self::Btrfs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::Btrfs => "btrfs",
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "fs_type {} is not supported{}; use ext4, xfs or btrfs",
    Quoted(.0), did_you_mean(.0, Filesystem::ALL.map(Filesystem::name))
)]
pub struct UnknownFilesystem(String);

impl FromStr for Filesystem {
    type Err = UnknownFilesystem;

    fn from_str(text: &str) -> Result<Self, UnknownFilesystem> {
        let known = Self::ALL.into_iter().find(|fs| fs.name().eq_ignore_ascii_case(text.trim()));
        known.ok_or_else(|| UnknownFilesystem(text.into()))
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a volume holds. Fixed at creation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AccessType {
    Block,
    #[serde(untagged)]
    Mount(Filesystem),
}

impl AccessType {
    /// ext4 needs room for a journal; the other two `mkfs` programs refuse less.
    pub fn minimum_size(self) -> Bytes {
        Bytes::mebi(match self {
            Self::Block => 1,
            Self::Mount(Filesystem::Ext4) => 16,
            Self::Mount(Filesystem::Xfs) => 300,
            Self::Mount(Filesystem::Btrfs) => 128,
        })
    }

    /// The kernel resizes no btrfs to less.
    pub fn minimum_grown_size(self) -> Bytes {
        Bytes::mebi(if self == Self::Mount(Filesystem::Btrfs) { 256 } else { 0 })
    }
}

impl FromStr for AccessType {
    type Err = UnknownFilesystem;

    fn from_str(text: &str) -> Result<Self, UnknownFilesystem> {
        if text == Self::Block.to_string() { Ok(Self::Block) } else { text.parse().map(Self::Mount) }
    }
}

impl fmt::Display for AccessType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Block => f.write_str("block"),
            Self::Mount(filesystem) => filesystem.fmt(f),
        }
    }
}

/// CSI's single-node modes. Every volume supports all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AccessMode {
    Writer,
    ReaderOnly,
    SingleWriter,
    MultiWriter,
}

impl AccessMode {
    /// Whether a target in this mode tolerates another one beside it.
    pub fn is_shared(self) -> bool {
        self == Self::MultiWriter
    }
}

/// The mount flags that go to the filesystem. They may hold secrets.
#[derive(Clone, Default)]
pub struct MountOptions(pub Vec<String>);

impl fmt::Debug for MountOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} mount options", self.0.len())
    }
}
