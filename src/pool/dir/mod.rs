//! A pool of preallocated files on loop devices.
//!
//! A volume is the directory `volumes/ID`. It is built in `scratch/ID` and taken apart there, so
//! one rename is both the create and the delete, and whatever a crash leaves in `scratch` is waste.

mod claim;
mod defragment;
mod devices;
mod early_maps;
mod origin;
mod reflink;
mod sharing;
mod spare;
mod spare_room;
mod views;

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use claim::Claim;
use early_maps::EarlyMaps;
use nix::{errno::Errno, sys::statvfs::statvfs};
use origin::Origins;
pub use sharing::Debts;
use sharing::Sharing;
use spare::SpareRecord;
use spare_room::SpareRoom;

use super::{
    COPY_UNDER_WAY, Condition, Damage, Disks, Footprint, Hold, Host, OpenError, PoolError, PoolSpec, Prepare, Records,
    Space, record,
};
use crate::{
    linux::{Device, DeviceTable, Doing, SysError, durable, extents, image::Image},
    volume::{Bytes, Location, Owner, PoolTag, SectorSize, Volume, VolumeId},
};

const VOLUMES: &str = "volumes";
const SCRATCH: &str = "scratch";
const VIEWS: &str = "views";
const MOVED: &str = "moved";
const DATA: &str = "data.img";
const RECORD: &str = "record.json";
/// An empty file beside data that has shared blocks at some time.
const SHARED: &str = "shared";

pub struct DirPool {
    root: PathBuf,
    claim: Claim,
    host: Arc<Host>,
    sharing: Arc<Sharing>,
    origins: Origins,
    early_maps: EarlyMaps,
    spare: SpareRecord,
    spare_room: SpareRoom,
    thick_may_share: bool,
    is_on_btrfs: bool,
}

impl DirPool {
    pub fn open(root: &Path, spec: &PoolSpec, host: &Arc<Host>) -> Result<Self, OpenError> {
        let pool = Self {
            root: root.into(),
            claim: Claim::take(root, spec, host)?,
            host: host.clone(),
            sharing: host.debts.open(root)?,
            origins: Origins::default(),
            early_maps: EarlyMaps::default(),
            spare: SpareRecord::prepare(root),
            spare_room: SpareRoom::prepare(root),
            thick_may_share: spec.thick_may_share(),
            is_on_btrfs: extents::is_on_btrfs(&File::open(root).at("open", root)?).at("inspect", root)?,
        };
        durable::create_dir(&root.join(SCRATCH))?;
        for id in ids_in(&root.join(SCRATCH))? {
            // A create may have been trying its filesystem, and the device would hold the space.
            let devices =
                Device::loops(&*DeviceTable::read()?, &id.to_string(), Some(&pool.dir(SCRATCH, id).join(DATA)))?;
            devices.iter().filter(|device| device.ours).try_for_each(|device| host.stock.detach(device).map(drop))?;
            pool.discard_scratch(id);
        }
        if pool.is_on_btrfs {
            pool.ids()?.into_iter().for_each(|id| spare::make_fit(&pool.file(id, RECORD)));
        }
        pool.find_views()?;
        pool.find_sharers()?;
        host.stock.prepare_spares();
        Ok(pool)
    }

    fn dir(&self, parent: &str, id: VolumeId) -> PathBuf {
        self.root.join(parent).join(id.to_string())
    }

    fn file(&self, id: VolumeId, name: &str) -> PathBuf {
        self.dir(VOLUMES, id).join(name)
    }

    fn discard_scratch(&self, id: VolumeId) {
        let dir = self.dir(SCRATCH, id);
        if let Err(error) = fs::remove_dir_all(&dir).if_present("remove", &dir) {
            tracing::warn!(%error, "the space stays taken until the pool is next opened");
        }
    }

    fn create_from(
        &self,
        volume: &mut Volume,
        hold: &Hold,
        reflinked: Option<&Image>,
        prepare: Option<Prepare>,
    ) -> Result<(), PoolError> {
        self.build(volume, hold, reflinked, prepare).inspect_err(|_| self.discard_scratch(volume.id))?;
        Ok(durable::sync(&self.root.join(VOLUMES)).inspect_err(|_| drop(self.remove(volume.id)))?)
    }

