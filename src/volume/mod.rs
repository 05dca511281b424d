//! Ids, sizes, parameters, topology and the compatibility rules. No I/O.

mod access;
mod backup;
mod compatibility;
mod encryption;
mod filesystem_notes;
mod growth;
mod id;
mod mkfs_options;
mod needs;
mod ownership;
mod parameters;
mod problem;
#[cfg(test)]
mod properties;
mod quantity;
mod record;
mod settings;
mod size;
mod standby;
mod state;
mod text;
mod topology;
pub mod warnings;

pub use access::{AccessMode, AccessType, Filesystem, MountOptions, UnknownFilesystem};
pub use backup::{BackupGroupId, BackupId, BackupNote, BackupStage, LastBackup, Schedule, ScheduledBackup, StoreName};
pub use compatibility::{CreateRequest, Mismatch, Source};
pub use encryption::{
    ENCRYPTION_KEY, Encryption, PASSPHRASE_KEY, PREVIOUS_PASSPHRASE_KEY, Passphrase, PassphraseError, Secrets,
};
pub use filesystem_notes::{FilesystemDamage, FilesystemNotes, Repair, summary_of};
pub use growth::{Growth, GrowthStop};
pub use id::{BadName, Digest, IdType, PoolTag, Selection, VolumeId, VolumeKey, VolumeName};
pub use mkfs_options::MkfsOptions;
pub use needs::{KernelVersion, Needs, SectorSize, Unmet};
pub use ownership::{Cause, Failover, Generation, Owner, Tombstone, Trash, show_duration};
pub use parameters::{
    CLUSTER_KEY, Map, ParameterError, Parameters, PoolName, SnapshotParameters, claim_of, filesystem_of,
    is_from_sidecar, placement_of, prefixed_filesystem_of, standby_every,
};
pub use problem::{Problem, Reason};
pub use quantity::{parse_count, parse_duration, parse_quantity};
pub use record::{Birth, Membership, Moment, Shape, Volume};
pub use settings::{Change, Limit, LimitKind, Limits, Provisioning, Settings};
pub use size::{Bytes, DEFAULT_SIZE, SizeError, SizeRange};
pub use standby::{Base, Content, Point, SHORTEST_STANDBY_INTERVAL, Standby, largest_journal};
pub use state::{Disposal, Misfit, Progress, State, Status, Version};
pub use text::{Quoted, did_you_mean};
pub use topology::{Location, NodeId, Requirement, Segment, TOPOLOGY_KEY, is_label_value};
