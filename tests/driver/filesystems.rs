//! Filesystems that are damaged, have stopped or cannot grow.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use tonic::Code::*;

use crate::support::*;

const BAD_CHECKSUM: &str = "set_bg 0 checksum 0x1234";
const RECORDED_ERROR: &str = "ssv state 3";
/// Two files have one block, which e2fsck does not mend unasked.
const SHARED_BLOCKS: &str = "copy_inode data twin\nssv state 3";

fn at_rest(berth: &Server, name: &str, kind: &str) -> Mounted {
    let at = berth.provide(&Spec::new(name, kind, 32 * MI));
    write_data(&at.target, 1).unwrap();
    fs::write(at.target.join("twin"), "").unwrap();
    berth.unmount(&at);
    at
}

/// Runs a script on the volume's data, which is `$0`.
fn on_data(berth: &Server, at: &Mounted, script: &str) -> String {
    let mut path = berth.file(&at.id, "data.img");
    if berth.is_on_lvm() {
        berth.sandbox.lvm(&format!("lvchange -ay {}/{}", berth.sandbox.group(), at.id));
        path = berth.device(&at.id);
    }
    run("sh", &["-ec", script, text(&path)])
}

fn edit_ext4(berth: &Server, at: &Mounted, requests: &str) {
    on_data(berth, at, &format!("echo '{requests}' | debugfs -w -f - $0"));
}

fn with_flags(at: &Mounted, flags: &[&str]) -> Mounted {
    Mounted { capability: capability("", Mode::SingleNodeMultiWriter, flags), ..at.clone() }
}

fn get(berth: &Server, at: &Mounted) -> Value {
    berth.json(&["volume", "get", &at.id])
}

/// The verdict, which must agree with the exit status.
fn verdict(berth: &Server, words: &[&str]) -> Value {
    let output = berth.berth(&[&["volume"], words, &["-o", "json"]].concat());
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.success(), report["verdict"] == "clean", "{report}");
    println!("{report}");
    report["verdict"].clone()
}

#[test]
fn a_stage_repairs_an_ext4_that_asks_for_it_and_no_other() {
    let berth = Server::with_pool("");
    berth.sandbox.intercept("e2fsck", "echo >>checks; exec $REAL \"$@\"");
    let checks = || fs::read(berth.path("checks")).unwrap_or_default().len();
    for (index, damage) in [BAD_CHECKSUM, RECORDED_ERROR].into_iter().enumerate() {
        let at = at_rest(&berth, damage, "ext4");
        berth.mount(&at);
        berth.unmount(&at);
        assert_eq!((checks(), &get(&berth, &at)["lastRepair"]), (index, &Value::Null));

        edit_ext4(&berth, &at, damage);
        berth.mount(&at);
        assert_data(&at.target, 1);
        let after = get(&berth, &at);
        assert_eq!((checks(), &after["problem"], after["lastRepair"].is_object()), (index + 1, &Value::Null, true));
        assert!(!at.target.join("lost+found").exists());
        assert_holds(&berth.finding("filesystems")["finding"], &[&at.id, "repaired"]);
    }
}

#[test]
fn errors_of_a_mounted_ext4_are_repaired_at_its_next_stage_unless_that_is_read_only() {
    let berth = Server::with_pool("");
    let at = at_rest(&berth, "data", "ext4");
    berth.mount(&at);
    let settings = PathBuf::from("/sys/fs/ext4").join(berth.device(&at.id).file_name().unwrap());
    fs::write(settings.join("trigger_fs_error"), "test").unwrap();
    eventually("the error shows", || get(&berth, &at)["problem"].is_string());
    berth.unmount(&at);

    berth.mount(&with_flags(&at, &["ro"]));
    assert!(get(&berth, &at)["lastRepair"].is_null());
    berth.unmount(&at);
    berth.mount(&at);
    assert!(get(&berth, &at)["problem"].is_null() && get(&berth, &at)["lastRepair"].is_object());
}

