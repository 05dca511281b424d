//! A pool of logical volumes, with only device-mapper between a workload and its disks.
//!
//! A volume is the logical volume named by its id, and its record is in that volume's tags.

mod cleaner;
mod devices;
mod disks;
mod group;
mod layout;
mod plan;
mod removal;
mod tags;
mod thin;
mod views;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use group::{Group, New, Note, State, Turn};
use layout::LogicalVolume;
use parking_lot::Mutex;

use super::{
    COPY_UNDER_WAY, Condition, Damage, Devices, Disks, Footprint, Hold, Host, OpenError, PoolError, PoolSpec, Prepare,
    Records, Removal, RemovalError, RemovalOrder, Space, Tools, Views,
    marker::{self, Marker},
    spec::GroupSpec,
};
use crate::{
    linux::{self, Doing, SysError, durable, lvm_shell::LOCK_DIR, wipe},
    volume::{Bytes, Generation, Location, Owner, PoolTag, Provisioning, SectorSize, Volume, VolumeId},
};

/// How long opening waits for disks that are quick to wipe.
const FIRST_WIPE_WAIT: Duration = Duration::from_secs(15);
/// How long a request waits for space that is being wiped.
const WIPE_WAIT: Duration = Duration::from_secs(3);

const MISSING_DISK: &str = "one of its disks is missing";

pub const TOOLS: [Tools; 2] = [
    Tools {
        subject: "lvm tools",
        programs: &["lvm", "dmsetup", "thin_check", "wipefs"],
        packages: "lvm2, thin-provisioning-tools and util-linux",
        is_required: true,
    },
    Tools {
        subject: "block map tools",
        programs: &["thin_dump", "thin_delta", "dumpe2fs", "xfs_db", "xfs_logprint", "btrfs"],
        packages: "thin-provisioning-tools, e2fsprogs, xfsprogs and btrfs-progs, so that copies skip unused space",
        is_required: false,
    },
];

pub struct LvmPool {
    group: Arc<Group>,
    marker: Marker,
    step: Bytes,
    workers: Vec<JoinHandle<()>>,
    /// Held while the thin pool's metadata is read.
    mapping: Mutex<()>,
    /// Held while the disks are probed.
    probed: Mutex<Vec<PathBuf>>,
    /// The volumes that copies have open.
    opened: Mutex<Vec<(VolumeId, Weak<File>)>>,
    _lock: File,
}

impl LvmPool {
    pub fn open(group: &GroupSpec, spec: &PoolSpec, host: &Host) -> Result<Self, OpenError> {
        durable::create_dir(Path::new(LOCK_DIR))?;
        let lock =
            marker::lock(durable::private_file(&Path::new(LOCK_DIR).join(format!("berth.{}", group.name)))?, spec)?;
        let dir = host.state_dir.join("lvm").join(&group.name);
        let group = Arc::new(Group::new(group, dir.clone(), Note::read(&dir)));
        if !group.blind_turn().find_disks()? {
            marker::expect_new(spec, host)?;
            if !disks::claim(&group, true)? {
                return Err(OpenError::NoGroup(group.spec.name.clone()));
            }
        }

        let mut turn = group.blind_turn();
        if group.state.lock().layout.missing_disks() > 0 {
            turn.find_disks()?;
        }
        let layout = group.state.lock().layout.clone();
        let found = tags::decode(&layout.tags).map_err(|damage| OpenError::damaged(&spec.backend, damage))?;
        let marker = Marker::settle(found, spec, host, |marker| {
            turn.change(&format!(
                "vgchange{} {}",
                tags::replace(&layout.tags, &tags::encode(marker)?).0,
                group.spec.name
            ))
        })?;
        turn.accept()?;
        let mut scratch = layout
            .volumes
            .iter()
            .filter(|(name, volume)| volume.has_tag(tags::SCRATCH) && views::parse(name).is_none());
        // None of this keeps the sound volumes from being served.
        let tidied = [
            turn.flush(),
            turn.welcome_disks(),
            turn.abort_move(),
            turn.reload_devices(false),
            turn.activate_thin_pool(),
            scratch.try_for_each(|(name, _)| turn.remove(name)),
            turn.tend_thin_pool(),
        ];
        tidied
            .into_iter()
            .filter_map(Result::err)
            .for_each(|error| tracing::warn!(%error, "cannot tidy the volume group"));
        let is_quick = turn.shell.devices().iter().all(|device| wipe::is_quick(device));
        drop(turn);

        let step = layout.extent.round_up(Bytes::FINEST_STEP);
        let (workers, mapping, probed, opened) = Default::default();
        let mut pool = Self { group: group.clone(), marker, step, workers, mapping, probed, opened, _lock: lock };
        for work in [cleaner::run, disks::watch, removal::run] {
            let group = group.clone();
            pool.workers.push(
                thread::Builder::new()
                    .name("lvm-upkeep".into())
                    .spawn(move || work(&group))
                    .doing(|| "start a thread".into())?,
            );
        }
        let wiping =
            |state: &mut State| is_quick && state.layout.missing_disks() == 0 && cleaner::unclean(state) > Bytes(0);
        group.changed.wait_while_for(&mut group.state.lock(), wiping, FIRST_WIPE_WAIT);
        Ok(pool)
    }

