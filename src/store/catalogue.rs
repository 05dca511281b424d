//! Which backups a store has, and in what state.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Backup, Bucket, Fault, IN_FLIGHT, Store, StoreError,
    format::{Part, Record, VOLUMES, backups_of, name_key},
};
use crate::volume::{BackupGroupId, BackupId, Bytes, Digest, VolumeKey};

/// A page ends with the first volume that takes it past this many backups.
const PAGE: usize = 500;

#[derive(Clone)]
pub struct BackupReport {
    pub id: BackupId,
    /// `None` if its record is damaged.
    pub backup: Option<Backup>,
    pub state: BackupState,
}

#[derive(Clone, PartialEq)]
pub enum BackupState {
    /// With how far it has come, and why its last try broke off.
    Unfinished(Bytes, Option<String>),
    Ready,
    /// It cannot be restored.
    Failed(String),
}

impl BackupReport {
    /// 0 until it is cut.
    pub fn unix_nanos(&self) -> u64 {
        self.backup.as_ref().map_or(0, |backup| backup.created_unix_nanos)
    }

    pub fn group_id(&self) -> Option<BackupGroupId> {
        self.backup.as_ref()?.group_id(&self.id.store)
    }

    /// `found` are the members that are left of `group`. `None` if `named` has some, and is not all of them.
    pub fn members_to_delete(group: &BackupGroupId, found: &[Self], named: &[BackupId]) -> Option<Vec<BackupId>> {
        let count = found.iter().find_map(|it| Some(it.backup.as_ref()?.group.as_ref()?.members));
        let fits = named.iter().all(|id| (&id.store, id.name) == (&group.store, group.name))
            && found.iter().all(|member| named.contains(&member.id))
            && count.is_none_or(|count| count == named.len());
        if named.is_empty() { Some(found.iter().map(|it| it.id.clone()).collect()) } else { fits.then(|| named.into()) }
    }

    pub fn is_scheduled(&self) -> bool {
        self.backup.as_ref().is_some_and(|backup| backup.is_scheduled)
    }
}

impl Store {
    pub async fn describe(self: &Arc<Self>, id: &BackupId) -> Result<Option<BackupReport>, StoreError> {
        let (volume, name) = (id.volume, id.name);
        self.ask(async move |store| store.open().await?.describe(volume, name).await).await
    }

    /// The backups, or members of groups, whose name has this digest.
    pub async fn named(self: &Arc<Self>, name: Digest) -> Result<Vec<BackupReport>, StoreError> {
        self.ask(async move |store| {
            let Some(bucket) = store.open_if_marked().await? else { return Ok(Vec::new()) };
            let volumes = bucket.volumes_under(&name_key(name)).await?;
            bucket.describe_all(volumes.into_iter().map(|volume| (volume, name)).collect()).await
        })
        .await
    }

    pub async fn members(self: &Arc<Self>, group: &BackupGroupId) -> Result<Vec<BackupReport>, StoreError> {
        self.ask(async |store| store.open().await.map(drop)).await?;
        let mut members = self.named(group.name).await?;
        members.retain(|member| member.group_id().as_ref() == Some(group));
        Ok(members)
    }

    pub async fn of_volume(self: &Arc<Self>, volume: VolumeKey) -> Result<Vec<BackupReport>, StoreError> {
        self.run(async move |store| match store.open_if_marked().await? {
            Some(bucket) => bucket.of_volume(volume).await,
            None => Ok(Vec::new()),
        })
        .await
    }

    /// The backups of the volumes from `start` on, and where the next page starts.
    pub async fn page(
        self: &Arc<Self>,
        start: Option<VolumeKey>,
    ) -> Result<(Vec<BackupReport>, Option<VolumeKey>), StoreError> {
        self.run(async move |store| {
            let (Some(bucket), mut all) = (store.open_if_marked().await?, Vec::new()) else {
                return Ok((Vec::new(), None));
            };
            let volumes = bucket.volumes_from(start).await?;
            let of_each = stream::iter(volumes.clone()).map(|volume| bucket.of_volume(volume)).buffered(4);
            let mut of_each = std::pin::pin!(of_each.enumerate());
            while let Some((index, backups)) = of_each.next().await {
                all.extend(backups?);
                if all.len() >= PAGE {
                    return Ok((all, volumes.get(index + 1).copied()));
                }
            }
            Ok((all, None))
        })
        .await
    }
}

impl Bucket {
    async fn volumes_under(&self, prefix: &str) -> Result<Vec<VolumeKey>, Fault> {
        Ok(self.store.objects.list(prefix).await?.iter().filter_map(|listed| listed.name.parse().ok()).collect())
    }

    pub async fn volumes_from(&self, start: Option<VolumeKey>) -> Result<Vec<VolumeKey>, Fault> {
        Ok(self.volumes_under(VOLUMES).await?.into_iter().filter(|volume| Some(*volume) >= start).collect())
    }

    pub async fn parts(&self, volume: VolumeKey) -> Result<Vec<Part>, Fault> {
        let listed = self.store.objects.list(&backups_of(volume)).await?;
        Ok(listed.iter().filter_map(|listed| listed.name.parse().ok()).collect())
    }

    /// Each record among `parts` that is still there, or its damage.
    pub async fn records(
        &self,
        volume: VolumeKey,
        parts: &[Part],
    ) -> Result<Vec<(Digest, Result<Record, Fault>)>, Fault> {
        let read = async |name| match self.record(volume, name).await {
            Err(fault) if !fault.is_damage() => Err(fault),
            other => Ok(other.transpose().map(|record| (name, record))),
        };
        let found: Vec<_> = stream::iter(names(parts)).map(read).buffered(IN_FLIGHT).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn of_volume(&self, volume: VolumeKey) -> Result<Vec<BackupReport>, Fault> {
        self.describe_all(names(&self.parts(volume).await?).into_iter().map(|name| (volume, name)).collect()).await
    }

    async fn describe_all(&self, wanted: Vec<(VolumeKey, Digest)>) -> Result<Vec<BackupReport>, Fault> {
        let each = stream::iter(wanted).map(|(volume, name)| self.describe(volume, name)).buffered(IN_FLIGHT);
        Ok(each.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    async fn describe(&self, volume: VolumeKey, name: Digest) -> Result<Option<BackupReport>, Fault> {
        let (id, mut backup) = (BackupId { store: self.store.spec.name.clone(), volume, name }, None);
        let state = async {
            let Some(Record { version, backup: begun, .. }) = self.record(volume, name).await? else { return Ok(None) };
            backup = Some(begun);
            let Some(manifest) = self.manifest(volume, Part::Manifest(version)).await? else {
                let progress = self.manifest(volume, Part::Progress(version)).await?;
                return Ok(Some(BackupState::Unfinished(progress.map(|it| it.done).unwrap_or_default(), None)));
            };
            backup = Some(manifest.backup);
            let spoiled = self.get_json(Part::Spoiled(version).key(volume)).await?;
            Ok::<_, Fault>(Some(spoiled.map_or(BackupState::Ready, BackupState::Failed)))
        };
        let state = match state.await {
            Err(damage) if damage.is_damage() => Some(BackupState::Failed(damage.to_string())),
            other => other?,
        };
        Ok(state.map(|state| BackupReport { id, backup, state }))
    }
}

fn names(parts: &[Part]) -> Vec<Digest> {
    parts.iter().filter_map(|part| if let Part::Record(name) = part { Some(*name) } else { None }).collect()
}
