//! What a volume has left on a node can be the base of its return, unless that node was lost.

use tonic::Code::*;

use super::*;

#[test]
fn a_volume_returns_to_a_full_node_as_the_difference_from_its_old_copy() {
    let ([a, b], spec) = (on_xfs(",size=20Mi"), Spec::new("data", "block", 16 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    write(&a, &spec, &id, 0, 12 * MI, 1);
    assert_eq!(a.sent_during(|| a.hand_over(&id, 1, &b).unwrap()), 12.0);
    write(&b, &spec, &id, 13 * MI, MI, 2);
    b.expand(&id, 18 * MI).unwrap();
    let at = b.use_volume(&spec, &id);
    run("blkdiscard", &["-fz", "-o", "1M", "-l", "2M", text(&at.target)]);
    b.unmount(&at);
    b.modify(&id, &[("provisioning", "thin")]).unwrap();

    let expected = b.bytes_of(&id);
    assert_eq!(b.sent_during(|| b.hand_over(&id, 2, &a).unwrap()), 1.0);
    assert!(a.bytes_of(&id) == expected);
    assert_eq!((a.on_disk_count(), a.parameters(&id)["provisioning"].as_str()), (1, Some("thin")));
    assert_eq!(a.json(&["pool", "list"])[0]["provisionedBytes"], 18 * MI);
}

#[test]
fn the_copy_of_a_lost_node_is_no_base_and_no_standby() {
    let ([mut a, b], spec) = (on_xfs(",size=64Mi"), with_standby("block", 16 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    let older = write(&a, &spec, &id, 0, 8 * MI, 1);
    a.round(&id, &b).unwrap();
    let newest = write(&a, &spec, &id, 0, MI, 2);
    b.promote(&id, 1).unwrap();
    refused(b.follow(a.cut_round(&id, &b).unwrap()), FailedPrecondition, &["a copy of it is still here"]);
    assert!(b.bytes_of(&id) == older);

    refused(a.follow(b.cut_round(&id, &a).unwrap()), FailedPrecondition, &["a copy of it is still here"]);
    a.retire(&id, &b).unwrap();
    assert_eq!(b.sent_during(|| b.round(&id, &a).unwrap()), 8.0);
    a.crash_and_restart();
    let [_, _, trash] = a.inventory().unwrap();
    assert!(trash.len() == 1 && a.bytes_of(&trash[0].id) == newest);
}

#[test]
fn a_standby_that_a_failover_has_left_behind_goes_to_the_trash_whole() {
    let ([mut a, b], spec) = (on_xfs(""), with_standby("block", 4 * MI));
    let id = a.create_unpinned(&spec).unwrap();
    let lost = write(&a, &spec, &id, 0, MI, 1);
    a.round(&id, &b).unwrap();
    a.kill();
    edit_record(&a.file(&id, "record.json"), |record| {
        (record["createdUnixNanos"], record["custody"]["generation"]) = (1.into(), 3.into());
    });
    a.start();
    let younger = write(&a, &spec, &id, 0, MI, 2);
    a.round(&id, &b).unwrap();
    assert!(b.bytes_of(&standby_id(&id)) == younger);

    let rescued = b.json(&["volume", "undelete", "data", "--as", "rescued"]);
    assert!(b.bytes_of(rescued["id"].as_str().unwrap()) == lost);
}

#[test]
fn only_the_copy_for_a_move_is_given_up_when_nobody_asks() {
    let [mut a, mut b] = on_xfs("");
    for agent in [&mut a, &mut b] {
        agent.restart_with(&["--abandon-after", "1s"]);
    }
    let specs = [with_standby("block", MI), Spec::new("moving", "block", MI)];
    let [kept, moving] = specs.map(|spec| a.create_unpinned(&spec).unwrap());
    [&kept, &moving].iter().for_each(|id| a.round(id, &b).unwrap());
    eventually("both nodes have given it up", || {
        b.standby(&moving).unwrap().is_none() && a.inventory().unwrap()[1].len() == 1
    });
    assert!(b.standby(&kept).unwrap().is_some() && a.inventory().unwrap()[1][0].source == kept);

    assert_eq!(b.json(&["volume", "list", "--standbys"])[0]["standby"]["node"], "b");
    b.json(&["volume", "purge", &standby_id(&kept)]);
    assert_eq!((b.inventory().unwrap()[2].len(), b.on_disk_count()), (1, 1));
}

/// Which is when one most wants to move a volume away.
#[test]
fn volumes_leave_a_pool_that_is_full_to_the_brim() {
    for filesystem in ["xfs", "ext4", "btrfs"] {
        let [mut a, b] = Agent::pair_on(filesystem, 512 * MI, "");
        let volumes = ["data", "log"].map(|name| {
            let spec = Spec::new(name, "block", 8 * MI);
            let id = a.create_unpinned(&spec).unwrap();
            (write(&a, &spec, &id, 0, 8 * MI, 1), id)
        });
        fill_to_the_brim(&a.path("pool/ballast"));
        for (expected, id) in &volumes {
            a.hand_over(id, 1, &b).unwrap_or_else(|status| panic!("{filesystem}: {status}"));
            assert!(b.bytes_of(id) == *expected);
        }
        let knows_the_owner =
            |a: &Agent| volumes.iter().for_each(|(_, id)| refused(a.delete(id), Unavailable, &["moved"]));
        a.crash_and_restart();
        knows_the_owner(&a);
        let [.., trash] = a.inventory().unwrap();
        trash.iter().for_each(|old| a.purge(&old.id).unwrap());
        a.crash_and_restart();
        knows_the_owner(&a);
        assert_eq!((trash.len(), a.on_disk_count()), (2, 0));
    }
}
