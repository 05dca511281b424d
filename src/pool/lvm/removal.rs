//! Empties a disk while its volumes run, and takes it out of the group. A tag on the disk outlasts a crash.
//!
//! LVM refuses most changes to a volume that `pvmove` has, so each piece is moved within one short turn.

use std::{
    io,
    ops::Range,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use super::{
    cleaner,
    group::{Group, State, Turn},
    layout::{Layout, PhysicalVolume, count},
    plan::{self, DiskExtents},
    tags, thin,
};
use crate::{
    linux::{
        Doing, SysError,
        command::{self, Running},
        durable,
    },
    pool::{Removal, RemovalError, RemovalOrder},
    volume::{Bytes, VolumeId},
};

const FIRST_PIECE: Bytes = Bytes::mebi(64);
const LARGEST_PIECE: Bytes = Bytes::mebi(16 << 10);
/// Pieces grow while copying one takes less than this.
const PIECE_TIME: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// The size of the disks that are being removed, and what is still on them.
pub fn pending(layout: &Layout) -> (Bytes, Bytes) {
    let sum = |of: fn(&PhysicalVolume) -> u64| layout.disks.values().filter(|it| it.is_being_removed()).map(of).sum();
    (layout.bytes(sum(|disk| disk.extents)), layout.bytes(sum(|disk| disk.used_extents)))
}

/// A thin pool's parts and its spare metadata are listed in brackets.
fn is_ours(volume: &str) -> bool {
    let name = volume.trim_matches(['[', ']']);
    name.parse::<VolumeId>().is_ok() || name.starts_with("berth_") || name.ends_with("_pmspare")
}

fn expect_ours<'a>(mut volumes: impl Iterator<Item = &'a str>) -> Result<(), String> {
    let foreign = volumes.find(|volume| !volume.is_empty() && !is_ours(volume));
    foreign.map_or(Ok(()), |name| Err(format!("it holds {name}, which Berth did not make; move that with pvmove")))
}

fn find(group: &Group, path: &Path) -> Option<PhysicalVolume> {
    let is_it = |disk: &&PhysicalVolume| disk.path.as_deref().map(Path::new) == Some(path);
    group.state.lock().layout.disks.values().find(is_it).cloned()
}

fn check_room(state: &State, disk: &PhysicalVolume, least_size: Bytes) -> Result<(), String> {
    let (layout, (leaving, to_move)) = (&state.layout, pending(&state.layout));
    if layout.missing_disks() > 0 {
        return Err(super::MISSING_DISK.into());
    } else if layout.disks.values().filter(|it| !it.is_being_removed()).count() < 2 {
        return Err("it is the pool's last; add another first, or evacuate the node".into());
    }
    let elsewhere = layout.free().minus(layout.bytes(count(&disk.free))).plus(cleaner::being_wiped(state));
    let needed = layout.bytes(disk.used_extents).plus(to_move).plus(thin::reserve(layout));
    let size = layout.size.minus(leaving).minus(layout.bytes(disk.extents));
    match needed.minus(elsewhere).max(least_size.minus(size)).round_up(layout.extent) {
        Bytes(0) => Ok(()),
        lacking => Err(format!("the other disks lack {lacking}; add a disk first, or free that much")),
    }
}

pub fn order(
    group: &Group,
    path: &Path,
    least_size: Bytes,
    order: RemovalOrder,
) -> Result<Option<Removal>, RemovalError> {
    let cancel = order == RemovalOrder::Cancel;
    if find(group, path).is_some_and(|disk| disk.is_being_removed() == cancel) {
        if order == RemovalOrder::Watch {
            return Err(RemovalError::Refused("someone has called that off".into()));
        }
        let mut turn = group.blind_turn();
        turn.refresh().and_then(|()| turn.abort_move())?;
        match find(group, path).filter(|disk| disk.is_being_removed() == cancel) {
            Some(_) if cancel => {
                turn.change(&format!("pvchange --allocatable y --deltag {} {}", tags::REMOVING, path.display()))?
            }
            Some(disk) => {
                check_room(&group.state.lock(), &disk, least_size).map_err(RemovalError::Refused)?;
                let report = turn.shell.run(&format!("pvs --segments -o pvseg_start,lv_name {}", path.display()))?;
                let rows = report.as_object().into_iter().flat_map(|all| all.values().filter_map(|it| it.as_array()));
                expect_ours(rows.flatten().filter_map(|row| row["lv_name"].as_str())).map_err(RemovalError::Refused)?;
                tracing::warn!(group = group.spec.name, disk = ?path, "emptying a disk, as ordered");
                turn.change(&format!("pvchange --allocatable n --addtag {} {}", tags::REMOVING, path.display()))?;
            }
            None => {}
        }
        group.state.lock().removal_obstacle = None;
    }
    Ok(find(group, path).map(|disk| {
        let state = group.state.lock();
        Removal { remaining: state.layout.bytes(disk.used_extents), obstacle: state.removal_obstacle.clone() }
    }))
}

