//! Backups, in a real S3 server and in a directory.

mod crashes;
mod damage;
mod freeing;
mod no_room;
mod outages;
mod restores;
mod schedule;
mod set_up;

use std::{fs, sync::Arc};

use serde_json::Value;

use crate::support::*;

/// With a pool on a filesystem of its own, or else one of the kind under test.
fn serve(filesystem: Option<&str>, options: &str, store: &str) -> Server {
    let sandbox = Arc::new(Sandbox::new());
    filesystem.inspect(|filesystem| drop(sandbox.disk("pool", filesystem, 2 * GI)));
    fs::create_dir(sandbox.path("share")).unwrap();
    let pool = if filesystem.is_some() { format!("default=dir:pool{options}") } else { sandbox.pool_flag(options) };
    Server::serve(&sandbox, &["--pool", &pool, "--store", store])
}

const SHARE: &str = "far=dir:share";

/// A published block volume with that much data which does not compress.
fn volume_with_noise(berth: &Server, name: &str, size: i64, data: i64) -> Mounted {
    let at = berth.provide(&Spec::new(name, "block", size));
    write_noise(&at.target, 0, data, 1);
    at
}

/// All bytes of a block volume that is made from the backup, and deleted again.
fn restored(berth: &Server, backup: &str) -> Vec<u8> {
    let at = berth.provide(&Spec::new("restored", "block", 0).with("provisioning", "thin").from(backup));
    let bytes = fs::read(&at.target).unwrap();
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
    bytes
}

fn listed(berth: &Server) -> Vec<Value> {
    serde_json::from_value(berth.json(&["snapshot", "list", "--store", "far"])).unwrap()
}

fn stderr(output: &std::process::Output) -> String {
    assert!(!output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    String::from_utf8_lossy(&output.stderr).into()
}