    /// The logical volume, if all of its disks are there.
    fn whole(&self, id: VolumeId) -> Result<LogicalVolume, SysError> {
        let why = match self.group.volume(&id.to_string()) {
            Some(volume) if !volume.on_missing_disk => return Ok(volume),
            Some(_) => "it lies on a disk that is missing",
            None => "it was removed behind Berth's back",
        };
        Err(io::Error::other(why)).doing(|| "use its logical volume".into())
    }

    /// A turn in which the group can be given `clean` bytes of clean space.
    fn turn_with(&self, clean: Bytes) -> Result<Turn<'_>, PoolError> {
        let end = Instant::now() + WIPE_WAIT;
        let ready = |state: &State| state.layout.bytes(plan::total(&state.note.clean));
        loop {
            let turn = self.group.turn()?;
            let mut state = self.group.state.lock();
            let (has, coming) = (ready(&state), cleaner::unclean(&state));
            if state.layout.missing_disks() > 0 {
                return Err(PoolError::NotNow(MISSING_DISK.into()));
            } else if has >= clean {
                return Ok(turn);
            } else if has.plus(coming) < clean {
                return Err(PoolError::Full);
            }
            drop(turn);
            if self.group.changed.wait_while_until(&mut state, |state| ready(state) < clean, end).timed_out() {
                let (has, coming) = (ready(&state), cleaner::unclean(&state));
                return Err(PoolError::NotNow(format!("{has} is clean, and {coming} more is still being wiped")));
            }
        }
    }

    fn plan(&self, size: Bytes) -> Result<Vec<plan::DiskExtents>, PoolError> {
        let state = self.group.state.lock();
        plan::stripe(state.note.clean.clone(), state.layout.extents(size), self.group.spec.stripes)
            .ok_or(PoolError::Full)
    }

    /// A volume that one command cannot finish is scratch until its record replaces that tag.
    fn build(&self, volume: &mut Volume, hold: &Hold, prepare: Option<Prepare>) -> Result<(), PoolError> {
        let (name, record, scratch) = (volume.id.to_string(), tags::encode_volume(volume)?, [tags::SCRATCH.to_owned()]);
        let is_thick = volume.settings.provisioning == Provisioning::Thick;
        let mut turn = self.turn_with(if is_thick { volume.size } else { Bytes(0) })?;
        if is_thick {
            let segments = self.plan(volume.size)?;
            if let ([only], None) = (segments.as_slice(), prepare) {
                return Ok(turn.allocate(&name, only, only.len(), Some(New { tags: &record, active: false }))?);
            }
            for (index, segment) in segments.iter().enumerate() {
                turn.allocate(
                    &name,
                    segment,
                    segment.len(),
                    (index == 0).then_some(New { tags: &scratch, active: true }),
                )?;
            }
        } else {
            turn.create_thin(&name, volume.size, &scratch)?;
        }
        hold.allocated();
        self.finish(turn, volume, prepare)
    }

    fn finish<'a>(
        &'a self,
        mut turn: Turn<'a>,
        volume: &mut Volume,
        prepare: Option<Prepare>,
    ) -> Result<(), PoolError> {
        let name = volume.id.to_string();
        if let Some(prepare) = prepare {
            // It stays active, which spares LVM two commands before its first use.
            let path = turn.activate(&name)?.path();
            drop(turn);
            prepare(&path, volume)?;
            durable::sync(&path)?;
            turn = self.group.blind_turn();
        }
        Ok(turn.set_tags(&name, &tags::encode_volume(volume)?)?)
    }

    fn remove_files(&self, id: VolumeId) -> Result<(), SysError> {
        let digests = self.digest_file(id);
        self.undo_files(id).remove().and(durable::remove(&durable::draft_of(&digests))).and(durable::remove(&digests))
    }

    fn discard(&self, name: &str) {
        if let Err(error) = self.group.turn().and_then(|mut turn| turn.remove_and_tend(name)) {
            tracing::warn!(%error, "the space stays taken until the pool is next opened");
        }
    }
}