pub fn run(group: &Group) {
    let mut piece = FIRST_PIECE;
    loop {
        let idle = |state: &mut State| !state.stopping && !state.layout.disks.values().any(|it| it.is_being_removed());
        group.changed.wait_while(&mut group.state.lock(), idle);
        // Lets the calls that waited for the last piece have their turn.
        if group.rest(POLL) {
            return;
        }
        let outcome = step(group, piece);
        group.state.lock().removal_obstacle = outcome.as_ref().err().map(ToString::to_string);
        match outcome {
            Ok((moved, time)) if time < PIECE_TIME => piece = piece.max(moved.plus(moved)).min(LARGEST_PIECE),
            Ok((moved, time)) if time > PIECE_TIME * 3 => piece = Bytes(moved.0 / 2).max(FIRST_PIECE),
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(group = group.spec.name, %error, "the emptying of a disk is put off");
                piece = FIRST_PIECE;
                group.rest(PAUSE_AFTER_FAILURE);
            }
        }
    }
}

fn put_off<T>(why: impl ToString) -> Result<T, SysError> {
    Err(io::Error::other(why.to_string())).doing(|| "empty the disk".into())
}

/// Returns how much it has moved, and how long the copying took.
fn step(group: &Group, piece: Bytes) -> Result<(Bytes, Duration), SysError> {
    let mut turn = group.blind_turn();
    turn.refresh().and_then(|()| turn.abort_move())?;
    let layout = group.state.lock().layout.clone();
    let Some((uuid, disk)) = layout.disks.iter().find(|(_, disk)| disk.is_being_removed()) else {
        return Ok(Default::default());
    };
    let Some(path) = disk.path.as_ref().filter(|_| layout.missing_disks() == 0) else {
        return put_off(super::MISSING_DISK);
    };
    if turn.has_move() {
        return put_off("someone else's pvmove is at work in the group");
    }
    expect_ours(disk.segments.iter().map(|(volume, _)| volume.as_str())).or_else(put_off)?;
    if disk.segments.is_empty() {
        // Its label stays, so that no rule takes it for a blank disk.
        turn.change(&format!("vgreduce {} {path}", group.spec.name))?;
        let others = turn.shell.devices().iter().filter(|device| *device != Path::new(path)).cloned().collect();
        turn.shell.see_only(others);
        tracing::warn!(group = group.spec.name, disk = path, "removed a disk");
        return turn.refresh().map(|()| Default::default());
    }
    // A copy's snapshot, or a wipe, ends soon.
    let is_passing = |name: &String| {
        let mut scratch = layout.volumes.iter().filter(|(_, it)| it.has_tag(tags::SCRATCH));
        scratch.any(|(its, volume)| its == name || volume.origin == *name)
    };
    let Some((_, from)) = disk.segments.iter().find(|(volume, _)| !is_passing(volume)) else {
        return put_off("what is left on it is being copied or wiped");
    };
    let roomiest = layout.disks.iter().max_by_key(|(_, disk)| count(&disk.free));
    let longest = |disk: &PhysicalVolume| disk.free.iter().max_by_key(|range| range.end - range.start).cloned();
    let Some((other, to)) = roomiest.and_then(|(uuid, disk)| Some((uuid, longest(disk)?))) else {
        return put_off("the other disks are full; add a disk, or free space");
    };
    let length = layout.extents(piece).min(from.end - from.start).min(to.end - to.start);
    let part = |uuid: &String, range: &Range<u64>| {
        DiskExtents::from([(uuid.clone(), std::iter::once(range.start..range.start + length).collect())])
    };
    let time = turn.move_extents(&part(uuid, from), &part(other, &to))?;
    Ok((layout.bytes(length), time))
}

