//! Reads all that a volume's backups need, and marks those that damage has spoiled.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use futures_util::{StreamExt, stream};

use super::{
    Backup, Bucket, Fault, IN_FLIGHT, Store, StoreError,
    format::{Index, Manifest, Part, Record, Reference, name_marker},
};
use crate::volume::{BackupId, Bytes, Digest, Version, VolumeKey};

/// For each backup.
const MOST_FAULTS_NAMED: usize = 5;

/// On one backup.
pub struct Verdict {
    pub id: BackupId,
    /// `None` if its record is damaged.
    pub backup: Option<Backup>,
    /// The data that it holds, before compression.
    pub checked: Bytes,
    pub is_unfinished: bool,
    pub fault_count: u64,
    pub first_faults: Vec<String>,
}

impl Verdict {
    fn add(&mut self, fault: &Fault) {
        self.fault_count += 1;
        if self.first_faults.len() < MOST_FAULTS_NAMED {
            self.first_faults.push(fault.to_string().trim_end_matches("; see `berth store check`").into());
        }
    }
}

struct Subject {
    verdict: Verdict,
    version: Option<Version>,
    manifest: Option<Manifest>,
}

/// The outer error is of a store that cannot tell.
fn damage<T>(outcome: Result<T, Fault>) -> Result<Result<T, Fault>, Fault> {
    match outcome {
        Err(fault) if !fault.is_damage() => Err(fault),
        other => Ok(other),
    }
}

impl Store {
    /// Checks the first volume from `start` on, and names the next.
    pub async fn check(
        self: &Arc<Self>,
        start: Option<VolumeKey>,
    ) -> Result<(Vec<Verdict>, Option<VolumeKey>), StoreError> {
        self.run(async move |store| {
            let Some(bucket) = store.clone().open_if_marked().await? else {
                let is_empty = store.objects.list(super::format::VOLUMES).await?.is_empty();
                return if is_empty { Ok((Vec::new(), None)) } else { Err(Fault::Unmarked) };
            };
            let volumes = bucket.volumes_from(start).await?;
            let Some(volume) = volumes.first() else { return Ok((Vec::new(), None)) };
            Ok((bucket.check(*volume).await?, volumes.get(1).copied()))
        })
        .await
    }
}

impl Bucket {
    async fn check(&self, volume: VolumeKey) -> Result<Vec<Verdict>, Fault> {
        let (parts, mut subjects) = (self.parts(volume).await?, Vec::new());
        for (name, record) in self.records(volume, &parts).await? {
            subjects.push(self.subject(volume, name, record, &parts).await?);
        }
        let manifests = subjects.iter().filter_map(|subject| subject.manifest.as_ref());
        for number in manifests.flat_map(|it| it.indexes.keys().copied()).collect::<BTreeSet<_>>() {
            self.check_data(volume, number, &mut subjects).await?;
        }
        let known: HashSet<_> = subjects.iter().filter_map(|it| it.version).collect();
        let (mut verdicts, mut judged) = (Vec::new(), HashMap::new());
        for Subject { verdict, version, manifest } in subjects {
            let is_sound = verdict.fault_count == 0;
            // What a deletion has freed meanwhile is no damage.
            if version.is_some()
                && !is_sound
                && self.record(volume, verdict.id.name).await?.map(|it| it.version) != version
            {
                continue;
            }
            // One with no manifest needs no mark, and may yet get a sound one.
            if let Some(version) = version.filter(|_| manifest.is_some()) {
                self.mark(volume, version, verdict.first_faults.first().map(String::as_str), &parts).await;
                judged.insert(version, is_sound);
            }
            verdicts.push(verdict);
        }
        if judged.values().any(|is_sound| !is_sound) {
            self.mark_descendants(volume, judged).await?;
        }
        let strays = parts.iter().filter(|part| matches!(part, Part::Manifest(version) if !known.contains(version)));
        for part in strays {
            verdicts.extend(self.lost_record(volume, *part).await?);
        }
        // No backup or deletion may be left to free what an abandoned restore has kept.
        if verdicts.iter().all(|verdict| verdict.fault_count == 0) {
            self.collect(volume).await.unwrap_or_else(|fault| tracing::warn!(%fault, "space in the store stays taken"));
        }
        Ok(verdicts)
    }

    /// Those that were unfinished, or have begun since, may have taken over the damage. `judged` says which are sound.
    async fn mark_descendants(&self, volume: VolumeKey, mut judged: HashMap<Version, bool>) -> Result<(), Fault> {
        loop {
            let records = self.records(volume, &self.parts(volume).await?).await?.into_iter();
            let mut later: Vec<_> =
                records.filter_map(|(_, it)| it.ok()).filter(|it| !judged.contains_key(&it.version)).collect();
            later.sort_by_key(|record| record.begun_unix_nanos);
            let mut has_marked = false;
            for Record { version, parent, .. } in later {
                let is_sound = parent.is_none_or(|parent| judged.get(&parent.0) == Some(&true));
                if !is_sound {
                    self.mark(volume, version, Some("it builds on a spoiled backup; check the store again"), &[]).await;
                }
                has_marked |= !is_sound;
                judged.insert(version, is_sound);
            }
            if !has_marked {
                return Ok(());
            }
        }
    }

