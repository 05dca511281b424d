//! Takes a snapshot, or finds the one that an earlier call took.

use std::{
    collections::HashMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Node, NodeError, Work, capture::Subject};
use crate::{
    linux::image::{Buffer, Image},
    pool::PoolError,
    volume::{Bytes, Digest, IdType, Volume, VolumeId, VolumeName},
};

/// A refusal that takes longer may find its caller gone.
const SLOW: Duration = Duration::from_secs(10);
/// Above the sidecars' longest pause between retries.
const REFUSAL_LIFE: Duration = Duration::from_secs(600);

/// Kept for the next try, which would otherwise begin again and never hear a final answer.
pub(super) type SlowRefusals = Mutex<HashMap<Digest, (String, Instant)>>;

impl Node {
    /// `source` is `None` for an id that Berth never issued.
    pub async fn create_snapshot(
        self: &Arc<Self>,
        name: VolumeName,
        source: Option<VolumeId>,
        cluster: Option<String>,
    ) -> Result<Arc<Volume>, NodeError> {
        let share = source.and_then(|id| self.slot_of(id)).map(|slot| (slot, Work::Change));
        let lock = name.digest_as(IdType::Snapshot);
        self.exclusively_in(share, lock, move |node| node.find_or_take_snapshot(&name, source, cluster)).await
    }

    fn find_or_take_snapshot(
        &self,
        name: &VolumeName,
        source: Option<VolumeId>,
        cluster: Option<String>,
    ) -> Result<Arc<Volume>, NodeError> {
        // Looked for first, so that a disk that has just returned is heard.
        let _ = source.map(|source| self.find(source));
        if let Some(id) = self.id_of(IdType::Snapshot, name) {
            let (_, snapshot) = self.sound(id)?;
            return Some(snapshot)
                .filter(|it| it.source == source)
                .ok_or_else(|| NodeError::SnapshotOfAnother(name.clone()));
        }
        let source = source.ok_or(NodeError::NotFound(IdType::Volume))?;
        let _source_turn = self.await_turn(source)?;
        self.subject(source).and_then(|subject| self.take_snapshot(&subject, name, cluster, false)).map_err(made_final)
    }

    /// The caller holds the lock of the subject.
    pub(super) fn take_snapshot(
        &self,
        subject: &Subject,
        name: &VolumeName,
        cluster: Option<String>,
        temporary: bool,
    ) -> Result<Arc<Volume>, NodeError> {
        let (key, start) = (name.digest_as(IdType::Snapshot), Instant::now());
        if let Some((why, _)) = self.slow_refusals.lock().remove(&key).filter(|(_, at)| at.elapsed() < REFUSAL_LIFE) {
            return Err(NodeError::CannotCopy(why));
        }
        let outcome = self.copy_to_snapshot(subject, name, cluster, temporary).map_err(made_final);
        if let Err(NodeError::CannotCopy(why)) = &outcome
            && start.elapsed() > SLOW
        {
            let mut refusals = self.slow_refusals.lock();
            refusals.retain(|_, (_, at)| at.elapsed() < REFUSAL_LIFE);
            refusals.insert(key, (why.clone(), Instant::now()));
        }
        outcome
    }

    fn copy_to_snapshot(
        &self,
        subject: &Subject,
        name: &VolumeName,
        cluster: Option<String>,
        temporary: bool,
    ) -> Result<Arc<Volume>, NodeError> {
        let Subject { pool, volume, .. } = subject;
        let mut snapshot = Volume { temporary, cluster, ..volume.snapshot(name, self.birth(pool)?) };
        let hold = pool.book(&snapshot, Bytes(0))?.map_err(|why| NodeError::no_room(&snapshot, why))?;
        let copy = |data: &Path, snapshot: &mut Volume| {
            let (image, mut buffer) = (Image::open(data, true)?, Buffer::default());
            let cut = self.capture(subject, &mut |offset, bytes| Ok(image.write(offset, bytes, &mut buffer)?))?;
            snapshot.note_cut(cut);
            Ok(())
        };
        let mut take = || -> Result<_, PoolError> {
            let shared = pool.store.share(volume, &mut snapshot, &hold, &|| self.pause(subject), None)?;
            if shared { Ok(true) } else { pool.store.create(&mut snapshot, &hold, Some(&copy)).map(|()| false) }
        };
        let shared = take().map_err(|error| NodeError::unmade(&snapshot, error))?;
        tracing::info!(id = %snapshot.id, source = %volume.id, shared, "took a snapshot");
        Ok(pool.insert_measured(snapshot, hold))
    }
}

/// Nothing was made, and the caller must be free to give up.
pub(super) fn made_final(error: NodeError) -> NodeError {
    match error {
        NodeError::NoRoom { pool, size, why } => {
            NodeError::CannotCopy(format!("the pool \"{pool}\" has no room for a snapshot of {size}: {why}"))
        }
        NodeError::Damaged(why) | NodeError::Unsaved { why, .. } => NodeError::CannotCopy(why),
        error @ NodeError::PoolFailed { .. } => NodeError::CannotCopy(error.to_string()),
        other => other,
    }
}
