//! A move's last round begins at the unstage, and no other round is in its way.

use std::{
    fs::{File, FileTimes},
    os::unix::fs::symlink,
    thread,
    time::UNIX_EPOCH,
};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tonic::Code::*;

use super::*;

#[test]
fn it_waits_for_the_unstage_and_leaves_the_move_nothing_to_send() {
    for every in ["0", "10s"] {
        let ([a, b], spec) = (on_xfs(""), Spec::new("data", "block", 16 * MI).with("standbyEvery", every));
        let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
        write_noise(&at.target, 0, 8 * MI, 1);
        a.round(&at.id, &b).unwrap();
        if every == "0" {
            refused(a.last_round(&at.id, &b), Aborted, &["try again"]);
        }
        let sent = a.sent_during(|| {
            thread::scope(|scope| {
                scope.spawn(|| eventually("it has run", || a.last_round(&at.id, &b).is_ok()));
                write_noise(&at.target, MI, MI, 2);
                a.unmount(&at);
            })
        });
        let expected = a.bytes_of(&at.id);
        assert_eq!([sent, a.sent_during(|| a.hand_over(&at.id, 1, &b).unwrap())], [1.0, 0.0]);
        assert!(b.bytes_of(&at.id) == expected);
    }
}

#[test]
fn its_base_is_mapped_once_the_pod_has_stopped_and_no_later_change_is_missed() {
    for (is_base_moved, is_shared_again) in [(false, false), (true, false), (true, true)] {
        let ([a, b], spec) = (on_xfs(""), Spec::new("data", "block", 16 * MI));
        let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
        write_noise(&at.target, 0, 8 * MI, 1);
        a.early_round(&at.id, &b).unwrap();
        write_noise(&at.target, MI, MI, 2);
        let (base, device) = (a.file(&a.inventory().unwrap()[1][0].id, "data.img"), at.staging.join("device"));
        if !is_base_moved {
            refused(a.last_round(&at.id, &b), Aborted, &["try again"]);
            assert!(!a.log().contains("mapped the base"), "while its pod runs");
        }
        let sent = a.sent_during(|| {
            thread::scope(|scope| {
                scope.spawn(|| eventually("it has run", || a.last_round(&at.id, &b).is_ok()));
                a.unpublish(&at).unwrap();
                eventually("it is mapped", || a.log().contains("mapped the base"));
                // As xfs_fsr would. The volume then overwrites in place the blocks that the map has as the base's.
                is_base_moved.then(|| run("xfs_io", &["-c", "funshare 4m 2m", text(&base)]));
                write_noise(&device, 4 * MI, MI, 3);
                is_shared_again.then(|| a.snapshot("meanwhile", &at.id).unwrap());
                a.unstage(&at).unwrap();
            })
        });
        let expected = a.bytes_of(&at.id);
        a.hand_over(&at.id, 1, &b).unwrap();
        assert!(b.bytes_of(&at.id) == expected);
        assert_eq!(sent, if is_base_moved { 3.0 } else { 2.0 });
        let counts = ["mapped the base", "used the early map"].map(|words| a.log().matches(words).count());
        assert_eq!(counts, [1, usize::from(!is_shared_again)]);
    }
}

#[test]
fn large_files_leave_the_page_cache_once_the_pod_has_stopped_and_nothing_else_is_touched() {
    let ([a, b], spec) = (on_xfs(""), Spec::new("data", "ext4", 64 * MI));
    let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
    let (directory, outside) = (at.staging.join("base/1"), a.path("pool/outside"));
    let table = directory.join("table");
    fs::create_dir_all(&directory).unwrap();
    for file in [&table, &outside] {
        fs::write(file, vec![1; 8 << 20]).unwrap();
        File::open(file).unwrap().sync_all().unwrap();
    }
    symlink(&outside, directory.join("link")).unwrap();
    run("mkfifo", &[text(&directory.join("pipe"))]);
    run("truncate", &["--size=1T", text(&directory.join("sparse"))]);
    File::open(&directory).unwrap().set_times(FileTimes::new().set_accessed(UNIX_EPOCH)).unwrap();
    a.early_round(&at.id, &b).unwrap();
    // That a file is still cached cannot be asked, since the kernel may reclaim it at any time.
    let [opens_of_table, opens_outside] = [&table, &outside].map(|file| {
        let events = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&events, file, WatchFlags::OPEN).unwrap();
        events
    });
    let has_any = |events| rustix::io::ioctl_fionread(events).unwrap() > 0;

    refused(a.last_round(&at.id, &b), Aborted, &["try again"]);
    assert!(!has_any(&opens_of_table), "while its pod runs");
    thread::scope(|scope| {
        scope.spawn(|| eventually("it has run", || a.last_round(&at.id, &b).is_ok()));
        a.unpublish(&at).unwrap();
        eventually("both files are dropped", || a.log().contains("files=2"));
        // As a second controller's order, or a retry.
        refused(a.last_round(&at.id, &b), Aborted, &["try again"]);
        let drops = a.log().matches("dropped the page cache").count();
        let opened = [&opens_of_table, &opens_outside].map(has_any);
        let read = a.sandbox.read_during("pool", || drop(fs::read(&table).unwrap()));
        let accessed = directory.metadata().unwrap().accessed().unwrap();
        a.unstage(&at).unwrap();
        assert_eq!((drops, opened, read >= 8 * MI, accessed), (1, [true, false], true, UNIX_EPOCH));
    });
    let expected = a.bytes_of(&at.id);
    assert_eq!(a.sent_during(|| a.hand_over(&at.id, 1, &b).unwrap()), 0.0);
    assert!(b.bytes_of(&at.id) == expected);
}

