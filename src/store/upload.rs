//! Writes one backup: the chunks that differ from its parent's, their indexes, and last the manifest.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Backup, Bucket, CHUNK, Fault, IN_FLIGHT, Store, StoreError,
    format::{INDEXED, Index, Manifest, Parent, Part, Record, Reference, data_key, encode_index, name_marker, sha256},
};
use crate::{
    linux::image::is_zeros,
    volume::{Bytes, Version, VolumeKey},
};

/// A checkpoint empties the pipeline, so the next waits this many times as long as it took.
const CHECKPOINT_SPACING: u32 = 20;
/// For requests under way when a backup stops, so that none lands after its space is freed.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub struct Beginning {
    pub backup: Backup,
    /// That of its snapshot.
    pub version: Version,
    /// The parent to choose, if the store has it.
    pub base: Option<Version>,
    /// With no record, it then counts as deleted.
    pub was_begun: bool,
}

pub enum Begun {
    Unfinished(Box<Upload>),
    Whole(Box<Backup>),
}

type Sending = AbortOnDropHandle<Result<Reference, Fault>>;

/// Its methods block.
pub struct Upload {
    stop: CancellationToken,
    writer: Writer,
    /// `None` after a failure, which no checkpoint may pass over.
    next_checkpoint: Option<Instant>,
}

struct Writer {
    bucket: Bucket,
    volume: VolumeKey,
    version: Version,
    parent: Option<Version>,
    /// Past `done`, its indexes are the parent's.
    manifest: Manifest,
    /// The indexes in memory, each with whether it differs from what is stored.
    open: BTreeMap<u64, (Index, bool)>,
    /// Whether they stay there once they are stored.
    keeps_indexes: bool,
    sending: VecDeque<(u64, Sending)>,
    sent_chunks: u64,
}

impl Store {
    /// Or goes on with it.
    pub fn begin(self: &Arc<Self>, beginning: Beginning, stop: &CancellationToken) -> Result<Begun, StoreError> {
        self.block_on(stop, async { self.clone().open().await?.begin(beginning, stop.clone()).await })
    }

    /// The version of an unfinished backup that this node has begun with no snapshot.
    pub fn uncut_version(
        self: &Arc<Self>,
        backup: &Backup,
        stop: &CancellationToken,
    ) -> Result<Option<Version>, StoreError> {
        let id = backup.id(&self.spec.name);
        let record = self.block_on(stop, async { self.clone().open().await?.record(id.volume, id.name).await })?;
        Ok(record.filter(|it| it.backup.node == backup.node && it.backup.created_unix_nanos == 0).map(|it| it.version))
    }
}

impl Bucket {
    async fn begin(self, beginning: Beginning, stop: CancellationToken) -> Result<Begun, Fault> {
        let Beginning { backup, version, base, was_begun } = beginning;
        let id = backup.id(&self.store.spec.name);
        let (volume, record) = (id.volume, self.record(id.volume, id.name).await?);
        if let Some(Record { version, .. }) = record
            && let Some(whole) = self.manifest(volume, Part::Manifest(version)).await?
        {
            return self.conclude(version, &whole).await.map(|()| Begun::Whole(whole.backup.into()));
        }
        let begun = match record.filter(|record| record.version == version) {
            Some(record) => Some(record.parent).zip(self.manifest(volume, Part::Progress(version)).await?),
            None if was_begun => return Err(Fault::Deleted),
            None => None,
        };
        let (parent, manifest) = match begun.filter(|(_, progress)| progress.backup.size <= backup.size) {
            Some((parent, progress)) => (parent.map(|parent| parent.0), Manifest { backup, ..progress }),
            None => self.begin_afresh(backup, version, base).await?,
        };
        let (open, sending) = Default::default();
        let writer = Writer {
            bucket: self,
            volume,
            version,
            parent,
            manifest,
            open,
            keeps_indexes: false,
            sending,
            sent_chunks: 0,
        };
        Ok(Begun::Unfinished(Upload { stop, writer, next_checkpoint: Some(Instant::now()) }.into()))
    }

