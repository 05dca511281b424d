//! Snapshots, clones, restores, moves, standbys and backups: ranges of a view, copied into a target by a job.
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
mod offered_view;
mod passes;
mod snapshot;
mod source;
mod standby;
mod start;
mod target;
mod writers;

pub use backup::{BackupActivity, BackupRequest, Backups};
pub use changes::Changes;
pub use clone::Remote;
pub use digests::{Step as StepDigests, each_step};
pub use freezer::Freezer;
pub use group::GroupSnapshot;
pub use job::{Bandwidth, Job, Piece, Sink, Target, View};
pub use jobs::Jobs;
pub use offer::{Offer, Offered};
pub use offered_view::Since;
pub use standby::{Held, Round};
pub use start::{Differences, RemoteView, Start};
