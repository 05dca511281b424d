//! Copies from one node to another.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
};

use http_body_util::BodyExt;
use tonic::{Code::*, body::Body};

use crate::{
    Cluster, block, node_of,
    proxy::{proxy, relay, through},
    security::dial,
    support::{
        own::{agent_client::AgentClient, transfer_client::TransferClient},
        *,
    },
};

const DATA_MI: u8 = 48;

/// Restarts a node with more flags.
fn add_flags(cluster: &mut Cluster, node: usize, flags: &[&str]) {
    cluster.nodes[node].args.extend(flags.iter().map(|flag| (*flag).into()));
    cluster.nodes[node].kill();
    cluster.await_node(["a", "b"][node], false);
    cluster.nodes[node].start();
    cluster.await_node(["a", "b"][node], true);
}

/// A volume on `a` that is not in use, and takes some six seconds to send.
fn slow_source() -> (Cluster, Mounted) {
    let mut cluster = Cluster::start(&["256Mi", "256Mi"]);
    add_flags(&mut cluster, 0, &["--transfer-bandwidth", "8Mi"]);
    let source = cluster.nodes[0].provide(&block("source", 64));
    write_much(&source.target, DATA_MI, 1).unwrap();
    cluster.nodes[0].unmount(&source);
    (cluster, source)
}

fn copy_on_b(source: &str) -> Spec {
    block("copy", 0).from(source).on(&["b"], &[])
}

/// Starts the copy, and returns how far it has come once a part of it is durable.
fn start_copy(cluster: &Cluster, spec: &Spec) -> (String, u64) {
    let (client, spec) = (Client::clone(&cluster.controller), spec.clone());
    thread::spawn(move || client.create(&spec));
    let mut found = serde_json::Value::Null;
    eventually("a part is copied", || {
        found = cluster.nodes[1].json(&["volume", "list"])[0].clone();
        found["copying"]["doneBytes"].as_u64() > Some(0)
    });
    (found["id"].as_str().unwrap().into(), found["copying"]["doneBytes"].as_u64().unwrap())
}

fn finish_copy(cluster: &Cluster, spec: &Spec, seed: u8) -> String {
    let id = cluster.controller.create_patiently(spec).unwrap().volume_id;
    assert_much(&cluster.nodes[1].provide(spec).target, DATA_MI, seed);
    id
}

/// Only runs of 64 KiB of zeros are skipped.
fn grains_with_data(path: &Path) -> i64 {
    let zeros = [0; 64 << 10];
    let grains = fs::read(path).unwrap().chunks(zeros.len()).filter(|grain| **grain != zeros).count();
    (grains * zeros.len()).try_into().unwrap()
}

fn count_files(cluster: &Cluster, node: usize) -> usize {
    fs::read_dir(cluster.controller.path(&format!("pool{node}/volumes"))).unwrap().count()
}

#[test]
fn a_copy_lands_beside_its_source_if_it_may_and_anywhere_else_if_it_must() {
    let cluster = Cluster::start(&["2Gi", "4Gi"]);
    let (berth, [a, b]) = (&cluster.controller, &cluster.nodes[..]) else { unreachable!() };
    for kind in ["ext4", "xfs", "btrfs"] {
        let source = a.provide(&Spec::new("source", kind, 300 * MI));
        let spec = Spec::new("clone", kind, 400 * MI).from(&source.id).on(&["b"], &[]);
        let snapshot = while_counting(&source.target, || {
            berth.create_patiently(&spec).unwrap();
            berth.snapshot("moment", &source.id).unwrap().snapshot_id
        });
        // The snapshot that the clone was read from has gone.
        assert_eq!(count_files(&cluster, 0), 2);
        let restore = |name| Spec::new(name, "", 0).from(&snapshot).with("provisioning", "thin");
        let near = berth.create_patiently(&restore("near").on(&["a", "b"], &["b"])).unwrap();
        let far = berth.create_patiently(&restore("far").on(&["b"], &[])).unwrap();
        assert_eq!((node_of(&near), node_of(&far), &far.content_source), ("a", "b", &near.content_source));
        let data = |pool: &str, id: &str| berth.path(pool).join("volumes").join(id).join("data.img");
        let (taken, written) = (allocated(&data("pool1", &far.volume_id)), grains_with_data(&data("pool0", &snapshot)));
        assert!(taken <= written + MI, "{kind}: {taken} bytes for {written}");

        let copies = [b.provide(&spec), b.provide(&restore("far"))];
        assert!(b.stats(&copies[0]).unwrap().usage[0].total > a.stats(&source).unwrap().usage[0].total + 80 * MI);
        for copy in &copies {
            assert_untorn(&copy.target);
            b.unmount(copy);
        }
        a.unmount(&source);
        berth.delete_snapshot(&snapshot).unwrap();
        berth.ids().iter().for_each(|id| berth.delete(id).unwrap());
    }
    assert_eq!((count_files(&cluster, 0), count_files(&cluster, 1)), (0, 0));
}