    fn build(
        &self,
        volume: &mut Volume,
        hold: &Hold,
        reflinked: Option<&Image>,
        prepare: Option<Prepare>,
    ) -> Result<(), PoolError> {
        let dir = self.dir(SCRATCH, volume.id);
        let (data_path, record_path) = (dir.join(DATA), dir.join(RECORD));
        fs::create_dir(&dir).at("create", &dir).map_err(classify)?;
        let data = match reflinked {
            Some(image) => {
                durable::private_file(&dir.join(SHARED)).and(image.link(&data_path)).map(|()| image.file.clone())
            }
            None => durable::private_file(&data_path).map(Arc::new),
        };
        let data = data.map_err(classify)?;
        extents::overwrite_in_place(&data).at("prepare", &data_path)?;
        let write_record = |volume: &Volume| {
            let mut record = durable::private_file(&record_path)?;
            spare::write(&mut record, &record_path, &encode(volume)?).map(|()| record)
        };
        let (planned, record) = (volume.clone(), write_record(volume).map_err(classify)?);
        data.set_len(volume.size.0).at("extend", &data_path).map_err(classify)?;

        let reserve =
            || extend(&data, &data_path, &planned).map(|()| planned.is_reserved().then(|| hold.allocated())).map(drop);
        let flush = || record.sync_all().at("flush", &record_path).and_then(|()| durable::sync(&dir)).map_err(classify);
        let finish_data = || reserve().and_then(|()| data.sync_all().at("flush", &data_path).map_err(classify));
        // Nothing counts before the rename, and reserving changes no content, so the steps can overlap.
        // This thread takes the one that waits, since work here would keep the other thread from starting.
        if let Some(prepare) = prepare {
            let (prepared, (reserved, flushed)) = beside(|| prepare(&data_path, volume), || (reserve(), flush()));
            // A full disk also fails mkfs, and is the better explanation.
            prepared.or_else(|error| reserved.and(Err(error)))?;
            // mkfs may have punched holes, or taken blocks that the reservation was counting on.
            finish_data().and(flushed)?;
        } else {
            let (flushed, finished) = beside(flush, finish_data);
            finished.and(flushed)?;
        }
        if *volume != planned {
            write_record(volume).map_err(classify).and_then(|_| flush())?;
        }
        fs::rename(&dir, self.dir(VOLUMES, volume.id)).at("move", &dir).map_err(classify)
    }
}

/// Runs `there` on another thread. With no thread to be had, it follows `here`.
fn beside<A, B: Send>(here: impl FnOnce() -> A, there: impl Fn() -> B + Sync) -> (A, B) {
    thread::scope(|scope| {
        let started = thread::Builder::new().spawn_scoped(scope, &there);
        (here(), started.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(&there))
    })
}

fn encode(volume: &Volume) -> Result<Vec<u8>, SysError> {
    let is_unusual = volume.needs.sector_size.is_some_and(|size| size != SectorSize::OF_LOOPS);
    record::encode_volume(volume, is_unusual.then_some(record::SECTOR_SIZE))
}

fn ids_in(dir: &Path) -> Result<Vec<VolumeId>, SysError> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>).at("list", dir)?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// XFS frees an unlinked file in the background, and until then its blocks look shared.
fn remove_now(path: &Path) -> std::io::Result<()> {
    let data = File::options().write(true).open(path)?;
    // Gone for good first, since a crash must not leave a name for a part of it.
    fs::remove_file(path)?;
    if data.metadata()?.nlink() == 0 { data.set_len(0) } else { Ok(()) }
}

fn is_full(error: &SysError) -> bool {
    error.is(Errno::ENOSPC) || error.is(Errno::EDQUOT)
}

fn classify(error: SysError) -> PoolError {
    if is_full(&error) {
        PoolError::Full
    } else if error.is(Errno::EFBIG) {
        PoolError::TooLarge
    } else {
        error.into()
    }
}

/// Never shortens. The length changes last and at once, so a crash leaves the old or the new one.
fn extend(data: &File, path: &Path, volume: &Volume) -> Result<(), PoolError> {
    let length = data.metadata().at("inspect", path)?.len();
    if volume.is_reserved() {
        // Truncating gives back what was taken beyond the end.
        let undo = |_: &SysError| drop(data.set_len(length));
        extents::reserve(data, volume.size).at("reserve space for", path).inspect_err(undo).map_err(classify)?;
    }
    if length < volume.size.0 {
        data.set_len(volume.size.0).at("extend", path).map_err(classify)?;
    }
    Ok(())
}

impl Disks for DirPool {
    fn condition(&self) -> Condition {
        self.claim.condition(&self.root)
    }

    fn probe(&self) {
        self.claim.probe(&self.root);
    }

    fn holds_lock(&self) -> bool {
        self.claim.holds_lock()
    }

    fn tag(&self) -> PoolTag {
        self.claim.marker.tag
    }

    fn homes(&self) -> &[Location] {
        &self.claim.marker.homes
    }

    fn step(&self) -> Bytes {
        Bytes::FINEST_STEP
    }

    fn places(&self) -> Vec<PathBuf> {
        vec![self.root.clone()]
    }

    fn changes_provisioning(&self) -> bool {
        true
    }

    fn sector_sizes(&self) -> Vec<SectorSize> {
        SectorSize::ALL.into()
    }

