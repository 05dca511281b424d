//! Group snapshots and changed ranges, through the controller.

use tonic::Code::*;

use crate::{Cluster, block, support::*};

#[test]
fn a_group_is_taken_on_one_node_and_never_across_two() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    let create = |name, node| cluster.controller.create(&block(name, 1).on(&[node], &[])).unwrap().volume_id;
    let [data, log, far] = [("data", "a"), ("log", "a"), ("far", "b")].map(|(name, node)| create(name, node));
    refused(cluster.controller.group("moment", &[&data, &far]), FailedPrecondition, &["several nodes (a, b)"]);
    let group = cluster.controller.group("moment", &[&data, &log]).unwrap();
    refused(cluster.controller.group("moment", &[&far]), AlreadyExists, &[]);
    cluster.controller.crash_and_restart();
    assert_eq!(cluster.controller.get_group(&group).unwrap(), group);
    let listed =
        call(cluster.controller.controller().list_snapshots(csi::ListSnapshotsRequest::default())).unwrap().entries;
    assert!(listed.len() == 2 && listed.iter().all(|entry| group.snapshots.contains(entry.snapshot.as_ref().unwrap())));
    assert_eq!(cluster.controller.json(&["snapshot", "get", "moment"])["id"], group.group_snapshot_id);

    cluster.nodes[0].kill();
    refused(cluster.controller.delete_group(&group), Unavailable, &[]);
    cluster.nodes[0].start();
    eventually("it is deleted", || cluster.controller.delete_group(&group).is_ok());
    refused(cluster.controller.get_group(&group), NotFound, &[]);
}

#[test]
fn changed_ranges_come_from_the_snapshots_node() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    let (berth, source) = (&cluster.controller, cluster.nodes[0].provide(&block("source", 8)));
    let base = berth.snapshot("base", &source.id).unwrap().snapshot_id;
    write_much(&source.target, 2, 1).unwrap();
    let target = berth.snapshot("target", &source.id).unwrap().snapshot_id;
    for base in [None, Some(base.as_str())] {
        assert_eq!(berth.ranges(base, &target).unwrap(), [std::ops::Range { start: 0, end: 2 << 20 }]);
    }
    refused(berth.metadata(None, &target, GI, 0), OutOfRange, &[]);
    let far = berth.snapshot("far", &berth.create(&block("far", 1).on(&["b"], &[])).unwrap().volume_id).unwrap();
    refused(berth.ranges(Some(&far.snapshot_id), &target), InvalidArgument, &["different volumes"]);
    cluster.nodes[0].kill();
    refused(cluster.controller.ranges(Some(&base), &target), Unavailable, &[]);
}
