//! Backups: a store as the target of a snapshot or a view, and as the view of a restore.

mod attempts;
mod chunks;
mod delete;
mod restore;
mod schedule;
mod take;
mod upload;
mod without_snapshot;

use std::{collections::BTreeMap, sync::Arc};

use attempts::Attempts;
pub use attempts::BackupActivity;
pub use take::BackupRequest;
use tokio::sync::Semaphore;

use crate::{
    node::{Locks, Node, NodeError},
    store::{Backup, BackupReport, BackupState, Membership, Store, Stores},
    volume::{
        BackupGroupId, BackupId, BackupNote, BackupStage, Bytes, Change, Digest, IdType, ParameterError, Settings,
        State, StoreName, Volume, VolumeId, VolumeKey, show_duration,
    },
};

/// For each store, and as many restores. Each has 16 chunks in memory, twice over.
const MOST_UPLOADS: usize = 3;

pub struct Backups {
    pub stores: Stores,
    turns: BTreeMap<StoreName, Turns>,
    attempts: Attempts,
    /// Held to begin, resume or delete the backups of one name.
    names: Locks,
    /// A volume's uploads take turns, so that each can build on the last. So do its deletions.
    uploads: Locks,
    deletions: Locks,
}

struct Turns {
    uploads: Arc<Semaphore>,
    restores: Arc<Semaphore>,
}

impl Backups {
    pub fn new(stores: Stores) -> Self {
        let each = || Arc::new(Semaphore::new(MOST_UPLOADS));
        let turns =
            stores.iter().map(|it| (it.spec.name.clone(), Turns { uploads: each(), restores: each() })).collect();
        let (attempts, names, uploads, deletions) = Default::default();
        Self { stores, turns, attempts, names, uploads, deletions }
    }

    /// `key` is the parameter that names it.
    fn store(&self, key: &str, name: &StoreName) -> Result<&Arc<Store>, ParameterError> {
        self.stores.get(name).map_err(|error| {
            let known = self.stores.names();
            let accepted = if known.is_empty() { "none, as this node has no store".into() } else { known.join(", ") };
            ParameterError::new(key, name.as_str(), error.fault, accepted)
        })
    }
}

/// One for each volume and store.
fn turn_of(id: &BackupId) -> Digest {
    Digest::of(format!("{} {}", id.volume, id.store))
}

/// What the store is told of `snapshot`.
fn describe(snapshot: &Volume) -> Option<Backup> {
    let BackupNote { source_name, source_created_unix_nanos, group_sources, is_scheduled, .. } =
        snapshot.backup.as_deref()?.clone();
    let group = snapshot.group.clone().zip(group_sources);
    Some(Backup {
        name: snapshot.name.clone(),
        source: snapshot.source?,
        source_name,
        source_created_unix_nanos,
        claim: snapshot.claim.clone(),
        node: snapshot.node.clone(),
        kind: snapshot.kind,
        size: snapshot.size,
        filesystem_size: snapshot.filesystem_size,
        restore_size: snapshot.restore_size(),
        needs: snapshot.needs,
        created_unix_nanos: if snapshot.state().is_uncut() { 0 } else { snapshot.created_unix_nanos },
        is_scheduled,
        group: group.map(|(group, sources)| Membership { name: group.name, sources, members: group.members }),
    })
}

fn is_unsent(snapshot: &Volume) -> bool {
    snapshot.backup.as_ref().is_some_and(|note| note.stage != BackupStage::Stored)
}

impl Node {
    /// A schedule that the volume has already is always feasible, so going back cannot fail.
    pub(in crate::node) fn check_schedule(&self, change: &Change, now: &Settings) -> Result<(), ParameterError> {
        let (now, wanted) = (&now.backups, change.backups.applied_to(&now.backups));
        match &wanted.store {
            Some(store) if wanted.store != now.store => self.backups.store("backupStore", store).map(drop),
            None if wanted.every_seconds > 0 => {
                let every = show_duration(std::time::Duration::from_secs(wanted.every_seconds));
                Err(ParameterError::new("backupEvery", &every, "no backupStore is given", "0, until one is"))
            }
            _ => Ok(()),
        }
    }

