//! `berth serve`, driven over its socket with real loop devices and mounts.

#[path = "../faults/mod.rs"]
mod harness;
#[path = "../support/mod.rs"]
mod support;

mod background;
mod backups;
mod bad_input;
mod capacity;
mod changes;
mod client;
mod costs;
mod crashes;
mod create;
mod damage;
mod expand;
mod failed_pools;
mod faults;
mod filesystems;
mod fixtures;
mod fragmented;
mod freezes;
mod groups;
mod growth;
mod import;
mod kernels;
mod limits;
mod modify;
mod mounts;
mod operations;
mod pools;
mod process;
mod sharing;
mod snapshots;
mod standbys;
mod thin_snapshots;
mod trash;
mod typed_values;
mod writers;
