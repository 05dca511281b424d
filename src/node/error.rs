//! Why a node refused or failed a call.

use std::path::PathBuf;

use nix::errno::Errno;

use crate::{
    linux::{SysError, filesystem::FormatError, mount::MountError},
    pool::{OpenError, PoolError},
    volume::{
        AccessType, Bytes, Filesystem, IdType, Location, Mismatch, Owner, ParameterError, PoolName, Progress,
        SizeError, Unmet, Volume, VolumeId, VolumeName, did_you_mean,
    },
};

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    // The request can never succeed.
    #[error(transparent)]
    Parameter(#[from] ParameterError),
    #[error(transparent)]
    Size(#[from] SizeError),
    #[error("volume_content_source was made as {has}, and a copy of it cannot be used as {wants}")]
    SourceKind { has: AccessType, wants: AccessType },
    #[error("{0:?} {1}")]
    BadMountPoint(PathBuf, &'static str),
    #[error(transparent)]
    MountFlags(MountError),

    // It conflicts with what exists.
    #[error("the volume {name} exists and differs in {mismatch}")]
    Incompatible { name: VolumeName, mismatch: Mismatch },
    #[error("the snapshot {0} exists, and is of another volume")]
    SnapshotOfAnother(VolumeName),
    /// Final even for lack of room: an uncertain code would keep a VolumeSnapshot from being deleted.
    #[error("the volume cannot be copied now: {0}")]
    CannotCopy(String),
    #[error("the volume is mounted at {0:?} with another access mode, other flags or another readonly setting")]
    MountedDifferently(PathBuf),
    #[error("something other than this volume is mounted at {0:?}")]
    Occupied(PathBuf),
    #[error("the volume was made as {has} and cannot be used as {wants}")]
    WrongKind { has: AccessType, wants: String },
    #[error("the volume is in use: {0}")]
    InUse(String),
    #[error("the order does not fit the volume: {0}")]
    Outdated(&'static str),
    #[error("the name {0} is taken; give the volume another")]
    NameTaken(VolumeName),
    #[error("the volume is not staged at {0:?}")]
    NotStaged(PathBuf),
    #[error("the volume is published at {0:?}, and only SINGLE_NODE_MULTI_WRITER allows a second target")]
    SingleTarget(PathBuf),
    #[error("the {0} filesystem cannot grow while it is mounted, because {1}; it grows when the volume is next staged")]
    GrowsWhenStaged(Filesystem, &'static str),
    #[error("the {0} filesystem could not grow when it was last staged: {1}")]
    CannotGrow(Filesystem, String),
    #[error("{why}, and it cannot be mounted afresh: {obstacle}")]
    Stopped { why: String, obstacle: String },
    #[error("the pool \"{0}\" is available, so there is nothing to forget")]
    PoolIsAvailable(PoolName),

    // There is no room.
    #[error("accessibility_requirements do not include this node, {0}")]
    NodeNotAllowed(Location),
    #[error("the pool \"{pool}\" has no room for a volume of {size}: {why}")]
    NoRoom { pool: PoolName, size: Bytes, why: String },
    #[error("the pool \"{pool}\" on this node cannot take the volume: {why}")]
    Unfit { pool: PoolName, why: Unmet },
    #[error("the pool \"{pool}\" on this node has failed, and takes no new volumes: {why}")]
    TakesNoVolumes { pool: PoolName, why: String },
    #[error("the pool \"{pool}\" has no room to grow the volume to {size}: {why}")]
    NoRoomToGrow { pool: PoolName, size: Bytes, why: String },
    #[error("the volume has {size}, less than the {required} asked for; expand it through the controller first")]
    NotExpanded { size: Bytes, required: Bytes },

    // It is known to be absent.
    #[error("there is no such {0}")]
    NotFound(IdType),
    #[error("volume_content_source: there is no such {0}")]
    NoSource(IdType),
    #[error("the volume is not mounted at {0:?}")]
    NotMounted(PathBuf),

    // The answer is unknown for now.
    #[error("another call for this volume is still running")]
    Busy,
    #[error("the volume is not whole yet: {} of {} is copied{}", .0.done.round_down(Bytes::FINEST_STEP), .0.total, .1.as_ref().map(|why| format!(", and then {why}")).unwrap_or_default())]
    Copying(Progress, Option<String>),
    /// With the half-made copy that is here, if any.
    #[error("the source is on another node, and only the controller can have it sent here")]
    NeedsFeed(Option<(VolumeId, Progress)>),
    #[error("the transfer broke off: {0}")]
    Transfer(String),
    #[error("the volume is changing hands, and the controller has not yet said who owns it")]
    ChangingHands,
    #[error("the volume has moved to the node {}, as generation {}", .0.node, .0.generation)]
    Moved(Owner),
    #[error("the volume is not pinned, and is staged only with the consent of a controller: {0}")]
    NeedsConsent(&'static str),
    #[error("the volume belongs to a node or a pool that is not served here")]
    Elsewhere,
    #[error(
        "the volume was made in the pool at {place:?}; serve that again, or give it up with `berth pool forget {pool}`"
    )]
    InEarlierPool { pool: PoolName, place: String },
    #[error("the pool \"{pool}\" is unavailable: {cause}")]
    PoolUnavailable { pool: PoolName, cause: OpenError },
    #[error("the pool \"{pool}\" is unavailable: {why}")]
    PoolFailed { pool: PoolName, why: String },
    #[error("the volume is damaged, and its data is left as it is: {0}")]
    Damaged(String),
    #[error("the pool \"{pool}\" could not store the change: {why}")]
    Unsaved { pool: PoolName, why: String },
    #[error("the call was interrupted")]
    Interrupted,
    #[error("an earlier call of this kind has not returned; one of the node's disks may hang")]
    Stalled,

    // Something failed, and was undone.
    #[error(transparent)]
    Format(FormatError),
    #[error(transparent)]
    System(#[from] SysError),
}

impl NodeError {
    pub fn unknown_pool<'a>(name: &PoolName, known: impl Iterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.collect();
        let why = format!("there is no such pool here{}", did_you_mean(name.as_str(), known.iter().copied()));
        ParameterError::new("pool", name.as_str(), why, known.join(", ")).into()
    }

    /// Why a new volume could not be made.
    pub(super) fn unmade(volume: &Volume, error: PoolError) -> Self {
        match error {
            PoolError::Full | PoolError::TooLarge | PoolError::NotNow(_) => Self::no_room(volume, error),
            PoolError::Restless(why) => Self::CannotCopy(why),
            PoolError::Format(error) => error.into(),
            PoolError::System(error) if error.is(Errno::ENOSPC) => Self::no_room(volume, PoolError::Full),
            PoolError::System(error) => Self::unsaved(&volume.pool, error),
        }
    }

    pub(super) fn of_source(self) -> Self {
        if let Self::NotFound(id_type) = self { Self::NoSource(id_type) } else { self }
    }

    pub(super) fn no_room(volume: &Volume, why: impl ToString) -> Self {
        Self::NoRoom { pool: volume.pool.clone(), size: volume.size, why: why.to_string() }
    }

    pub(super) fn unsaved(pool: &PoolName, why: impl ToString) -> Self {
        Self::Unsaved { pool: pool.clone(), why: why.to_string() }
    }
}

impl From<FormatError> for NodeError {
    fn from(error: FormatError) -> Self {
        match error {
            FormatError::Options(error) => Self::Parameter(error),
            other => Self::Format(other),
        }
    }
}

impl From<MountError> for NodeError {
    fn from(error: MountError) -> Self {
        match error {
            MountError::System(error) => Self::System(error),
            refusal @ MountError::Refused { .. } => Self::Damaged(refusal.to_string()),
            flags @ (MountError::Flag { .. } | MountError::Flags(_)) => Self::MountFlags(flags),
        }
    }
}
