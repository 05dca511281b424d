//! lvm pools and disk selection. `run.sh` runs this inside an emulated machine, on that machine's disks.

#[path = "../faults/mod.rs"]
mod harness;
#[path = "../support/mod.rs"]
mod support;

mod block_maps;
mod cleaning;
mod disks;
mod encryption;
mod failed_pools;
mod faults;
mod groups;
mod linear;
mod moves;
mod old_kernel;
mod reboot;
mod removal;
mod thin;
mod transfers;

use std::{fs, path::Path, sync::Arc};

use support::*;

/// A sandbox with a volume group on new disks, which hold someone's old data.
fn used_group(sizes: &[i64]) -> Arc<Sandbox> {
    let sandbox = Arc::new(Sandbox::new());
    let disks = sizes.iter().enumerate().map(|(index, size)| sandbox.blank_disk(&index.to_string(), *size));
    let disks: Vec<_> = disks.inspect(|disk| soil(disk.as_ref())).collect();
    sandbox.lvm(&format!("vgcreate {} {}", sandbox.group(), disks.join(" ")));
    sandbox
}

fn serve_group(sandbox: &Arc<Sandbox>, options: &str) -> Server {
    Server::serve(sandbox, &["--pool", &format!("default=lvm:{}{options}", sandbox.group())])
}

/// Leaves data in each MiB of a device. With `at_edges` also at both ends of each, where a disk has its signatures.
fn soil_with(device: &Path, at_edges: bool) {
    let file = fs::File::options().write(true).open(device).unwrap();
    let size = std::io::Seek::seek(&mut &file, std::io::SeekFrom::End(0)).unwrap();
    let places = &[200_000, 0, (1 << 20) - 6][..if at_edges { 3 } else { 1 }];
    for offset in (0..size).step_by(1 << 20).flat_map(|start| places.iter().map(move |place| start + place)) {
        std::os::unix::fs::FileExt::write_all_at(&file, b"secret", offset).unwrap();
    }
    file.sync_all().unwrap();
}

fn soil(device: &Path) {
    soil_with(device, false);
}

fn map_device(sandbox: &Sandbox, name: &str, table: &str) -> String {
    let name = format!("{}-{name}", sandbox.group().replace('-', "--"));
    run("dmsetup", &["--noudevsync", "create", &name, "--table", table]);
    format!("/dev/dm-{}", run("dmsetup", &["info", "-c", "--noheadings", "-o", "minor", &name]))
}

fn pool_field(berth: &Server, field: &str) -> i64 {
    berth.json(&["pool", "list"])[0][field].as_i64().unwrap()
}

fn await_clean(berth: &Server) {
    eventually("all is wiped", || pool_field(berth, "uncleanBytes") == 0);
}

/// The controller of the emulated NVMe disk with this serial. Nothing outside the guest has one.
fn nvme(serial: &str) -> Option<std::path::PathBuf> {
    let controllers =
        fs::read_dir("/sys/class/nvme").expect("run `make test-guest`").map(|entry| entry.unwrap().path());
    let says = |controller: &Path, file, start| {
        fs::read_to_string(controller.join(file)).is_ok_and(|text| text.starts_with(start))
    };
    controllers.into_iter().find(|controller| says(controller, "serial", serial) && says(controller, "model", "QEMU"))
}

/// A configuration whose pool claims the emulated disks with these serials.
fn claiming(group: &str, serials: &str, options: &str) -> String {
    let rule = format!("{{model: 'QEMU NVMe*', serial: '{serials}', minSize: 500Mi, maxSize: 1Gi, rotational: false}}");
    format!("pools: [{{name: default, lvm: {group}, disks: [{rule}], {options}}}]")
}
