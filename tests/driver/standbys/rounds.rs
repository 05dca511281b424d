//! Each round leaves the standby equal to its volume, and no other point in between.

use tonic::Code::*;

use super::*;

/// Random writes, discards and growth, each followed by a round, and then a move.
fn follows_random_changes([a, b]: &[Agent; 2], spec: &Spec, rounds: u64) {
    let (id, mut dice) = (a.create_unpinned(spec).unwrap(), Dice(seed()));
    let (at, mut size) = (a.use_volume(spec, &id), 8 * MI);
    write_noise(&at.target, MI, 4 * MI, 0);
    let mut change = |round: u64| {
        if round == 1 {
            size = a.expand(&id, 12 * MI).unwrap();
        }
        for _ in 0..8 {
            let length = 4096 * dice.pick([1, 2, 17, 300]);
            let offset = 4096 * dice.roll((size - length).unsigned_abs() / 4096 + 1).cast_signed();
            match dice.roll(4) {
                0 => drop(run(
                    "blkdiscard",
                    &["-fz", "-o", &offset.to_string(), "-l", &length.to_string(), text(&at.target)],
                )),
                _ => write_noise(&at.target, offset, length, dice.roll(1 << 60)),
            }
        }
        // Only a thin volume takes it.
        let hole = [dice.roll(7) << 20, 1 << 20].map(|number| number.to_string());
        let _ = std::process::Command::new("blkdiscard")
            .args(["-f", "-o", &hole[0], "-l", &hole[1]])
            .arg(&at.target)
            .output();
        run("blockdev", &["--flushbufs", text(&at.target)]);
        fs::read(&at.target).unwrap()
    };
    for round in 0..rounds * if is_soak() { 10 } else { 1 } {
        let expected = change(round);
        a.round(&id, b).unwrap();
        assert!(b.bytes_of(&standby_id(&id)) == expected, "round {round} differs");
    }
    let expected = change(rounds);
    a.unmount(&at);
    a.hand_over(&id, 1, b).unwrap();
    assert!(b.bytes_of(&id) == expected, "the last round differs");
    eventually("no snapshot or journal is left", || [a, b].map(|it| it.on_disk_count()) == [1, 1]);
}

#[test]
fn where_blocks_are_shared_and_where_they_are_copied() {
    for (filesystem, options, provisioning) in [
        ("xfs", "", "thin"),
        ("xfs", "", "thick"),
        ("xfs", ",shareBlocks=false", "thick"),
        ("btrfs", "", "thick"),
        ("btrfs", "", "thin"),
    ] {
        let spec = with_standby("block", 8 * MI).with("provisioning", provisioning);
        follows_random_changes(&Agent::pair_on(filesystem, 512 * MI, options), &spec, 4);
    }
}

fn in_any_pool(provisioning: &str) {
    let agents = Agent::pair(|sandbox, _| sandbox.pool_flag(",size=256Mi"));
    // With no view, only a move can be prepared.
    let every = if agents[0].linear_mapping { "10s" } else { "0" };
    let spec = Spec::new("data", "block", 8 * MI).with("standbyEvery", every).with("provisioning", provisioning);
    follows_random_changes(&agents, &spec, if is_emulated() { 2 } else { 4 });
}

#[test]
fn of_a_thick_volume_in_any_pool() {
    in_any_pool("thick");
}

#[test]
fn of_a_thin_volume_in_any_pool() {
    in_any_pool("thin");
}

