//! A volume from its creation to its end.

mod create;
mod delete;
mod disks;
mod evacuation;
mod expand;
mod growth;
mod handover;
mod housekeeping;
mod modify;
mod reclaim;
mod repair;
mod standby;
mod trash;

pub use create::{expect_known_flags, make_filesystem};
pub use handover::Holding;
pub use reclaim::Reclaim;
pub use repair::FilesystemReport;
