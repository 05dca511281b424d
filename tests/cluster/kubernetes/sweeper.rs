//! The sweeper reclaims true leaks, and nothing else whatever the API server does.

use std::{fs, sync::Arc};

use serde_json::{Value, json};
use tonic::Code::*;

use super::Lab;
use crate::{
    Cluster, block,
    security::dial,
    support::{own::sweeper_client::SweeperClient, *},
};

const SNAPSHOT_API: &str = "/apis/snapshot.storage.k8s.io/v1";

struct Swept {
    lab: Lab,
    metrics: String,
}

impl Swept {
    fn start(flags: &[&str]) -> Self {
        Self::start_on(Cluster::start(&["16Gi"]), flags)
    }

    fn start_on(cluster: Cluster, flags: &[&str]) -> Self {
        let metrics = new_address();
        let own = ["--sweeper-tls-dir", "tls/sweeper", "--sweep-interval", "200ms", "--metrics-listen", &metrics];
        let defaults =
            [["--sweep-grace", "0s"], ["--sweep-limit", "100"]].into_iter().filter(|[flag, _]| !flags.contains(flag));
        let flags: Vec<_> = own.into_iter().chain(defaults.flatten()).chain(flags.iter().copied()).collect();
        Self { lab: Lab::around(cluster, &flags), metrics }
    }

    fn metric(&self, name: &str) -> u64 {
        let text = http_get(&self.metrics, "/metrics").unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).expect(name)
    }

    #[track_caller]
    fn await_sweeps(&self, outcome: &str, count: u64) {
        let name = format!("berth_sweeps_total{{outcome=\"{outcome}\"}}");
        let before = self.metric(&name);
        eventually(&format!("{count} sweeps end as {outcome}"), || self.metric(&name) >= before + count);
    }

    /// Runs `work` while no sweep can begin.
    fn unswept<T>(&self, work: impl FnOnce() -> T) -> T {
        self.lab.api.inject(|request| request.contains("/leases").then_some(Fault::Status(500)));
        self.await_sweeps("unknown", 1);
        let outcome = work();
        self.lab.api.heal();
        outcome
    }

    fn create(&self, name: &str) -> csi::Volume {
        self.lab.controller.create(&by_sidecar(name)).unwrap()
    }

    fn names(&self) -> Vec<String> {
        let listed = self.lab.nodes[0].json(&["volume", "list"]);
        listed.as_array().unwrap().iter().map(|volume| volume["name"].as_str().unwrap().into()).collect()
    }

    fn snapshot(&self, name: &str, source: &str) -> String {
        let parameters = map(&[("csi.storage.k8s.io/volumesnapshotcontent/name", name)]);
        let request = csi::CreateSnapshotRequest { name: name.into(), source_volume_id: source.into(), parameters };
        call(self.lab.controller.controller().create_snapshot(request)).unwrap().snapshot.unwrap().snapshot_id
    }

    fn add_snapshot_crds(&self) {
        for crd in fs::read_to_string("tests/cluster/kubernetes/snapshot-crds.yaml").unwrap().split("---\n") {
            self.lab.api.create(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                serde_saphyr::from_str(crd).unwrap(),
            );
        }
    }

    fn add_content(&self, name: &str, spec: Value) {
        let content = json!({"apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshotContent", "metadata": {"name": name}, "spec": spec});
        let path = format!("{SNAPSHOT_API}/volumesnapshotcontents");
        eventually("the CRD is served", || self.lab.api.try_call("POST".parse().unwrap(), &path, &content).is_ok());
    }
}

fn by_sidecar(name: &str) -> Spec {
    let metadata = [("pv/name", name), ("pvc/namespace", "default"), ("pvc/name", name)];
    metadata.iter().fold(block(name, 1), |spec, (key, value)| spec.with(&format!("csi.storage.k8s.io/{key}"), value))
}