#[test]
fn a_repair_that_is_cut_off_is_undone() {
    // Before a write, between two, and after the last with the superblock torn.
    let stops = (1..).map(|count| {
        format!("touch stop; STOP_AT={count} LD_PRELOAD=./stop_at.so $REAL \"$@\"; [ $? != 137 ] || rm stop")
    });
    let torn = "$REAL \"$@\"; dd if=/dev/urandom of=\"$3\" bs=4096 count=1 conv=fsync";
    let mut berth = Server::on_disk("xfs", 400 * MI, "");
    run("cc", &["-shared", "-fPIC", "-o", text(&berth.path("stop_at.so")), "tests/faults/stop_at.c"]);
    let at = at_rest(&berth, "data", "ext4");
    let state = "dumpe2fs $0 2>&1 | grep -v -e 'Last write' -e ^Checksum: -e 'state:' -e Lifetime || true";
    let (mut undone, mut has_finished) = (0, false);
    for script in [torn.into()].into_iter().chain(stops.step_by(3)) {
        edit_ext4(&berth, &at, "sif data links_count 7\nfreeb 1 2\nssv state 3\nssv lastcheck 20200101");
        let before = on_data(&berth, &at, &format!("sync $0; {state}"));
        berth.sandbox.intercept("e2fsck", &format!("{script}; sync \"$3\"; kill -9 $PPID"));
        berth.stage(&at).unwrap_err();
        berth.wait();
        berth.sandbox.cut_power("pool");
        let was_changed = on_data(&berth, &at, state) != before;
        has_finished |= berth.path("stop").exists();

        berth.sandbox.intercept("e2fsck", "exit 8");
        berth.start();
        refused(berth.snapshot("moment", &at.id), FailedPrecondition, &["cut short"]);
        // A repair whose last write has landed may stay.
        if berth.stage(&at).is_err() {
            assert_eq!(on_data(&berth, &at, state), before, "{script}");
            undone += usize::from(was_changed);
        }
        berth.sandbox.restore("e2fsck");
        berth.mount(&at);
        assert_data(&at.target, 1);
        berth.unmount(&at);
        on_data(&berth, &at, "e2fsck -fn $0");
        if has_finished {
            break;
        }
    }
    assert!(undone > 0);
}

#[test]
fn a_full_pool_puts_a_repair_off_and_still_mounts_the_volume() {
    let berth = Server::on_disk("ext4", 128 * MI, "");
    let at = at_rest(&berth, "data", "ext4");
    edit_ext4(&berth, &at, RECORDED_ERROR);
    fill_to_the_brim(&berth.path("pool/ballast"));
    berth.mount(&at);
    assert_data(&at.target, 1);
    assert!(get(&berth, &at)["lastRepair"].is_null());
    berth.unmount(&at);
    fs::remove_file(berth.path("pool/ballast")).unwrap();
    berth.mount(&at);
    assert!(get(&berth, &at)["lastRepair"].is_object());
}

#[test]
fn a_repair_by_hand_is_not_undone() {
    let mut berth = Server::with_pool("");
    let at = at_rest(&berth, "data", "ext4");
    edit_ext4(&berth, &at, "ssv state 3\nssv lastcheck 20200101");
    berth.sandbox.intercept("e2fsck", "$REAL \"$@\"; kill -9 $PPID");
    berth.stage(&at).unwrap_err();
    berth.wait();
    berth.sandbox.drop_kernel_state();
    edit_ext4(&berth, &at, "write Cargo.toml by-hand\nssv lastcheck 20210101");
    berth.start();
    berth.mount(&at);
    assert!(at.target.join("by-hand").exists());
}

#[test]
fn damage_that_needs_a_person_is_reported_and_repaired_after_a_snapshot() {
    let berth = Server::with_pool("");
    let scribble = |offset: u64| format!("printf 'scribbled' | dd of=$0 bs=1 seek={offset} conv=notrunc,fsync");
    for (kind, damage) in [
        ("ext4", format!("echo '{SHARED_BLOCKS}' | debugfs -w -f - $0")),
        ("xfs", scribble(4)),
        ("btrfs", scribble(65536)),
    ] {
        let at = at_rest(&berth, kind, kind);
        assert_eq!(verdict(&berth, &["check", kind]), "clean");
        on_data(&berth, &at, &damage);
        let sum = || on_data(&berth, &at, "head -c 32M $0 | cksum");
        let before = sum();

        refused(berth.stage(&with_flags(&at, &["discard"])), Unavailable, &["damaged", "berth volume repair"]);
        assert_holds(berth.get(&at.id).unwrap().1.message, &["damaged", "berth volume check"]);
        assert_eq!((verdict(&berth, &["check", kind]), sum()), (json!("damaged"), before.clone()), "{kind}");

        assert_eq!(verdict(&berth, &["repair", kind]), "clean");
        let snapshot = berth.json(&["snapshot", "list", "--volume", kind])[0]["id"].take();
        let earlier =
            berth.provide(&Spec::new(&format!("earlier {kind}"), "block", 0).from(snapshot.as_str().unwrap()));
        assert_eq!(run("sh", &["-c", "head -c 32M $0 | cksum", text(&earlier.target)]), before);
        assert!(!berth.get(&at.id).unwrap().1.abnormal);
        berth.mount(&at);
        assert_data(&at.target, 1);
    }
}

