//! A volume from its creation to its end.

mod create;
mod delete;
mod expand;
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
