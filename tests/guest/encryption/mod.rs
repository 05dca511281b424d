//! Encrypted volumes on both kinds of pool.

mod copies;
mod crashes;
mod passphrases;

use std::{
    fs,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use crate::support::*;

const KEY: &str = "correct horse battery";
const MARKER: &str = "the-plain-marker";
const HEADER: i64 = 16 * MI;
const POOL: i64 = GI;

/// `kind` is `lvm`, or the filesystem under a `dir` pool.
fn serve(kind: &str, flags: &[&str]) -> Server {
    let sandbox = Arc::new(Sandbox::new());
    let pool = match kind {
        "lvm" => sandbox.lvm_pool_flag(",assumeClean=true,size=1Gi"),
        _ => (sandbox.disk("pool", kind, 2 * GI), "default=dir:pool,size=1Gi".into()).1,
    };
    let args = [&["serve", "--node-id", "node1", "--log-level", "debug", "--pool", &pool], flags].concat();
    let mut berth = Server::prepare(&sandbox, "node1", &args);
    berth.linear_mapping = true;
    berth.start();
    fs::write(berth.path("key"), format!("{KEY}\n")).unwrap();
    berth
}

/// Into a file and its name, or into the second MiB of a block volume.
fn write_marker(target: &Path) {
    let path = if target.is_dir() { target.join(MARKER) } else { target.into() };
    let file = fs::File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.write_all_at(MARKER.repeat(1024).as_bytes(), 1 << 20).and_then(|()| file.sync_all()).unwrap();
}

fn has_marker(target: &Path) -> bool {
    let (path, mut found) = (if target.is_dir() { target.join(MARKER) } else { target.into() }, [0; MARKER.len()]);
    fs::File::open(path).and_then(|file| file.read_exact_at(&mut found, 1 << 20)).is_ok() && found == MARKER.as_bytes()
}

/// Whether any of the files, or any file below them, holds the marker or the passphrase.
fn gives_away(paths: &[PathBuf]) -> bool {
    let search = "set -o pipefail; tar -cSf - \"$@\" 2>/dev/null | grep -acF -e \"$MARKER\" -e \"$KEY\"";
    let mut bash = Command::new("bash");
    let output = bash.args(["-c", search, "-"]).args(paths).envs([("MARKER", MARKER), ("KEY", KEY), ("LC_ALL", "C")]);
    assert!(paths.iter().all(|path| path.exists()), "{paths:?}");
    String::from_utf8(output.output().unwrap().stdout).unwrap().trim().parse::<u32>().unwrap() > 0
}

/// Its disks, its state and its log.
fn traces(berth: &Server) -> Vec<PathBuf> {
    run("sync", &[]);
    let disks = if berth.is_on_lvm() { vec!["a.device", "b.device"] } else { vec!["pool.disk"] };
    disks.into_iter().chain(["node1.state", "node1.log"]).map(|name| berth.path(name)).collect()
}

fn size_of(device: &Path) -> i64 {
    run("blockdev", &["--getsize64", text(device)]).parse().unwrap()
}

fn lives_and_grows(berth: &Server, kind: &str, provisioning: &str) {
    let size =
        [("xfs", 300), ("btrfs", 256)].into_iter().find(|(its, _)| *its == kind).map_or(16, |(_, size)| size) * MI;
    let spec = Spec::new(kind, kind, size).range(size, size).with("provisioning", provisioning).encrypted(KEY);
    assert_eq!(berth.capacity(&[("encryption", "luks2")]), berth.capacity(&[]) - HEADER);
    assert_eq!(berth.create(&spec).unwrap().capacity_bytes, size);
    assert_eq!(berth.capacity(&[]), POOL - size - HEADER);
    let at = berth.provide(&spec);
    let device = berth.device(&at.id);
    assert_eq!(size_of(&device), size);
    assert_holds(
        run("dmsetup", &["table", &mapper_name(&device).unwrap()]),
        &["aes-xts-plain64", "sector_size:4096", "no_read_workqueue", "no_write_workqueue"],
    );
    write_marker(&at.target);

    let grown = size + 64 * MI;
    assert_eq!((berth.expand(&at.id, grown).unwrap(), berth.node_expand(&at).unwrap()), (grown, grown));
    assert!(berth.stats(&at).unwrap().usage[0].total > size - 64 * MI && has_marker(&at.target));
    assert!(berth.json(&["volume", "get", &at.id])["pendingGrowth"].is_null());
    if !berth.is_on_lvm() && provisioning == "thick" {
        let _ = Command::new("fstrim").arg(&at.target).output();
        assert!(allocated(&berth.file(&at.id, "data.img")) >= grown + HEADER);
    }
    berth.unmount(&at);
    if kind != "block" {
        assert_holds(berth.json(&["volume", "check", kind, "--passphrase-file", "key"]), &["clean"]);
    }
    assert_eq!(berth.sandbox.devices(), Vec::<PathBuf>::new());
    assert!(!run("ls", &["/dev/mapper"]).contains(&at.id));
    berth.delete(&at.id).unwrap();
}

#[test]
fn a_volume_in_a_dir_pool_has_its_whole_size_grows_and_gives_nothing_away() {
    let berth = serve("ext4", &[]);
    lives_and_grows(&berth, "ext4", "thick");
    berth.assert_nothing_is_left(POOL);
    assert!(!gives_away(&traces(&berth)));
    write_marker(&berth.provide(&Spec::new("plain", "block", 4 * MI)).target);
    assert!(gives_away(&traces(&berth)), "the search finds nothing at all");
}

#[test]
fn so_does_one_in_an_lvm_pool() {
    let berth = serve("lvm", &[]);
    let kept = berth.provide(&Spec::new("kept", "ext4", 16 * MI).encrypted(KEY));
    write_marker(&kept.target);
    assert!(!gives_away(&traces(&berth)));
    berth.unmount(&kept);
    berth.delete(&kept.id).unwrap();
    lives_and_grows(&berth, "block", "thin");
    berth.assert_nothing_is_left(POOL);
}

#[test]
fn so_do_the_other_kinds() {
    for (pool, kinds) in [("xfs", ["btrfs", "block", "ext4"]), ("lvm", ["xfs", "ext4", "btrfs"])] {
        let berth = serve(pool, &[]);
        std::iter::zip(kinds, ["thick", "thick", "thin"]).for_each(|(kind, how)| lives_and_grows(&berth, kind, how));
    }
}

#[test]
fn a_block_volume_is_limited_and_read_only_as_a_plain_one_is() {
    let mut berth = serve("lvm", &[]);
    let cgroup = Cgroup::new(&berth.sandbox);
    berth.restart_with(&["--workload-cgroup", &cgroup.name]);
    let at = berth.provide(&Spec::new("data", "block", 4 * MI).with("iops", "500").encrypted(KEY));
    let (device, reader) = (berth.device(&at.id), at.beside("reader"));
    assert!(!is_all_zeros(&at.target));
    write_marker(&at.target);
    assert_eq!(cgroup.limits(&cgroup.path, &device), [500, 500, 0, 0]);
    berth.publish(&reader, true).unwrap();
    assert!(has_marker(&reader.target) && write_data(&reader.target, 1).is_err());

    berth.crash_and_restart();
    berth.modify(&at.id, &[("iops", "900")]).unwrap();
    assert_eq!(cgroup.limits(&cgroup.path, &device), [900, 900, 0, 0]);
    berth.expand(&at.id, 8 * MI).unwrap();
    assert_eq!([&at, &reader].map(|it| size_of(&it.target)), [8 * MI; 2]);
    refused(berth.delete(&at.id), tonic::Code::FailedPrecondition, &["mounted"]);
    berth.unpublish(&reader).unwrap();
    berth.unmount(&at);
    berth.delete(&at.id).unwrap();
    berth.assert_nothing_is_left(POOL);
}
