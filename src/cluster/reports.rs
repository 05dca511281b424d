//! What nodes say about their volumes and pools.

use std::{sync::Arc, time::Duration};

use super::protocol::{PoolFigures, WireReason};
use crate::volume::{
    BackupId, Bytes, Generation, KernelVersion, Location, Map, Needs, Owner, PoolName, Problem, Reason, SectorSize,
    StoreName, Version, VolumeId, VolumeName,
};

/// One node's copy of a volume or snapshot. A controller keeps one for each, so what is rare is boxed.
#[derive(Clone)]
pub struct VolumeReport {
    pub id: VolumeId,
    /// The node that has reported it.
    pub holder: Location,
    /// The node that its record names. A cloned or moved disk makes the two differ.
    pub recorded_node: Location,
    pub pool: PoolName,
    pub size: Bytes,
    /// `None` if its record is unreadable. All below but the problems is then empty.
    pub name: Option<VolumeName>,
    pub state: CopyState,
    /// 0 for a pinned volume.
    pub generation: Generation,
    /// Of the data that was last offered, or that has arrived.
    pub version: Option<Version>,
    /// The time of its data, if it is a standby with a whole point or can become one.
    pub point_unix_nanos: Option<u64>,
    /// What its PersistentVolume was given. `None` for a pinned volume.
    pub context: Option<Arc<Map>>,
    pub parameters: Arc<Map>,
    /// As text, since a newer agent may know more filesystems.
    pub kind: String,
    pub needs: Needs,
    pub rounding: Bytes,
    pub created_unix_nanos: u64,
    pub claim: String,
    pub cluster: String,
    pub source: Option<VolumeId>,
    /// What an evacuation has copied it from.
    pub replaces: Option<Box<VolumeId>>,
    pub group: Option<Box<Group>>,
    pub deleted: Option<Box<Deleted>>,
    pub cost: Option<Box<SnapshotCost>>,
    pub backups: Option<Box<BackupStatus>>,
    pub is_temporary: bool,
    pub is_untouched: bool,
    pub is_condemned: bool,
    /// A snapshot that is not whole yet, and of which its node has nothing worse to say.
    pub is_only_copying: bool,
    pub problems: Problems,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CopyState {
    /// A snapshot, clone or restore that is not whole yet.
    Copying(Progress),
    Ready,
    /// It cannot change until a controller has said whether it is that owner's.
    Sealed(Owner),
    /// Being copied there in a move.
    Arriving(Progress),
    /// Whole, and not yet the volume.
    Arrived,
    Standby(Box<Following>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Following {
    pub owner: Owner,
    /// While it is written to.
    pub progress: Option<Progress>,
    pub round_millis: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub done: Bytes,
    pub total: Bytes,
}

#[derive(Clone)]
pub struct Group {
    pub id: VolumeId,
    pub name: String,
}

#[derive(Clone)]
pub struct SnapshotCost {
    pub pause_micros: Option<u32>,
    /// If it is thin.
    pub booked: Option<Bytes>,
}

#[derive(Clone, Default, PartialEq)]
pub struct BackupStatus {
    pub restored_from: Option<BackupId>,
    /// With its time.
    pub last: Option<(BackupId, u64)>,
    pub running: Option<(BackupId, Progress)>,
    pub failure: Option<String>,
    /// Of a snapshot: the backup that is made from it.
    pub serves: Option<BackupId>,
    pub is_unknown_to_store: bool,
    pub is_sent: bool,
}

#[derive(Clone)]
pub struct Deleted {
    pub was: Option<VolumeId>,
    pub cause: String,
    pub since_unix_seconds: u64,
    pub until_unix_seconds: u64,
    pub is_old_copy: bool,
}

#[derive(Clone, Default)]
pub struct Problems {
    /// Empty while there are none.
    pub message: String,
    pub reasons: Vec<WireReason>,
}

impl Problems {
    pub fn add(&mut self, problem: Problem) {
        let separator = if self.message.is_empty() { "" } else { "; " };
        self.message = format!("{}{separator}{}", self.message, problem.message);
        self.reasons.push(problem.reason.into());
    }

    /// False if they only say that the volume is slower or less safe than it should be.
    pub fn endanger_data(&self) -> bool {
        let harmless = [Reason::LimitsNotInForce, Reason::SpaceNotReserved, Reason::PoolFull].map(WireReason::from);
        self.reasons.iter().any(|reason| !harmless.contains(reason))
    }
}

impl VolumeReport {
    pub fn is_pinned(&self) -> bool {
        self.context.is_none()
    }

    pub fn progress(&self) -> Option<Progress> {
        match &self.state {
            CopyState::Copying(progress) | CopyState::Arriving(progress) => Some(*progress),
            _ => self.following()?.progress,
        }
    }

    pub(super) fn following(&self) -> Option<&Following> {
        if let CopyState::Standby(following) = &self.state { Some(following) } else { None }
    }

    /// Whose data a standby has.
    pub fn followed(&self) -> Option<&Owner> {
        Some(&self.following()?.owner)
    }

    /// How long a standby's last round took.
    pub fn round_time(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.following()?.round_millis.into()))
    }

    /// The volume of which this is an old copy that a move has sealed, and so can be the base of.
    pub fn sealed_copy_of(&self) -> Option<VolumeId> {
        let is_sealed = self.sealed_for().is_some() && self.version.is_some();
        self.deleted.as_ref().filter(|deleted| deleted.is_old_copy && is_sealed)?.was
    }

    pub fn is_whole(&self) -> bool {
        self.progress().is_none()
    }

    pub fn lacks_room(&self) -> bool {
        self.problems.reasons.contains(&Reason::PoolFull.into())
    }

    /// A snapshot that will never be whole.
    pub fn has_failed(&self) -> bool {
        self.is_whole() && self.problems.reasons.contains(&Reason::CopyStopped.into())
    }

    /// Its generation does not count yet.
    pub fn is_incoming(&self) -> bool {
        matches!(self.state, CopyState::Arriving(_) | CopyState::Arrived)
    }

    pub fn has_arrived(&self) -> bool {
        self.state == CopyState::Arrived
    }

    pub fn sealed_for(&self) -> Option<&Owner> {
        if let CopyState::Sealed(to) = &self.state { Some(to) } else { None }
    }

    pub fn is_changing_hands(&self) -> bool {
        self.is_incoming() || self.sealed_for().is_some()
    }

    /// A whole, readable copy that its node takes for the volume.
    pub fn is_claimed(&self) -> bool {
        self.state == CopyState::Ready && self.name.is_some() && !self.is_condemned
    }

    pub fn as_owner(&self) -> Owner {
        Owner { node: self.holder.clone(), generation: self.generation }
    }
}

/// What a node has of a volume right now.
#[derive(Clone)]
pub enum Holding {
    /// Its pool was read.
    Nothing,
    Gone(Owner),
    Copy(Box<VolumeReport>),
}

impl Holding {
    pub fn copy(&self) -> Option<&VolumeReport> {
        if let Self::Copy(copy) = self { Some(copy) } else { None }
    }

    pub fn gone_to(&self) -> Option<&Owner> {
        if let Self::Gone(to) = self { Some(to) } else { None }
    }
}

#[derive(Clone)]
pub struct PoolReport {
    pub node: Location,
    pub name: PoolName,
    pub problem: Option<String>,
    pub available_thick: Bytes,
    pub available_thin: Bytes,
    /// `None` is unknown, for both.
    pub sector_sizes: Option<Vec<SectorSize>>,
    pub kernel: Option<KernelVersion>,
    pub figures: PoolFigures,
}

/// A mounted filesystem, as of one moment.
pub struct Fullness {
    pub id: VolumeId,
    pub size: Bytes,
    pub used_percent: u8,
}

/// All that has changed on a node since its last update.
pub struct Update {
    pub node: Location,
    /// The nodes that have served its pools.
    pub homes: Vec<Location>,
    pub revision: u64,
    pub pools: Vec<PoolReport>,
    pub stores: Vec<StoreName>,
    pub makes_rounds: bool,
    pub changed: Vec<VolumeReport>,
    pub removed: Vec<VolumeId>,
}
