//! A pool's identity, which tells a new pool from one whose disk is away.

use std::{
    fs::{File, TryLockError},
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Damage, Host, PoolSpec};
use crate::{
    linux::{self, Doing, SysError},
    volume::{Location, PoolName, PoolTag},
};

/// A driver that was just killed needs a moment to let go.
const LOCK_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{0:?} is in use by another Berth process or pool")]
    Locked(String),
    #[error("its disk stopped answering, and work that was under way on it has not ended; see the kernel's log")]
    Closing,
    #[error("its disk does not answer")]
    Silent,
    #[error("{path:?} is neither empty nor a pool (it holds {entry:?}); give Berth a directory of its own")]
    NotEmpty { path: PathBuf, entry: PathBuf },
    #[error("{0:?} is not a directory")]
    NotADirectory(PathBuf),
    #[error("{place:?} holds the pool \"{found}\", and a pool keeps its name")]
    Renamed { place: String, found: PoolName },
    #[error(
        "the pool that Berth remembers at {place:?} is not there, so its disk is probably not mounted or \
         not connected; bring it back, or start afresh on purpose with `berth pool forget {name}`"
    )]
    Missing { place: String, name: PoolName },
    #[error("{what:?} cannot be used: {damage}")]
    Damaged { what: String, damage: Damage },
    #[error(
        "no disk holds the volume group \"{0}\", and no blank disk matches the pool's rules (see `berth disk list`)"
    )]
    NoGroup(String),
    #[error(transparent)]
    System(#[from] SysError),
}

impl OpenError {
    pub(super) fn damaged(what: impl ToString, damage: Damage) -> Self {
        Self::Damaged { what: what.to_string(), damage }
    }

    fn missing(spec: &PoolSpec) -> Self {
        Self::Missing { place: spec.backend.to_string(), name: spec.name.clone() }
    }

    /// Whether the flags are at fault, so that waiting will not help.
    pub fn is_misconfiguration(&self) -> bool {
        match self {
            Self::Locked(_) | Self::NotEmpty { .. } | Self::NotADirectory(_) | Self::Renamed { .. } => true,
            Self::Closing
            | Self::Silent
            | Self::Missing { .. }
            | Self::Damaged { .. }
            | Self::NoGroup(_)
            | Self::System(_) => false,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Marker {
    pub tag: PoolTag,
    name: PoolName,
    pub homes: Vec<Location>,
}

/// Call it before making anything where no pool was found.
pub fn expect_new(spec: &PoolSpec, host: &Host) -> Result<(), OpenError> {
    host.memory.recall(spec)?.map_or(Ok(()), |_| Err(OpenError::missing(spec)))
}

impl Marker {
    /// Accepts the marker that was found, or starts a new pool, and remembers it.
    pub fn settle(
        found: Option<Self>,
        spec: &PoolSpec,
        host: &Host,
        store: impl FnOnce(&Self) -> Result<(), SysError>,
    ) -> Result<Self, OpenError> {
        let remembered = host.memory.recall(spec)?;
        if remembered.is_some() && remembered != found.as_ref().map(|marker| marker.tag) {
            return Err(OpenError::missing(spec));
        }
        let mut marker = match found {
            Some(marker) if marker.name != spec.name => {
                return Err(OpenError::Renamed { place: spec.backend.to_string(), found: marker.name });
            }
            Some(marker) => marker,
            None => {
                Self { tag: PoolTag(u32::from_ne_bytes(linux::random()?)), name: spec.name.clone(), homes: Vec::new() }
            }
        };
        if !marker.homes.contains(&host.node) {
            marker.homes.push(host.node.clone());
            store(&marker)?;
        }
        if remembered.is_none() {
            host.memory.remember(spec, marker.tag)?;
        }
        Ok(marker)
    }
}

/// The pool is this process's for as long as the file stays open.
pub fn lock(file: File, spec: &PoolSpec) -> Result<File, OpenError> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_WAIT => thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::WouldBlock) => return Err(OpenError::Locked(spec.backend.to_string())),
            other => return Ok(other.map(|()| file).doing(|| format!("lock {}", spec.backend))?),
        }
    }
}
