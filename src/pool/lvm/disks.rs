//! A group's disks: finding them, claiming blank ones, and noticing those that go and return.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    group::{Group, Note, State, Turn},
    layout::Layout,
    tags, thin,
};
use crate::{
    linux::{
        self, SysError, disk,
        lvm_label::{self, Label},
        mapper,
    },
    volume::VolumeId,
};

const TICK: Duration = Duration::from_secs(1);
/// How soon a change by someone else, or a disk that fails in place, is noticed.
const RECHECK: Duration = Duration::from_secs(15);
/// Room for some 5,000 records, where LVM's default has room for 300.
const METADATA_SIZE: &str = "16m";

/// Two pools whose rules overlap must not both take one disk.
static CLAIMING: Mutex<()> = Mutex::new(());

/// Another group of the same name is taken only before any is open, and only if ours is not there.
fn members(name: &str, layout: &Layout, note: &Note, labelled: Vec<(PathBuf, Label)>) -> Vec<PathBuf> {
    let is_ours = |label: &Label| {
        label.group.as_ref().is_some_and(|(its, id)| its == name && *id == note.uuid)
            || (label.group.is_none() && layout.disks.keys().any(|id| id.replace('-', "") == label.disk_id))
    };
    let any_will_do = layout.uuid.is_empty() && !labelled.iter().any(|(_, label)| is_ours(label));
    let is_namesake = |label: &Label| label.group.as_ref().is_some_and(|(its, _)| its == name);
    labelled
        .into_iter()
        .filter(|(_, label)| is_ours(label) || (any_will_do && is_namesake(label)))
        .map(|(path, _)| path)
        .collect()
}

impl Turn<'_> {
    /// Resumes what a killed LVM left suspended. With `all`, also points tables at disks that have returned.
    pub fn reload_devices(&mut self, all: bool) -> Result<(), SysError> {
        let layout = self.group.state.lock().layout.clone();
        let active: Vec<_> = linux::whole_devices()?
            .iter()
            .filter_map(|name| Some((linux::volume_on(name)?, mapper::is_suspended(name))))
            .collect();
        let parts = ["-tpool", "_tdata", "_tmeta"]
            .map(|part| mapper::find(Some(&self.group.spec.name), &format!("{}{part}", thin::POOL)));
        let pool_is_due = parts.iter().flatten().flatten().any(|device| all || mapper::is_suspended(&device.name));
        let pool = (pool_is_due && thin::pool(&layout).is_some()).then(|| thin::POOL.to_owned());
        let volumes = active.into_iter().filter(|(_, suspended)| all || *suspended).map(|(id, _)| id.to_string());
        let mut due = pool
            .into_iter()
            .chain(volumes)
            .filter(|name| layout.volumes.get(name).is_some_and(|lv| !lv.on_missing_disk));
        due.try_for_each(|name| self.reload(&name))
    }

    /// Looks at every device only when the disks are not where they were. False if there is none.
    pub fn find_disks(&mut self) -> Result<bool, SysError> {
        let State { layout, note, .. } = self.group.state.lock().clone();
        let mut found = members(&self.group.spec.name, &layout, &note, lvm_label::scan(Some(&note.devices))?);
        if found.len() < note.devices.len().max(1) || layout.missing_disks() > 0 {
            found = members(&self.group.spec.name, &layout, &note, lvm_label::scan(None)?);
        }
        self.shell.see_only(found);
        if self.shell.devices().is_empty() {
            return Ok(false);
        }
        self.refresh().map(|()| true)
    }

    /// Takes back the disks that have returned, and notes those that are new to Berth.
    pub fn welcome_disks(&mut self) -> Result<(), SysError> {
        let (spec, disks) = (&self.group.spec, self.group.state.lock().layout.disks.clone());
        for path in disks.values().filter(|disk| disk.missing).filter_map(|disk| disk.path.as_ref()) {
            tracing::info!(disk = path, "a disk has returned");
            self.change(&format!("vgextend --restoremissing {} {path}", spec.name))?;
        }
        if self.group.state.lock().layout.missing_disks() > 0 {
            return Ok(());
        }
        for (uuid, disk) in disks.iter().filter(|(_, disk)| !disk.tags.iter().any(|tag| tag == tags::SEEN)) {
            // Tagged first, so that the word is taken once and never covers what Berth has written.
            self.change(&format!("pvchange --addtag {} {}", tags::SEEN, disk.path.as_deref().unwrap_or_default()))?;
            self.update(|State { layout, note, .. }| {
                let vouched = layout.disks.get(uuid).filter(|_| spec.assume_clean);
                note.clean.extend(vouched.map(|disk| (uuid.clone(), disk.free.clone())));
            })?;
        }
        Ok(())
    }
}

