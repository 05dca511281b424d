//! Cuts a backup, or finds the one that an earlier call has cut.

use std::{sync::Arc, time::Duration};

use super::{describe, is_unsent};
use crate::{
    node::{Node, NodeError, copy::snapshot::made_final},
    store::{BackupReport, BackupState},
    volume::{
        BackupId, BackupNote, BackupStage, Digest, IdType, Progress, Provisioning, SnapshotParameters, StoreName,
        Volume, VolumeId, VolumeName,
    },
};

/// For a backup that is cut last, so that a short one takes one call.
const CUT_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct BackupRequest {
    pub name: VolumeName,
    pub store: StoreName,
    /// They ascend.
    pub sources: Vec<VolumeId>,
    pub is_group: bool,
    pub is_scheduled: bool,
}

impl BackupRequest {
    fn digest(&self) -> Digest {
        self.name.digest_as(if self.is_group { IdType::Group } else { IdType::Snapshot })
    }

    fn id_of(&self, source: VolumeId) -> BackupId {
        BackupId { store: self.store.clone(), volume: source.key(), name: self.digest() }
    }

    pub fn ids(&self) -> Vec<BackupId> {
        self.sources.iter().map(|source| self.id_of(*source)).collect()
    }

    fn group_sources(&self) -> Option<Digest> {
        self.is_group.then(|| Digest::of(self.sources.iter().map(ToString::to_string).collect::<String>()))
    }

    /// Makes a snapshot of `source` this backup's.
    pub(super) fn mark(&self, snapshot: &mut Volume, source: &Volume, can_be_base: bool) {
        let note = BackupNote {
            id: self.id_of(source.id),
            source_name: source.name.clone(),
            source_created_unix_nanos: source.created_unix_nanos,
            group_sources: self.group_sources(),
            is_scheduled: self.is_scheduled,
            can_be_base,
            stage: BackupStage::Cut,
        };
        (snapshot.temporary, snapshot.backup) = (true, Some(note.into()));
    }
}

impl Node {
    /// Returns once all are cut, stored or not.
    pub async fn back_up(self: &Arc<Self>, request: &BackupRequest) -> Result<Vec<BackupReport>, NodeError> {
        let (attempts, ids) = (&self.backups.attempts, request.ids());
        self.backups.store("store", &request.store)?;
        let turn = self.backups.names.acquire(request.digest()).await.ok_or(NodeError::Busy)?;
        if let Some(found) = self.find_cut(request).await? {
            return Ok(found);
        } else if ids.iter().all(|id| attempts.job(id).is_none()) {
            self.cut_backup(request).await.map_err(made_final)?;
        }
        drop(turn);
        let is_uncut = |id| self.unfinished(id).is_some_and(|it| it.unix_nanos() == 0) && attempts.job(id).is_some();
        let _ = tokio::time::timeout(CUT_WAIT, self.revisions().wait_for(|_| !ids.iter().any(is_uncut))).await;
        let _turn = self.backups.names.acquire(request.digest()).await.ok_or(NodeError::Busy)?;
        self.find_cut(request).await?.ok_or_else(|| match ids.iter().find_map(|id| self.unfinished(id)) {
            Some(BackupReport { backup: Some(backup), state: BackupState::Unfinished(done, failure), .. }) => {
                NodeError::Copying(Progress { version: None, done, total: backup.size }, failure)
            }
            _ => NodeError::Busy,
        })
    }

    /// `None` if nobody can have been given its time.
    async fn find_cut(self: &Arc<Self>, request: &BackupRequest) -> Result<Option<Vec<BackupReport>>, NodeError> {
        let (ids, mut found) = (request.ids(), Vec::new());
        let refusals: Vec<_> = ids.iter().filter_map(|id| self.backups.attempts.take_refusal(id)).collect();
        refusals.into_iter().next().map_or(Ok(()), Err)?;
        for id in &ids {
            found.extend(match self.unfinished(id) {
                Some(report) => Some(report),
                None => self.stored_or_lost(id).await?,
            });
        }
        let sources_of = |report: &BackupReport| Some(report.backup.as_ref()?.group.as_ref().map(|it| it.sources));
        if found.iter().filter_map(sources_of).any(|sources| sources != request.group_sources()) {
            return Err(NodeError::SnapshotOfAnother(request.name.clone()));
        } else if found.is_empty() || found.iter().any(|it| it.backup.is_some() && it.unix_nanos() == 0) {
            return Ok(None);
        } else if found.len() < ids.len() {
            return Err(NodeError::BackupFailed("a part of the group has been lost or deleted".into()));
        }
        found.iter().filter_map(|report| self.snapshot_for(&report.id)).for_each(|it| self.start_upload(&it));
        let failure = found.iter().find_map(|report| match &report.state {
            BackupState::Failed(why) => Some(NodeError::BackupFailed(why.clone())),
            BackupState::Unfinished(_, Some(why)) => Some(NodeError::BackupWaits(why.clone())),
            BackupState::Unfinished(_, None) | BackupState::Ready => None,
        });
        failure.map_or(Ok(Some(found)), Err)
    }