#[test]
fn what_lies_on_a_lost_node_halts_no_sweep() {
    let mut swept = Swept::start_on(Cluster::start(&["64Mi", "64Mi"]), &["--sweep-limit", "20"]);
    let create = |name: &str, node| swept.lab.controller.create(&by_sidecar(name).on(&[node], &[])).unwrap();
    swept.unswept(|| {
        swept.lab.api.bind("kept", &create("kept", "a"));
        create("forgotten", "b");
        create("forgotten-too", "b");
    });
    swept.lab.nodes[1].kill();
    swept.await_sweeps("halted", 2);
    swept.lab.api.delete(NODES, "b");
    swept.await_sweeps("done", 2);
}

#[test]
fn a_standby_and_its_base_are_no_leaks() {
    let swept = Swept::start_on(Cluster::on_xfs(&["64Mi", "64Mi"]), &[]);
    let lab = &swept.lab;
    swept.add_snapshot_crds();
    let spec = by_sidecar("data").with("failover", "durability").with("standbyEvery", "1h").on(&["a"], &[]);
    swept.unswept(|| lab.api.bind("data", &lab.controller.create(&spec).unwrap()));
    lab.await_standbys(&["b"]);
    let snapshots = || lab.nodes[0].inventory().unwrap()[1].iter().map(|it| it.id.clone()).collect::<Vec<_>>();
    let base = snapshots();
    lab.controller.create(&by_sidecar("leak").on(&["a"], &[])).unwrap();
    eventually("the leak is reclaimed", || swept.names() == ["data"]);
    swept.await_sweeps("done", 3);
    lab.await_standbys(&["b"]);
    assert!(base.len() == 1 && snapshots() == base && (0..2).all(|node| lab.trash(node).is_empty()));
}

#[test]
fn one_orphan_halts_no_small_cluster() {
    let swept = Swept::start(&["--sweep-limit", "20"]);
    swept.create("leak");
    eventually("it is reclaimed", || swept.names().is_empty());
}

#[test]
fn only_true_leaks_are_reclaimed_and_data_is_never_erased() {
    let mut swept = Swept::start(&[]);
    let (lab, api) = (&swept.lab, &swept.lab.api);
    swept.add_snapshot_crds();
    let (awaited, snapshots) = swept.unswept(|| {
        api.bind("static", &swept.create("renamed"));
        let terminating = swept.create("terminating");
        api.bind("terminating", &terminating);
        api.patch(PVS, "terminating", json!({"metadata": {"finalizers": ["test.berth.csi.local/hold"]}}));
        api.delete(PVS, "terminating");
        api.add_claim("provisioning", "");
        swept.create("provisioning");
        let awaited = format!("pvc-{}", api.add_claim("by-uid", "gone")["metadata"]["uid"].as_str().unwrap());
        swept.create(&awaited);
        lab.controller.create(&block("by-hand", 1)).unwrap();
        lab.nodes[0].create(&block("foreign", 1).with("csi.storage.k8s.io/berth/cluster", "other")).unwrap();
        lab.mount(0, &(by_sidecar("in-use"), swept.create("in-use").volume_id));
        lab.fill(0, &(by_sidecar("held-data"), swept.create("held-data").volume_id), 1);
        swept.create("leak");

        let uid = "11111111-2222-3333-4444-555555555555";
        let snapshots =
            ["bound", &format!("snapshot-{uid}"), "stray"].map(|name| swept.snapshot(name, &terminating.volume_id));
        lab.controller.group("together", &[&terminating.volume_id]).unwrap();
        swept.add_content("bound", json!({"source": {"snapshotHandle": snapshots[0]}}));
        swept.add_content("being-made", json!({"volumeSnapshotRef": {"uid": uid}}));
        let preview = lab.controller.json(&["sweep", "--dry-run"]);
        let verdict = |name| {
            preview
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["name"] == name)
                .map(|it| format!("{} {}", it["verdict"], it["evidence"]))
        };
        for (name, words) in [
            ("leak", ["erase", "never held"]),
            ("held-data", ["report", "has held"]),
            ("stray", ["report", "VolumeSnapshotContent"]),
            ("in-use", ["keep", "in use"]),
            ("foreign", ["keep", "another cluster"]),
            ("together/terminating", ["keep", "group snapshot"]),
        ] {
            assert!(words.iter().all(|word| verdict(name).unwrap().contains(word)), "{:?}", verdict(name));
        }
        assert_eq!((verdict("renamed"), swept.names().len()), (None, 9));
        (awaited, snapshots)
    });
    swept.await_sweeps("done", 4);
    assert_eq!(
        swept.names(),
        ["by-hand", "foreign", "held-data", "in-use", "provisioning", &awaited, "renamed", "terminating"]
    );
    assert_eq!((api.events("OrphanReclaimed").len(), api.events("OrphanFound").len(), lab.trash(0).len()), (1, 2, 0));
    assert_eq!(
        (swept.metric("berth_sweep_orphans"), swept.metric("berth_sweep_reclaimed_total{action=\"erase\"}")),
        (2, 1)
    );

    swept.lab.controller.restart_with(&["--orphans-with-data", "trash"]);
    eventually("both are in the trash", || swept.lab.trash(0).len() == 2);
    let lab = &swept.lab;
    let id = lab.controller.json(&["volume", "undelete", "held-data"])["id"].as_str().unwrap().to_owned();
    assert_eq!(lab.controller.json(&["volume", "undelete", "stray"])["id"], snapshots[2]);
    swept.await_sweeps("done", 4);
    assert_data(&lab.mount(0, &(by_sidecar("held-data"), id)).target, 1);
    assert_eq!(lab.controller.snapshots(Default::default()).unwrap().0.len(), 4);
}