    /// The record names the parent before that is seen to exist, and a deletion looks only after its own record is
    /// gone. So either the deletion spares the parent's objects, or this backup does without them.
    async fn begin_afresh(
        &self,
        backup: Backup,
        version: Version,
        base: Option<Version>,
    ) -> Result<(Option<Version>, Manifest), Fault> {
        let id = backup.id(&self.store.spec.name);
        let (volume, parts) = (id.volume, self.parts(id.volume).await?);
        let is_good = |it: &Record| {
            parts.contains(&Part::Manifest(it.version))
                && !parts.contains(&Part::Spoiled(it.version))
                && it.backup.size <= backup.size
        };
        let records = self.records(volume, &parts).await?.into_iter().filter_map(|(name, it)| Some((name, it.ok()?)));
        let mut choices: Vec<_> = records.filter(|(_, record)| is_good(record)).collect();
        choices.sort_by_key(|(_, it)| (Some(it.version) == base, it.begun_unix_nanos));
        self.store.objects.put(&name_marker(&id), Vec::new()).await?;
        // It was for the parent of an earlier try.
        let own_mark = Some(Part::Spoiled(version)).filter(|mark| parts.contains(mark));
        self.store.objects.delete(own_mark.iter().map(|mark| mark.key(volume)).collect()).await?;
        loop {
            let choice = choices.pop().map(|(name, record)| (name, record.version));
            let (parent, begun_unix_nanos) = (choice.map(|(_, version)| Parent(version)), crate::linux::unix_nanos());
            let record = Record { version, parent, begun_unix_nanos, backup: backup.clone() };
            self.put_json(Part::Record(id.name).key(volume), &record).await?;
            let indexes = match choice {
                None => BTreeMap::new(),
                Some((name, parent)) => {
                    let is_there = self.record(volume, name).await?.is_some_and(|record| record.version == parent);
                    // A check looks for children only after it has marked their parent.
                    let is_spoiled = self.store.objects.get(&Part::Spoiled(parent).key(volume)).await?.is_some();
                    match self.manifest(volume, Part::Manifest(parent)).await {
                        Ok(Some(manifest)) if is_there && !is_spoiled => manifest.indexes,
                        Err(fault) if !fault.is_damage() => return Err(fault),
                        _ => continue,
                    }
                }
            };
            let manifest = Manifest { backup, done: Bytes(0), indexes };
            self.put_manifest(Part::Progress(version), &manifest).await?;
            return Ok((parent.map(|parent| parent.0), manifest));
        }
    }

    /// If the backup was deleted meanwhile, this frees what it has written since.
    async fn expect_record(&self, version: Version, manifest: &Manifest) -> Result<(), Fault> {
        let id = manifest.backup.id(&self.store.spec.name);
        if self.record(id.volume, id.name).await?.is_some_and(|record| record.version == version) {
            return Ok(());
        }
        self.put_manifest(Part::Progress(version), manifest).await?;
        self.collect(id.volume).await.and(Err(Fault::Deleted))
    }

    /// Once the manifest is stored.
    async fn conclude(&self, version: Version, manifest: &Manifest) -> Result<(), Fault> {
        let id = manifest.backup.id(&self.store.spec.name);
        self.expect_record(version, manifest).await?;
        // Again, since the deletion of an earlier backup of this name may have ended late.
        self.store.objects.put(&name_marker(&id), Vec::new()).await?;
        self.store.objects.delete(vec![Part::Progress(version).key(id.volume)]).await
    }
}

impl Upload {
    pub fn parent(&self) -> Option<Version> {
        self.writer.parent
    }

    /// All below it is stored.
    pub fn done(&self) -> Bytes {
        self.writer.manifest.done
    }

    /// How many have been sent since the last call.
    pub fn take_sent_chunks(&mut self) -> u64 {
        std::mem::take(&mut self.writer.sent_chunks)
    }