    /// The snapshots that backups of this name are, or were, made from. Touches no disk.
    fn snapshots_for(&self, name: Digest) -> Vec<Arc<Volume>> {
        let ids = VolumeId::range_of(IdType::Snapshot, name);
        let all = self.pools.last_opened().flat_map(|pool| [pool.records(ids.clone()), pool.members(name)].concat());
        all.filter(|snapshot| snapshot.backup.is_some()).collect()
    }

    fn snapshot_for(&self, id: &BackupId) -> Option<Arc<Volume>> {
        self.snapshots_for(id.name).into_iter().find(|it| it.backup.as_ref().is_some_and(|note| note.id == *id))
    }

    /// Touches no disk.
    fn volume_with(&self, key: VolumeKey) -> Option<Arc<Volume>> {
        self.pools.last_opened().flat_map(|pool| pool.records(key.ids())).find(|volume| volume.id.key() == key)
    }

    /// A backup that this node has yet to finish.
    fn unfinished(&self, id: &BackupId) -> Option<BackupReport> {
        let attempt = self.backups.attempts.report(id);
        let Some(snapshot) = self.snapshot_for(id).filter(|snapshot| is_unsent(snapshot)) else { return attempt };
        let state = match snapshot.state() {
            State::Failed(why) => BackupState::Failed(NodeError::SnapshotFailed(why.clone()).to_string()),
            _ => attempt.map_or(BackupState::Unfinished(Bytes(0), self.jobs.why_stopped(snapshot.id)), |it| it.state),
        };
        Some(BackupReport { id: id.clone(), backup: describe(&snapshot), state })
    }

    /// The store is asked last, since a backup is there before its snapshot goes.
    ///
    /// One that is found spoiled no longer counts as its volume's last.
    pub async fn backup(self: &Arc<Self>, id: &BackupId) -> Result<Option<BackupReport>, NodeError> {
        if let Some(report) = self.unfinished(id) {
            return Ok(Some(report));
        }
        let report = self.backups.stores.get(&id.store)?.describe(id).await?;
        if let Some(BackupReport { state: BackupState::Failed(_), .. }) = report
            && let Err(error) = self.renew_last_backup(id).await
        {
            tracing::warn!(%id, %error, "a spoiled backup still counts as its volume's last");
        }
        Ok(report)
    }

    /// Those of its members that are left, in order.
    pub async fn backup_group(&self, group: &BackupGroupId) -> Result<Vec<BackupReport>, NodeError> {
        let ids = self.snapshots_for(group.name).into_iter().filter_map(|it| Some(it.backup.as_ref()?.id.clone()));
        let mut members: Vec<_> = ids.filter_map(|id| self.unfinished(&id)).collect();
        members.extend(self.backups.stores.get(&group.store)?.members(group).await?);
        members.retain(|member| member.group_id().as_ref() == Some(group));
        members.sort_by(|one, other| one.id.cmp(&other.id));
        members.dedup_by(|later, first| later.id == first.id);
        Ok(members)
    }

    /// Whether a snapshot that has failed is one that neither a caller nor a schedule will come back for.
    pub(in crate::node) fn is_left_by_schedule(&self, snapshot: &Volume, is_abandoned: impl Fn() -> bool) -> bool {
        let note = snapshot.backup.as_deref().filter(|note| note.is_scheduled);
        note.is_some_and(|note| self.volume_with(note.id.volume).is_none() || is_abandoned())
    }

    /// Whether it is a base that no backup will build on. Touches no disk.
    pub(in crate::node) fn is_outdated_base(&self, snapshot: &Volume) -> bool {
        let Some(note) = snapshot.backup.as_deref().filter(|note| note.stage == BackupStage::Stored) else {
            return false;
        };
        let base = self.volume_with(note.id.volume).and_then(|volume| volume.last_backup.as_ref()?.base);
        base != Some(snapshot.id) || self.backups.stores.get(&note.id.store).is_err()
    }
}