#[test]
fn an_unfinished_snapshot_is_kept_and_a_failed_one_only_reported() {
    let mut swept = Swept::start(&["--orphans-with-data", "trash"]);
    swept.add_snapshot_crds();
    swept.add_content("other", json!({}));
    swept.lab.controller.sandbox.disk("xfs", "xfs", GI);
    swept.lab.nodes[0].args.extend(["--pool".into(), "copying=dir:xfs,shareBlocks=false".into()]);
    swept.lab.nodes[0].slow_down();
    let spec = block("source", 200).with("pool", "copying");
    eventually("the pool is known", || swept.lab.controller.create(&spec).is_ok());
    let source = swept.lab.nodes[0].provide(&spec);
    write_much(&source.target, 200, 1).unwrap();
    swept.snapshot("moment", &source.id);
    let verdict = |swept: &Swept| {
        let preview = swept.lab.controller.json(&["sweep", "--dry-run"]);
        preview.as_array().unwrap().iter().find(|it| it["name"] == "moment").map(|it| it["verdict"].clone())
    };
    assert_eq!(verdict(&swept).unwrap(), "keep");

    swept.lab.nodes[0].kill();
    fs::remove_dir_all(swept.lab.controller.path("xfs/views")).unwrap();
    swept.lab.nodes[0].start();
    eventually("it is judged", || verdict(&swept).is_some_and(|it| it != "keep"));
    assert_eq!(verdict(&swept).unwrap(), "report");
}

#[test]
fn no_fault_causes_a_deletion() {
    let swept = Swept::start(&[]);
    let api = &swept.lab.api;
    let volume = swept.unswept(|| {
        let volume = swept.create("bound");
        api.bind("bound", &volume);
        volume
    });
    let edit = |edit: fn(&mut Value)| {
        Fault::Edit(Arc::new(move |list| {
            list["items"] = json!([]);
            edit(list);
        }))
    };
    let faults = [
        Fault::Status(500),
        Fault::Status(503),
        Fault::Status(403),
        Fault::Status(404),
        Fault::Status(429),
        edit(|list| list["metadata"]["resourceVersion"] = "1".into()),
        edit(|list| list["metadata"]["continue"] = "broken".into()),
        edit(|list| list["metadata"]["remainingItemCount"] = 1.into()),
        edit(|list| *list = json!({})),
        Fault::Hang,
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let (sweeps, lists) = if matches!(fault, Fault::Hang) {
            (2, &["persistentvolumes?"][..])
        } else {
            (3, &["persistentvolumes?", "persistentvolumeclaims?"][..])
        };
        for list in lists {
            let fault = fault.clone();
            api.inject(move |request| match request {
                _ if request.contains("continue=") => Some(Fault::Status(410)),
                _ => (request.contains(list) && !request.contains("watch=")).then(|| fault.clone()),
            });
            // A leak of its own shows that nothing at all is scheduled.
            swept.await_sweeps("unknown", 1);
            let leak = swept.create(&format!("leak {index} {list}")).volume_id;
            swept.await_sweeps("unknown", sweeps);
            assert_eq!(swept.names().len(), 2, "fault {index} on {list}");
            swept.lab.controller.delete(&leak).unwrap();
        }
    }

    swept.unswept(|| (swept.snapshot("moment", &volume.volume_id), swept.create("leak")));
    swept.await_sweeps("unknown", 4);
    assert_eq!(swept.names(), ["bound", "leak"]);
    assert!(String::from_utf8(swept.lab.controller.berth(&["sweep", "--dry-run"]).stderr).unwrap().contains("404"));
    swept.add_snapshot_crds();
    eventually("the leak is reclaimed", || swept.names() == ["bound"]);
}

