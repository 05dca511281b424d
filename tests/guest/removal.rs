//! Taking a disk out of a pool while its volumes run, and what NVMe disks say of their wear.

use std::{
    fs,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use crate::{await_clean, claiming, pool_field, serve_group, support::*, used_group};

fn disks_of(berth: &Server) -> Vec<String> {
    let names = berth.sandbox.lvm(&format!("vgs --noheadings -o pv_name {}", berth.sandbox.group()));
    names.split_whitespace().map(String::from).collect()
}

#[track_caller]
fn assert_refused(berth: &Server, args: &[&str], words: &[&str]) {
    let output = berth.berth(&[&["disk", "remove"], args].concat());
    assert_eq!(output.status.code(), Some(1));
    assert_holds(String::from_utf8_lossy(&output.stderr), words);
}

#[test]
fn a_disk_is_emptied_under_a_writer_and_through_a_crash() {
    let sandbox = used_group(&[160 * MI, 160 * MI, 400 * MI]);
    let mut berth = serve_group(&sandbox, "");
    await_clean(&berth);
    let specs =
        [Spec::new("thick", "block", 96 * MI), Spec::new("thin", "block", 16 * MI).with("provisioning", "thin")];
    let [thick, thin] = specs.each_ref().map(|spec| berth.provide(spec));
    let idle = berth.provide(&Spec::new("idle", "block", 24 * MI));
    for at in [&thick, &thin, &idle] {
        write_data(&at.target, 7).unwrap();
    }
    berth.unmount(&idle);
    let (disk, size) = (disks_of(&berth).remove(0), pool_field(&berth, "sizeBytes"));

    let (device, stop) =
        (fs::File::options().read(true).write(true).open(&thick.target).unwrap(), AtomicBool::new(false));
    // A stripe at a time, so that every disk is written to.
    let place = |round: u64| (8 << 20) + (round % 512) * (128 << 10);
    let rounds = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let write = |round: &u64| {
                device.write_all_at(&round.to_le_bytes(), place(*round)).and_then(|()| device.sync_data()).unwrap();
                thread::sleep(std::time::Duration::from_millis(20));
            };
            (1..).take_while(|_| !stop.load(Ordering::Relaxed)).inspect(write).last().unwrap()
        });
        let removed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut client = Running(berth.command().args(["disk", "remove", &disk]).spawn().unwrap());
            eventually("a piece is mirrored", || run("dmsetup", &["ls"]).contains("pvmove"));
            berth.crash_and_restart();
            assert!(client.0.wait().unwrap().success());
        }));
        stop.store(true, Ordering::Relaxed);
        removed.map(|()| writer.join().unwrap()).unwrap()
    });

    assert!(!disks_of(&berth).contains(&disk) && pool_field(&berth, "sizeBytes") < size - 128 * MI);
    assert!(!run("dmsetup", &["ls"]).contains("pvmove"));
    assert_eq!(berth.json(&["disk", "remove", &disk])["path"], disk);
    run("blkdiscard", &["-fz", &disk]);
    run("blockdev", &["--flushbufs", text(&thick.target)]);
    for round in rounds.saturating_sub(511).max(1)..=rounds {
        let mut found = [0; 8];
        device.read_exact_at(&mut found, place(round)).unwrap();
        assert_eq!(u64::from_le_bytes(found), round);
    }
    berth.mount(&idle);
    [&thick, &thin, &idle].iter().for_each(|at| assert_data(&at.target, 7));
    await_clean(&berth);
    assert!(is_all_zeros(&berth.provide(&Spec::new("rest", "block", berth.capacity(&[]))).target));
}

#[test]
fn a_removal_that_cannot_work_changes_nothing() {
    let sandbox = used_group(&[96 * MI, 96 * MI]);
    let berth = serve_group(&sandbox, "");
    await_clean(&berth);
    let (disks, group) = (disks_of(&berth), sandbox.group());
    let id = berth.create(&Spec::new("large", "block", 128 * MI)).unwrap().volume_id;
    let room = berth.capacity(&[]);
    assert_refused(&berth, &[&disks[0]], &["the other disks lack", "add a disk"]);
    assert_refused(&berth, &["/dev/nothing"], &["no lvm pool on this node has"]);
    assert_eq!(berth.capacity(&[]), room);

    berth.delete(&id).unwrap();
    await_clean(&berth);
    sandbox.lvm(&format!("lvcreate -an -Zn -l 1 -n theirs {group} {}", disks[0]));
    assert_refused(&berth, &[&disks[0]], &["theirs, which Berth did not make"]);
    berth.json(&["disk", "remove", &disks[1]]);
    assert_refused(&berth, &[&disks[0]], &["the pool's last"]);
}

#[test]
fn an_operators_own_pvmove_is_waited_for() {
    let sandbox = used_group(&[64 * MI, 64 * MI, 64 * MI]);
    let berth = serve_group(&sandbox, "");
    await_clean(&berth);
    let (disks, group) = (disks_of(&berth), sandbox.group());
    sandbox.lvm(&format!("lvcreate -Zn -l 1 -n theirs {group} {}", disks[1]));
    let theirs = sandbox.lvm_args(&format!("pvmove --atomic --interval +86400 {} {}", disks[1], disks[2]));
    let _pvmove = Running(std::process::Command::new("lvm").args(theirs).spawn().unwrap());
    let is_moving = || sandbox.lvm(&format!("lvs -a {group}")).contains("pvmove");
    eventually("their move has begun", is_moving);

    let said = sandbox.path("said");
    let mut command = berth.command();
    command.args(["disk", "remove", &disks[0]]).stderr(fs::File::create(&said).unwrap());
    let mut client = Running(command.spawn().unwrap());
    eventually("it says why it waits", || fs::read_to_string(&said).unwrap().contains("someone else's pvmove"));
    assert!(is_moving());
    sandbox.lvm("pvmove --abort");
    assert!(client.0.wait().unwrap().success());
    assert_eq!(disks_of(&berth), disks[1..]);
}

#[test]
fn an_nvme_disk_shows_its_wear_and_is_not_claimed_again_once_it_is_removed() {
    let (sandbox, metrics) = (Arc::new(Sandbox::new()), new_address());
    fs::write(sandbox.path("berth.yaml"), claiming(sandbox.group(), "disk[89]", "")).unwrap();
    let mut berth = Server::serve(&sandbox, &["--config", "berth.yaml", "--metrics-listen", &metrics]);
    let path = fs::canonicalize("/dev/disk8").unwrap();
    let check = berth.finding(&format!("disk {}", text(&path)));
    assert_eq!(check["level"], "ok");
    assert_holds(&check["finding"], &["0% of its rated life is used"]);
    let all = http_get(&metrics, "/metrics").unwrap();
    assert!(has_sample(&all, &["berth_disk_life_used_percent", "serial=\"disk8\"", "} 0"]), "{all}");
    assert!(has_sample(&all, &["berth_disk_critical_warning", "serial=\"disk8\"", "} 0"]), "{all}");
    assert!(!has_sample(&all, &["berth_disk_written_bytes_total", "serial=\"disk8\"", "} 0"]), "{all}");

    assert_eq!(berth.json(&["disk", "remove", "disk8"])["path"], text(&path));
    berth.crash_and_restart();
    let listed = berth.json(&["disk", "list"]);
    let pool_of =
        |serial| listed.as_array().unwrap().iter().find(|disk| disk["serial"] == serial).unwrap()["pool"].clone();
    assert_eq!([pool_of("disk8"), pool_of("disk9")], [serde_json::Value::Null, "default".into()]);
}