impl Turn<'_> {
    fn has_move(&self) -> bool {
        self.group.state.lock().layout.volumes.keys().any(|name| name.starts_with("[pvmove"))
    }

    fn pvmove(&mut self, flags: &[&str]) -> Result<(), SysError> {
        let outcome = command::run(self.shell.command()?.arg("pvmove").args(flags), DEADLINE);
        let noted = self.flush().and_then(|()| self.refresh_after(super::group::MOST_COMMITS));
        outcome.map_err(io::Error::other).doing(|| "move extents".into()).and(noted)
    }

    /// Undoes a move of Berth's that was cut off. Its source is whole until its end.
    pub fn abort_move(&mut self) -> Result<(), SysError> {
        let disks = self.group.state.lock().layout.disks.clone();
        let mut sources = disks.values().filter(|disk| disk.is_being_removed()).filter_map(|disk| disk.path.as_ref());
        sources.try_for_each(|path| if self.has_move() { self.pvmove(&["--abort", path]) } else { Ok(()) })
    }

    fn move_extents(&mut self, from: &DiskExtents, to: &DiskExtents) -> Result<Duration, SysError> {
        // A move that is cut off leaves data there.
        self.update(|State { note, .. }| {
            to.iter().for_each(|(uuid, taken)| plan::subtract(note.clean.entry(uuid.clone()).or_default(), taken));
        })?;
        let moved = self.mirror(from, to).and_then(|time| self.end_move().map(|()| time));
        moved.inspect_err(|_| _ = self.refresh_after(super::group::MOST_COMMITS).and_then(|()| self.abort_move()))
    }

    /// Left to itself, `pvmove` would switch to a copy that is still in its disk's cache. So it only starts the mirror.
    fn mirror(&mut self, from: &DiskExtents, to: &DiskExtents) -> Result<Duration, SysError> {
        let places = [from, to].map(|extents| self.group.state.lock().layout.spell(extents).trim().to_owned());
        let flags = ["pvmove", "--atomic", "--alloc", "anywhere", "--interval", "+86400"];
        let mut pvmove = Running::start(self.shell.command()?.args(flags).args(places))?;
        let (start, mut begun) = (Instant::now(), None);
        loop {
            if let Some(complaints) = pvmove.outcome() {
                return put_off(complaints.split_whitespace().collect::<Vec<_>>().join(" "));
            }
            let report = self.shell.run(&format!("lvs --all -o lv_name,copy_percent {}", self.group.spec.name))?;
            let is_mirror =
                |row: &&serde_json::Value| row["lv_name"].as_str().is_some_and(|it| it.starts_with("[pvmove"));
            if let Some(mirror) = report["lv"].as_array().into_iter().flatten().find(is_mirror) {
                let begun = begun.get_or_insert_with(Instant::now);
                if mirror["copy_percent"] == "100.00" {
                    return Ok(begun.elapsed());
                }
            }
            if start.elapsed() > DEADLINE {
                return put_off("a piece could not be copied in time; see the kernel's log");
            }
            thread::sleep(POLL);
        }
    }

    /// From the switch on, writes reach only the new place. So the disks are flushed all through it, for its metadata.
    fn end_move(&mut self) -> Result<(), SysError> {
        self.flush()?;
        let (disks, (ended, end)) = (self.shell.devices().to_vec(), std::sync::mpsc::channel::<()>());
        thread::scope(|scope| {
            let flush = move || {
                while end.recv_timeout(Duration::from_millis(1)) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                    disks.iter().for_each(|disk| _ = durable::sync(disk));
                }
            };
            thread::Builder::new().spawn_scoped(scope, flush).doing(|| "start a thread".into())?;
            (self.pvmove(&["--interval", "1"]), drop(ended)).0
        })
    }
}
