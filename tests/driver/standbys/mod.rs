//! Rounds between two agents, on the test's own orders. tests/cluster has the controller's part.

mod crashes;
mod database;
mod defragmenting;
mod hot;
mod last_round;
mod old_copies;
mod rounds;

use std::fs;

use crate::support::*;

fn on_xfs(options: &str) -> [Agent; 2] {
    Agent::pair_on("xfs", 512 * MI, options)
}

fn with_standby(kind: &str, size: i64) -> Spec {
    Spec::new("data", kind, size).with("standbyEvery", "10s")
}

/// Uses the volume just for that, and returns all of it afterwards.
fn write(agent: &Agent, spec: &Spec, id: &str, offset: i64, length: i64, seed: u64) -> Vec<u8> {
    let at = agent.use_volume(spec, id);
    write_noise(&at.target, offset, length, seed);
    let bytes = fs::read(&at.target).unwrap();
    agent.unmount(&at);
    bytes
}