#[test]
fn a_full_source_node_sends_the_copy_on_and_a_dead_one_blocks_only_new_copies() {
    let mut cluster = Cluster::start(&["100Mi", "256Mi"]);
    let source = cluster.controller.create(&block("source", 64).on(&["a"], &[])).unwrap().volume_id;
    let spec = block("copy", 0).from(&source);
    let copy = cluster.controller.create_patiently(&spec).unwrap();
    assert_eq!(node_of(&copy), "b");
    let snapshot = cluster.controller.snapshot("moment", &copy.volume_id).unwrap().snapshot_id;
    refused(cluster.controller.snapshot("moment", &source), AlreadyExists, &[]);

    cluster.nodes[0].kill();
    cluster.await_node("a", false);
    assert_eq!(cluster.controller.create(&spec).unwrap(), copy);
    refused(cluster.controller.create(&block("second", 0).from(&source)), Unavailable, &["node a"]);
    cluster.nodes[1].kill();
    refused(cluster.controller.delete_snapshot(&snapshot), Unavailable, &[]);
    let by_id = csi::ListSnapshotsRequest { snapshot_id: snapshot, ..Default::default() };
    refused(cluster.controller.snapshots(by_id), Unavailable, &[]);
}

#[test]
fn a_transfer_goes_on_after_each_party_is_killed() {
    for victim in ["source", "target", "controller"] {
        let (mut cluster, source) = slow_source();
        let spec = copy_on_b(&cluster.controller.snapshot("moment", &source.id).unwrap().snapshot_id);
        let (id, _) = start_copy(&cluster, &spec);
        match victim {
            "source" => cluster.nodes[0].crash_and_restart(),
            "target" => cluster.nodes[1].crash_and_restart(),
            _ => cluster.controller.crash_and_restart(),
        }
        if victim != "controller" {
            let target = &cluster.nodes[1];
            refused(target.stage(&target.paths(&id, &spec)), Aborted, &["not whole"]);
            refused(target.begin_snapshot("early", &id), Aborted, &["not whole"]);
            assert!(target.ids().is_empty());
            eventually("it has stopped", || victim == "target" || target.log().contains("the copy has stopped"));
            let request = csi::NodeGetVolumeHealthRequest { volume_id: id.clone() };
            let reasons = || {
                let health = call(target.node().node_get_volume_health(request.clone())).unwrap().volume_health;
                health.unwrap().health_statuses.into_iter().map(|entry| entry.reason).collect::<Vec<_>>()
            };
            eventually("its health says so", || victim == "target" || reasons() == ["CopyStopped"]);
        }
        assert_eq!(finish_copy(&cluster, &spec, 1), id);
        let log = cluster.nodes[1].log();
        assert_eq!((log.contains("the copy goes on"), log.contains("done=0")), (victim != "controller", false));
    }
}

