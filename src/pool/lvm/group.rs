//! A volume group in use: its last known layout, its clean extents, and turns at changing it.
//!
//! Clean extents are noted in the state directory, beside the group's sequence number. Anyone else
//! could dirty them only by making a logical volume and removing it again, which takes two commits.
//! So the note is dropped when two are unaccounted for, and losing it only costs a wipe.

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::{
    layout::{self, Layout, LogicalVolume},
    plan::{self, DiskExtents},
    tags,
};
use crate::{
    linux::{Device, Doing, SysError, durable, lvm_label, lvm_shell::LvmShell, mapper},
    pool::{record, spec::GroupSpec},
    volume::Bytes,
};

const NOTE: &str = "clean.json";
/// More than any thin command makes.
pub const MOST_COMMITS: u64 = 16;
const STRIPE_SIZE: Bytes = Bytes(128 << 10);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub uuid: String,
    seqno: u64,
    pub clean: DiskExtents,
    /// Where the disks were last seen.
    pub devices: Vec<PathBuf>,
}

impl Note {
    pub fn read(dir: &Path) -> Self {
        record::read(&dir.join(NOTE)).unwrap_or_default()
    }
}

#[derive(Clone, Default)]
pub struct State {
    pub layout: Layout,
    pub note: Note,
    pub stopping: bool,
    /// A command or a read has failed, and the disks have not been checked since.
    pub is_suspect: bool,
    pub write_failure: Option<String>,
    pub read_only_disk: Option<PathBuf>,
    /// Why a disk is not being emptied right now.
    pub removal_obstacle: Option<String>,
}

impl State {
    pub fn unclean(&self) -> DiskExtents {
        let mut free: DiskExtents =
            self.layout.disks.iter().map(|(uuid, disk)| (uuid.clone(), disk.free.clone())).collect();
        for (uuid, extents) in &mut free {
            self.note.clean.get(uuid).into_iter().for_each(|clean| plan::subtract(extents, clean));
        }
        free
    }
}

pub struct Group {
    pub spec: GroupSpec,
    pub dir: PathBuf,
    /// Never held while LVM runs, so that reads do not wait.
    pub state: Mutex<State>,
    pub changed: Condvar,
    shell: Mutex<LvmShell>,
    /// Until then the disks may be another group's of the same name, which the note must not remember.
    is_accepted: AtomicBool,
}

/// The sole right to run LVM's commands on the group. LVM would make them take turns anyway.
pub struct Turn<'a> {
    pub group: &'a Group,
    pub shell: MutexGuard<'a, LvmShell>,
}

/// How a logical volume starts.
#[derive(Clone, Copy)]
pub struct New<'a> {
    pub tags: &'a [String],
    pub active: bool,
}

impl Group {
    pub fn new(spec: &GroupSpec, dir: PathBuf, note: Note) -> Self {
        let state = Mutex::new(State { note, ..State::default() });
        let shell = Mutex::new(LvmShell::new(&dir));
        Self { spec: spec.clone(), shell, dir, state, changed: Condvar::new(), is_accepted: false.into() }
    }

    /// For commands that need no knowledge of the free space.
    pub fn blind_turn(&self) -> Turn<'_> {
        Turn { group: self, shell: self.shell.lock() }
    }

    /// Catches up first with whatever someone else has changed.
    pub fn turn(&self) -> Result<Turn<'_>, SysError> {
        let mut turn = self.blind_turn();
        let seqno = lvm_label::seqno(turn.shell.devices());
        if seqno != Some(self.state.lock().layout.seqno) {
            turn.refresh()?;
        }
        Ok(turn)
    }

    pub fn is_readable(&self) -> bool {
        let disks = self.state.lock().note.devices.clone();
        lvm_label::expect_readable(&disks).is_ok()
    }

    /// Sleeps, and says whether the pool is being closed.
    pub fn rest(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| !state.stopping, time);
        state.stopping
    }

    pub fn volume(&self, name: &str) -> Option<LogicalVolume> {
        self.state.lock().layout.volumes.get(name).cloned()
    }

    pub fn active_device(&self, name: &str) -> Result<Device, SysError> {
        let found = mapper::find(Some(&self.spec.name), name)?.into_iter().find(|device| !device.read_only);
        found.ok_or(nix::errno::Errno::ENODEV).doing(|| format!("find the device of {}", self.path_of(name)))
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.spec.name)
    }

    pub fn striping(&self, stripes: usize) -> String {
        let size = STRIPE_SIZE.min(self.state.lock().layout.extent);
        if stripes > 1 { format!("-i {stripes} -I {}k", size.0 >> 10) } else { "-i 1".into() }
    }
}

