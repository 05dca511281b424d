//! Reads a volume as it was at one moment, with as little disturbance as its pool allows.
//!
//! The caller holds the volume's lock, so nothing is staged or published meanwhile.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use xxhash_rust::xxh3::xxh3_128;

use super::{Node, NodeError, OpenPool, presence::Presence};
use crate::{
    linux::{
        self, Device, SysError, durable, freeze,
        image::{self, Buffer, Image, LARGEST_IO, Sink},
    },
    pool::{Lasting, PoolError},
    volume::{AccessType, Bytes, Volume, VolumeId},
};

/// A volume that is about to be copied, and who may be writing to it.
pub struct Subject {
    pub pool: Arc<OpenPool>,
    pub volume: Arc<Volume>,
    /// Where its filesystem is mounted.
    mount: Option<PathBuf>,
    writable_devices: Vec<Device>,
    /// What can write to it, if anything.
    pub user: Option<String>,
}

impl Subject {
    pub fn with_record(self, volume: Volume) -> Self {
        Self { volume: volume.into(), ..self }
    }
}

impl Node {
    pub(super) fn subject(&self, id: VolumeId) -> Result<Subject, NodeError> {
        let (pool, volume) = self.sound(id)?;
        // What a failed pool can still read may be all that is left, so only a hang is refused.
        if pool.hangs() {
            pool.expect_no_fault()?;
        }
        pool.intact_allocation(&volume)?;
        if pool.store.undo_files(id).any_exists()? {
            let why = "a growth or repair of its filesystem was cut short; stage it once";
            return Err(NodeError::CannotCopy(why.into()));
        }
        let presence = Presence::survey(self, id)?;
        let staged = presence.any_mount().map(|mount| mount.path.clone());
        let user = match staged {
            Some(_) => Some(format!("it is still staged on the node {}", self.location)),
            None => self.possible_writer(&pool, id)?.map(|why| format!("on the node {}, {why}", self.location)),
        };
        let writable_devices: Vec<_> = pool.store.devices(id)?.into_iter().filter(|device| !device.read_only).collect();
        let mount = staged.filter(|_| volume.kind != AccessType::Block);
        // Flushed now, and not by LVM while all other volumes wait for their turn.
        match &mount {
            Some(mount) => freeze::write_back(mount),
            None => writable_devices.iter().try_for_each(|device| durable::sync(&device.path())),
        }
        .unwrap_or_else(|error| tracing::warn!(%error, "the copy gets only what has reached the disk"));
        Ok(Subject { pool, volume, mount, writable_devices, user })
    }

    pub(super) fn pause(&self, subject: &Subject) -> Result<Lasting<'static>, SysError> {
        let paused = subject.mount.as_ref().map(|mount| self.freezer.pause(subject.volume.id, mount));
        Ok(Box::new(paused.transpose()?))
    }

    /// Returns the time of what was read. The target must read as zeros, and `sink` may get an offset twice.
    pub(super) fn capture(&self, subject: &Subject, sink: Sink<PoolError>) -> Result<u64, PoolError> {
        let Subject { pool, volume, .. } = subject;
        if subject.user.is_some()
            && let Some(still) =
                pool.store.still(volume, pool.ledger.spare(pool.store.as_ref())?, &|| self.pause(subject))?
        {
            return still.image.scan(0..volume.size.0, sink).map(|()| still.cut_unix_nanos);
        }
        let lacking = format!("the pool \"{}\" has no reflinks, or no room to hold its data still", volume.pool);
        let longest = self.freezer.longest;
        let too_slow = || {
            let longest = humantime::format_duration(longest);
            PoolError::Restless(format!(
                "reading it takes longer than the {longest} that --longest-freeze allows, and {lacking}"
            ))
        };

        // Most is copied while the writer runs. The freeze lasts only for finding what has changed since.
        let mut copier = Copier { image: pool.store.open(volume.id, false)?, size: volume.size, sums: BTreeMap::new() };
        if subject.mount.is_some() && !copier.pass(longest, sink)? {
            return Err(too_slow());
        }
        let _paused = self.pause(subject)?;
        let marks = || {
            let devices = subject.writable_devices.iter().map(Device::changes);
            devices.chain([pool.store.write_mark(volume.id)]).collect::<Result<Vec<_>, _>>()
        };
        let (before, cut) = (marks()?, linux::unix_nanos());
        let expect_unwritten = || match (marks()? == before, &subject.mount) {
            (true, _) => Ok(()),
            (false, Some(_)) => Err(PoolError::Restless(
                "it was written to during the copy, or stayed frozen for longer than --longest-freeze".into(),
            )),
            (false, None) => Err(PoolError::Restless(format!(
                "it was written to during the copy, as a block device that cannot be frozen, and {lacking}; pause its writer first"
            ))),
        };
        if subject.mount.is_none() {
            let mut checked = |offset, bytes: &[u8]| expect_unwritten().and_then(|()| sink(offset, bytes));
            pool.store.open_at_rest(volume)?.scan(0..volume.size.0, &mut checked)?;
        } else if !copier.pass(longest, sink)? {
            return Err(too_slow());
        }
        expect_unwritten().map(|()| cut)
    }
}

/// Copies in passes, of which each sends only what differs from the last.
struct Copier {
    image: Image,
    size: Bytes,
    /// Of each step that the target holds, by its offset. The others are zeros.
    sums: BTreeMap<u64, u128>,
}

impl Copier {
    /// Gives up, with false, once the reading alone has taken `longest`.
    fn pass(&mut self, longest: Duration, sink: Sink<PoolError>) -> Result<bool, PoolError> {
        let (mut buffer, mut reading, mut position) = (Buffer::default(), Duration::ZERO, 0);
        let (length, mut data) = (LARGEST_IO as u64, Some(0..0));
        while reading <= longest {
            let start = Instant::now();
            if data.as_ref().is_some_and(|data| data.end <= position) {
                data = self.image.next_data(position..self.size.0)?;
            }
            let now = data.as_ref().map(|data| (data.start / length * length).max(position));
            let earlier = self.sums.range(position..).next().map(|(offset, _)| *offset);
            let Some(offset) = now.into_iter().chain(earlier).min() else { return Ok(true) };
            position = self.size.0.min(offset + length);
            let bytes = self.image.read(offset..position, &mut buffer)?;
            let sum = xxh3_128(bytes);
            reading += start.elapsed();
            match self.sums.insert(offset, sum) {
                None => image::runs_of_data(offset, bytes).into_iter().try_for_each(|(at, run)| sink(at, run))?,
                Some(earlier) if earlier != sum => sink(offset, bytes)?,
                Some(_) => {}
            }
            sink(position, &[])?;
        }
        Ok(false)
    }
}
