//! Copies between nodes, into and out of lvm pools.

use std::{fs, sync::Arc};

use tonic::Code::*;

use crate::{await_clean, map_device, support::*, used_group};

/// The nodes `a`, `b` and so on, each with this pool in this sandbox, and their controller.
fn cluster(sites: &[(&Arc<Sandbox>, String)]) -> (Vec<Server>, Server) {
    let (home, addresses) = (sites[0].0, sites.iter().map(|_| new_address()).collect::<Vec<_>>());
    run(BERTH, &["certs", text(&home.path("tls"))]);
    let tls = home.path("tls/node");
    let launch = |(((sandbox, pool), address), id): ((&(&Arc<Sandbox>, String), &String), &str)| {
        Server::launch(
            sandbox,
            id,
            &["node", "--node-id", id, "--pool", pool, "--listen", address, "--tls-dir", text(&tls)],
        )
    };
    let nodes: Vec<_> = sites.iter().zip(&addresses).zip(NAMES).map(launch).collect();
    nodes.iter().for_each(await_clean);
    let peers = addresses.join(",");
    (nodes, Server::launch(home, "controller", &["controller", "--tls-dir", "tls/controller", "--peer", &peers]))
}

const NAMES: [&str; 3] = ["a", "b", "c"];

fn dir(sandbox: &Arc<Sandbox>) -> (&Arc<Sandbox>, String) {
    (sandbox, "default=dir:pool".into())
}

fn lvm(sandbox: &Arc<Sandbox>) -> (&Arc<Sandbox>, String) {
    (sandbox, format!("default=lvm:{},assumeClean=true", sandbox.group()))
}

fn blank_group() -> Arc<Sandbox> {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.lvm(&format!("vgcreate {} {}", sandbox.group(), sandbox.blank_disk("0", 256 * MI)));
    sandbox
}

#[test]
fn a_block_volume_keeps_its_sector_size_or_is_refused() {
    let (home, small) = (Arc::new(Sandbox::new()), blank_group());
    let (mut nodes, berth) = cluster(&[dir(&home), lvm(&small)]);
    let table = |at: &Mounted| run("sfdisk", &["--dump", text(&at.target)]).replace(text(&at.target), "");
    let source = nodes[1].provide(&Spec::new("source", "block", 8 * MI));
    run(
        "sh",
        &["-c", "printf 'label: gpt\\n,2M\\n' | sfdisk -q --no-reread --no-tell-kernel $0", text(&source.target)],
    );
    assert!(table(&source).contains("sector-size: 512"));

    let copy = |name: &str, source: &str, node: &str| Spec::new(name, "block", 0).from(source).on(&[node], &[]);
    let there = berth.create_patiently(&copy("there", &source.id, "a")).unwrap().volume_id;
    let snapshot = berth.snapshot("moment", &there).unwrap().snapshot_id;
    nodes[0].crash_and_restart();
    for (name, origin, node) in [("there", &source.id, 0), ("restored", &snapshot, 0), ("back", &there, 1)] {
        let spec = copy(name, origin, NAMES[node]);
        berth.create_patiently(&spec).unwrap();
        assert_eq!(table(&nodes[node].provide(&spec)), table(&source), "{name}");
    }

    let large = nodes[0].create(&Spec::new("large", "block", 8 * MI)).unwrap().volume_id;
    eventually("it is reported", || berth.ids().contains(&large));
    refused(berth.create(&copy("refused", &large, "b")), ResourceExhausted, &["sectors of 4096 bytes", "512"]);
    assert_eq!(nodes[1].on_disk_count(), 2);

    // The first release would attach these two with other sectors, so it must leave them alone, and only them.
    let format = |id: &str| fs::read_to_string(nodes[0].file(id, "record.json")).unwrap()[..11].to_owned();
    assert_eq!(
        [&there, &snapshot, &large].map(|id| format(id)),
        [2, 2, 1].map(|number| format!("{{\"format\":{number}"))
    );
    let tags = small.lvm(&format!("lvs --noheadings -o lv_tags {}/{}", small.group(), source.id));
    assert!(tags.contains("berth.record.0=eyJmb3JtYXQiOjEs"), "{tags}");
}

#[test]
fn a_logical_volume_that_is_still_open_is_not_sent_as_it_lies() {
    let (home, group) = (Arc::new(Sandbox::new()), blank_group());
    let (nodes, berth) = cluster(&[dir(&home), lvm(&group)]);
    let source = nodes[1].provide(&Spec::new("source", "block", 16 * MI));
    let device = nodes[1].device(&source.id);
    let _holder = fs::File::open(&device).unwrap();
    nodes[1].unmount(&source);
    let clone = Spec::new("clone", "block", 0).from(&source.id).on(&["a"], &[]);
    while_counting(&device, || berth.create_patiently(&clone).unwrap());
    assert_untorn(&nodes[0].provide(&clone).target);
}

#[test]
fn a_disk_that_drops_writes_fails_the_transfer() {
    let (home, faulty) = (Arc::new(Sandbox::new()), Arc::new(Sandbox::new()));
    let (disk, link) = (faulty.blank_disk("below", 128 * MI), faulty.path("devices/below"));
    // From 8 to 9 MiB it takes every write, and reads as zeros.
    let table = format!("0 16384 linear {disk} 2048\n16384 2048 zero\n18432 200000 linear {disk} 20480");
    let device = map_device(&faulty, "lossy", &table);
    fs::remove_file(&link).and_then(|()| std::os::unix::fs::symlink(&device, link)).unwrap();
    faulty.lvm(&format!("vgcreate {} {device}", faulty.group()));
    let (nodes, berth) = cluster(&[dir(&home), lvm(&faulty)]);
    let source = nodes[0].provide(&Spec::new("source", "ext4", 16 * MI));
    fill(&source.target.join("all"));
    nodes[0].unmount(&source);

    let copy = Spec::new("copy", "ext4", 0).from(&source.id).on(&["b"], &[]);
    eventually("the read-back fails", || {
        berth.create(&copy).unwrap_err().message().contains("does not return what was written")
    });
    assert!(nodes[1].ids().is_empty());
}

#[test]
fn a_copy_crosses_nodes_between_pools_of_either_kind() {
    let (home, thick, thin) = (Arc::new(Sandbox::new()), used_group(&[256 * MI]), used_group(&[512 * MI]));
    let unclean = |sandbox: &Sandbox| format!("default=lvm:{}", sandbox.group());
    let (nodes, berth) = cluster(&[dir(&home), (&thick, unclean(&thick)), (&thin, unclean(&thin))]);

    let mut source = nodes[0].provide(&Spec::new("source", "ext4", 16 * MI));
    write_data(&source.target, 1).unwrap();
    for (node, provisioning, size) in [(1, "thick", 24), (2, "thin", 32), (0, "thick", 40)] {
        let name = NAMES[node];
        let spec = Spec::new(name, "ext4", size * MI).with("provisioning", provisioning);
        let spec = spec.from(&source.id).on(&[name], &[]);
        eventually("the copy is whole", || berth.create(&spec).is_ok());
        source = nodes[node].provide(&spec);
        assert_data(&source.target, 1);
    }
    assert!(nodes.iter().all(|node| !node.log().contains("the whole volume is read")));
}