impl Drop for LvmPool {
    fn drop(&mut self) {
        self.group.state.lock().stopping = true;
        self.group.changed.notify_all();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Disks for LvmPool {
    fn condition(&self) -> Condition {
        let state = self.group.state.lock();
        // Disks that hang count as missing, and must not close the pool while a probe still holds it.
        if state.layout.disks.values().all(|disk| disk.path.is_none()) && !self.probed.is_locked() {
            return Condition::Gone;
        }
        let read_only = state.read_only_disk.as_ref().map(|disk| format!("its disk {disk:?} is read-only"));
        read_only.or_else(|| state.write_failure.clone()).map_or(Condition::Sound, Condition::Failed)
    }

    fn probe(&self) {
        // The last round's too, since a disk that hangs is soon taken off the list.
        let (mut earlier, disks) = (self.probed.lock(), self.group.state.lock().note.devices.clone());
        let is_unreadable = |disk: &PathBuf| linux::image::reach_disk(disk).is_err();
        earlier.iter().filter(|disk| !disks.contains(disk)).for_each(|disk| _ = is_unreadable(disk));
        let has_failed = disks.iter().any(is_unreadable);
        let read_only_disk = disks.iter().find(|disk| linux::is_read_only(disk)).cloned();
        let mut state = self.group.state.lock();
        (state.is_suspect, state.read_only_disk) = (state.is_suspect || has_failed, read_only_disk);
        *earlier = disks;
    }

    fn tag(&self) -> PoolTag {
        self.marker.tag
    }

    fn homes(&self) -> &[Location] {
        &self.marker.homes
    }

    fn step(&self) -> Bytes {
        self.step
    }

    fn places(&self) -> Vec<PathBuf> {
        self.group.state.lock().note.devices.clone()
    }

    fn remove_disk(
        &self,
        disk: &Path,
        least_size: Bytes,
        order: RemovalOrder,
    ) -> Result<Option<Removal>, RemovalError> {
        removal::order(&self.group, disk, least_size, order)
    }

    fn changes_provisioning(&self) -> bool {
        false
    }

    /// None where the disks differ, since a volume then has that of the disks it happens to lie on.
    fn sector_sizes(&self) -> Vec<SectorSize> {
        let disks = self.group.state.lock().note.devices.clone();
        let mut sizes: Vec<_> = disks.iter().filter_map(|disk| linux::sector_size(disk).ok()).collect();
        sizes.dedup();
        if sizes.len() == 1 { sizes } else { Vec::new() }
    }

    fn space(&self) -> Result<Space, SysError> {
        let state = self.group.state.lock();
        let layout = &state.layout;
        // The ledger adds what thin volumes are known to hold, so the rest of their pool goes here.
        let known = thin::volumes(layout).map(|volume| volume.used).fold(Bytes(0), Bytes::plus);
        let in_thin_pool = thin::pool(layout).map_or(Bytes(0), |pool| pool.size);
        let (leaving, to_move) = removal::pending(layout);
        Ok(Space {
            total: layout.size.minus(leaving),
            free: layout.free().plus(cleaner::being_wiped(&state)).plus(in_thin_pool).minus(known).minus(to_move),
            ready: layout.bytes(plan::total(&state.note.clean)),
            unclean: cleaner::unclean(&state),
            thin_reserve: thin::reserve(layout),
            thin_is_full: thin::is_nearly_full(&state),
            missing_disks: layout.missing_disks(),
            shared_is_exposed: false,
            passing_shortage: match layout.missing_disks() {
                0 => layout.volumes.keys().any(|name| name.starts_with(views::PREFIX)).then_some(COPY_UNDER_WAY),
                _ => Some(MISSING_DISK),
            },
        })
    }

    fn footprint(&self, id: VolumeId) -> Result<Footprint, SysError> {
        let stored = self.whole(id)?;
        Ok(Footprint {
            length: stored.size,
            allocated: if stored.pool.is_empty() { stored.size } else { stored.used },
            is_shared: false,
        })
    }
}

impl Records for LvmPool {
    fn ids(&self) -> Result<Vec<VolumeId>, SysError> {
        let state = self.group.state.lock();
        let finished = state.layout.volumes.iter().filter(|(_, volume)| !volume.has_tag(tags::SCRATCH));
        Ok(finished.filter_map(|(name, _)| name.parse().ok()).collect())
    }

    fn load(&self, id: VolumeId) -> Result<Volume, Damage> {
        let stored = self.group.volume(&id.to_string()).unwrap_or_default();
        let volume: Volume = tags::decode(&stored.tags)?.ok_or(Damage::Incomplete)?;
        Ok(volume.stored_as(id).ok_or(Damage::Misplaced)?.with_length(stored.size.round_down(self.step)))
    }

    fn save(&self, id: VolumeId, volume: &Volume) -> Result<(), SysError> {
        self.group.turn()?.set_tags(&id.to_string(), &tags::encode_volume(volume)?)
    }

    fn rename(&self, from: VolumeId, to: VolumeId) -> Result<(), SysError> {
        let (old, new) = (self.undo_files(from), self.undo_files(to));
        for (old, new) in old.both().into_iter().zip(new.both()) {
            if let Some(content) = std::fs::read(old).if_present("read", old)? {
                durable::replace(new, &content)?;
            }
        }
        let renamed = self.group.turn()?.change(&format!("lvrename {} {from} {to}", self.group.spec.name));
        renamed.or_else(|error| self.group.volume(&to.to_string()).map(drop).ok_or(error))?;
        self.remove_files(from).or(Ok(()))
    }

    fn forwarding(&self, id: VolumeId) -> Result<Option<Owner>, Damage> {
        let (state, prefix) = (self.group.state.lock(), tags::forwarding_prefix(id));
        let parse = |text: &str| {
            let (generation, node) = text.split_once(':')?;
            Some(Owner { node: Location::of(node), generation: Generation(generation.parse().ok()?) })
        };
        state
            .layout
            .tags
            .iter()
            .find_map(|tag| tag.strip_prefix(&prefix))
            .map(|text| parse(text).ok_or(Damage::Incomplete))
            .transpose()
    }

    fn set_forwarding(&self, id: VolumeId, to: Option<&Owner>) -> Result<(), SysError> {
        let (mut turn, prefix) = (self.group.turn()?, tags::forwarding_prefix(id));
        let new = to.map(|to| format!("{prefix}{}:{}", to.generation, to.node));
        let all = self.group.state.lock().layout.tags.clone();
        let outdated = all.iter().filter(|tag| tag.starts_with(&prefix) && Some(*tag) != new.as_ref());
        let flags: String = outdated
            .map(|tag| format!(" --deltag {tag}"))
            .chain(new.iter().map(|tag| format!(" --addtag {tag}")))
            .collect();
        if flags.is_empty() { Ok(()) } else { turn.change(&format!("vgchange{flags} {}", self.group.spec.name)) }
    }

    fn create(&self, volume: &mut Volume, hold: &Hold, prepare: Option<Prepare>) -> Result<(), PoolError> {
        self.build(volume, hold, prepare).inspect_err(|_| self.discard(&volume.id.to_string()))
    }

    fn provide(&self, volume: &Volume) -> Result<(), PoolError> {
        let (name, more) = (volume.id.to_string(), volume.size.minus(self.whole(volume.id)?.size));
        match volume.settings.provisioning {
            _ if more == Bytes(0) => Ok(()),
            Provisioning::Thick => {
                let mut turn = self.turn_with(more)?;
                Ok(self
                    .plan(more)?
                    .iter()
                    .try_for_each(|segment| turn.allocate(&name, segment, segment.len(), None))?)
            }
            Provisioning::Thin => {
                let mut turn = self.turn_with(Bytes(0))?;
                turn.change(&format!("lvextend -L {}b {}", volume.size.0, self.group.path_of(&name)))?;
                Ok(turn.tend_thin_pool()?)
            }
        }
    }

    fn remove(&self, id: VolumeId) -> Result<(), SysError> {
        let name = id.to_string();
        let mut turn = self.group.blind_turn();
        // A disk that has just gone changes no sequence number.
        turn.refresh()?;
        if self.group.volume(&name).is_some() {
            self.whole(id)?;
        }
        turn.remove_and_tend(&name).and_then(|()| self.remove_files(id))
    }
}
