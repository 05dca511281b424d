//! Disks that Berth claims, leaves alone, loses and gets back.

use std::{fs, sync::Arc};

use tonic::Code::*;

use crate::{await_clean, claiming, map_device, nvme, pool_field, serve_group, soil, support::*, used_group};

fn reason(disks: &serde_json::Value, field: &str, value: &str) -> String {
    disks.as_array().unwrap().iter().find(|disk| disk[field] == value).unwrap()["reason"].as_str().unwrap().into()
}

/// Writes a configuration whose rule matches all that is linked in `devices`, and returns its name.
fn claiming_all(sandbox: &Sandbox) -> String {
    let (group, disks) = (sandbox.group(), sandbox.path("devices/*"));
    let config = format!("pools: [{{name: default, lvm: {group}, disks: [{{path: {disks:?}}}]}}]");
    fs::write(sandbox.path("berth.yaml"), config).unwrap();
    "berth.yaml".into()
}

#[test]
fn only_a_blank_disk_is_claimed_and_the_others_keep_every_byte() {
    let sandbox = Arc::new(Sandbox::new());
    let names = ["filesystem", "table", "foreign", "swap", "mounted", "held", "broken", "blank"];
    let [filesystem, table, foreign, swap, mounted, held, broken, blank] =
        names.map(|name| sandbox.blank_disk(name, 64 * MI));
    run("mkfs.ext4", &["-q", &filesystem]);
    run("sh", &["-c", "echo label: gpt | sfdisk -q $0", &table]);
    sandbox.lvm(&format!("vgcreate {}-foreign {foreign}", sandbox.group()));
    run("mkswap", &[&swap]);
    run("mkfs.ext4", &["-q", "-O", "^has_journal", &mounted]);
    fs::create_dir(sandbox.path("mounted")).unwrap();
    run("mount", &["-o", "ro", &mounted, text(&sandbox.path("mounted"))]);
    map_device(&sandbox, "holder", &format!("0 2048 linear {held} 0"));
    // All zeros, but its last sectors cannot be read.
    let unreadable = map_device(&sandbox, "unreadable", &format!("0 131000 linear {broken} 0\n131000 72 error"));
    std::os::unix::fs::symlink(&unreadable, sandbox.path("devices/unreadable")).unwrap();
    soil(blank.as_ref());

    let content = |name: &&str| fs::read(sandbox.path(&format!("{name}.device"))).unwrap();
    let before: Vec<_> = names.iter().map(content).collect();
    let mut berth = Server::prepare(&sandbox, "node1", &["serve", "--config", &claiming_all(&sandbox)]);
    let foreseen = berth.json(&["disk", "list", "--config", "berth.yaml"]);
    assert!(reason(&foreseen, "path", &blank).starts_with("would be claimed"));
    assert!(before == names.iter().map(content).collect::<Vec<_>>(), "listing has changed a disk");

    berth.start();
    let listed = berth.json(&["disk", "list"]);
    for (disk, why) in [
        (&filesystem, "signature: ext4"),
        (&table, "gpt"),
        (&foreign, "-foreign"),
        (&swap, "swap"),
        (&mounted, "mounted at"),
        (&held, "held by"),
        (&unreadable, "could not be probed"),
        (&blank, "in the pool"),
    ] {
        assert!(reason(&listed, "path", disk).contains(why), "{}", reason(&listed, "path", disk));
    }
    assert!(reason(&listed, "serial", "disk0").contains("mounted at"));
    assert!(is_all_zeros(&berth.provide(&Spec::new("all", "block", berth.capacity(&[]))).target));
    assert!(before[..7] == names[..7].iter().map(content).collect::<Vec<_>>());
}

