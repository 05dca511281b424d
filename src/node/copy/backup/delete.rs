//! Deletes backups: when asked to, and when a schedule has more than it keeps.

use std::{iter::zip, sync::Arc, time::Duration};

use super::turn_of;
use crate::{
    node::{NameLock, Node, NodeError, copy::cut, pools::LockedVolume},
    store::{Backup, BackupReport, BackupState},
    volume::{BackupGroupId, BackupId, LastBackup, Volume},
};

const STOP_WAIT: Duration = Duration::from_secs(5);

impl Node {
    pub async fn delete_backup(self: &Arc<Self>, id: &BackupId) -> Result<(), NodeError> {
        let in_group = |report: Option<BackupReport>| report?.backup?.group.map(|it| NodeError::GroupMember(it.name));
        in_group(self.backup(id).await?).map_or(Ok(()), Err)?;
        self.delete_backups(vec![id.clone()]).await
    }

    /// With no `named` members, the caller has nothing to compare.
    pub async fn delete_backup_group(
        self: &Arc<Self>,
        group: &BackupGroupId,
        named: &[BackupId],
    ) -> Result<(), NodeError> {
        let found = self.backup_group(group).await?;
        self.delete_backups(BackupReport::members_to_delete(group, &found, named).ok_or(NodeError::OtherMembers)?).await
    }

    /// They have one name. It goes on if the caller hangs up.
    pub(super) async fn delete_backups(self: &Arc<Self>, ids: Vec<BackupId>) -> Result<(), NodeError> {
        let (node, Some(first)) = (self.clone(), ids.first()) else { return Ok(()) };
        let turn = self.backups.names.acquire(first.name).await.ok_or(NodeError::Busy)?;
        let delete = async move {
            let (_turn, attempts) = (turn, &node.backups.attempts);
            ids.iter().filter_map(|id| attempts.job(id)).for_each(|job| job.cancel("its backup was deleted"));
            let mut revisions = node.revisions();
            let stopped = revisions.wait_for(|_| ids.iter().all(|id| attempts.job(id).is_none()));
            tokio::time::timeout(STOP_WAIT, stopped).await.map(drop).map_err(|_| NodeError::Busy)?;
            node.erase_snapshots(ids.iter().filter_map(|id| node.snapshot_for(id)).collect()).await?;
            for id in &ids {
                if let Some(volume) = node.volume_with(id.volume).filter(|_| attempts.report(id).is_some()) {
                    node.forget_backup_failure(volume.id);
                }
                attempts.forget(id);
                node.delete_from_store(id).await?;
                node.renew_last_backup(id).await?;
            }
            Ok(())
        };
        tokio::spawn(delete).await.map_err(|_| NodeError::Interrupted)?
    }

    pub(super) async fn delete_from_store(&self, id: &BackupId) -> Result<(), NodeError> {
        let turn = self.backups.deletions.acquire(turn_of(id)).await.ok_or(NodeError::Busy)?;
        Ok(self.backups.stores.get(&id.store)?.delete(id, turn).await?)
    }

    pub(super) async fn erase_snapshots(self: &Arc<Self>, mut snapshots: Vec<Arc<Volume>>) -> Result<(), NodeError> {
        // In the order in which a group takes their locks.
        snapshots.sort_by_key(|snapshot| snapshot.source);
        let Some(first) = snapshots.first().map(|snapshot| snapshot.id) else { return Ok(()) };
        let erase = move |lock: &NameLock| {
            let others = snapshots[1..].iter().map(|it| lock.then(it.id)).collect::<Result<Vec<_>, _>>()?;
            let found = zip([lock].into_iter().chain(&others), &snapshots).map(|(lock, it)| lock.stored(it.id));
            let found = found.filter(|found| !matches!(found, Err(NodeError::NotFound(_))));
            cut::erase_together(found.collect::<Result<_, _>>()?)
        };
        self.exclusively(first, erase).await
    }

