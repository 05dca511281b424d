//! Berth: a CSI driver that turns the disks inside a node into volumes.
//!
//! Imports point one way: `cli`, `rpc`, `kubernetes`, `cluster`, `node`, `store`, `pool`, `linux`, `volume`.
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod cli;
mod cluster;
#[cfg(test)]
mod fuzz;
mod kubernetes;
mod linux;
mod node;
mod pool;
mod proto;
mod rpc;
mod store;
mod volume;

#[global_allocator]
static ALLOCATOR: linux::WipingAllocator = linux::WipingAllocator;

fn main() -> std::process::ExitCode {
    cli::run()
}