    /// For one that no job or snapshot here is making.
    async fn stored_or_lost(self: &Arc<Self>, id: &BackupId) -> Result<Option<BackupReport>, NodeError> {
        let store = self.backups.stores.get(&id.store)?;
        store.mark().await?;
        let Some(mut report) = store.describe(id).await? else { return Ok(None) };
        let is_ours = report.backup.as_ref().is_some_and(|it| it.node == self.location && it.created_unix_nanos > 0);
        if is_ours && matches!(report.state, BackupState::Unfinished(..)) {
            self.concurrently(|node| node.pools.first_unavailable().map_or(Ok(()), Err)).await?;
            report.state = BackupState::Failed("its snapshot was lost before all of it was stored".into());
        }
        Ok(Some(report))
    }

    async fn cut_backup(self: &Arc<Self>, request: &BackupRequest) -> Result<(), NodeError> {
        let (ids, sources) = (request.ids(), request.sources.clone());
        let is_resumed = ids.iter().any(|id| self.backups.attempts.report(id).is_some());
        let snapshots = self.snapshots_for(request.digest());
        let is_ours = |it: &Arc<Volume>| it.backup.as_ref().is_some_and(|note| ids.contains(&note.id));
        if !snapshots.iter().any(|it| is_unsent(it)) {
            self.clear_name(request).await?;
            // The base of a backup that was deleted from elsewhere.
            self.erase_snapshots(snapshots.into_iter().filter(is_ours).collect()).await?;
        }
        let look = move |node: &Arc<Node>| {
            let of = |id: &VolumeId| node.ready(*id).map(|(pool, it)| (pool.views().sharing_provisioning(&it), it));
            sources.iter().map(of).collect::<Result<Vec<_>, _>>()
        };
        let subject = format!("the backup {}", request.name);
        let found = self.inspect(&subject, request.sources.first().copied(), look).await?;
        let (sharing, sources): (Vec<_>, Vec<_>) = found.into_iter().unzip();

        // The cheapest for later backups come first: a snapshot beside the last base, one in its place, a thin copy.
        let must_be_thick = sharing.contains(&Some(Provisioning::Thick));
        let bases: Vec<_> = sources.iter().filter_map(|source| self.base_of(source)).collect();
        let tries = [
            Some((!must_be_thick, Vec::new())),
            (!bases.is_empty()).then_some((!must_be_thick, bases)),
            must_be_thick.then_some((true, Vec::new())),
        ];
        for (is_thin, in_the_way) in tries.into_iter().flatten().filter(|_| !is_resumed) {
            self.erase_snapshots(in_the_way).await?;
            let shares = |needed: &Option<Provisioning>| needed.is_some_and(|it| it == Provisioning::Thin || !is_thin);
            let of_each = std::iter::zip(sources.clone(), sharing.iter().map(shares)).collect();
            match self.cut_snapshots(request, of_each, is_thin).await {
                Err(NodeError::NoRoom { why, .. }) => tracing::info!(why, "there is no room for a backup's snapshot"),
                other => return other,
            }
        }
        self.start_without_snapshot(request, &sources).await
    }

    /// Refuses a name that another volume here has in the store, and removes what a crash has left of a group.
    async fn clear_name(self: &Arc<Self>, request: &BackupRequest) -> Result<(), NodeError> {
        for namesake in self.backups.stores.get(&request.store)?.named(request.digest()).await? {
            match request.ids().contains(&namesake.id) {
                false if self.volume_with(namesake.id.volume).is_some() => {
                    return Err(NodeError::SnapshotOfAnother(request.name.clone()));
                }
                true if request.is_group && namesake.unix_nanos() > 0 => self.delete_from_store(&namesake.id).await?,
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn base_of(&self, volume: &Volume) -> Option<Arc<Volume>> {
        let base = volume.last_backup.as_ref()?.base?;
        self.pools.last_record(base).filter(|it| describe(it).is_some())
    }

    /// Each source comes with whether its snapshot can be a base.
    async fn cut_snapshots(
        self: &Arc<Self>,
        request: &BackupRequest,
        sources: Vec<(Arc<Volume>, bool)>,
        is_thin: bool,
    ) -> Result<(), NodeError> {
        let (parameters, its) = (SnapshotParameters { is_thin, store: Some(request.store.clone()) }, request.clone());
        let mark = move |snapshot: &mut Volume| {
            if let Some((source, can_be_base)) = sources.iter().find(|(source, _)| snapshot.source == Some(source.id)) {
                its.mark(snapshot, source, *can_be_base);
            }
        };
        let (name, ids) = (request.name.clone(), request.sources.clone());
        match request.is_group {
            true => self.cut_group(name, ids, parameters, mark).await.map(drop),
            false => self.cut_snapshot(name, ids.first().copied(), parameters, mark).await.map(drop),
        }
    }
}