    fn space(&self) -> Result<Space, SysError> {
        let stats = statvfs(&self.root).at("measure", &self.root)?;
        let bytes = |blocks: u64| Bytes(blocks.saturating_mul(stats.fragment_size()));
        let total = bytes(stats.blocks());
        // Records need room, and so do the extent trees that grow as thick volumes are written.
        let headroom = Bytes(total.0 / 1000).max(Bytes::mebi(16)).minus(self.spare_room.held());
        let (available, debt) = (bytes(stats.blocks_available()), self.host.debts.on_filesystem_of(&self.sharing));
        let free = available.minus(headroom).minus(debt);
        Ok(Space {
            total,
            free,
            ready: free,
            unclean: Bytes(0),
            thin_reserve: Bytes(0),
            thin_is_full: available <= headroom,
            missing_disks: 0,
            shared_is_exposed: available < debt && self.host.debts.are_measured(&self.sharing),
            passing_shortage: (self.sharing.is_stale() || !self.origins.sources.lock().is_empty())
                .then_some(COPY_UNDER_WAY),
        })
    }

    fn remeasure(&self, thoroughly: bool) {
        let volumes = self.root.join(VOLUMES);
        self.sharing.measure(thoroughly, move |id| volumes.join(id.to_string()).join(DATA));
    }

    fn footprint(&self, id: VolumeId) -> Result<Footprint, SysError> {
        let path = self.file(id, DATA);
        let meta = fs::metadata(&path).at("find the data at", &path)?;
        Ok(Footprint {
            length: Bytes(meta.len()),
            allocated: Bytes(meta.blocks() * 512),
            is_shared: self.sharing.includes(id),
        })
    }
}

impl Records for DirPool {
    fn ids(&self) -> Result<Vec<VolumeId>, SysError> {
        ids_in(&self.root.join(VOLUMES))
    }

    fn load(&self, id: VolumeId) -> Result<Volume, Damage> {
        let volume = record::read::<Volume>(&self.file(id, RECORD))?.stored_as(id).ok_or(Damage::Misplaced)?;
        Ok(volume.with_length(self.footprint(id).unwrap_or_default().length.round_down(self.step())))
    }

    fn save(&self, id: VolumeId, volume: &Volume) -> Result<(), SysError> {
        let (path, content) = (self.file(id, RECORD), encode(volume)?);
        match durable::replace_with(&path, |file| spare::write(file, &path, &content)) {
            Err(error) if is_full(&error) => self.spare.replace(&path, &content).or(Err(error)),
            other => other,
        }
    }

    fn rename(&self, from: VolumeId, to: VolumeId) -> Result<(), SysError> {
        let (old, new, _unseen) = (self.dir(VOLUMES, from), self.dir(VOLUMES, to), self.sharing.begin());
        self.sharing.rename(from, to, self.footprint(from).unwrap_or_default().allocated);
        self.spare_room.lend_to(|| fs::rename(&old, &new).at("move", &old))?;
        durable::sync_parent(&new).inspect_err(|_| drop(fs::rename(&new, &old)))
    }

    fn forwarding(&self, id: VolumeId) -> Result<Option<Owner>, Damage> {
        record::read_if_present(&self.dir(MOVED, id))
    }

    fn set_forwarding(&self, id: VolumeId, to: Option<&Owner>) -> Result<(), SysError> {
        let Some(to) = to else { return durable::remove(&self.dir(MOVED, id)) };
        self.spare_room.lend_to(|| {
            durable::create_dir(&self.root.join(MOVED))?;
            durable::replace(&self.dir(MOVED, id), &record::encode(to)?)
        })
    }

    fn create(&self, volume: &mut Volume, hold: &Hold, prepare: Option<Prepare>) -> Result<(), PoolError> {
        self.create_from(volume, hold, None, prepare)
    }

    fn provide(&self, volume: &Volume) -> Result<(), PoolError> {
        let path = self.file(volume.id, DATA);
        let data = File::options().write(true).open(&path).at("open", &path)?;
        extend(&data, &path, volume)?;
        Ok(data.sync_all().at("flush", &path)?)
    }

    fn remove(&self, id: VolumeId) -> Result<(), SysError> {
        let dir = self.dir(VOLUMES, id);
        // A retry after a failed flush finds the directory gone.
        if dir.try_exists().at("inspect", &dir)? {
            self.spare_room.lend_to(|| fs::rename(&dir, self.dir(SCRATCH, id)).at("move", &dir))?;
        }
        durable::sync_parent(&dir)?;
        self.early_maps.forget(id);
        if self.sharing.includes(id) {
            let _ = remove_now(&self.dir(SCRATCH, id).join(DATA));
            self.sharing.outdate();
        }
        self.discard_scratch(id);
        self.spare_room.refill();
        Ok(())
    }
}