    fn verdict(&self, volume: VolumeKey, name: Digest, backup: Option<Backup>) -> Verdict {
        let id = BackupId { store: self.store.spec.name.clone(), volume, name };
        Verdict { id, backup, checked: Bytes(0), is_unfinished: false, fault_count: 0, first_faults: Vec::new() }
    }

    async fn subject(
        &self,
        volume: VolumeKey,
        name: Digest,
        record: Result<Record, Fault>,
        parts: &[Part],
    ) -> Result<Subject, Fault> {
        let (version, backup) = record.as_ref().ok().map(|it| (it.version, it.backup.clone())).unzip();
        let mut subject = Subject { verdict: self.verdict(volume, name, backup), version, manifest: None };
        let manifest = match record {
            Ok(Record { version, .. }) => match damage(self.manifest(volume, Part::Manifest(version)).await)? {
                Ok(None) if !parts.contains(&Part::Progress(version)) => {
                    let progress = self.store.objects.get(&Part::Progress(version).key(volume)).await?;
                    progress.map(|_| None).ok_or_else(|| Fault::Missing(Part::Manifest(version).key(volume)))
                }
                other => other,
            },
            Err(damage) => Err(damage),
        };
        match manifest {
            Ok(Some(manifest)) => {
                (subject.verdict.backup, subject.manifest) = (Some(manifest.backup.clone()), Some(manifest))
            }
            Ok(None) => subject.verdict.is_unfinished = true,
            Err(damage) => subject.verdict.add(&damage),
        }
        Ok(subject)
    }

    /// One GiB of all backups. What several share is read once.
    async fn check_data(&self, volume: VolumeKey, number: u64, subjects: &mut [Subject]) -> Result<(), Fault> {
        let mut sizes: HashMap<Reference, Result<u64, Fault>> = HashMap::new();
        let mut last: Option<(Reference, Result<Index, Fault>)> = None;
        subjects.sort_by_key(|it| it.manifest.as_ref().and_then(|it| it.indexes.get(&number)).map(Reference::name));
        for Subject { verdict, manifest, .. } in subjects {
            let Some(reference) = manifest.as_ref().and_then(|it| it.indexes.get(&number)).copied() else { continue };
            let (_, index) = match last.take().filter(|(its, _)| *its == reference) {
                Some(same) => last.insert(same),
                None => last.insert((reference, damage(self.get_index(volume, number, reference).await)?)),
            };
            let Ok(index) = index.as_ref().map_err(|damage| verdict.add(damage)) else { continue };
            let unread: Vec<_> = index.values().copied().filter(|chunk| !sizes.contains_key(chunk)).collect();
            let read = async |chunk| {
                (chunk, self.get_data(volume, number, chunk, Default::default()).await.map(|it| it.length))
            };
            let mut each = stream::iter(unread).map(read).buffer_unordered(IN_FLIGHT);
            while let Some((chunk, size)) = each.next().await {
                sizes.insert(chunk, damage(size)?);
            }
            for size in index.values().filter_map(|chunk| sizes.get(chunk)) {
                match size {
                    Ok(size) => verdict.checked = verdict.checked.plus(Bytes(*size)),
                    Err(damage) => verdict.add(damage),
                }
            }
        }
        Ok(())
    }

    /// Keys that may only read can check too.
    async fn mark(&self, volume: VolumeKey, version: Version, damage: Option<&str>, parts: &[Part]) {
        let (mark, key) = (Part::Spoiled(version), Part::Spoiled(version).key(volume));
        let marked = match damage {
            Some(damage) => self.put_json(key, &damage).await,
            None => self.store.objects.delete(parts.contains(&mark).then_some(key).into_iter().collect()).await,
        };
        marked.unwrap_or_else(|fault| tracing::warn!(%fault, "what the check has found is not marked"));
    }

    /// A deletion removes the name with the record, so a name with no record is damage.
    async fn lost_record(&self, volume: VolumeKey, manifest: Part) -> Result<Option<Verdict>, Fault> {
        let Ok(Some(Manifest { backup, .. })) = damage(self.manifest(volume, manifest).await)? else { return Ok(None) };
        let (objects, id) = (&self.store.objects, backup.id(&self.store.spec.name));
        let (key, mut verdict) = (Part::Record(id.name).key(volume), self.verdict(volume, id.name, Some(backup)));
        let is_lost = objects.get(&key).await?.is_none() && objects.get(&name_marker(&id)).await?.is_some();
        verdict.add(&Fault::Missing(key));
        Ok(is_lost.then_some(verdict))
    }
}
