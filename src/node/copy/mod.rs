//! Snapshots, clones, restores, moves and backups: ranges of a view, copied into a target by a job.
//!
//! A source's lock is held only to cut the view.

mod backup;
mod changes;
mod clone;
mod cut;
mod digests;
mod freezer;
mod group;
mod job;
mod jobs;
mod offer;
mod passes;
mod snapshot;
mod source;
mod start;
mod target;

pub use backup::{BackupActivity, BackupRequest, Backups};
pub use changes::Changes;
pub use clone::Remote;
pub use freezer::Freezer;
pub use group::GroupSnapshot;
pub use job::{Bandwidth, Job, Piece, Sink, Target, View};
pub use jobs::Jobs;
pub use offer::Offer;
pub use start::RemoteView;