#[test]
fn only_changes_are_sent_even_once_the_base_is_gone() {
    let ([a, b], spec) = (on_xfs(""), with_standby("block", 32 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    let round = || a.sent_during(|| a.round(&id, &b).unwrap());
    write(&a, &spec, &id, 0, 24 * MI, 1);
    // After these, nothing counts as hot.
    assert_eq!([(); 5].map(|()| round()), [24.0, 0.0, 0.0, 0.0, 0.0]);
    write(&a, &spec, &id, 4096, MI / 4, 2);
    let read = a.sandbox.read_during("pool", || assert_eq!(round(), 0.25));
    assert!((MI / 4..2 * MI).contains(&read), "it has read {read} bytes");

    let [_, snapshots, _] = a.inventory().unwrap();
    let [base] = &snapshots[..] else { panic!("{snapshots:?}") };
    a.delete_snapshot(&base.id).unwrap();
    let expected = write(&a, &spec, &id, 30 * MI, MI, 3);
    assert_eq!(round(), 1.0);
    assert!(b.bytes_of(&standby_id(&id)) == expected);
}

#[test]
fn a_filesystem_that_is_written_to_is_promoted_as_of_one_moment() {
    for (kind, size) in [("ext4", 32 * MI), ("xfs", 300 * MI), ("btrfs", 256 * MI)] {
        let ([mut a, b], spec) = (Agent::pair_on("xfs", 2 * GI, ""), with_standby(kind, size));
        let id = a.create_unpinned(&spec).unwrap();
        let at = a.use_volume(&spec, &id);
        while_counting(&at.target, || (0..3).for_each(|_| a.round(&id, &b).unwrap()));
        a.unmount(&at);
        a.kill();
        b.promote(&id, 1).unwrap();
        assert_untorn(&b.use_volume(&spec, &id).target);
    }
}

#[test]
fn an_order_that_comes_late_takes_the_standby_nowhere() {
    let ([a, b], spec) = (on_xfs(""), with_standby("block", 4 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    write(&a, &spec, &id, 0, MI, 1);
    let late = a.cut_round(&id, &b).unwrap();
    let expected = write(&a, &spec, &id, 0, MI, 2);
    a.round(&id, &b).unwrap();
    refused(b.follow(late), Aborted, &[]);
    assert!(b.bytes_of(&standby_id(&id)) == expected);
    refused(b.promote(&id, 0), Aborted, &["changing hands"]);
}

#[test]
fn with_no_room_for_a_journal_the_standby_stays_whole_and_a_move_still_ends() {
    let (spec, sizes) = (with_standby("block", 32 * MI), ["256Mi", "36Mi"]);
    let [a, b] =
        Agent::pair(|it, index| (it.disk("pool", "xfs", GI), format!("default=dir:pool,size={}", sizes[index])).1);
    let id = a.create_unpinned(&spec).unwrap();
    let first = write(&a, &spec, &id, 0, 8 * MI, 1);
    a.round(&id, &b).unwrap();
    write(&a, &spec, &id, 0, 2 * MI, 2);
    a.round(&id, &b).unwrap();
    let second = b.bytes_of(&standby_id(&id));
    assert!(second != first, "a small journal fits");

    let third = write(&a, &spec, &id, 0, 16 * MI, 3);
    refused(a.round(&id, &b), ResourceExhausted, &["no room", "journal"]);
    assert!(b.bytes_of(&standby_id(&id)) == second && b.standby(&id).unwrap().unwrap().copying.is_none());
    a.hand_over(&id, 1, &b).unwrap();
    assert!(b.bytes_of(&id) == third);
}

#[test]
fn a_standby_that_hangs_holds_up_no_call_and_no_write() {
    let ([a, mut b], spec) = (on_xfs(""), with_standby("block", 64 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    write(&a, &spec, &id, 0, 64 * MI, 1);
    b.slow_down();
    fs::write(b.path("STALL"), "").unwrap();
    refused(b.follow(a.cut_round(&id, &b).unwrap()), Aborted, &[]);
    assert_eq!(a.metric(&["berth_transfers_running", "sent"]), 1.0);

    write(&a, &spec, &id, 0, MI, 2);
    a.expand(&id, 80 * MI).unwrap();
    a.modify(&id, &[("standbyEvery", "1h")]).unwrap();
    a.delete(&id).unwrap();
    eventually("its snapshot has gone too", || a.on_disk_count() == 0);
    fs::remove_file(b.path("STALL")).unwrap();
}

#[test]
fn a_standby_that_cannot_work_is_infeasible_and_changes_nothing() {
    let [mut a, _b] = Agent::pair_on("ext4", 512 * MI, "");
    a.restart_with(&["--longest-freeze", "200ms"]);
    refused(a.create(&with_standby("ext4", 16 * MI)), InvalidArgument, &["standbyEvery", "pinned", "failover="]);
    refused(a.create_unpinned(&with_standby("block", MI)), InvalidArgument, &["neither reflinks", "block volume"]);
    refused(
        a.create_unpinned(&with_standby("ext4", 32 * MI)),
        InvalidArgument,
        &["--longest-freeze=200ms", "up to 20Mi"],
    );
    assert_eq!(a.on_disk_count(), 0);

    let pinned = a.create(&Spec::new("pinned", "ext4", 16 * MI)).unwrap().volume_id;
    let (small, before) = (a.create_unpinned(&Spec::new("small", "ext4", 16 * MI)).unwrap(), a.parameters(&pinned));
    refused(a.modify(&pinned, &[("keepDeletedFor", "1h"), ("standbyEvery", "1m")]), InvalidArgument, &["pinned"]);
    refused(a.modify(&small, &[("standbyEvery", "9s")]), InvalidArgument, &["0, or a duration from 10s"]);
    refused(a.modify(&small, &[("standbyEvery", "often")]), InvalidArgument, &["standbyEvery"]);
    assert_eq!(a.parameters(&pinned), before);
    a.modify(&pinned, &[("standbyEvery", "0")]).unwrap();
    a.modify(&small, &[("standbyEvery", " 90s ")]).unwrap();
    assert_eq!(a.parameters(&small)["standbyEvery"], "90s");
    // What it has stays feasible, so that a class can always be set again.
    a.expand(&small, 64 * MI).unwrap();
    a.modify(&small, &[("standbyEvery", "90s")]).unwrap();
    a.modify(&small, &[("standbyEvery", "0")]).unwrap();
    assert!(a.parameters(&small).get("standbyEvery").is_none());
}

#[test]
fn rounds_that_hang_keep_no_move_waiting() {
    let [a, mut b] = on_xfs("");
    let ids = [0, 1, 2, 3, 4].map(|name| {
        let spec = Spec::new(&name.to_string(), "block", 32 * MI);
        let id = a.create_unpinned(&spec).unwrap();
        // The last one stays empty, so that its move has no write to stall in.
        (name < 4).then(|| write(&a, &spec, &id, 0, 32 * MI, 1));
        id
    });
    b.slow_down();
    fs::write(b.path("STALL"), "").unwrap();
    race(4, |index| refused(b.follow(a.cut_round(&ids[index], &b).unwrap()), Aborted, &[]));
    std::thread::scope(|scope| {
        let moving = scope.spawn(|| a.hand_over(&ids[4], 1, &b).unwrap());
        let has_moved = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("it has moved", || moving.is_finished())
        }));
        ["STALL", "SLOW"].iter().for_each(|name| fs::remove_file(b.path(name)).unwrap());
        has_moved.unwrap();
    });
}