#[test]
fn one_sighting_between_failed_sweeps_is_not_enough() {
    let swept = Swept::start(&[]);
    let lists = std::sync::atomic::AtomicU32::new(0);
    swept.lab.api.inject(move |request| {
        let is_list = request.contains("persistentvolumes?") && !request.contains("watch=");
        (is_list && lists.fetch_add(1, std::sync::atomic::Ordering::Relaxed).is_multiple_of(2))
            .then_some(Fault::Status(500))
    });
    swept.await_sweeps("unknown", 1);
    swept.create("leak");
    swept.await_sweeps("done", 4);
    assert_eq!((swept.names().len(), swept.metric("berth_sweep_orphans")), (1, 1));
}

#[test]
fn an_emptied_etcd_loses_nothing() {
    let mut swept = Swept::start(&["--sweep-limit", "50", "--orphans-with-data", "trash"]);
    swept.unswept(|| ["x", "y", "z"].map(|name| swept.lab.api.bind(name, &swept.create(name))));
    swept.await_sweeps("done", 2);
    swept.unswept(|| ["x", "y", "z"].map(|name| swept.lab.api.delete(PVS, name)));
    swept.await_sweeps("halted", 3);
    assert_eq!(swept.metric("berth_sweep_halted"), 1);
    assert!(swept.lab.api.events("SweepHalted")[0].contains("3 of 3"));
    // With all of etcd gone, they are another cluster's.
    swept.lab.api.start_empty();
    swept.await_sweeps("done", 3);
    assert_eq!(swept.names(), ["x", "y", "z"]);
}

#[test]
fn nothing_young_is_swept_and_only_the_leader_sweeps() {
    let mut swept = Swept::start(&["--sweep-grace", "1h"]);
    swept.create("young");
    swept.await_sweeps("done", 3);
    let mut args: Vec<_> = swept.lab.controller.args.iter().map(String::as_str).collect();
    let (metrics, address) = (new_address(), args.iter().position(|arg| *arg == swept.metrics).unwrap());
    args[address] = &metrics;
    let _second = Server::launch(&swept.lab.controller.sandbox, "second", &args);
    swept.await_sweeps("done", 20);
    swept.metrics = metrics;
    assert_eq!(swept.metric("berth_sweeps_total{outcome=\"done\"}"), 0);
    swept.lab.controller.kill();
    swept.await_sweeps("done", 3);
    assert_eq!(swept.names(), ["young"]);
}