    /// If `lost` was the volume's last backup, the newest sound one is now.
    pub(super) async fn renew_last_backup(self: &Arc<Self>, lost: &BackupId) -> Result<(), NodeError> {
        let last_of = |volume: &Volume, id: &BackupId| volume.last_backup.clone().filter(|last| last.id == *id);
        let Some(volume) = self.volume_with(lost.volume).filter(|it| last_of(it, lost).is_some()) else {
            return Ok(());
        };
        let (left, lost) = (self.backups.stores.get(&lost.store)?.of_volume(lost.volume).await?, lost.clone());
        let newest = left.into_iter().filter(|it| it.state == BackupState::Ready).max_by_key(BackupReport::unix_nanos);
        self.exclusively(volume.id, move |lock| {
            let Ok(mut volume) = lock.ready(volume.id) else { return Ok(()) };
            let Some(LastBackup { scheduled, .. }) = last_of(&volume, &lost).map(|last| *last) else {
                return Ok(());
            };
            volume.set_last_backup(newest.map(|it| LastBackup {
                unix_nanos: it.unix_nanos(),
                id: it.id,
                base: None,
                scheduled,
            }))
        })
        .await
    }

    /// After `newest` is stored. What fails is done after the next backup.
    pub(super) async fn apply_retention(self: &Arc<Self>, id: &BackupId, newest: &Backup) {
        let schedule = self.volume_with(id.volume).map(|volume| volume.settings.backups.clone());
        let schedule = schedule.filter(|it| newest.is_scheduled && it.store.as_ref() == Some(&id.store));
        let apply = async {
            let store = self.backups.stores.get(&id.store)?;
            if let Some(schedule) = schedule {
                let mut all = store.of_volume(id.volume).await?;
                // An empty volume that has replaced a lost one must not crowd out all that is left of that.
                all.retain(|it| {
                    it.backup
                        .as_ref()
                        .is_some_and(|it| it.source_created_unix_nanos == newest.source_created_unix_nanos)
                });
                for surplus in surplus(all, id, schedule.keep()) {
                    self.delete_backups(vec![surplus]).await?;
                }
            }
            // Its parent may have been deleted while it was needed.
            let _turn = self.backups.deletions.acquire_whenever(turn_of(id)).await;
            Ok::<_, NodeError>(store.collect(id.volume).await?)
        };
        if let Some(Err(error)) = self.stopping.run_until_cancelled(apply).await {
            tracing::warn!(%id, %error, "older backups stay until the next one");
        }
    }
}

/// The scheduled backups that lie behind `keep` good ones, and the unfinished ones behind `newest`, if that is good.
fn surplus(mut all: Vec<BackupReport>, newest: &BackupId, keep: u32) -> Vec<BackupId> {
    let Some(time) =
        all.iter().find(|it| it.id == *newest && it.state == BackupState::Ready).map(BackupReport::unix_nanos)
    else {
        return Vec::new();
    };
    all.retain(BackupReport::is_scheduled);
    // Whatever a clock has said, the one just made counts as the newest.
    all.sort_by_key(|it| std::cmp::Reverse((it.id == *newest, it.unix_nanos())));
    let mut good = 0;
    let is_surplus = |it: &BackupReport| {
        let is_behind = good >= keep;
        good += u32::from(it.state == BackupState::Ready);
        if let BackupState::Unfinished(..) = it.state { (1..time).contains(&it.unix_nanos()) } else { is_behind }
    };
    all.into_iter().filter(is_surplus).map(|it| it.id).collect()
}

impl LockedVolume<'_> {
    /// It changes nothing that a move depends on, so an offer stands.
    pub(super) fn set_last_backup(&mut self, last: Option<LastBackup>) -> Result<(), NodeError> {
        let status = self.status.clone();
        self.change(|volume| (volume.last_backup, volume.status) = (last.map(Box::new), status))
    }
}
