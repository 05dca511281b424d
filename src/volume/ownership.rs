//! Who has a volume that is not pinned to a node, and what is kept of one that was given up.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Location, Volume, VolumeId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Failover {
    #[default]
    Pinned,
    Durability,
    Availability,
}

impl Failover {
    pub const ALL: [Self; 3] = [Self::Pinned, Self::Durability, Self::Availability];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pinned => "pinned",
            Self::Durability => "durability",
            Self::Availability => "availability",
        }
    }
}

impl fmt::Display for Failover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Rises with each change of owner. Of two copies of a volume, the higher is the volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Generation(pub u64);

impl Generation {
    pub const FIRST: Self = Self(1);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An owner, and the generation that it has or is to get.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner {
    pub node: Location,
    pub generation: Generation,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    Deleted,
    Orphaned,
    /// An old copy of a volume that lives on.
    Superseded(Owner),
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Deleted => "deleted",
            Self::Orphaned => "orphaned",
            Self::Superseded(_) => "old copy",
        })
    }
}

/// Counts only while the volume is stored under `key`, so one rename is both the delete and the undelete.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trash {
    pub key: VolumeId,
    pub was: VolumeId,
    pub cause: Cause,
    pub since_unix_seconds: u64,
    pub until_unix_seconds: u64,
    /// The record that counts under `key`, once the rest has been rewritten for an undelete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before_undelete: Option<Box<Volume>>,
}

/// What the sweeper has ordered for an orphan. Once recorded, the volume is gone for all other calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Tombstone {
    Erase,
    Trash,
}

/// The shortest spelling in whole seconds, or `0`.
pub fn show_duration(duration: Duration) -> String {
    let units = [(3600, "h"), (60, "m"), (1, "s")];
    let exact = units.into_iter().find(|(unit, _)| !duration.is_zero() && duration.as_secs().is_multiple_of(*unit));
    exact.map_or("0".into(), |(unit, name)| format!("{}{name}", duration.as_secs() / unit))
}
