//! A node that claims a volume which its owner has never given up.

use serde_json::json;
use tonic::Code::*;

use super::{Lab, failover::outlast_the_grace_period};
use crate::{block, support::*};

fn owner(lab: &Lab) -> serde_json::Value {
    lab.api.get(&format!("{PVS}/data"))["metadata"]["annotations"]["berth.csi.local/owner"].take()
}

fn give(lab: &Lab, node: &str, generation: &str) {
    let annotations = json!({"berth.csi.local/owner": node, "berth.csi.local/generation": generation});
    lab.api.patch(PVS, "data", json!({"metadata": {"annotations": annotations}}));
}

#[test]
fn a_high_generation_alone_takes_nothing() {
    for (failover, generation) in [("durability", 99), ("availability", 99), ("durability", 1)] {
        let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
        let volume = lab.provision("data", 4, failover, "a");
        lab.fill(0, &volume, 1);
        lab.clone_pool(|volumes| {
            edit_record(&volumes.join(&volume.1).join("record.json"), |record| {
                (record["custody"]["generation"], record["node"]) = (generation.into(), "b".into());
            });
        });
        lab.fill(0, &volume, 2);
        lab.nodes[0].kill();
        outlast_the_grace_period();
        lab.nodes[0].start();
        lab.controller.crash_and_restart();
        outlast_the_grace_period();

        assert_eq!((owner(&lab), lab.counts(), lab.trash(0).len()), (json!("a"), vec![1, 1], 0));
        assert!(lab.conflict().unwrap().contains(&volume.1));
        assert_data(&lab.mount(0, &volume).target, 2);
        let clone = block("clone", 0).from(&volume.1).on(&["b"], &[]);
        lab.controller.create_patiently(&clone).unwrap();
        assert_data(&lab.nodes[1].provide(&clone).target, 2);

        // The manual's way out.
        give(&lab, "a", "100");
        eventually("the other copy is in the trash", || lab.trash(1).len() == 1 && lab.conflict().is_none());
    }
}

#[test]
fn a_failover_that_etcd_has_forgotten_waits_for_a_person() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "availability", "a");
    lab.fill(0, &volume, 1);
    super::failover::lose(&mut lab, 0);
    lab.fill(1, &volume, 2);
    lab.controller.kill();
    give(&lab, "a", "1");
    lab.api.add_node("a");
    lab.nodes[0].start();
    lab.controller.start();
    outlast_the_grace_period();

    for node in 0..2 {
        refused(lab.nodes[node].stage(&lab.at(node, &volume)), Unavailable, &["conflict", "a and b"]);
    }
    assert_eq!((lab.counts(), lab.conflict().is_some()), (vec![1, 1], true));
    give(&lab, "b", "3");
    assert_data(&lab.mount(1, &volume).target, 2);
    eventually("the old copy is in the trash", || lab.trash(0).len() == 1);
}
