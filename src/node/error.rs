//! Why a node refused or failed a call.

use std::path::PathBuf;

use nix::errno::Errno;

use crate::{
    linux::{SysError, filesystem::FormatError, mount::MountError},
    pool::{OpenError, PoolError, RemovalError},
    store::StoreError,
    volume::{
        AccessType, Bytes, Filesystem, IdType, Location, Misfit, Mismatch, Owner, ParameterError, PassphraseError,
        PoolName, Progress, SizeError, Unmet, Volume, VolumeId, VolumeName, did_you_mean,
    },
};

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    // The request can never succeed.
    #[error(transparent)]
    Parameter(#[from] ParameterError),
    #[error(transparent)]
    Passphrase(#[from] PassphraseError),
    #[error(transparent)]
    Size(#[from] SizeError),
    #[error(
        "volume_content_source was made as {has}, and a copy of it cannot be used as {wants}; ask for {has}, or for a block volume"
    )]
    SourceKind { has: AccessType, wants: AccessType },
    #[error("{0:?} {1}")]
    BadMountPoint(PathBuf, &'static str),
    #[error(transparent)]
    MountFlags(MountError),

    #[error("it is a member of the group snapshot {0}; delete the group instead")]
    GroupMember(VolumeName),
    #[error("snapshot_ids are not the members of the group snapshot; name all of them, and no other")]
    OtherMembers,
    #[error("the two snapshots are of different volumes; choose two of one volume")]
    UnrelatedSnapshots,
    #[error("starting_offset {offset} lies outside the snapshot; give one from 0 to {}", size.map_or("its size".into(), |size| size.0.to_string()))]
    BadOffset { offset: i64, size: Option<Bytes> },

    // It conflicts with what exists.
    #[error("the volume {name} exists and differs in {mismatch}; repeat the first request, or choose another name")]
    Incompatible { name: VolumeName, mismatch: Mismatch },
    #[error("the snapshot {0} exists, and is of another volume, group or store; choose another name")]
    SnapshotOfAnother(VolumeName),
    #[error("the snapshot {name} exists, and was taken {} provisioning=thin; ask for that, or choose another name", if *is_thin { "with" } else { "without" })]
    SnapshotProvisioning { name: VolumeName, is_thin: bool },
    /// Final even for lack of room: an uncertain code would keep a VolumeSnapshot from being deleted.
    #[error("the volume cannot be copied now: {0}")]
    CannotCopy(String),
    #[error("the volume has moved since the base snapshot, which is on another node; read all of the target instead")]
    BaseElsewhere,
    #[error("the snapshot has failed, and is never cut again: {0}; delete it and take another")]
    SnapshotFailed(String),
    #[error("the backup cannot be used: {0}; delete it and take another")]
    BackupFailed(String),
    #[error(
        "the volume is mounted at {0:?} with another access mode, other flags or another readonly setting; unmount it there first"
    )]
    MountedDifferently(PathBuf),
    #[error("something other than this volume is mounted at {0:?}; unmount that, or choose another path")]
    Occupied(PathBuf),
    #[error("the volume was made as {has} and cannot be used as {wants}; use it as it was made")]
    WrongKind { has: AccessType, wants: String },
    #[error("the volume is in use: {0}; try again once that has ended")]
    InUse(String),
    #[error("the order does not fit the volume: {0}; see `berth volume get`, and try again")]
    Outdated(&'static str),
    #[error("the name {0} is taken; give the volume another")]
    NameTaken(VolumeName),
    #[error("the volume is not staged at {0:?}; stage it first")]
    NotStaged(PathBuf),
    #[error(
        "the volume is published at {0:?}, and only SINGLE_NODE_MULTI_WRITER allows a second target; unpublish it there first"
    )]
    SingleTarget(PathBuf),
    #[error("the {0} filesystem cannot grow while it is mounted, because {1}; it grows when the volume is next staged")]
    GrowsWhenStaged(Filesystem, &'static str),
    #[error("the {0} filesystem could not grow when it was last staged: {1}; mend that, and stage it again")]
    CannotGrow(Filesystem, String),
    #[error("an encrypted ext4 grows only while it is mounted, which takes CAP_SYS_RESOURCE; give Berth that")]
    GrowsOnlyMounted,
    #[error("{why}, and it cannot be mounted afresh: {obstacle}")]
    Stopped { why: String, obstacle: String },
    #[error("the pool \"{0}\" is available, so there is nothing to forget")]
    PoolIsAvailable(PoolName),

    // There is no room.
    #[error("accessibility_requirements do not include this node, {0}; allow it, or ask another")]
    NodeNotAllowed(Location),
    #[error("the pool \"{pool}\" has no room for a volume of {size}: {why}; ask for less, or free space in the pool")]
    NoRoom { pool: PoolName, size: Bytes, why: String },
    #[error("the pool \"{pool}\" on this node cannot take the volume: {why}")]
    Unfit { pool: PoolName, why: Unmet },
    #[error("the pool \"{pool}\" on this node has failed, and takes no new volumes: {why}; see `berth doctor`")]
    TakesNoVolumes { pool: PoolName, why: String },
    #[error(
        "the pool \"{pool}\" has no room to grow the volume to {size}: {why}; ask for less, or free space in the pool"
    )]
    NoRoomToGrow { pool: PoolName, size: Bytes, why: String },
    #[error("the volume has {size}, less than the {required} asked for; expand it through the controller first")]
    NotExpanded { size: Bytes, required: Bytes },

    // It is known to be absent.
    #[error("there is no such {0}; check the name or id")]
    NotFound(IdType),
    #[error("volume_content_source: there is no such {0}; check its id")]
    NoSource(IdType),
    #[error("the volume is not mounted at {0:?}; give its target or staging path")]
    NotMounted(PathBuf),

    // The answer is unknown for now.
    #[error("another call for this volume is still running; try again")]
    Busy,
    #[error("the volume is not whole yet: {} of {} is copied{}; ask again", .0.done.round_down(Bytes::FINEST_STEP), .0.total, .1.as_ref().map(|why| format!(", and then {why}")).unwrap_or_default())]
    Copying(Progress, Option<String>),
    #[error("the backup is not whole yet: {0}")]
    BackupWaits(String),
    /// With the half-made copy that is here, if any.
    #[error("the source is on another node, and only the controller can have it sent here")]
    NeedsTicket(Option<(VolumeId, Progress)>),
    #[error("the transfer broke off: {0}; it goes on at the next try")]
    Transfer(String),
    #[error("the volume is changing hands, and the controller has not yet said who owns it; try again")]
    ChangingHands,
    #[error("the volume has moved to the node {}, as generation {}; use it there", .0.node, .0.generation)]
    Moved(Owner),
    #[error(
        "the volume is not pinned, and is staged only with the consent of a controller: {0}; see that one runs and reaches this node"
    )]
    NeedsConsent(&'static str),
    #[error("the volume belongs to a node or a pool that is not served here; ask its node, or the controller")]
    Elsewhere,
    #[error(
        "the volume was made in the pool at {place:?}; serve that again, or give it up with `berth pool forget {pool}`"
    )]
    InEarlierPool { pool: PoolName, place: String },
    #[error("the pool \"{pool}\" is unavailable: {cause}; see `berth doctor`")]
    PoolUnavailable { pool: PoolName, cause: OpenError },
    #[error("the pool \"{pool}\" is unavailable: {why}; see `berth doctor`")]
    PoolFailed { pool: PoolName, why: String },
    #[error("the volume is damaged, and its data is left as it is: {0}; see `berth doctor`")]
    Damaged(String),
    #[error("the pool \"{pool}\" could not store the change: {why}; try again, and see `berth doctor`")]
    Unsaved { pool: PoolName, why: String },
    #[error("the call was interrupted; try again")]
    Interrupted,
    #[error("an earlier call of this kind has not returned; one of the node's disks may hang, so see `berth doctor`")]
    Stalled,

    // Any of those.
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Removal(#[from] RemovalError),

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
            PoolError::Format(error) => error.into(),
            PoolError::System(error) if error.is(Errno::ENOSPC) => Self::no_room(volume, PoolError::Full),
            PoolError::System(error) => Self::unsaved(&volume.pool, error),
        }
    }

    /// The same error, if no later try at the copy could get past it.
    pub(super) fn as_final_for_copy(&self) -> Option<Self> {
        match self {
            Self::CannotCopy(why) => Some(Self::CannotCopy(why.clone())),
            Self::NoRoom { pool, size, why } => {
                Some(Self::NoRoom { pool: pool.clone(), size: *size, why: why.clone() })
            }
            _ => None,
        }
    }

    /// For a cause that lies with the machine.
    pub(super) fn cannot_copy(cause: impl std::fmt::Display) -> Self {
        Self::CannotCopy(format!("{cause}; see `berth doctor`, and ask again"))
    }

    pub(super) fn of_source(self) -> Self {
        if let Self::NotFound(id_type) = self { Self::NoSource(id_type) } else { self }
    }

    pub(super) fn no_room(volume: &Volume, why: impl ToString) -> Self {
        let what = if volume.id.id_type() == IdType::Journal { "as the journal of a standby's round, " } else { "" };
        Self::NoRoom { pool: volume.pool.clone(), size: volume.booking(), why: format!("{what}{}", why.to_string()) }
    }

    pub(super) fn unsaved(pool: &PoolName, why: impl ToString) -> Self {
        Self::Unsaved { pool: pool.clone(), why: why.to_string() }
    }
}

impl From<Misfit> for NodeError {
    fn from(misfit: Misfit) -> Self {
        match misfit {
            Misfit::Changed => Self::Outdated("it has been staged or changed since it was copied"),
            Misfit::Generation => Self::ChangingHands,
        }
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