/// Makes the group from the blank disks that match its rules, or adds them. False if there were none.
pub fn claim(group: &Group, is_new: bool) -> Result<bool, SysError> {
    if group.spec.disks.is_empty() {
        return Ok(false);
    }
    let members = group.blind_turn().shell.devices().to_vec();
    let _claiming = CLAIMING.lock();
    let wanted = disk::all()?.into_iter().filter(|disk| !members.contains(&disk.path()) && group.spec.wants(disk));
    let (blank, others): (Vec<_>, Vec<_>) = wanted.partition(|disk| disk.check_blank().is_ok());
    let [blank, others] = [blank, others].map(|disks| disks.iter().map(disk::Disk::path).collect::<Vec<_>>());
    if is_new && !blank.is_empty() {
        // One that cannot be read may hold this very group.
        lvm_label::expect_readable(&others)?;
        clear_dead_links(&group.spec.name);
    }
    for (index, path) in blank.iter().enumerate() {
        tracing::warn!(group = group.spec.name, disk = ?path, "claiming a blank disk");
        let verb = if is_new && index == 0 { "vgcreate" } else { "vgextend" };
        let mut turn = if verb == "vgcreate" { group.blind_turn() } else { group.turn()? };
        let mut devices = [turn.shell.devices(), std::slice::from_ref(path)].concat();
        devices.sort();
        turn.shell.see_only(devices);
        turn.change(&format!("{verb} --metadatasize {METADATA_SIZE} {} {}", group.spec.name, path.display()))?;
        turn.welcome_disks()?;
    }
    Ok(!blank.is_empty())
}

/// A lost group's directory in /dev would keep LVM from making another of its name.
fn clear_dead_links(group: &str) {
    let dir = Path::new("/dev").join(group);
    for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_volume = name.parse::<VolumeId>().is_ok() || name.starts_with("berth_");
        if is_volume && mapper::find(Some(group), &name).is_ok_and(|devices| devices.is_empty()) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let _ = fs::remove_dir(dir);
}

/// Watches the disks and the thin pool until the pool closes. While no thin volume is written to, a tick runs nothing.
pub fn watch(group: &Group) {
    let (mut devices, mut checked, mut writes) = (Vec::new(), Instant::now(), None);
    while !group.rest(TICK) {
        let now = linux::whole_devices()
            .unwrap_or_default()
            .into_iter()
            .filter(|name| linux::volume_on(name).is_none() && !name.starts_with("dm-"));
        let now: Vec<_> = now.filter(|name| lvm_label::is_connected(name.as_ref())).collect();
        let due = now != devices || group.state.lock().is_suspect || checked.elapsed() > RECHECK;
        if due {
            (devices, checked) = (now, Instant::now());
        }
        let outcomes =
            [if due { check_disks_and_writes(group) } else { Ok(()) }, check_thin_pool(group, due, &mut writes)];
        for error in outcomes.into_iter().filter_map(Result::err) {
            tracing::warn!(group = group.spec.name, %error, "cannot look after the volume group");
        }
    }
}

/// Disks that can be read may still refuse writes. After a failure, a commit that changes nothing tells.
fn check_disks_and_writes(group: &Group) -> Result<(), SysError> {
    let mut outcome = check_disks(group);
    let State { is_suspect, write_failure, layout, .. } = group.state.lock().clone();
    if is_suspect || write_failure.is_some() {
        let mut failure = None;
        if layout.missing_disks() == 0 {
            let written =
                group.blind_turn().change(&format!("vgchange --deltag {} {}", tags::SCRATCH, group.spec.name));
            failure = written.as_ref().err().map(|error| format!("its disks take no writes: {error}"));
            outcome = outcome.and(written);
        }
        let mut state = group.state.lock();
        (state.is_suspect, state.write_failure) = (false, failure);
    }
    outcome
}

fn check_disks(group: &Group) -> Result<(), SysError> {
    let mut turn = group.blind_turn();
    let was_whole = group.state.lock().layout.missing_disks() == 0;
    if !turn.find_disks()? {
        // With no disk left LVM can say nothing.
        return turn.update(|State { layout, .. }| {
            layout.disks.values_mut().for_each(|disk| (disk.missing, disk.path) = (true, None));
            layout.volumes.values_mut().for_each(|volume| volume.on_missing_disk = true);
        });
    }
    // A disk that someone has added by hand is missing until it is looked for.
    if was_whole && group.state.lock().layout.missing_disks() > 0 {
        turn.find_disks()?;
    }
    turn.welcome_disks()?;
    if group.state.lock().layout.missing_disks() > 0 {
        return Ok(());
    }
    turn.reload_devices(!was_whole)?;
    if !was_whole {
        turn.activate_thin_pool()?;
    }
    drop(turn);
    claim(group, false).map(drop)
}

/// `writes` is what the pool had written when it was last in order.
fn check_thin_pool(group: &Group, due: bool, writes: &mut Option<u64>) -> Result<(), SysError> {
    if thin::pool(&group.state.lock().layout).is_none_or(|pool| pool.on_missing_disk) {
        return Ok(());
    }
    let now = group.active_device(&format!("{}_tdata", thin::POOL)).and_then(|data| data.changes()).ok();
    if !due && now.is_some() && now == *writes {
        return Ok(());
    }
    let mut turn = group.blind_turn();
    turn.refresh()?;
    let seqno = group.state.lock().layout.seqno;
    turn.tend_thin_pool()?;
    // One round grows either the data or the metadata.
    *writes = now.filter(|_| seqno == group.state.lock().layout.seqno);
    Ok(())
}