#[test]
fn a_source_that_is_written_to_in_mid_transfer_is_copied_afresh() {
    let (cluster, source) = slow_source();
    let spec = copy_on_b(&source.id);
    let (first, _) = start_copy(&cluster, &spec);
    cluster.nodes[0].mount(&source);
    write_much(&source.target, DATA_MI, 2).unwrap();
    cluster.nodes[0].unmount(&source);
    assert_ne!(finish_copy(&cluster, &spec, 2), first);
    assert_eq!(count_files(&cluster, 1), 1);
}

#[test]
fn a_half_made_copy_goes_with_its_source_or_when_nobody_comes_back() {
    let (mut cluster, source) = slow_source();
    let snapshot = cluster.controller.snapshot("moment", &source.id).unwrap().snapshot_id;
    start_copy(&cluster, &copy_on_b(&snapshot));
    cluster.nodes[1].crash_and_restart();
    eventually("the snapshot is deleted", || cluster.controller.delete_snapshot(&snapshot).is_ok());
    refused(cluster.controller.create_patiently(&copy_on_b(&snapshot)), NotFound, &["no such snapshot"]);
    assert_eq!(count_files(&cluster, 1), 0);

    // A staged source is sent from a temporary snapshot.
    cluster.nodes[0].stage(&source).unwrap();
    start_copy(&cluster, &copy_on_b(&source.id));
    assert!(cluster.controller.snapshots(Default::default()).unwrap().0.is_empty());
    assert_eq!((count_files(&cluster, 0), count_files(&cluster, 1)), (2, 1));
    [0, 1].into_iter().for_each(|node| add_flags(&mut cluster, node, &["--abandon-after", "1s"]));
    eventually("both are cleaned up", || (count_files(&cluster, 0), count_files(&cluster, 1)) == (1, 0));
}

#[test]
fn a_corrupted_chunk_is_refused_and_sent_again() {
    static CORRUPTS: AtomicBool = AtomicBool::new(true);
    let cluster = Cluster::start(&["256Mi", "256Mi"]);
    let source = cluster.nodes[0].provide(&block("source", 64));
    write_much(&source.target, DATA_MI, 1).unwrap();
    cluster.nodes[0].unmount(&source);
    let relay = relay(&cluster, 0);
    let corrupting = proxy(&cluster, move |request| {
        let (is_transfer, relayed) = (request.uri().path().ends_with("/Read"), relay(request));
        async move {
            let seen = AtomicUsize::new(0);
            let flip = move |data: bytes::Bytes| {
                let mut data = data.to_vec();
                let seen = seen.fetch_add(data.len(), Ordering::Relaxed);
                if is_transfer && seen > 5_500_000 && data.len() > 100 && CORRUPTS.swap(false, Ordering::Relaxed) {
                    data[50] ^= 4;
                }
                bytes::Bytes::from(data)
            };
            relayed.await.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&flip))))
        }
    });
    let (berth, _proxy) = through(&cluster, corrupting);
    let spec = copy_on_b(&source.id);
    eventually("the checksum fails", || {
        let refusal = berth.create(&spec).unwrap_err();
        refusal.code() == Aborted && refusal.message().contains("checksum")
    });
    assert!(cluster.nodes[1].ids().is_empty());
    berth.create_patiently(&spec).unwrap();
    assert_much(&cluster.nodes[1].provide(&spec).target, DATA_MI, 1);
}