#[test]
fn no_rule_claims_what_lies_on_a_volume_and_no_wildcard_what_may_be_one() {
    let berth = serve_group(&used_group(&[256 * MI]), ",assumeClean=true");
    let (sandbox, other) = (&berth.sandbox, Server::with_pool(""));
    let attach = |file: &std::path::Path| {
        // Under a name that the sandbox cleans up, and that tells nothing of the volume.
        let alias = tempfile::Builder::new().suffix(".device").tempfile_in(sandbox.path("")).unwrap().keep().unwrap().1;
        run("mount", &["--bind", text(file), text(&alias)]);
        run("losetup", &["--find", "--show", text(&alias)])
    };
    let over_logical_volume = attach(&berth.provide(&Spec::new("raw", "block", 64 * MI)).target);
    let below = attach(&other.provide(&Spec::new("raw", "block", 64 * MI)).target);
    let mapped = map_device(sandbox, "stacked", &format!("0 131072 linear {below} 0"));
    let in_files = ["ext4", "btrfs"].map(|kind| {
        let file = other.provide(&Spec::new(kind, kind, 256 * MI)).target.join("image");
        fs::File::create(&file).unwrap().set_len(64 << 20).unwrap();
        attach(&file)
    });
    let plain = sandbox.blank_disk("plain", 64 * MI);

    let verdict = |rule: &str, disk: &str| {
        fs::write(sandbox.path("rule.yaml"), format!("pools: [{{name: new, lvm: new, disks: [{{path: '{rule}'}}]}}]"))
            .unwrap();
        reason(&berth.json(&["disk", "list", "--config", "rule.yaml"]), "path", disk)
    };
    for disk in [&over_logical_volume, &mapped, &in_files[0], &in_files[1]] {
        assert!(verdict(disk, disk).contains("lies on the volume v-"), "{disk}: {}", verdict(disk, disk));
    }
    assert!(verdict("/dev/*", &plain).contains("may be a workload's volume"));
    assert!(verdict(&plain, &plain).starts_with("would be claimed"));
    for disk in [&over_logical_volume, &in_files[0], &in_files[1]] {
        run("losetup", &["--detach", disk]);
    }
}

#[test]
fn a_volume_group_inside_a_volume_is_not_taken_for_the_pool() {
    let other = Server::with_pool("");
    let (sandbox, alias) = (&other.sandbox, other.path("alias.device"));
    fs::write(&alias, "").unwrap();
    run("mount", &["--bind", text(&other.provide(&Spec::new("raw", "block", 64 * MI)).target), text(&alias)]);
    let inner = run("losetup", &["--find", "--show", text(&alias)]);
    run("vgcreate", &["--devices", &inner, sandbox.group(), &inner]);
    let before = fs::read(&inner).unwrap();

    let pool = format!("default=lvm:{}", sandbox.group());
    let berth = Server::launch(sandbox, "second", &["serve", "--pool", &pool]);
    refused(berth.create(&Spec::new("data", "block", MI)), Unavailable, &["no disk holds"]);
    assert!(fs::read(&inner).unwrap() == before);
    run("losetup", &["--detach", &inner]);
}

#[test]
fn a_disk_joins_goes_and_returns() {
    let unplug = |serial| fs::write(nvme(serial).unwrap().join("device/remove"), "1").unwrap();
    let plug_in = || fs::write("/sys/bus/pci/rescan", "1").unwrap();
    let sandbox = Arc::new(Sandbox::new());
    fs::write(sandbox.path("berth.yaml"), claiming(sandbox.group(), "disk[34]", "stripes: 1")).unwrap();
    unplug("disk4");
    let mut berth = Server::serve(&sandbox, &["--config", "berth.yaml"]);
    let safe = berth.provide(&Spec::new("safe", "ext4", 64 * MI));
    write_data(&safe.target, 1).unwrap();

    plug_in();
    eventually("the disk has joined", || pool_field(&berth, "sizeBytes") > 900 * MI);
    await_clean(&berth);
    let spec = Spec::new("exposed", "ext4", 64 * MI);
    let exposed = berth.provide(&spec);
    write_data(&exposed.target, 2).unwrap();

    unplug("disk4");
    eventually("the loss shows", || {
        berth.stats(&exposed).unwrap().volume_condition.unwrap().message.contains("disk that is missing")
    });
    berth.unmount(&exposed);
    berth.crash_and_restart();
    assert_eq!((berth.get(&safe.id).unwrap().1.abnormal, berth.get(&exposed.id).unwrap().1.abnormal), (false, true));
    assert_eq!((pool_field(&berth, "missingDisks"), berth.create(&spec).unwrap().volume_id), (1, exposed.id.clone()));
    refused(berth.stage(&exposed), Unavailable, &["missing"]);
    refused(berth.delete(&exposed.id), Unavailable, &["missing"]);
    for size in [128 * MI, 600 * MI] {
        refused(berth.expand(&safe.id, size), Unavailable, &["missing"]);
    }
    refused(berth.create(&Spec::new("new", "block", MI)), ResourceExhausted, &["missing"]);
    berth.unmount(&safe);
    berth.mount(&safe);
    assert_data(&safe.target, 1);

    plug_in();
    eventually("the disk is back", || !berth.get(&exposed.id).unwrap().1.abnormal);
    berth.mount(&exposed);
    assert_data(&exposed.target, 2);

    // With all of its disks away, a blank one that matches must not become the pool.
    berth.kill();
    sandbox.drop_kernel_state();
    ["disk3", "disk4"].into_iter().for_each(unplug);
    let spare = sandbox.blank_disk("spare", 64 * MI);
    let config = format!("pools: [{{name: default, lvm: {}, disks: [{{path: {spare}}}]}}]", sandbox.group());
    fs::write(sandbox.path("berth.yaml"), config).unwrap();
    berth.start();
    refused(berth.create(&spec), Unavailable, &["pool forget"]);
    assert!(is_all_zeros(spare.as_ref()));
    berth.json(&["pool", "forget", "default"]);
    berth.create(&Spec::new("afresh", "block", MI)).unwrap();
}

