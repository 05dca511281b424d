//! Create to writable on an lvm pool, beside TopoLVM's lvmd. Each has a volume group on a loop device.

#[path = "../tests/support/mod.rs"]
mod support;

mod measure;

use std::{
    fs,
    ops::Range,
    process::{Command, Stdio},
    sync::Arc,
};

use measure::*;
use nix::mount::{MsFlags, mount};
use support::*;

const ROUNDS: usize = 7;
const SIZE: i64 = 64 * MI;
/// Of 4 MiB. Fillers lie from here down, and leave the start to the rounds.
const LAST_EXTENT: usize = 2000;

#[derive(Clone, prost::Message)]
struct CreateRequest {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, tag = "6")]
    size_bytes: i64,
}

fn group() -> Arc<Sandbox> {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.lvm(&format!("vgcreate --metadatasize 16m {} {}", sandbox.group(), sandbox.blank_disk("disk", 8 * GI)));
    sandbox
}

/// Adds inactive logical volumes in one commit, since a thousand commits would take an emulator an hour.
fn fill(sandbox: &Sandbox, numbers: Range<usize>, name_length: usize, tags: &str) {
    let (path, tags) = (sandbox.path("metadata"), tags.split_terminator(',').collect::<Vec<_>>());
    let volume = |number: usize| {
        let (extent, id) = (LAST_EXTENT - number, format!("filler-0000-0000-0000-0000-0000-{number:06}"));
        let segment =
            format!(r#"start_extent=0 extent_count=1 type="striped" stripe_count=1 stripes=["pv0",{extent}]"#);
        let state = format!(r#"status=["READ","WRITE","VISIBLE"] flags=[] tags={tags:?} segment_count=1"#);
        format!("{number:f>name_length$} {{ id=\"{id}\" {state} segment1 {{ {segment} }} }}\n")
    };
    sandbox.lvm(&format!("vgcfgbackup -f {} {}", text(&path), sandbox.group()));
    let added = format!("logical_volumes {{\n{}", numbers.map(volume).collect::<String>());
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("logical_volumes {", &added)).unwrap();
    sandbox.lvm(&format!("vgcfgrestore -y -f {} {}", text(&path), sandbox.group()));
}

fn start_lvmd(sandbox: &Sandbox) -> Option<(Client, Running)> {
    let (socket, config) = (sandbox.path("lvmd.sock"), sandbox.path("lvmd.yaml"));
    let class = format!("{{name: all, volume-group: {}, default: true, spare-gb: 0}}", sandbox.group());
    fs::write(&config, format!("socket-name: {socket:?}\nlvm-command-prefix: [/sbin/lvm]\ndevice-classes: [{class}]"))
        .unwrap();
    let mut lvmd = Command::new("lvmd");
    // Without udev, a default lvcreate fails unless it is told so.
    lvmd.envs((!fs::exists("/run/udev/control").unwrap()).then_some(("DM_DISABLE_UDEV", "1")));
    lvmd.env("LVM_SYSTEM_DIR", sandbox.path("")).args(["--config", text(&config), "--metrics-bind-address="]);
    let process = Running(lvmd.stderr(Stdio::null()).spawn().ok()?);
    eventually("lvmd listens", || socket.exists());
    Some((Client::new(&socket), process))
}

/// Returns the time in all, and that of the two listings which TopoLVM's node plugin makes on the way.
fn provide_with(lvmd: &Client, sandbox: &Sandbox, name: &str, kind: &str) -> [f64; 2] {
    let list = || timed(|| lvmd.call_raw::<(), ()>("/proto.VGService/GetLVList", ()).unwrap()).0;
    let (device, target) = (format!("/dev/{}/{name}", sandbox.group()), sandbox.path(name));
    let (all, listing) = timed(|| {
        let (first, request) = (list(), CreateRequest { name: name.into(), size_bytes: SIZE });
        lvmd.call_raw::<_, ()>("/proto.LVService/CreateLV", request).unwrap();
        let listing = first + list();
        if kind == "ext4" {
            run("mkfs.ext4", &["-qF", "-b4096", "-m0", "-Enodiscard,assume_storage_prezeroed=1", &device]);
            fs::create_dir(&target).unwrap();
            mount(Some(device.as_str()), &target, Some(kind), MsFlags::empty(), None::<&str>).unwrap();
        }
        listing
    });
    [all, listing]
}

fn main() {
    let [ours, theirs] = [group(), group()];
    let Some((lvmd, _process)) = start_lvmd(&theirs) else { return println!("\nNO PEER: put TopoLVM's lvmd on PATH.") };
    let berth = Server::serve(&ours, &["--pool", &format!("default=lvm:{},assumeClean=true", ours.group())]);
    let model = berth.create(&Spec::new("model", "ext4", SIZE)).unwrap().volume_id;
    let record = ours.lvm("lvs --noheadings -o lv_tags");
    provide_with(&lvmd, &theirs, "model", "block");

    println!(
        "\ncreate to writable, median of {ROUNDS}   Berth ms   lvmd ms   lvmd / Berth   the same without its listings"
    );
    for numbers in [0..100, 100..1000] {
        fill(&ours, numbers.clone(), model.len(), &record);
        fill(&theirs, numbers.clone(), 36, "");
        for kind in ["ext4", "block"] {
            let [ours, all, create] = medians(ROUNDS, |round| {
                let name = format!("{kind}-{}-{round}", numbers.end);
                let (ours, _) = timed(|| berth.provide(&Spec::new(&name, kind, SIZE)));
                let [all, listing] = provide_with(&lvmd, &theirs, &name, kind);
                [ours, all, all - listing]
            });
            let name = format!("{kind}, {} volumes", numbers.end);
            println!("  {name:29}{ours:11.0}{all:10.0}{:15.2}{:32.2}", all / ours, create / ours);
        }
    }
}