#[test]
fn a_clean_up_that_is_killed_at_any_step_finishes_once() {
    let mut swept = Swept::start(&[]);
    for (has_acted, kills_node) in [(false, false), (true, false), (false, true), (true, true)] {
        swept.lab.trap.arm("Reclaim", has_acted);
        let id = swept.create("leak").volume_id;
        eventually("the order is under way", || swept.lab.trap.is_holding());
        if kills_node {
            swept.lab.nodes[0].crash_and_restart()
        } else {
            swept.lab.controller.crash_and_restart()
        }
        swept.lab.trap.open();
        eventually("it is gone", || swept.names().is_empty());
        swept.lab.await_node("a", true);
        assert_eq!(
            swept.lab.nodes[0]
                .log()
                .lines()
                .filter(|line| line.contains("by order of the sweeper") && line.contains(&id))
                .count(),
            1
        );
    }

    // The node gets as far as the tombstone, and a name that is used again meanwhile is a new volume.
    let (lab, blocker) = (
        &swept.lab,
        swept.unswept(|| {
            let id = swept.create("reused").volume_id;
            let blocker = swept.lab.controller.path("pool0/scratch").join(&id);
            fs::write(&blocker, "").unwrap();
            (id, blocker)
        }),
    );
    let (old, blocker) = blocker;
    eventually("the tombstone is written", || lab.nodes[0].get(&old).is_err());
    refused(lab.nodes[0].stage(&lab.at(0, &(by_sidecar("reused"), old.clone()))), NotFound, &[]);
    lab.api.add_claim("reused", "");
    let new = swept.create("reused").volume_id;
    assert_ne!(new, old);
    swept.lab.controller.kill();
    swept.lab.nodes[0].kill();
    fs::remove_file(blocker).unwrap();
    swept.lab.nodes[0].start();
    let on_disk = || {
        fs::read_dir(swept.lab.controller.path("pool0/volumes"))
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect::<Vec<_>>()
    };
    eventually("only the new volume is left", || on_disk() == [new.as_str()]);
}

#[test]
fn an_agent_takes_the_order_only_from_the_sweeper_and_checks_it_again() {
    let cluster = crate::Cluster::start(&["64Mi"]);
    let (node, spec) = (&cluster.nodes[0], block("data", 1).with("csi.storage.k8s.io/berth/cluster", "ours"));
    let at = node.provide(&spec);
    let order = own::ReclaimRequest {
        id: at.id.clone(),
        generation: 0,
        kind: "block".into(),
        cluster: "ours".into(),
        to_trash: true,
    };
    let send = |identity, order| {
        call(SweeperClient::new(dial(&cluster, Some(identity))).reclaim(order)).map(|reply| reply.was_there)
    };
    refused(send("tls/sweeper", order.clone()), FailedPrecondition, &["in use"]);
    node.unmount(&at);
    ["tls/controller", "tls/node"]
        .into_iter()
        .for_each(|identity| refused(send(identity, order.clone()), PermissionDenied, &["sweeper"]));
    for wrong in [
        own::ReclaimRequest { generation: 1, ..order.clone() },
        own::ReclaimRequest { kind: "ext4".into(), ..order.clone() },
        own::ReclaimRequest { cluster: "theirs".into(), ..order.clone() },
        own::ReclaimRequest { to_trash: false, ..order.clone() },
    ] {
        refused(send("tls/sweeper", wrong), FailedPrecondition, &["does not fit"]);
    }
    assert_eq!(
        race(4, |_| send("tls/sweeper", order.clone()).unwrap()).iter().filter(|was_there| **was_there).count(),
        1
    );
}

#[test]
fn a_sweep_over_thousands_of_volumes_asks_by_pages() {
    let count: usize = if is_soak() { 10_000 } else { 2000 };
    let swept = Swept::start(&[]);
    let api = &swept.lab.api;
    swept.unswept(|| {
        race(8, |worker| {
            for index in (worker..count).step_by(8) {
                let spec = by_sidecar(&index.to_string()).with("provisioning", "thin");
                let csi = json!({"driver": "berth.csi.local", "volumeHandle": swept.lab.controller.create(&spec).unwrap().volume_id});
                api.create(PVS, json!({"metadata": {"name": index.to_string()}, "spec": {"capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "csi": csi}}));
            }
        });
        api.requests();
    });
    swept.await_sweeps("done", 3);
    let requests = api.requests();
    let sweeps = requests.iter().filter(|request| request.starts_with("PUT") || request.starts_with("POST")).count();
    let later_pages = requests.iter().filter(|it| it.contains("persistentvolumes?") && it.contains("continue="));
    assert!(
        later_pages.count() >= 2 * (count / 500 - 1) && requests.len() <= (sweeps + 1) * (count / 500 + 6),
        "{} requests in {sweeps} sweeps",
        requests.len()
    );
    assert_eq!(
        (swept.metric("berth_sweep_orphans"), &swept.lab.nodes[0].json(&["pool", "list"])[0]["volumes"]),
        (0, &json!(count))
    );
}
