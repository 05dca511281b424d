//! A copy reads what its source has written, and not the whole of it.

use std::{fs, os::unix::fs::FileExt, path::Path, sync::Arc};

use crate::{serve_group, support::*};

fn serve() -> Server {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.lvm(&format!("vgcreate {} {}", sandbox.group(), sandbox.blank_disk("0", 16 * GI)));
    serve_group(&sandbox, ",overcommit=1000,assumeClean=true")
}

/// Of the pool's one disk.
fn bytes_read(berth: &Server) -> i64 {
    let disk = berth.path("devices/0").canonicalize().unwrap();
    let counters = fs::read_to_string(Path::new("/sys/block").join(disk.file_name().unwrap()).join("stat")).unwrap();
    counters.split_whitespace().nth(2).unwrap().parse::<i64>().unwrap() * 512
}

/// Returns the copy, and how much was read to make it.
fn copy(berth: &Server, spec: Spec) -> (Mounted, i64) {
    let before = bytes_read(berth);
    berth.create_patiently(&spec).unwrap();
    let read = bytes_read(berth) - before;
    (berth.provide(&spec), read)
}

#[test]
fn a_thin_volume_is_read_where_it_has_chunks() {
    let berth = serve();
    let source = berth.provide(&Spec::new("source", "block", 4 * GI).with("provisioning", "thin"));
    // More chunks than one node of the pool's tree holds, so that a snapshot shares whole subtrees.
    let places: Vec<u64> = (0..300).map(|index| index * 13_000_000 / 4096 * 4096).chain([(4 << 30) - 8]).collect();
    let device = fs::File::options().write(true).open(&source.target).unwrap();
    places.iter().for_each(|place| device.write_all_at(&(place + 1).to_le_bytes(), *place).unwrap());
    device.sync_all().unwrap();
    let snapshot = berth.snapshot("moment", &source.id).unwrap().snapshot_id;
    // As a crash leaves it.
    let pool = format!("{}-berth_thin-tpool", berth.sandbox.group().replace('-', "--"));
    run("dmsetup", &["message", &pool, "0", "reserve_metadata_snap"]);

    for from in [&snapshot, &source.id] {
        let (copy, read) = copy(&berth, Spec::new(from, "block", 0).from(from));
        assert!(read < 200 * MI, "{read} bytes were read: {}", berth.log());
        let (device, mut found) = (fs::File::open(&copy.target).unwrap(), [0; 8]);
        for place in &places {
            device.read_exact_at(&mut found, *place).unwrap();
            assert_eq!(u64::from_le_bytes(found), place + 1);
        }
    }
}

#[test]
fn a_thick_volume_is_read_where_its_filesystem_uses_blocks() {
    let berth = serve();
    for (kind, check) in [("ext4", ["e2fsck", "-fn"]), ("xfs", ["xfs_repair", "-n"]), ("btrfs", ["btrfs", "check"])] {
        let source = berth.provide(&Spec::new(kind, kind, 2 * GI));
        // Directories are spread over the whole filesystem.
        let dirs = || (0..4u8).map(|seed| (seed, seed.to_string()));
        for (seed, dir) in dirs() {
            fs::create_dir(source.target.join(&dir)).unwrap();
            write_data(&source.target.join(&dir), seed).unwrap();
        }
        let (copy, read) = copy(&berth, Spec::new(&source.id, kind, 0).from(&source.id));
        assert!(read < 400 * MI, "{kind}: {read} bytes were read: {}", berth.log());
        dirs().for_each(|(seed, dir)| assert_data(&copy.target.join(dir), seed));
        berth.unmount(&copy);
        berth.sandbox.lvm(&format!("lvchange -ay {}/{}", berth.sandbox.group(), copy.id));
        run(check[0], &[check[1], text(&berth.device(&copy.id))]);
    }
}

#[test]
fn data_that_only_the_journal_knows_of_is_copied() {
    let berth = serve();
    for kind in ["ext4", "xfs"] {
        let source = berth.provide(&Spec::new(kind, kind, MI));
        write_much(&source.target, 4, 1).unwrap();
        run("xfs_io", &["-x", "-c", "shutdown", text(&source.target)]);
        berth.unmount(&source);
        assert_much(&copy(&berth, Spec::new(&source.id, kind, 0).from(&source.id)).0.target, 4, 1);
    }
}
