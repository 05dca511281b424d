//! Loop devices, mounts, filesystems, cgroups and running programs. All `unsafe` is in `sys`, `aio` and `allocator`.

mod aio;
mod allocator;
mod block_map;
mod cgroup;
pub mod command;
pub mod crypt;
mod device;
mod device_table;
pub mod disk;
pub mod durable;
mod error;
pub mod extents;
pub mod filesystem;
pub mod freeze;
pub mod image;
pub mod linear;
mod loop_device;
mod loop_stock;
pub mod luks;
pub mod lvm_label;
pub mod lvm_shell;
pub mod mapper;
pub mod mount;
mod mount_flags;
mod mountinfo;
pub mod nvme;
pub mod page_cache;
pub mod stack;
mod sys;
pub mod thin_map;
mod throttle;
pub mod unflushed;
pub mod wipe;

pub use allocator::WipingAllocator;
pub use block_map::{BlockMap, MapProgress};
pub use cgroup::{CgroupName, Unenforceable};
pub use device::{
    Counters, Device, DeviceNumber, counters, counts_traffic, is_read_only, sector_size, volume_on, whole_devices,
};
pub use device_table::DeviceTable;
pub use error::{Doing, SysError};
pub use loop_device::can_forbid_discard;
pub use loop_stock::LoopStock;
pub use mount_flags::{BadMountFlags, MountFlags};
pub use mountinfo::{Mount, MountTable};
pub use throttle::Throttle;

pub fn random<const N: usize>() -> Result<[u8; N], SysError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(std::io::Error::other).doing(|| "draw a random number".into())?;
    Ok(bytes)
}

pub fn unix_nanos() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX)
}

pub fn unix_seconds() -> u64 {
    unix_nanos() / 1_000_000_000
}
