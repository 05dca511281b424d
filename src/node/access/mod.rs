//! How a workload reaches a volume: its devices, their limits, and its mounts.

mod attachments;
mod devices;
mod encryption;
mod filesystem;
mod mount_point;
mod publish;
mod stage;
mod uses;

pub use attachments::Attachments;
pub use devices::{DeviceStack, recover_devices};
pub use filesystem::Attached;
pub use mount_point::{BadPath, MountPoint};
pub use stage::Capability;
pub use uses::{Use, UseBook};