#[test]
fn a_check_or_repair_that_cannot_be_is_refused_with_the_reason() {
    let berth = Server::with_pool(",size=48Mi");
    let at = at_rest(&berth, "data", "ext4");
    berth.create(&Spec::new("raw", "block", MI)).unwrap();
    let refusal = |words: &[&str]| String::from_utf8(berth.berth(words).stderr).unwrap();
    assert_holds(refusal(&["volume", "check", "raw"]), &["made as block"]);
    assert_holds(refusal(&["volume", "repair", "data"]), &["no room", "--no-snapshot"]);
    assert_eq!(verdict(&berth, &["repair", "data", "--no-snapshot"]), "clean");
    berth.mount(&at);
    for command in ["check", "repair"] {
        assert_holds(refusal(&["volume", command, "data"]), &["in use", "mounted at"]);
    }
}

#[test]
fn the_manuals_steps_repair_a_filesystem() {
    let berth = Server::with_pool("");
    let (at, target) = (at_rest(&berth, "db", "ext4"), berth.path("db"));
    berth.json(&["volume", "mount", "db", text(&target)]);
    berth.json(&["volume", "unmount", "db"]);
    edit_ext4(&berth, &at, SHARED_BLOCKS);
    let step = |index| berth.follow_manual("A filesystem is damaged", index, &[("/mnt/db", text(&target))]);
    assert_holds(String::from_utf8(step(0).stdout).unwrap(), &["verdict: damaged"]);
    let repaired = step(1);
    assert!(repaired.status.success(), "{repaired:?}");
    assert_data(&target, 1);
}

#[test]
fn the_next_pod_gets_a_fresh_mount_of_a_filesystem_that_has_shut_down() {
    let berth = Server::with_pool("");
    for kind in ["xfs", "ext4"] {
        let first = berth.provide(&Spec::new(kind, kind, MI));
        let next = first.beside(kind);
        write_data(&first.target, 1).unwrap();
        run("xfs_io", &["-x", "-c", "shutdown", text(&first.target)]);
        refused(berth.publish(&next, false), FailedPrecondition, &["shut down", text(&first.target)]);
        berth.unpublish(&first).unwrap();

        berth.publish(&next, false).unwrap();
        assert_data(&next.target, 1);
        write_data(&next.target, 2).unwrap();
        run("xfs_io", &["-x", "-c", "shutdown", text(&next.target)]);
        berth.unpublish(&next).unwrap();
        berth.stage(&next).unwrap();
        write_data(&next.staging, 3).unwrap();
    }
}

#[test]
fn a_volume_that_is_staged_read_only_grows_too() {
    let berth = Server::with_pool("");
    for kind in ["ext4", "xfs", "btrfs"] {
        let at = with_flags(&at_rest(&berth, kind, kind), &["ro"]);
        berth.mount(&at);
        berth.expand(&at.id, 600 * MI).unwrap();
        refused(berth.node_expand(&at), FailedPrecondition, &["read-only", "next staged"]);
        assert!(get(&berth, &at)["pendingGrowth"]["filesystemBytes"].as_i64().unwrap() <= 300 * MI);
        berth.unmount(&at);
        berth.mount(&at);
        berth.node_expand(&at).unwrap();
        assert!(
            berth.stats(&at).unwrap().usage[0].total > 500 * MI && get(&berth, &at)["pendingGrowth"].is_null(),
            "{kind}"
        );
        write_data(&at.target, 2).unwrap_err();
    }
}

#[test]
fn growth_that_cannot_happen_gives_its_real_cause() {
    let mut berth = Server::with_pool("");
    berth.launcher = vec!["setpriv", "--bounding-set=-sys_resource"];
    berth.crash_and_restart();
    for (kind, flags, cause) in [("xfs", &["ro", "norecovery"][..], "forbid any write"), ("ext4", &[], "has errors")] {
        let at = with_flags(&at_rest(&berth, kind, kind), flags);
        if kind == "ext4" {
            edit_ext4(&berth, &at, "copy_inode data twin");
        }
        berth.expand(&at.id, 600 * MI).unwrap();
        berth.mount(&at);
        refused(berth.node_expand(&at), FailedPrecondition, &["could not grow", cause]);
        assert_holds(&get(&berth, &at)["pendingGrowth"]["failure"], &[cause]);
    }
}

#[test]
fn a_new_volume_is_empty() {
    let berth = Server::with_pool("");
    for kind in ["ext4", "xfs", "btrfs"] {
        let spec = |name: &str| Spec::new(&format!("{name} {kind}"), kind, MI);
        // Growing an unmounted ext4 runs e2fsck, which makes the directory again.
        berth.expand(&berth.create(&spec("grown")).unwrap().volume_id, 400 * MI).unwrap();
        for name in ["plain", "grown"] {
            assert_eq!(fs::read_dir(berth.provide(&spec(name)).target).unwrap().count(), 0, "{name} {kind}");
        }
    }
    let at = berth.provide(&Spec::new("found", "ext4", MI));
    fs::create_dir_all(at.target.join("lost+found/#12")).unwrap();
    berth.unmount(&at);
    berth.mount(&at);
    assert!(at.target.join("lost+found/#12").exists());
}
