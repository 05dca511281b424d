//! Backups at the edge: their reports as protobuf, the reads of a store, and which node the controller asks.

use tonic::Code;

use super::{
    Routed,
    request::{self, RequestError},
    status::Refusal,
};
use crate::{
    cluster::Link,
    node::{BackupActivity, BackupRequest, NodeError},
    proto::{
        berth::{self, admin_client::AdminClient},
        csi::{self, controller_client::ControllerClient},
    },
    store::{BackupReport, BackupState, Store, Stores, Verdict},
    volume::{BackupGroupId, BackupId, BackupStage, IdType, StoreName, Volume, VolumeKey, VolumeName},
};

pub fn report(report: BackupReport) -> berth::Volume {
    let (total, group) = (report.backup.as_ref().map_or(0, |it| it.size.0), report.group_id());
    let mut known = berth::Volume { id: report.id.to_string(), ..Default::default() };
    let stored = known.stored.insert(berth::Stored { store: report.id.store.to_string(), ..Default::default() });
    if let Some(backup) = report.backup {
        (stored.volume_name, stored.scheduled) = (backup.source_name.as_str().into(), backup.is_scheduled);
        stored.volume_created_unix_nanos = backup.source_created_unix_nanos;
        let capacity = backup.size.minus(backup.needs.encryption.data_offset());
        known = berth::Volume {
            name: backup.name.as_str().into(),
            node: backup.node.to_string(),
            size_bytes: capacity.0,
            rounding_bytes: capacity.minus(backup.restore_size).0,
            kind: backup.kind.to_string(),
            created_unix_nanos: backup.created_unix_nanos,
            claim: backup.claim.unwrap_or_default(),
            source: backup.source.into(),
            needs: backup.needs.into(),
            group: group.map(|id| id.to_string()).unwrap_or_default(),
            group_name: backup.group.map(|group| group.name.as_str().into()).unwrap_or_default(),
            ..known
        };
    }
    match report.state {
        BackupState::Ready => {}
        BackupState::Failed(why) => known.problem = why,
        BackupState::Unfinished(done, failure) => {
            known.copying = Some(berth::Progress { done_bytes: done.0, total_bytes: total });
            (known.only_copying, known.problem) = (failure.is_none(), failure.unwrap_or("it is not whole".into()));
        }
    }
    known
}

/// What a volume's or snapshot's record, and its jobs, say of backups.
pub fn status(record: &Volume, activity: Option<BackupActivity>) -> Option<berth::BackupStatus> {
    let (BackupActivity { running, failure }, last) = (activity.unwrap_or_default(), record.last_backup.as_deref());
    let status = berth::BackupStatus {
        last: last.map(|it| it.id.to_string()).unwrap_or_default(),
        last_unix_nanos: last.map_or(0, |it| it.unix_nanos),
        progress: running.as_ref().map(|(_, done, total)| berth::Progress { done_bytes: done.0, total_bytes: total.0 }),
        running: running.map(|(id, ..)| id.into()).unwrap_or_default(),
        failure: failure.unwrap_or_default(),
        serves: record.backup.as_ref().map(|note| note.id.to_string()).unwrap_or_default(),
        unknown_to_store: record.backup.as_ref().is_some_and(|note| note.stage == BackupStage::Cut),
        sent: record.backup.as_ref().is_some_and(|note| note.stage == BackupStage::Stored),
    };
    Some(status).filter(|status| *status != berth::BackupStatus::default())
}

pub fn found(found: Option<BackupReport>) -> Result<berth::Volume, Refusal> {
    Ok(report(found.ok_or(NodeError::NotFound(IdType::Snapshot))?))
}

pub fn store_name(text: &str) -> Result<StoreName, RequestError> {
    Ok(StoreName::parse("store", request::required("store", text)?)?)
}

fn start(token: &str) -> Result<Option<VolumeKey>, RequestError> {
    (!token.is_empty()).then(|| token.parse().map_err(|_| RequestError::Token(token.into()))).transpose()
}

fn token(next: Option<VolumeKey>) -> String {
    next.map(|volume| volume.to_string()).unwrap_or_default()
}

/// `which` is a name, or a group's id.
async fn named(store: &std::sync::Arc<Store>, which: &str) -> Result<Vec<BackupReport>, Refusal> {
    if let Ok(group) = which.parse::<BackupGroupId>() {
        return Ok(if group.store == store.spec.name { store.members(&group).await? } else { Vec::new() });
    }
    let name: VolumeName = which.parse().map_err(RequestError::Name)?;
    let [one, group] = [IdType::Snapshot, IdType::Group].map(|id_type| store.named(name.digest_as(id_type)));
    Ok([one.await?, group.await?].concat())
}

pub async fn list(stores: &Stores, asked: &berth::ListBackupsRequest) -> Result<berth::ListVolumesResponse, Refusal> {
    let store = stores.get(&store_name(&asked.store)?)?;
    let (found, next) = match asked.name.as_str() {
        "" => store.page(start(&asked.starting_token)?).await?,
        which => (named(store, which).await?, None),
    };
    Ok(berth::ListVolumesResponse { volumes: found.into_iter().map(report).collect(), next_token: token(next) })
}