    fn run<T>(&mut self, work: impl AsyncFnOnce(&mut Writer) -> Result<T, Fault>) -> Result<T, StoreError> {
        let outcome = self.writer.bucket.store.clone().block_on(&self.stop, work(&mut self.writer));
        outcome.inspect_err(|_| self.next_checkpoint = None)
    }

    /// `bytes` is all of the chunk at `offset`. It is sent only if it differs.
    pub fn write(&mut self, offset: u64, bytes: Vec<u8>) -> Result<(), StoreError> {
        self.run(async |writer| writer.write(offset / CHUNK, bytes).await)
    }

    /// `range` is of whole chunks, or ends with the volume.
    pub fn zero(&mut self, range: Range<u64>) -> Result<(), StoreError> {
        self.run(async |writer| writer.zero(range.start / CHUNK..range.end.div_ceil(CHUNK)).await)
    }

    /// Reads all indexes and keeps them, so that `has` and `zero` wait for no store.
    pub fn keep_indexes(&mut self) -> Result<(), StoreError> {
        self.run(async |writer| {
            writer.keeps_indexes = true;
            for number in writer.manifest.indexes.keys().copied().collect::<Vec<_>>() {
                writer.index(number).await?;
            }
            writer.store_indexes(u64::MAX).await
        })
    }

    /// Whether that is what the chunk at `offset` is now. It needs `keep_indexes`.
    pub fn has(&self, offset: u64, bytes: &[u8]) -> bool {
        let stored = self.writer.open.get(&(offset / CHUNK / INDEXED)).and_then(|it| it.0.get(&(offset / CHUNK)));
        stored.map_or_else(|| is_zeros(bytes), |reference| reference.sha256 == sha256(bytes))
    }

    /// Lets a later job go on from `done`, unless the last checkpoint is too recent.
    pub fn checkpoint(&mut self, done: u64) -> Result<(), StoreError> {
        let start = Instant::now();
        if self.next_checkpoint.is_some_and(|next| next <= start) {
            self.run(async |writer| writer.checkpoint(Bytes(done)).await)?;
            self.next_checkpoint = Some(start + start.elapsed() * CHECKPOINT_SPACING);
        }
        Ok(())
    }

    /// `created_unix_nanos` is the time of its cut.
    pub fn commit(mut self, created_unix_nanos: u64) -> Result<Backup, StoreError> {
        self.run(async |writer| {
            writer.manifest.backup.created_unix_nanos = created_unix_nanos;
            // First, so that a try whose answer was lost and the next one write the same manifest.
            writer.checkpoint(writer.manifest.backup.size).await?;
            let Writer { bucket, version, manifest, .. } = writer;
            bucket.put_manifest(Part::Manifest(*version), manifest).await?;
            bucket.conclude(*version, manifest).await.map(|()| manifest.backup.clone())
        })
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let Writer { bucket, sending, .. } = &mut self.writer;
        let ended = futures_util::future::join_all(sending.iter_mut().map(|(_, task)| task));
        let _ = bucket
            .store
            .block_on(&CancellationToken::new(), async { Ok(tokio::time::timeout(LAST_WAIT, ended).await) });
    }
}

impl Writer {
    async fn index(&mut self, number: u64) -> Result<&mut (Index, bool), Fault> {
        if let Some(reference) = self.manifest.indexes.get(&number).filter(|_| !self.open.contains_key(&number)) {
            match self.bucket.get_index(self.volume, number, *reference).await {
                Err(damage) if damage.is_damage() => return Err(self.give_up_parent(damage).await?),
                index => self.open.insert(number, (index?, false)),
            };
        }
        Ok(self.open.entry(number).or_default())
    }