impl Turn<'_> {
    pub fn refresh(&mut self) -> Result<(), SysError> {
        self.refresh_after(0)
    }

    pub fn refresh_after(&mut self, own_commits: u64) -> Result<(), SysError> {
        let layout = Layout::read(&mut self.shell, &self.group.spec.name)?;
        let note = self.group.state.lock().note.clone();
        if layout.uuid == note.uuid && layout.seqno < note.seqno && layout.missing_disks() > 0 {
            let why = "the latest is on a disk that is missing, and a change now would lose records";
            return Err(std::io::Error::other(why)).doing(|| "use the volume group's metadata".into());
        }
        let devices = self.shell.devices().to_vec();
        self.update(|State { layout: known, note, .. }| {
            if note.uuid != layout.uuid || !(note.seqno..=note.seqno + own_commits + 1).contains(&layout.seqno) {
                if plan::total(&note.clean) > 0 {
                    tracing::warn!("the volume group was changed unseen, so its free space is wiped again");
                }
                note.clean.clear();
            }
            let still_free = |(uuid, disk): (&String, &layout::PhysicalVolume)| {
                Some((uuid.clone(), note.clean.get(uuid)?.intersection(&disk.free).collect()))
            };
            let clean = layout.disks.iter().filter_map(still_free).collect();
            *note = Note { uuid: layout.uuid.clone(), seqno: layout.seqno, clean, devices };
            *known = layout;
        })
    }

    /// Edits the state, and makes the note durable.
    pub fn update(&mut self, edit: impl FnOnce(&mut State)) -> Result<(), SysError> {
        let mut state = self.group.state.lock();
        let before = state.note.clone();
        edit(&mut state);
        let after = state.note.clone();
        drop(state);
        self.group.changed.notify_all();
        if after != before && self.group.is_accepted.load(Ordering::Relaxed) { self.write(&after) } else { Ok(()) }
    }

    /// The group is known to be the pool's.
    pub fn accept(&mut self) -> Result<(), SysError> {
        self.group.is_accepted.store(true, Ordering::Relaxed);
        let note = self.group.state.lock().note.clone();
        if note == Note::read(&self.group.dir) { Ok(()) } else { self.write(&note) }
    }

    fn write(&self, note: &Note) -> Result<(), SysError> {
        durable::replace(&self.group.dir.join(NOTE), &record::encode(note)?)
    }

    /// LVM leaves what it has written in the disks' caches, where a power cut would drop it.
    pub fn flush(&self) -> Result<(), SysError> {
        self.shell.devices().iter().try_for_each(|disk| durable::sync(disk))
    }

    fn commit(&mut self, command: &str) -> Result<(), SysError> {
        let outcome = self.shell.run(&format!("{command} -qq")).and_then(|_| self.flush());
        outcome.inspect_err(|_| self.group.state.lock().is_suspect = true)
    }

    /// Runs a command that changes the metadata, and reads the layout again. `-qq` declines any question.
    pub fn change(&mut self, command: &str) -> Result<(), SysError> {
        let outcome = self.commit(command);
        let refreshed = self.refresh_after(MOST_COMMITS);
        outcome.and(refreshed)
    }

    /// As `change`, for a command of one commit whose effect `edit` can apply without a new report.
    fn change_once(&mut self, command: &str, edit: impl FnOnce(&mut State)) -> Result<(), SysError> {
        if let Err(error) = self.commit(command) {
            return self.refresh_after(1).and(Err(error));
        }
        self.update(|state| {
            state.layout.seqno += 1;
            state.note.seqno += 1;
            edit(state);
        })
    }

    /// Gives exactly these extents to a logical volume. With `new` it is made.
    pub fn allocate(
        &mut self,
        name: &str,
        segment: &DiskExtents,
        stripes: usize,
        new: Option<New>,
    ) -> Result<(), SysError> {
        let (extents, striping) = (plan::total(segment), self.group.striping(stripes));
        let place = self.group.state.lock().layout.spell(segment);
        let command = match new {
            Some(New { tags, active }) => {
                let activation = if active { "-ay" } else { "-an" };
                let (flags, group) = (tags::replace(&[], tags).0, &self.group.spec.name);
                format!(
                    "lvcreate {activation} -Zn --setautoactivation n --alloc normal -l {extents} {striping} -n {name}{flags} {group}{place}"
                )
            }
            None => format!("lvextend --alloc normal -l +{extents} {striping} {}{place}", self.group.path_of(name)),
        };
        self.change_once(&command, |State { layout, note, .. }| {
            for (uuid, taken) in segment {
                let sets = [layout.disks.get_mut(uuid).map(|disk| &mut disk.free), note.clean.get_mut(uuid)];
                sets.into_iter().flatten().for_each(|set| plan::subtract(set, taken));
            }
            let added = layout.bytes(extents);
            let volume = layout.volumes.entry(name.into()).or_default();
            volume.size = volume.size.plus(added);
            volume.tags.extend_from_slice(new.map_or(&[], |new| new.tags));
        })
    }

    pub fn set_tags(&mut self, name: &str, new: &[String]) -> Result<(), SysError> {
        let (flags, all) = tags::replace(&self.group.volume(name).unwrap_or_default().tags, new);
        self.change_once(&format!("lvchange{flags} {}", self.group.path_of(name)), |state| {
            state.layout.volumes.entry(name.into()).and_modify(|volume| volume.tags = all);
        })
    }

    pub fn set_active(&mut self, name: &str, active: bool) -> Result<(), SysError> {
        let flags = if active { "-ay --ignoreactivationskip --activationmode complete" } else { "-an" };
        self.shell.run(&format!("lvchange -qq {flags} {}", self.group.path_of(name))).map(drop)
    }

    pub fn activate(&mut self, name: &str) -> Result<Device, SysError> {
        self.group
            .active_device(name)
            .or_else(|_| self.set_active(name, true).and_then(|()| self.group.active_device(name)))
    }

    /// Has LVM load the table again, and resume the device.
    pub fn reload(&mut self, name: &str) -> Result<(), SysError> {
        self.shell.run(&format!("lvchange -qq --refresh {}", self.group.path_of(name))).map(drop)
    }

    /// Fails while the volume is open. Its extents become free and unclean.
    pub fn remove(&mut self, name: &str) -> Result<(), SysError> {
        if self.group.volume(name).is_none() {
            return Ok(());
        }
        // LVM would take the snapshots along.
        let volumes = self.group.state.lock().layout.volumes.clone();
        if let Some((snapshot, _)) = volumes
            .iter()
            .find(|(_, other)| other.origin == name && other.pool.is_empty() && !other.has_tag(tags::SCRATCH))
        {
            let why = format!("it has the snapshot {snapshot}, which is not Berth's; remove that first");
            return Err(std::io::Error::other(why)).doing(|| "remove the logical volume".into());
        }
        self.change(&format!("lvremove -f {}", self.group.path_of(name)))
    }
}
