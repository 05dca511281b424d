//! What no call asks for: going on with uploads, and the backups that are due.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::FutureExt;

use super::{BackupRequest, MOST_UPLOADS, is_unsent};
use crate::{
    linux,
    node::{Node, NodeError},
    store::{BackupReport, BackupState},
    volume::{IdType, StoreName, Volume, VolumeName},
};

const TICK: Duration = Duration::from_millis(500);

impl Node {
    pub(in crate::node) async fn tend_backups(self: Arc<Self>) {
        while self.backups.stores.iter().next().is_some() && !self.stopping.is_cancelled() {
            let records = |id_type| {
                let pools = self.pools.last_opened().filter(|pool| pool.expect_no_fault().is_ok());
                pools.flat_map(|pool| pool.tended_records()).filter(move |it| it.id.id_type() == id_type)
            };
            let mut begun = HashMap::new();
            for snapshot in records(IdType::Snapshot).filter(|snapshot| is_unsent(snapshot)) {
                let Some(note) = snapshot.backup.as_deref() else { continue };
                begun.extend(
                    note.is_scheduled.then(|| ((note.id.volume, note.id.store.clone()), snapshot.name.clone())),
                );
                // Looked up again, since a deletion may just have let go of the name.
                if let Some(Some(_turn)) = self.backups.names.acquire(note.id.name).now_or_never() {
                    self.snapshot_for(&note.id).inspect(|snapshot| self.start_upload(snapshot));
                }
            }

            let (attempts, now) = (&self.backups.attempts, linux::unix_nanos());
            // Noting a backup would end the offer, and so the transfer.
            let is_sent =
                |it: &Volume| matches!(it.state(), crate::volume::State::Offered(_)) && self.jobs.is_being_read(it.id);
            let is_due = |it: &Arc<Volume>| it.state().is_ready() && it.is_backup_due(now) && !is_sent(it);
            let mut due: Vec<_> = records(IdType::Volume).filter(is_due).collect();
            due.sort_by_key(|volume| volume.backup_due_unix_nanos());
            let mut under_way = HashMap::new();
            for (volume, store) in due.iter().filter_map(|it| Some((it, it.settings.backups.target()?))) {
                // A snapshot is cut only when it can be sent, so that it is fresh and takes room briefly.
                let count = under_way.entry(store).or_insert_with(|| attempts.under_way(store));
                if *count < MOST_UPLOADS && attempts.begin_scheduling(volume.id.key(), store) {
                    *count += 1;
                    let name = begun.remove(&(volume.id.key(), store.clone()));
                    tokio::spawn(self.clone().back_up_when_due(volume.clone(), store.clone(), name));
                }
            }
            attempts.prune(self.abandon_after, |volume| self.volume_with(volume).is_some());
            tokio::time::sleep(TICK).await;
        }
    }

    async fn back_up_when_due(self: Arc<Self>, volume: Arc<Volume>, store: StoreName, begun: Option<VolumeName>) {
        let back_up = async {
            // The last one may have ended since the volume's record was read.
            if !self.volume_with(volume.id.key()).is_some_and(|now| now.is_backup_due(linux::unix_nanos())) {
                return Ok(());
            }
            let name = match begun {
                Some(name) => name,
                None => self.name_for_next(&volume, &store).await?,
            };
            let request = BackupRequest { name, store, sources: vec![volume.id], is_group: false, is_scheduled: true };
            loop {
                match self.back_up(&request).await {
                    Err(NodeError::Copying(_, None) | NodeError::Busy) => tokio::time::sleep(TICK).await,
                    Err(error @ (NodeError::BackupFailed(_) | NodeError::SnapshotFailed(_))) => {
                        return self.delete_backups(request.ids()).await.and(Err(error));
                    }
                    other => return other.map(drop),
                }
            }
        };
        let outcome = self.stopping.run_until_cancelled(back_up).await;
        self.end_scheduling(volume.id, outcome.and_then(Result::err).as_ref());
    }

    /// That of one which was broken off before its cut, so that what it has stored counts. Others like it are deleted.
    async fn name_for_next(self: &Arc<Self>, volume: &Volume, store: &StoreName) -> Result<VolumeName, NodeError> {
        let is_uncut = |it: &BackupReport| it.unix_nanos() == 0 && matches!(it.state, BackupState::Unfinished(..));
        let mut uncut = self.backups.stores.get(store)?.of_volume(volume.id.key()).await?;
        uncut.retain(|it| it.is_scheduled() && is_uncut(it));
        let last = uncut.pop().and_then(|it| it.backup).map(|backup| backup.name);
        for other in uncut {
            self.delete_backups(vec![other.id]).await?;
        }
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        Ok(last.unwrap_or_else(|| volume.name.with_suffix(&format!("-{time}"))))
    }
}
