//! A pool with no reflinks, where device-mapper holds the views.

use std::{fs, process::Command, sync::Arc};

use tonic::Code::*;

use crate::{harness::pool_faults::OnDrop, support::*};

const SIZE: i64 = 512 * MI;

fn serve() -> Server {
    serve_in(Sandbox::new())
}

fn serve_on_own_disk() -> Server {
    let sandbox = Sandbox::new();
    sandbox.disk("pool", "ext4", SIZE);
    serve_in(sandbox)
}

fn serve_in(sandbox: Sandbox) -> Server {
    let flags = ["serve", "--node-id", "node1", "--pool", "default=dir:pool,size=512Mi"];
    let mut berth = Server::prepare(&Arc::new(sandbox), "node1", &flags);
    berth.linear_mapping = true;
    berth.start();
    berth
}

fn target_of(berth: &Server, at: &Mounted) -> Option<String> {
    let table = run("dmsetup", &["table", &mapper_name(&berth.device(&at.id))?]);
    table.split(' ').nth(2).map(String::from)
}

/// A snapshot that is cut, and whose copy takes some ten seconds.
fn slow_snapshot(berth: &mut Server, name: &str, source: &Mounted) -> String {
    berth.slow_down();
    let cut = berth.begin_snapshot(name, &source.id).unwrap();
    assert!(!cut.ready_to_use);
    assert_eq!(target_of(berth, source).unwrap(), "snapshot-origin");
    cut.snapshot_id
}

fn source(berth: &Server) -> Mounted {
    let source = berth.provide(&Spec::new("source", "block", 48 * MI));
    write_much(&source.target, 40, 1).unwrap();
    source
}

fn remove(berth: &Server, at: &Mounted) {
    berth.unmount(at);
    berth.delete(&at.id).unwrap();
}

#[test]
fn a_busy_volume_is_copied_from_a_view_and_is_plain_again_afterwards() {
    let berth = serve();
    for (kind, provisioning) in [("block", "thick"), ("ext4", "thin")] {
        let source = berth.provide(&Spec::new("source", kind, 32 * MI).with("provisioning", provisioning));
        let snapshot = while_counting(&source.target, || berth.snapshot("moment", &source.id)).unwrap().snapshot_id;
        assert_eq!(target_of(&berth, &source).unwrap(), "linear");
        let name = berth.device(&source.id).file_name().unwrap().to_owned();
        let discards =
            fs::read_to_string(std::path::Path::new("/sys/block").join(name).join("queue/discard_max_bytes"));
        assert_eq!(discards.unwrap().trim() != "0", provisioning == "thin");
        let restored = berth.provide(&Spec::new("restored", kind, 0).from(&snapshot));
        assert_untorn(&restored.target);
        [&restored, &source].iter().for_each(|at| remove(&berth, at));
        berth.delete_snapshot(&snapshot).unwrap();
    }
    berth.assert_nothing_is_left(SIZE);
}

#[test]
fn a_view_outlives_a_crash_a_growth_and_an_unstage() {
    let mut berth = serve();
    let source = source(&berth);
    let snapshot = slow_snapshot(&mut berth, "moment", &source);
    berth.crash_and_restart();
    berth.expand(&source.id, 64 * MI).unwrap();
    berth.unmount(&source);
    berth.mount(&source);
    write_data(&source.target, 2).unwrap();
    berth.unmount(&source);
    berth.hurry();
    assert_eq!(berth.snapshot("moment", &source.id).unwrap().size_bytes, 48 * MI);
    eventually("the source's devices are gone", || berth.sandbox.devices().is_empty());
    assert_much(&berth.provide(&Spec::new("restored", "block", 0).from(&snapshot)).target, 40, 1);
    berth.mount(&source);
    assert_data(&source.target, 2);
}

#[test]
fn a_reboot_or_the_end_of_the_source_fails_the_snapshot_and_leaves_no_view() {
    let mut berth = serve();
    let source = source(&berth);
    let first = slow_snapshot(&mut berth, "first", &source);
    berth.reboot();
    refused(berth.snapshot("first", &source.id), FailedPrecondition, &["never cut again", "view"]);
    berth.mount(&source);
    assert_much(&source.target, 40, 1);
    let second = slow_snapshot(&mut berth, "second", &source);
    // The job and the delete both drop the view, and must take turns.
    let alone = "mkdir busy || touch overlap; sleep 2; $REAL \"$@\"; status=$?; rmdir busy; exit $status";
    berth.sandbox.intercept("dmsetup", &format!("case \"$*\" in *remove*#view#*) {alone};; esac; exec $REAL \"$@\""));
    remove(&berth, &source);
    refused(berth.snapshot("second", &source.id), FailedPrecondition, &["cancelled", "was deleted"]);
    assert!(!berth.path("overlap").exists());
    [first, second].iter().for_each(|id| berth.delete_snapshot(id).unwrap());
    berth.assert_nothing_is_left(SIZE);
}

