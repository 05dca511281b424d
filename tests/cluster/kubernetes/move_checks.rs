//! A move takes a volume only as it is, and only to where it works.

use std::{fs::File, os::unix::fs::FileExt, thread};

use tonic::Code::*;

use super::Lab;
use crate::{block, support::*};

#[test]
fn a_volume_whose_device_is_still_open_does_not_move() {
    let lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 16, "durability", "a");
    let at = lab.mount(0, &volume);
    let device = lab.nodes[0].device(&volume.1);
    let holder = File::options().write(true).open(&device).unwrap();
    lab.nodes[0].unmount(&at);

    refused(lab.nodes[1].stage(&lab.at(1, &volume)), FailedPrecondition, &[text(&device), "open"]);
    let clone = block("clone", 0).from(&volume.1).on(&["b"], &[]);
    match while_counting(&device, || lab.controller.create_patiently(&clone)) {
        Result::Ok(_) => assert_untorn(&lab.nodes[1].provide(&clone).target),
        refusal => refused(refusal, FailedPrecondition, &["written to"]),
    }
    write_data(&device, 1).unwrap();
    drop(holder);
    assert_data(&lab.mount(1, &volume).target, 1);
}

/// Holds a move from `a` to `b` before its seal, with the copy whole, while `meanwhile` runs.
fn move_despite(lab: &mut Lab, volume: &(Spec, String), meanwhile: impl FnOnce(&mut Lab)) -> Mounted {
    lab.interrupt_move(volume, "Adopt");
    lab.trap.open();
    meanwhile(lab);
    lab.controller.start();
    lab.mount(1, volume)
}

#[test]
fn a_write_from_outside_after_the_copy_is_not_lost() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    let at = move_despite(&mut lab, &volume, |lab| {
        let data = lab.controller.path(&format!("pool0/volumes/{}/data.img", volume.1));
        let device = run("losetup", &["--find", "--show", text(&data)]);
        write_data(device.as_ref(), 2).unwrap();
        run("losetup", &["--detach", &device]);
    });
    assert_data(&at.target, 2);
}

#[test]
fn a_device_that_is_attached_after_the_copy_keeps_the_volume_from_being_sealed() {
    let mut lab = Lab::start(&["64Mi", "64Mi"], &[]);
    let volume = lab.provision("data", 4, "durability", "a");
    lab.interrupt_move(&volume, "Adopt");
    let data = lab.controller.path(&format!("pool0/volumes/{}/data.img", volume.1));
    let device = run("losetup", &["--find", "--show", text(&data)]);
    lab.controller.start();
    thread::sleep(std::time::Duration::from_secs(3));
    File::options()
        .write(true)
        .open(&device)
        .and_then(|file| file.write_all_at(b"late", 0).and(file.sync_all()))
        .unwrap();
    run("losetup", &["--detach", &device]);
    assert!(std::fs::read(lab.mount(1, &volume).target).unwrap().starts_with(b"late"));
}

#[test]
fn a_crash_in_an_expansion_during_a_move_does_not_undo_it() {
    let mut lab = Lab::start(&["256Mi", "256Mi"], &[]);
    let mut has_grown = false;
    for step in 1.. {
        let volume = lab.provision(&format!("data{step}"), 4, "durability", "a");
        let mut is_cut_off = false;
        let mut size = 0;
        move_despite(&mut lab, &volume, |lab| {
            lab.nodes[0].count_steps();
            std::fs::write(lab.controller.path("CRASH_AT"), format!("1 {step}")).unwrap();
            is_cut_off = lab.nodes[0].expand(&volume.1, 8 * MI).is_err();
            std::fs::remove_file(lab.controller.path("CRASH_AT")).unwrap();
            lab.nodes[0].crash_and_restart();
            size = lab.nodes[0].get(&volume.1).unwrap().0.capacity_bytes;
        });
        assert_eq!(lab.nodes[1].get(&volume.1).unwrap().0.capacity_bytes, size, "at step {step}");
        if !is_cut_off || has_grown {
            break;
        }
        has_grown = size == 8 * MI;
    }
    assert!(has_grown, "no crash came between the growth of the data and its record");
}

#[test]
fn a_volume_does_not_move_to_a_kernel_that_cannot_mount_it() {
    let mut lab = Lab::start(&["1Gi", "1Gi"], &[]);
    let spec = Spec::new("data", "xfs", MI).with("failover", "durability").with("mkfsOptions", "-i nrext64=1");
    let made = lab.controller.create(&spec.clone().on(&["a"], &[])).unwrap();
    lab.api.bind("data", &made);
    // As an earlier release would have written it.
    let record = lab.controller.path(&format!("pool0/volumes/{}/record.json", made.volume_id));
    edit_record(&record, |record| _ = record.as_object_mut().unwrap().remove("oldestKernel"));
    lab.nodes[1].launcher = OLD_KERNEL.into();
    lab.nodes.iter_mut().for_each(Server::crash_and_restart);

    let volume = (spec, made.volume_id);
    eventually("the move is refused", || {
        lab.nodes[1].stage(&lab.at(1, &volume)).unwrap_err().message().contains("needs Linux 5.19")
    });
    let clone = Spec::new("clone", "xfs", 0).from(&volume.1);
    refused(lab.controller.create(&clone.on(&["b"], &[])), ResourceExhausted, &["needs Linux 5.19"]);
    assert_eq!(lab.counts(), [1, 0]);
}