#[test]
fn a_node_reads_only_with_a_ticket_and_only_once() {
    let cluster = Cluster::start(&["64Mi"]);
    let source = cluster.controller.create(&block("source", 1)).unwrap().volume_id;
    let offer = |identity| {
        let request = own::OfferRequest { source: source.clone(), borrower: "copy".into(), ..Default::default() };
        call(AgentClient::new(dial(&cluster, Some(identity))).offer(request))
    };
    let read = |identity, secret: &[u8]| {
        let request = own::ReadRequest { secret: secret.into(), start: 0, end: 1 << 20, ..Default::default() };
        call(TransferClient::new(dial(&cluster, Some(identity))).read(request)).map(drop)
    };
    refused(offer("tls/node"), PermissionDenied, &["controller"]);
    refused(read("tls/node", &[]), PermissionDenied, &["ticket"]);
    refused(read("tls/node", &[7; 32]), PermissionDenied, &["ticket"]);
    let secret = offer("tls/controller").unwrap().secret;
    refused(read("tls/sweeper", &secret), PermissionDenied, &["identity"]);
    read("tls/node", &secret).unwrap();
    refused(read("tls/node", &secret), PermissionDenied, &["ticket"]);
}

#[test]
fn the_client_waits_with_a_progress_bar() {
    let (cluster, _) = slow_source();
    let socket = text(&cluster.controller.socket);
    let create = format!(
        "stty cols 100; TERM=xterm {BERTH} volume create copy --from-volume source --node b --endpoint unix://{socket}"
    );
    let shown = run("script", &["--quiet", "--return", "--command", &create, "/dev/null"]);
    assert!(shown.contains("of 64.00 MiB") && shown.contains("status"), "{shown}");
    assert_eq!(cluster.counts(), [1, 1]);
}

#[test]
fn deleting_a_source_cancels_its_transfer() {
    let (cluster, source) = slow_source();
    start_copy(&cluster, &copy_on_b(&source.id));
    cluster.controller.delete(&source.id).unwrap();
    let refusal = cluster.controller.create_patiently(&copy_on_b(&source.id)).unwrap_err();
    assert!([FailedPrecondition, NotFound].contains(&refusal.code()), "{refusal}");
    assert_holds(cluster.nodes[1].log(), &["cancelled", "its source was deleted"]);
    assert_eq!((count_files(&cluster, 0), count_files(&cluster, 1)), (0, 0));
}

#[test]
fn a_reader_that_has_a_base_gets_only_the_difference() {
    let cluster = Cluster::start(&["64Mi"]);
    let (berth, source) = (&cluster.controller, cluster.nodes[0].provide(&block("source", 8)));
    write_much(&source.target, 8, 1).unwrap();
    let (old, base) = (fs::read(&source.target).unwrap(), berth.snapshot("base", &source.id).unwrap().snapshot_id);
    let file = fs::File::options().write(true).open(&source.target).unwrap();
    for (offset, bytes) in [(1 << 20, pattern(2)), (4 << 20, vec![0; 2 << 20])] {
        std::os::unix::fs::FileExt::write_all_at(&file, &bytes, offset).unwrap();
    }
    let target = berth.snapshot("target", &source.id).unwrap().snapshot_id;
    let offer = |source: &str| {
        let request = own::OfferRequest { source: source.into(), borrower: "copy".into(), ..Default::default() };
        call(AgentClient::new(dial(&cluster, Some("tls/controller"))).offer(request)).unwrap()
    };
    let version = offer(&base).version;
    for (asked, granted, mut copy, sent) in
        [(version, Some(version), old, MI), (version ^ 1, None, vec![0; 8 << 20], 6 * MI)]
    {
        let request = own::ReadRequest {
            secret: offer(&target).secret,
            start: 0,
            end: 8 << 20,
            base: Some(asked),
            takes_ranges: false,
        };
        let chunks =
            all_of(call(TransferClient::new(dial(&cluster, Some("tls/node"))).read(request)).unwrap()).unwrap();
        for chunk in &chunks {
            let bytes = [&chunk.data[..], &vec![0; chunk.zeros.try_into().unwrap()]].concat();
            copy[chunk.offset.try_into().unwrap()..][..bytes.len()].copy_from_slice(&bytes);
            assert_eq!(chunk.base, granted);
        }
        assert!(copy == fs::read(&source.target).unwrap());
        assert_eq!(chunks.iter().map(|chunk| chunk.data.len()).sum::<usize>(), usize::try_from(sent).unwrap());
    }
}
