//! Giving up a node that is gone for good.

use std::{sync::Arc, thread, time::Duration};

use super::Lab;
use crate::support::*;

#[test]
fn one_command_gives_a_dead_node_up_at_every_controller() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let args: Vec<_> = lab.controller.args.iter().map(String::as_str).collect();
    let second = Server::launch(&lab.controller.sandbox, "second", &args);
    let (_, id) = lab.provision("retained", 1, "pinned", "a");
    lab.provision("unwanted", 1, "pinned", "a");
    eventually("both know the volumes", || second.ids().len() == 2);
    let complaint = |lab: &Lab, args: &[&str]| String::from_utf8(lab.controller.berth(args).stderr).unwrap();
    assert_holds(complaint(&lab, &["forget", "a"]), &["its agent answers"]);
    lab.nodes[0].kill();
    lab.await_node("a", false);
    assert_holds(complaint(&lab, &["forget", "a"]), &["delete its Node first"]);
    assert_holds(complaint(&lab, &["pool", "forget", "default", "--node", "a"]), &["berth forget a"]);

    lab.api.delete(NODES, "a");
    eventually("its volume can be deleted by name", || {
        lab.controller.berth(&["volume", "delete", "unwanted"]).status.success()
    });
    assert!(!second.berth(&["doctor"]).status.success());
    // The controller can read its own order before it hears that it was written.
    let late = Fault::Edit(Arc::new(|_| tokio::task::block_in_place(|| thread::sleep(Duration::from_secs(4)))));
    lab.api.inject(move |request| (request.starts_with("POST") && request.contains("leases")).then(|| late.clone()));
    assert_eq!(lab.controller.json(&["forget", "a"])[0]["id"], id);
    for controller in [&lab.controller, &second] {
        eventually("the doctor is content", || controller.berth(&["doctor"]).status.success());
        assert!(controller.ids().is_empty());
    }

    lab.nodes[0].start();
    eventually("its disks have kept their data", || second.ids().len() == 2);
}