    /// So that the next try starts afresh, from another.
    async fn give_up_parent(&self, damage: Fault) -> Result<Fault, Fault> {
        let id = self.manifest.backup.id(&self.bucket.store.spec.name);
        self.bucket.expect_record(self.version, &self.manifest).await?;
        if let (Some(parent), Fault::Missing(key) | Fault::Damaged { key, .. }) = (self.parent, &damage)
            && !key.contains(&self.version.to_string())
        {
            self.bucket.put_json(Part::Spoiled(parent).key(id.volume), &damage.to_string()).await?;
        }
        self.bucket.store.objects.delete(vec![Part::Progress(self.version).key(id.volume)]).await?;
        Ok(Fault::Unavailable(format!("the backup starts afresh, since {damage}")))
    }

    async fn write(&mut self, chunk: u64, bytes: Vec<u8>) -> Result<(), Fault> {
        if is_zeros(&bytes) {
            return self.zero(chunk..chunk + 1).await;
        }
        let number = chunk / INDEXED;
        if !self.keeps_indexes && self.open.len() > 2 {
            self.store_indexes(number).await?;
        }
        let stored = self.index(number).await?.0.get(&chunk).copied();
        self.await_sending(IN_FLIGHT - 1).await?;
        let (bucket, volume, version) = (self.bucket.clone(), self.volume, self.version);
        let task = tokio::spawn(async move {
            let (hash, bytes) = tokio::task::spawn_blocking(move || (sha256(&bytes), bytes)).await?;
            if let Some(same) = stored.filter(|stored| stored.sha256 == hash) {
                return Ok(same);
            }
            let reference = Reference::new(version, hash)?;
            bucket.put(data_key(volume, number, &reference.name()), bytes).await.map(|()| reference)
        });
        self.sending.push_back((chunk, AbortOnDropHandle::new(task)));
        Ok(())
    }

    async fn zero(&mut self, chunks: Range<u64>) -> Result<(), Fault> {
        let numbers = chunks.start / INDEXED..chunks.end.div_ceil(INDEXED);
        let stored = self.manifest.indexes.range(numbers.clone()).map(|(number, _)| *number);
        for number in stored.chain(self.open.range(numbers).map(|(number, _)| *number)).collect::<Vec<_>>() {
            if chunks.start <= number * INDEXED && (number + 1) * INDEXED <= chunks.end {
                self.manifest.indexes.remove(&number);
                self.open.remove(&number);
            } else {
                let (index, differs) = self.index(number).await?;
                *differs |= index.extract_if(chunks.clone(), |_, _| true).count() > 0;
            }
        }
        Ok(())
    }

    /// Until no more than `most` are under way.
    async fn await_sending(&mut self, most: usize) -> Result<(), Fault> {
        while self.sending.len() > most
            && let Some((chunk, task)) = self.sending.front_mut()
        {
            // It stays in the queue while it runs, for a stop to wait for.
            let (chunk, outcome) = (*chunk, task.await);
            self.sending.pop_front();
            let (reference, (index, differs)) = (outcome??, self.open.entry(chunk / INDEXED).or_default());
            if index.insert(chunk, reference) != Some(reference) {
                (*differs, self.sent_chunks) = (true, self.sent_chunks + 1);
            }
        }
        Ok(())
    }

    /// Those below `end`.
    async fn store_indexes(&mut self, end: u64) -> Result<(), Fault> {
        self.await_sending(0).await?;
        for (number, (index, differs)) in self.open.range_mut(..end).filter(|(_, (_, differs))| *differs) {
            if index.is_empty() {
                self.manifest.indexes.remove(number);
            } else {
                let bytes = encode_index(*number, index);
                let reference = Reference::new(self.version, sha256(&bytes))?;
                self.bucket.put(data_key(self.volume, *number, &reference.name()), bytes).await?;
                self.manifest.indexes.insert(*number, reference);
            }
            *differs = false;
        }
        self.open.retain(|number, _| self.keeps_indexes || *number >= end);
        Ok(())
    }

    async fn checkpoint(&mut self, done: Bytes) -> Result<(), Fault> {
        self.store_indexes(u64::MAX).await?;
        self.manifest.done = done;
        self.bucket.put_manifest(Part::Progress(self.version), &self.manifest).await?;
        self.bucket.expect_record(self.version, &self.manifest).await
    }
}