#[test]
fn the_only_disk_fails_in_mid_call_and_returns_with_no_restart() {
    let sandbox = Arc::new(Sandbox::new());
    let (disk, link) = (sandbox.blank_disk("below", 128 * MI), sandbox.path("devices/below"));
    fs::remove_file(&link).unwrap();
    // At an offset, or Berth would find its label on the device below and go on there.
    let (sound, failed) = (format!("0 260096 linear {disk} 2048"), "0 260096 error");
    let device = map_device(&sandbox, "flaky", &sound);
    std::os::unix::fs::symlink(&device, link).unwrap();
    let name = mapper_name(device.as_ref()).unwrap();
    let switch_to = |table: &str| {
        run("dmsetup", &["--noudevsync", "load", &name, "--table", table]);
        run("dmsetup", &["--noudevsync", "resume", &name]);
    };
    let berth = Server::serve(&sandbox, &["--config", &claiming_all(&sandbox)]);
    await_clean(&berth);
    let kept = berth.provide(&Spec::new("kept", "block", 16 * MI));
    write_data(&kept.target, 1).unwrap();
    berth.unmount(&kept);

    sandbox.stall_mkfs();
    let spec = Spec::new("slow", "ext4", 16 * MI);
    let (mut controller, request) = (berth.controller(), spec.0.clone());
    let cut_off = RUNTIME.spawn(async move { controller.create_volume(request).await });
    eventually("mkfs runs", || berth.path("waiting").exists());
    switch_to(failed);
    eventually("the loss shows", || berth.get(&kept.id).is_err());
    refused(berth.get(&kept.id), Unavailable, &["stopped answering"]);
    fs::write(berth.path("go"), "").unwrap();
    assert!(RUNTIME.block_on(cut_off).unwrap().is_err());

    switch_to(&sound);
    eventually("the pool is back", || berth.get(&kept.id).is_ok());
    berth.mount(&kept);
    assert_data(&kept.target, 1);
    berth.provide(&spec);
}

#[test]
fn no_group_is_made_while_a_matching_disk_cannot_be_read() {
    let sandbox = Arc::new(Sandbox::new());
    let blank = sandbox.blank_disk("blank", 64 * MI);
    let dead = map_device(&sandbox, "dead", "0 131072 error");
    std::os::unix::fs::symlink(&dead, sandbox.path("devices/dead")).unwrap();
    let berth = Server::serve(&sandbox, &["--config", &claiming_all(&sandbox)]);
    refused(berth.create(&Spec::new("data", "block", MI)), Unavailable, &[&dead]);
    assert!(is_all_zeros(blank.as_ref()));
    fs::remove_file(sandbox.path("devices/dead")).unwrap();
    berth.create(&Spec::new("data", "block", MI)).unwrap();
}

#[test]
fn a_disk_with_no_copy_of_the_metadata_is_found() {
    let sandbox = Arc::new(Sandbox::new());
    let [first, bare] = ["first", "bare"].map(|name| sandbox.blank_disk(name, 64 * MI));
    sandbox.lvm(&format!("pvcreate --metadatacopies 0 {bare}"));
    sandbox.lvm(&format!("vgcreate {} {first} {bare}", sandbox.group()));
    let mut berth = serve_group(&sandbox, "");
    let at = berth.provide(&Spec::new("both", "block", 120 * MI));
    write_data(&at.target, 1).unwrap();
    berth.reboot();
    berth.mount(&at);
    assert_data(&at.target, 1);
}
