//! What rounds have fragmented is joined again while the volume is in use, and no write is lost over it.

use std::{
    os::unix::fs::{FileExt, OpenOptionsExt},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use super::*;

const PAGE: usize = 4096;

#[repr(align(4096))]
struct Page([u8; PAGE]);

/// In use, with data that it shares with its base.
fn followed([a, b]: &[Agent; 2], size: i64) -> Mounted {
    let spec = with_standby("block", size);
    let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
    write_noise(&at.target, 0, size, 0);
    (0..5).for_each(|_| a.round(&at.id, b).unwrap());
    at
}

/// Too few pages to make that MiB hot.
fn scatter(at: &Mounted, mebibyte: i64, pages: i64) {
    let file = fs::File::options().write(true).open(&at.target).unwrap();
    for offset in (0..pages).map(|page| (mebibyte * MI + (2 * page + 1) * 4096).unsigned_abs()) {
        file.write_all_at(&noise(4096, offset), offset).unwrap();
    }
    file.sync_all().unwrap();
}

fn joined(agent: &Agent) -> f64 {
    agent.metric(&["berth_defragmented_bytes_total"]) / f64::from(1 << 20)
}

#[test]
fn the_worst_parts_come_first_and_stay_shared_with_the_base() {
    let mut agents = on_xfs("");
    let at = followed(&agents, 48 * MI);
    agents[0].crash_and_restart();
    let [a, b] = &agents;
    (0..44).for_each(|mebibyte| scatter(&at, mebibyte, if mebibyte < 4 { 20 } else { 30 }));
    scatter(&at, 45, 10);
    let (expected, file) = (a.bytes_of(&at.id), a.file(&at.id, "data.img"));
    let room = || a.json(&["pool", "list"])[0]["availableBytes"].clone();
    let before = room();

    a.round(&at.id, b).unwrap();
    assert_eq!(joined(a), 40.0);
    assert!((180..240).contains(&extent_count(&file)), "{}", extent_count(&file));
    assert_eq!([(); 2].map(|()| a.sent_during(|| a.round(&at.id, b).unwrap())), [0.0; 2]);
    assert_eq!((joined(a), shared_size(&file), allocated(&file) / MI), (44.0, 48 * MI, 48));
    assert!(a.bytes_of(&at.id) == expected && b.bytes_of(&standby_id(&at.id)) == expected);
    eventually("the pool has its room", || room() == before);
}

#[test]
fn nothing_is_rewritten_in_a_pool_that_forbids_it_or_while_no_pod_uses_it() {
    for options in [",defragment=False", ""] {
        let agents = on_xfs(options);
        let (at, [a, b]) = (followed(&agents, 4 * MI), &agents);
        scatter(&at, 1, 30);
        options.is_empty().then(|| a.unmount(&at));
        a.round(&at.id, b).unwrap();
        assert!(joined(a) == 0.0 && extent_count(&a.file(&at.id, "data.img")) > 60, "{options}");
    }
}

#[test]
fn a_part_with_a_hole_is_left_alone() {
    let ([a, b], spec) = (on_xfs(""), with_standby("block", 4 * MI).with("provisioning", "thin"));
    let at = a.use_volume(&spec, &a.create_unpinned(&spec).unwrap());
    a.round(&at.id, &b).unwrap();
    scatter(&at, 1, 128);
    a.round(&at.id, &b).unwrap();
    assert!(joined(&a) == 0.0 && allocated(&a.file(&at.id, "data.img")) < MI);
}

/// Overwrites each of its pages with a number, after checking that it has the last one.
fn overwrite(device: &fs::File, pages: Vec<u64>, stop: &AtomicBool) {
    let (mut dice, mut numbers, mut page) = (Dice(seed() ^ pages[0]), vec![None; pages.len()], Page([0; PAGE]));
    let check = |index: usize, number: Option<u64>, page: &mut Page| {
        device.read_exact_at(&mut page.0, pages[index]).unwrap();
        assert!(number.is_none_or(|it| page.0[..] == it.to_le_bytes().repeat(PAGE / 8)), "a write is lost");
    };
    for number in (1..).take_while(|_| !stop.load(Relaxed)) {
        let index = usize::try_from(dice.roll(pages.len() as u64)).unwrap();
        check(index, numbers[index].replace(number), &mut page);
        page.0.copy_from_slice(&number.to_le_bytes().repeat(PAGE / 8));
        device.write_all_at(&page.0, pages[index]).unwrap();
        thread::sleep(std::time::Duration::from_micros(dice.roll(2000)));
    }
    numbers.into_iter().enumerate().for_each(|(index, number)| check(index, number, &mut page));
}

#[test]
fn no_write_is_lost_that_comes_meanwhile() {
    const WRITERS: usize = 4;
    let agents = on_xfs("");
    let (at, [a, b], stop) = (followed(&agents, 16 * MI), &agents, AtomicBool::new(false));
    let device = fs::File::options().read(true).write(true).custom_flags(nix::libc::O_DIRECT).open(&at.target).unwrap();
    let (goal, rounds) = if is_soak() { (1000.0, 20_000) } else { (20.0, 400) };
    let is_reached = thread::scope(|scope| {
        for first in 0..WRITERS {
            let (device, stop, pages) = (&device, &stop, (0..16 << 20).step_by(PAGE).skip(first).step_by(WRITERS));
            scope.spawn(move || overwrite(device, pages.collect(), stop));
        }
        let rounding =
            scope.spawn(|| (0..rounds).any(|_| a.round(&at.id, b).map(|()| joined(a) >= goal).unwrap())).join();
        stop.store(true, Relaxed);
        rounding.unwrap()
    });
    assert!(is_reached, "only {} MiB were joined", joined(a));
    a.round(&at.id, b).unwrap();
    assert!(b.bytes_of(&standby_id(&at.id)) == a.bytes_of(&at.id));
}