pub async fn check(stores: &Stores, asked: &berth::CheckStoreRequest) -> Result<berth::StoreCheck, Refusal> {
    let (verdicts, next) = stores.get(&store_name(&asked.store)?)?.check(start(&asked.starting_token)?).await?;
    let describe = |Verdict { id, backup, checked, is_unfinished, fault_count, first_faults }| {
        let state = if is_unfinished { BackupState::Unfinished(checked, None) } else { BackupState::Ready };
        let backup = Some(report(BackupReport { id, backup, state }));
        berth::store_check::Verdict { backup, checked_bytes: checked.0, fault_count, first_faults }
    };
    Ok(berth::StoreCheck { verdicts: verdicts.into_iter().map(describe).collect(), next_token: token(next) })
}

/// That is how each one's volume hears of it. The check's result stands even if one cannot.
pub async fn describe_spoiled<T, F>(check: &berth::StoreCheck, describe: impl Fn(BackupId) -> F)
where
    F: Future<Output = Result<T, Refusal>>,
{
    let spoiled = check.verdicts.iter().filter(|verdict| verdict.fault_count > 0);
    let spoiled: Vec<BackupId> = spoiled.filter_map(|verdict| verdict.backup.as_ref()?.id.parse().ok()).collect();
    for id in spoiled {
        if let Err(error) = describe(id.clone()).await {
            tracing::warn!(%id, %error, "a spoiled backup may still count as its volume's last; check the store again");
        }
    }
}

impl Routed {
    /// The node to ask about a store. `None` if the controller has that store itself.
    pub(super) fn link_to_store(&self, store: &StoreName) -> Result<Option<Link>, Refusal> {
        Ok(self.stores.get(store).is_err().then(|| self.cluster.node_with_store(store)).transpose()?)
    }

    /// The node that is making one of the backups, or else has their volume, or else as `link_to_store`.
    pub(super) fn link_to_backups(&self, store: &StoreName, ids: &[BackupId]) -> Result<Option<Link>, Refusal> {
        let maker = self.cluster.directory().maker_of(ids)?;
        maker.map_or_else(|| self.link_to_store(store), |link| Ok(Some(link)))
    }

    pub(super) async fn describe_backup(&self, id: &BackupId) -> Result<berth::Volume, Refusal> {
        let Some(link) = self.link_to_backups(&id.store, std::slice::from_ref(id))? else {
            return found(self.stores.get(&id.store)?.describe(id).await?);
        };
        let request = berth::GetVolumeRequest { volume: id.to_string() };
        Ok(link.ask(AdminClient::new(link.channel()).get_snapshot(request)).await?.volume.unwrap_or_default())
    }

    /// For a repeated call whose volume is out of reach: `error` stands unless all of the backups are ready.
    pub(super) async fn ready_backups(
        &self,
        request: Option<BackupRequest>,
        error: Refusal,
    ) -> Result<Vec<berth::Volume>, Refusal> {
        let (ids, mut all) = (request.map(|it| it.ids()).unwrap_or_default(), Vec::new());
        for id in &ids {
            all.extend(self.describe_backup(id).await.ok().filter(|known| known.problem.is_empty()));
        }
        if all.len() == ids.len() && !all.is_empty() { Ok(all) } else { Err(error) }
    }

    /// A snapshot that its store has not heard of would be sent once its node returns, unless that is lost.
    pub(super) async fn write_off_unsent(&self, ids: &[BackupId]) -> Result<(), Refusal> {
        let stranded = self.cluster.directory().unsent_out_of_reach(ids);
        for snapshot in stranded {
            self.delete(snapshot).await?;
        }
        Ok(())
    }

    pub(super) async fn delete_backup(&self, id: &BackupId) -> Result<(), Refusal> {
        self.write_off_unsent(std::slice::from_ref(id)).await?;
        if let Some(link) = self.link_to_backups(&id.store, std::slice::from_ref(id))? {
            let request = csi::DeleteSnapshotRequest { snapshot_id: id.to_string() };
            return Ok(link.change(ControllerClient::new(link.channel()).delete_snapshot(request)).await.map(drop)?);
        }
        match self.describe_backup(id).await {
            Ok(known) if !known.group.is_empty() => {
                Err(NodeError::GroupMember(known.group_name.parse().map_err(RequestError::Name)?).into())
            }
            Err(refusal) if refusal.code() != Code::NotFound => Err(refusal),
            _ => Ok(self.stores.get(&id.store)?.delete(id, ()).await?),
        }
    }

    pub(super) fn store_names(&self) -> Vec<String> {
        let (directory, own) = (self.cluster.directory(), self.stores.iter().map(|store| &store.spec.name));
        let all = directory.nodes().flat_map(|(_, node)| &node.stores).chain(own).map(ToString::to_string);
        all.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

impl From<crate::store::StoreError> for Refusal {
    fn from(error: crate::store::StoreError) -> Self {
        NodeError::from(error).into()
    }
}
