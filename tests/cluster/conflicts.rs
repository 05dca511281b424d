//! Two nodes that report one volume, as after a disk image was cloned.

use tonic::Code::*;

use crate::{Cluster, block, support::*};

impl Cluster {
    /// Starts `b` on a copy of the pool of `a`, after `edit` has had the copy's directory of volumes.
    pub fn clone_pool(&mut self, edit: impl FnOnce(&std::path::Path)) {
        self.nodes[1].kill();
        self.await_node("b", false);
        let [from, to, state] = ["pool0", "pool1", "node1.state"].map(|name| self.controller.path(name));
        run("rm", &["-r", text(&to), text(&state)]);
        run("cp", &["-a", text(&from), text(&to)]);
        edit(&to.join("volumes"));
        self.nodes[1].start();
        self.await_node("b", true);
    }

    /// What the doctor says against volumes that several nodes have.
    pub fn conflict(&self) -> Option<String> {
        let checks: serde_json::Value =
            serde_json::from_slice(&self.controller.berth(&["doctor", "-o", "json"]).stdout).unwrap();
        let check = checks.as_array().unwrap().iter().find(|check| check["subject"] == "volume conflicts").unwrap();
        (check["level"] == "failure").then(|| check["finding"].to_string())
    }
}

#[test]
fn a_cloned_pool_takes_no_volume_from_its_node() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    let (spec, metrics) = (block("data", 4), new_address());
    let at = cluster.nodes[0].provide(&spec);
    write_data(&at.target, 1).unwrap();
    cluster.clone_pool(|_| {});
    write_data(&at.target, 2).unwrap();

    for round in 0..3 {
        let (berth, name) = (&cluster.controller, format!("round {round}"));
        refused(berth.delete(&at.id), FailedPrecondition, &["mounted"]);
        let snapshot = berth.snapshot(&name, &at.id).unwrap().snapshot_id;
        for (source, node) in [(&snapshot, 0), (&at.id, 1)] {
            let copy = block(&format!("{name} {node}"), 0).from(source).on(&[["a", "b"][node]], &[]);
            berth.create_patiently(&copy).unwrap();
            assert_data(&cluster.nodes[node].provide(&copy).target, 2);
        }
        let finding = cluster.conflict().unwrap();
        assert!(finding.contains(&at.id) && finding.contains("a and b"), "{finding}");
        assert!(berth.get(&at.id).unwrap().1.message.contains("conflict"));
        // Whoever is heard first.
        match round {
            0 => cluster.controller.restart_with(&["--metrics-listen", &metrics]),
            _ => cluster.nodes[1].crash_and_restart(),
        }
        ["a", "b"].iter().for_each(|node| cluster.await_node(node, true));
    }
    assert!(http_get(&metrics, "/metrics").unwrap().contains("\nberth_volume_conflicts 1\n"));

    // The copy is known not to be the volume, even while the volume is out of reach.
    cluster.nodes[0].kill();
    cluster.await_node("a", false);
    cluster.nodes[1].modify(&at.id, &[("keepDeletedFor", "1s")]).unwrap();
    refused(cluster.controller.delete(&at.id), Unavailable, &["node a"]);
    cluster.nodes[0].start();
    cluster.nodes[1].delete(&at.id).unwrap();
    eventually("the conflict has ended", || cluster.conflict().is_none());
}

#[test]
fn a_disk_that_was_moved_is_served_by_its_new_node() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    let id = cluster.controller.create(&block("data", 4).on(&["a"], &[])).unwrap().volume_id;
    cluster.nodes[0].kill();
    cluster.await_node("a", false);
    cluster.clone_pool(|_| {});
    assert_eq!((cluster.controller.expand(&id, 8 * MI).unwrap(), cluster.conflict()), (8 * MI, None));
}

#[test]
fn of_two_copies_away_from_home_neither_is_used() {
    let mut cluster = Cluster::start(&["64Mi", "64Mi"]);
    let id = cluster.controller.create(&block("data", 4).on(&["a"], &[])).unwrap().volume_id;
    cluster.nodes[0].args[2] = "renamed".into();
    cluster.nodes[0].crash_and_restart();
    cluster.await_node("renamed", true);
    cluster.clone_pool(|_| {});
    refused(cluster.controller.delete(&id), Unavailable, &["b and renamed"]);
    assert_eq!(cluster.counts(), [1, 1]);
}