#[test]
fn an_unstage_while_the_pool_hangs_keeps_later_writes_out_of_the_view() {
    let mut berth = serve_on_own_disk();
    let source = source(&berth);
    let snapshot = slow_snapshot(&mut berth, "moment", &source);
    run("fsfreeze", &["-f", text(&berth.path("pool"))]);
    let frozen = OnDrop(|| drop(run("fsfreeze", &["-u", text(&berth.path("pool"))])));
    eventually("the pool is down", || berth.finding("pool default")["level"] == "failure");
    berth.unmount(&source);
    drop(frozen);
    eventually("it is staged again", || berth.stage(&source).is_ok());
    berth.publish(&source, false).unwrap();
    write_much(&source.target, 40, 2).unwrap();
    berth.hurry();
    berth.snapshot("moment", &source.id).unwrap();
    assert_much(&berth.provide(&Spec::new("restored", "block", 0).from(&snapshot)).target, 40, 1);
}

#[test]
fn a_view_does_not_keep_a_failed_disk_from_being_unmounted() {
    let mut berth = serve_on_own_disk();
    let (source, pool) = (source(&berth), berth.path("pool"));
    slow_snapshot(&mut berth, "moment", &source);
    run("xfs_io", &["-x", "-c", "shutdown", text(&pool)]);
    eventually("the pool is down", || berth.finding("pool default")["level"] == "failure");
    berth.unmount(&source);
    eventually("Berth lets go", || Command::new("umount").arg(&pool).output().unwrap().status.success());
    berth.sandbox.mount_disk("pool");
    eventually("the pool is back", || berth.capacity(&[]) > 0);
    refused(berth.snapshot("moment", &source.id), FailedPrecondition, &["never cut again"]);
    berth.mount(&source);
    assert_much(&source.target, 40, 1);
}

#[test]
fn a_view_that_could_not_be_dropped_goes_with_its_snapshot() {
    let berth = serve();
    let source = berth.provide(&Spec::new("source", "block", MI));
    berth.sandbox.intercept("dmsetup", "case \"$*\" in *remove*#view#*) exit 1;; esac; exec $REAL \"$@\"");
    let snapshot = berth.snapshot("moment", &source.id).unwrap().snapshot_id;
    assert_eq!(target_of(&berth, &source).unwrap(), "snapshot-origin");
    berth.sandbox.restore("dmsetup");
    berth.delete_snapshot(&snapshot).unwrap();
    assert_eq!(target_of(&berth, &source).unwrap(), "linear");
}

#[test]
fn a_volume_that_was_staged_with_no_mapping_keeps_working_and_the_reverse() {
    let mut berth = serve();
    for has_mapping in [false, true] {
        berth.linear_mapping = has_mapping;
        berth.crash_and_restart();
        let at = berth.provide(&Spec::new("data", "block", 8 * MI));
        write_data(&at.target, 1).unwrap();
        berth.linear_mapping = !has_mapping;
        berth.crash_and_restart();
        berth.mount(&at);
        assert_eq!(target_of(&berth, &at).is_some(), has_mapping);
        berth.expand(&at.id, 12 * MI).unwrap();
        assert_eq!(berth.stats(&at).unwrap().usage[0].total, 12 * MI);
        let snapshot = berth.snapshot("moment", &at.id).unwrap().snapshot_id;
        berth.unmount(&at);
        berth.mount(&at);
        assert_eq!(target_of(&berth, &at).is_some(), !has_mapping);
        assert_data(&at.target, 1);
        remove(&berth, &at);
        berth.delete_snapshot(&snapshot).unwrap();
    }
    berth.assert_nothing_is_left(SIZE);
}

#[test]
fn a_kill_at_any_step_of_a_snapshot_leaves_the_writer_running_and_no_view() {
    let mut berth = serve();
    let source = berth.provide(&Spec::new("source", "ext4", 8 * MI));
    write_data(&source.target, 1).unwrap();
    berth.count_steps();
    let content = fs::read(data_file(&source.target)).unwrap();
    let mut has_crashed = |fatal: &usize| {
        fs::write(berth.path("CRASH_AT"), format!("{fatal} {fatal}")).unwrap();
        let outcome = berth.snapshot("moment", &source.id);
        fs::remove_file(berth.path("CRASH_AT")).unwrap();
        let has_crashed = outcome.is_err() || berth.inventory().is_err();
        if has_crashed {
            assert!(berth.wait().code().is_none(), "{outcome:?}");
            write_data(&source.target, 1).unwrap();
            berth.start();
        }
        let snapshot = berth.snapshot("moment", &source.id).unwrap().snapshot_id;
        let request = format!("cat {}", data_file(&source.target).file_name().unwrap().display());
        let found = Command::new("debugfs").args(["-R", &request]).arg(berth.file(&snapshot, "data.img")).output();
        assert!(found.unwrap().stdout == content, "step {fatal}");
        assert_eq!((berth.on_disk_count(), berth.sandbox.devices().len()), (2, 1), "step {fatal}");
        assert_eq!(target_of(&berth, &source).unwrap(), "linear", "step {fatal}");
        berth.delete_snapshot(&snapshot).unwrap();
        has_crashed
    };
    let every = if is_soak() { 1 } else { 4 };
    let first = 1 + usize::try_from(seed()).unwrap() % every;
    assert!((first..).step_by(every).take_while(&mut has_crashed).count() > 20 / every);
}
