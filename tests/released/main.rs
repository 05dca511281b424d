//! This build beside the first release, which `make test-released` builds and names in BERTH_RELEASED.

#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;

use support::*;
use tonic::Code::*;

fn released() -> &'static str {
    std::env::var("BERTH_RELEASED").expect("run `make test-released`").leak()
}

fn launch(sandbox: &Arc<Sandbox>, program: &'static str, name: &str, args: &[&str]) -> Server {
    let mut server = Server::prepare(sandbox, name, args);
    server.program = program;
    server.start();
    server
}

/// The nodes `a` and `b`, and their controller.
fn cluster([a, b, controller]: [&'static str; 3], options: &str) -> ([Server; 2], Server) {
    let (sandbox, addresses) = (Arc::new(Sandbox::new()), [new_address(), new_address()]);
    run(BERTH, &["certs", text(&sandbox.path("tls"))]);
    sandbox.disk("pool", "xfs", GI);
    let nodes = [(a, "a", &addresses[0]), (b, "b", &addresses[1])].map(|(program, id, address)| {
        let pool = format!("default=dir:pool/{id}{options}");
        launch(
            &sandbox,
            program,
            id,
            &["node", "--node-id", id, "--pool", &pool, "--listen", address, "--tls-dir", "tls/node"],
        )
    });
    let peers = addresses.join(",");
    (
        nodes,
        launch(&sandbox, controller, "controller", &["controller", "--tls-dir", "tls/controller", "--peer", &peers]),
    )
}

#[test]
fn copies_cross_between_releases_in_both_directions_under_either_controller() {
    for controller in [BERTH, released()] {
        let (nodes, berth) = cluster([released(), BERTH, controller], ",shareBlocks=false");
        let mut source = nodes[0].provide(&Spec::new("first", "ext4", 32 * MI));
        write_much(&source.target, 8, 1).unwrap();
        for (index, node) in [(1, "b"), (0, "a")] {
            eventually("it is reported", || berth.ids().contains(&source.id));
            let snapshot = berth.snapshot(node, &source.id).unwrap().snapshot_id;
            for from in [snapshot, source.id.clone()] {
                let spec = Spec::new(&from, "ext4", 0).from(&from).on(&[node], &[]);
                berth.create_patiently(&spec).unwrap();
                source = nodes[index].provide(&spec);
                assert_much(&source.target, 8, 1);
            }
        }
    }
}

#[test]
fn a_released_agent_is_too_old_for_the_new_calls() {
    let (_nodes, berth) = cluster([released(), released(), BERTH], "");
    let id = berth.create(&Spec::new("data", "block", MI)).unwrap().volume_id;
    refused(berth.group("moment", &[&id]), Unavailable, &["too old"]);
    refused(berth.ranges(None, &berth.snapshot("moment", &id).unwrap().snapshot_id), Unavailable, &["too old"]);
}

#[test]
fn a_released_agent_is_not_evacuated() {
    let (_nodes, mut berth) = cluster([released(), BERTH, BERTH], "");
    let api = ApiServer::start(&berth.path(""));
    ["a", "b"].iter().for_each(|node| api.add_node(node));
    berth.restart_with(&["--kubernetes", "default"]);
    api.bind("data", &berth.create_patiently(&Spec::new("data", "block", MI).on(&["a"], &[])).unwrap());
    eventually("it is refused", || {
        String::from_utf8_lossy(&berth.berth(&["evacuate", "a"]).stderr).contains("too old for that; upgrade it")
    });
    assert!(api.get(&format!("{NODES}/a"))["spec"]["unschedulable"].is_null());
    assert_eq!(api.names(CLAIMS), ["data"]);
}

#[test]
fn a_released_controller_does_not_call_an_unfinished_snapshot_ready() {
    let ([mut node, _other], berth) = cluster([BERTH, BERTH, released()], ",shareBlocks=false");
    node.slow_down();
    let source = node.provide(&Spec::new("data", "block", 64 * MI));
    write_much(&source.target, 64, 1).unwrap();
    eventually("it is reported", || berth.get(&source.id).is_ok());
    assert!(!berth.begin_snapshot("moment", &source.id).unwrap().ready_to_use);
    let readiness = || {
        let listed = call(berth.controller().list_snapshots(csi::ListSnapshotsRequest::default())).unwrap().entries;
        listed.into_iter().map(|entry| entry.snapshot.unwrap().ready_to_use).collect::<Vec<_>>()
    };
    assert_eq!(readiness(), [false]);
    node.hurry();
    eventually("it is ready", || readiness() == [true]);
}

/// What each release has made, the other serves.
#[test]
fn a_pool_goes_back_and_forth() {
    let sandbox = Arc::new(Sandbox::new());
    let mut berth =
        launch(&sandbox, released(), "node1", &["serve", "--node-id", "node1", "--pool", &sandbox.pool_flag("")]);
    let mut made: Vec<(Mounted, String)> = Vec::new();
    for (round, program) in [BERTH, released(), BERTH].into_iter().enumerate() {
        for provisioning in ["thick", "thin"] {
            let spec =
                Spec::new(&format!("{provisioning} {round}"), "ext4", 16 * MI).with("provisioning", provisioning);
            let at = berth.provide(&spec.with("keepDeletedFor", "1h"));
            write_data(&at.target, 1).unwrap();
            let snapshot = berth.snapshot(&at.id, &at.id).unwrap().snapshot_id;
            berth.unmount(&at);
            berth.delete(&at.id).unwrap();
            made.push((at, snapshot));
        }
        berth.program = program;
        berth.reboot();
        berth.inventory().unwrap()[2].iter().for_each(|kept| berth.undelete(&kept.id).unwrap());
        for (at, snapshot) in &made[round * 2..] {
            berth.mount(at);
            assert_data(&at.target, 1);
            assert_data(&berth.provide(&Spec::new(snapshot, "ext4", 0).from(snapshot)).target, 1);
        }
        assert!(berth.inventory().unwrap().iter().flatten().all(|it| it.problem.is_empty()));
    }
    let (at, base) = &made[0];
    berth.mount(at);
    write_data(&at.target, 2).unwrap();
    assert!(!berth.ranges(Some(base), &berth.snapshot("later", &at.id).unwrap().snapshot_id).unwrap().is_empty());
}

#[test]
fn the_release_serves_a_groups_members_and_leaves_an_unfinished_snapshot_alone() {
    let mut berth = Server::on_disk("xfs", GI, ",shareBlocks=false");
    let [a, b] = ["a", "b"].map(|name| berth.provide(&Spec::new(name, "ext4", 64 * MI)));
    write_much(&a.target, 40, 1).unwrap();
    let group = berth.group("both", &[&a.id, &b.id]).unwrap();
    berth.slow_down();
    let unfinished = berth.begin_snapshot("moment", &a.id).unwrap().snapshot_id;
    berth.kill();
    berth.hurry();
    berth.program = released();
    berth.start();
    let member = group.snapshots.iter().find(|it| it.source_volume_id == a.id).unwrap();
    assert_much(&berth.provide(&Spec::new("member", "ext4", 0).from(&member.snapshot_id)).target, 40, 1);
    refused(berth.create(&Spec::new("early", "ext4", 0).from(&unfinished)), Unavailable, &["newer"]);
    write_much(&a.target, 40, 2).unwrap();

    berth.program = BERTH;
    berth.crash_and_restart();
    assert_eq!(berth.snapshot("moment", &a.id).unwrap().snapshot_id, unfinished);
    assert_much(&berth.provide(&Spec::new("late", "ext4", 0).from(&unfinished)).target, 40, 1);
    berth.delete_group(&group).unwrap();
}