#[test]
fn if_no_move_follows_the_standby_stays_current() {
    let ([a, b], spec) = (on_xfs(""), with_standby("block", 16 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    write(&a, &spec, &id, 0, 8 * MI, 1);
    a.round(&id, &b).unwrap();
    a.last_round(&id, &b).unwrap();
    let read = a.sandbox.read_during("pool", || a.round(&id, &b).unwrap());
    assert!(read < MI, "it has compared a volume that has not changed");

    a.modify(&id, &[("standbyEvery", "20s")]).unwrap();
    a.round(&id, &b).unwrap();
    assert_eq!(b.standby(&id).unwrap().unwrap().parameters["standbyEvery"], "20s");
    a.last_round(&id, &b).unwrap();
    let device = run("losetup", &["--find", "--show", text(&a.file(&id, "data.img"))]);
    write_noise(device.as_ref(), 0, MI, 3);
    let sent = a.sent_during(|| a.round(&id, &b).unwrap());
    run("losetup", &["--detach", &device]);
    assert_eq!(sent, 1.0, "with a writer that Berth does not know");

    let expected = write(&a, &spec, &id, 9 * MI, MI, 2);
    assert_eq!(a.sent_during(|| a.round(&id, &b).unwrap()), 1.0);
    assert!(b.bytes_of(&standby_id(&id)) == expected);
}

#[test]
fn the_passes_of_an_earlier_round_end_with_the_pod_only_if_it_waits() {
    let ([mut a, b], spec) = (on_xfs(""), Spec::new("data", "block", 64 * MI).with("provisioning", "thin"));
    let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
    let file = format!("--filename={}", text(&at.target));
    run("fio", &["--name=gaps", "--rw=write:4k", "--bs=4k", "--direct=1", "--io_size=16M", &file]);
    a.slow_down();
    for is_asked_for in [false, true] {
        let at = a.use_volume(&spec, &at.id);
        fs::write(a.path("STALL"), "").unwrap();
        thread::scope(|scope| {
            let cutting = scope.spawn(|| a.cut_round(&at.id, &b));
            eventually("its passes have begun", || a.scratch_files().next().is_some());
            a.unmount(&at);
            is_asked_for.then(|| a.last_round(&at.id, &b).unwrap());
            ["STALL", "SLOW"].iter().for_each(|name| drop(fs::remove_file(a.path(name))));
            match cutting.join().unwrap() {
                cut if is_asked_for => refused(cut, Unavailable, &["interrupted"]),
                cut => b.follow(cut.unwrap()).unwrap(),
            }
        });
    }
    assert_eq!(a.on_disk_count(), 2);
}

#[test]
fn its_refusal_is_left_for_the_move() {
    let ([a, b], spec) = (
        Agent::pair(|sandbox, index| {
            sandbox.disk("pool", "xfs", 512 * MI);
            format!("default=dir:pool,size={}Mi", [64, 18][index])
        }),
        with_standby("block", 16 * MI),
    );
    let id = a.create_unpinned(&spec).unwrap();
    a.round(&id, &b).unwrap();
    let expected = write(&a, &spec, &id, 0, 12 * MI, 1);
    let failures = || b.metric(&["berth_transfer_failures_total", "received"]);
    (0..2).for_each(|_| refused(a.last_round(&id, &b), ResourceExhausted, &["room"]));
    a.hand_over(&id, 1, &b).unwrap();
    assert!(b.bytes_of(&id) == expected && failures() == 1.0);
}

#[test]
fn an_earlier_base_is_freed_by_the_next_round_and_not_while_the_pod_may_be_stopping() {
    let ([a, b], spec) = (on_xfs(""), Spec::new("data", "block", 16 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    let snapshots = || a.inventory().unwrap()[1].len();
    for (seed, count) in [(1_u8, 1), (2, 2), (3, 2)] {
        write(&a, &spec, &id, i64::from(seed) * MI, MI, seed.into());
        assert_eq!((a.sent_during(|| a.early_round(&id, &b).unwrap()), snapshots()), (1.0, count));
    }
    let expected = write(&a, &spec, &id, 0, MI, 4);
    assert_eq!(a.sent_during(|| a.hand_over(&id, 1, &b).unwrap()), 1.0);
    assert!(b.bytes_of(&id) == expected);
    eventually("both are freed", || snapshots() == 0);
}
