//! A snapshot with `provisioning: thin` books its data, and its source stays reserved.

use tonic::Code::*;

use crate::support::*;

const THIN: [(&str, &str); 1] = [("provisioning", "thin")];

fn booked(berth: &Server, name: &str) -> i64 {
    berth.json(&["snapshot", "get", name])["bookedBytes"].as_i64().unwrap()
}

/// The pool holds 800 MiB.
fn several_fit_where_one_did(mut berth: Server) {
    let source = berth.provide(&Spec::new("source", "ext4", 300 * MI));
    write_much(&source.target, 8, 1).unwrap();
    let thick = berth.snapshot("thick", &source.id).unwrap().snapshot_id;
    assert_eq!(booked(&berth, "thick"), 300 * MI);
    refused(berth.snapshot("second", &source.id), FailedPrecondition, &["no room"]);
    refused(berth.snapshot_with("thick", &source.id, &THIN), AlreadyExists, &["without provisioning=thin"]);
    berth.delete_snapshot(&thick).unwrap();

    let names = ["one", "two", "three"];
    let ids = names.map(|name| berth.snapshot_with(name, &source.id, &THIN).unwrap().snapshot_id);
    refused(berth.snapshot("one", &source.id), AlreadyExists, &["with provisioning=thin"]);
    let sizes = names.map(|name| booked(&berth, name));
    assert!(sizes.iter().all(|size| (8 * MI..64 * MI).contains(size)), "{sizes:?}");
    berth.crash_and_restart();
    assert_eq!(berth.snapshot_with("one", &source.id, &THIN).unwrap().size_bytes, 300 * MI);
    assert_eq!(names.map(|name| booked(&berth, name)), sizes);

    let restored = berth.provide(&Spec::new("restored", "ext4", 0).from(&ids[0]));
    assert_much(&restored.target, 8, 1);
    assert_eq!(berth.parameters(&restored.id)["provisioning"], "thick");
    berth.unmount(&restored);
    berth.delete(&restored.id).unwrap();
    ids.iter().for_each(|id| berth.delete_snapshot(id).unwrap());
    berth.unmount(&source);
    berth.delete(&source.id).unwrap();
    berth.assert_nothing_is_left(800 * MI);
}

#[test]
fn several_fit_where_one_did_in_any_pool() {
    several_fit_where_one_did(Server::with_pool(",size=800Mi"));
}

#[test]
fn so_they_do_with_reflinks() {
    for (filesystem, options) in
        [("xfs", ",size=800Mi"), ("btrfs", ",size=800Mi"), ("xfs", ",size=800Mi,shareBlocks=false")]
    {
        several_fit_where_one_did(Server::on_disk(filesystem, 2 * GI, options));
    }
}

#[test]
fn the_source_can_overwrite_everything_in_a_pool_that_has_been_filled() {
    for filesystem in ["xfs", "btrfs", "ext4"] {
        let berth = Server::on_disk(filesystem, 600 * MI, "");
        let source = berth.provide(&Spec::new("source", "block", 128 * MI));
        write_much(&source.target, 64, 1).unwrap();
        let snapshot = berth.snapshot_with("moment", &source.id, &THIN).unwrap().snapshot_id;
        assert!((64 * MI..66 * MI).contains(&booked(&berth, "moment")), "{filesystem}");
        let rest = berth.create(&Spec::new("rest", "block", berth.capacity(&[]))).unwrap().volume_id;
        write_much(&source.target, 128, 2).unwrap();
        berth.unmount(&source);
        [&rest, &source.id].iter().for_each(|id| berth.delete(id).unwrap());
        eventually("the filesystem has freed them", || berth.capacity(&[]) >= 256 * MI);
        assert_much(&berth.provide(&Spec::new("restored", "block", 0).from(&snapshot)).target, 64, 1);
    }
}

#[test]
fn so_it_can_where_the_pool_was_filled_first() {
    for filesystem in ["xfs", "btrfs", "ext4"] {
        let berth = Server::on_disk(filesystem, 600 * MI, "");
        let source = berth.provide(&Spec::new("source", "block", 200 * MI));
        write_much(&source.target, 8, 1).unwrap();
        berth.create(&Spec::new("rest", "block", berth.capacity(&[]) - 40 * MI)).unwrap();
        berth.snapshot_with("moment", &source.id, &THIN).unwrap();
        write_much(&source.target, 200, 2).unwrap();
        assert_much(&source.target, 200, 2);
    }
}

#[test]
fn one_that_outgrows_the_pool_during_its_copy_is_refused_and_leaves_nothing() {
    let mut berth = Server::on_disk("ext4", GI, ",size=200Mi");
    berth.slow_down();
    let source = berth.provide(&Spec::new("source", "ext4", 128 * MI));
    write_much(&source.target, 24, 1).unwrap();
    let room = berth.capacity(&[]);
    std::thread::scope(|scope| {
        let taking = scope.spawn(|| berth.snapshot_with("moment", &source.id, &THIN));
        eventually("it is booked", || berth.capacity(&[]) < room);
        write_much(&source.target, 100, 2).unwrap();
        berth.hurry();
        refused(taking.join().unwrap(), FailedPrecondition, &["no room"]);
    });
    assert_eq!((berth.on_disk_count(), berth.capacity(&[])), (1, room));
}

#[test]
fn the_client_takes_the_parameter_for_a_group_too_and_bad_ones_are_named() {
    let berth = Server::on_disk("xfs", GI, "");
    let [a, _] = ["a", "b"].map(|name| berth.create(&Spec::new(name, "ext4", 64 * MI)).unwrap().volume_id);
    berth.json(&["snapshot", "create", "both", "--volume", "a", "--volume", "b", "-p", "provisioning= Thin"]);
    assert!(booked(&berth, "both/a") < 32 * MI && booked(&berth, "both/b") < 32 * MI);
    refused(berth.snapshot_with("bad", &a, &[("provisioning", "lean")]), InvalidArgument, &["lean", "thick", "thin"]);
    refused(berth.snapshot_with("bad", &a, &[("provisoning", "thin")]), InvalidArgument, &["provisioning"]);
    berth.snapshot_with("plain", &a, &[("provisioning", "thick")]).unwrap();
    assert_eq!(booked(&berth, "plain"), 64 * MI);
}
