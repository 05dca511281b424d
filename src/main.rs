//! Berth: a CSI driver that turns the disks inside a node into volumes.
//!
//! Imports point one way: `cli`, `rpc`, `kubernetes`, `cluster`, `node`, `store`, `pool`, `linux`, and then those that
//! do no I/O. On other systems than Linux only the client is built.
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod causes;
mod cli;
#[cfg(target_os = "linux")]
mod cluster;
mod endpoint;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod fuzz;
#[cfg(target_os = "linux")]
mod kubernetes;
#[cfg(target_os = "linux")]
mod linux;
mod messages;
#[cfg(target_os = "linux")]
mod node;
mod objects;
#[cfg(target_os = "linux")]
mod pool;
mod proto;
#[cfg(target_os = "linux")]
mod rpc;
#[cfg(target_os = "linux")]
mod store;
mod volume;

#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: linux::WipingAllocator = linux::WipingAllocator;

fn main() -> std::process::ExitCode {
    cli::run()
}
