//! Reads one backup, under a lease that keeps its objects from being freed.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Backup, Bucket, CHUNK, Fault, IN_FLIGHT, Store, StoreError,
    bucket::Data,
    format::{INDEXED, Index, Manifest, Part},
};
use crate::volume::{BackupId, Digest, Version, VolumeKey};

const RELEASE_WAIT: Duration = Duration::from_secs(2);
const RENEWAL: Duration = Duration::from_secs(600);

/// A backup that is whole.
#[derive(Clone)]
pub struct Restorable {
    bucket: Bucket,
    id: BackupId,
    pub version: Version,
    manifest: Manifest,
    lease: String,
}

type Receiving = AbortOnDropHandle<Result<Data, Fault>>;

/// Its methods block. Dropping it leaves the lease, for the job that goes on.
pub struct Download {
    source: Restorable,
    stop: CancellationToken,
    /// The chunks whose index is yet to be read.
    rest: Range<u64>,
    /// Those that are yet to be asked for.
    listed: Index,
    receiving: VecDeque<(u64, Receiving)>,
    /// The last one that was given out.
    last: Option<Data>,
    renewed: Instant,
}

impl Store {
    /// Takes the lease `reader`. `None` if there is no such backup.
    /// A restore that has a part of the version `resuming` finds it for as long as its lease lasts.
    pub async fn restorable(
        self: &Arc<Self>,
        id: &BackupId,
        reader: Digest,
        resuming: Option<Version>,
    ) -> Result<Option<Restorable>, StoreError> {
        let id = id.clone();
        self.ask(async move |store| {
            let (bucket, volume) = (store.open().await?, id.volume);
            let lease = |version| Part::Lease(version, reader).key(volume);
            let record = bucket.record(volume, id.name).await?;
            let version = match (&record, resuming) {
                (Some(record), _) => record.version,
                (None, Some(version)) if bucket.store.objects.get(&lease(version)).await?.is_some() => version,
                (None, _) => return Ok(None),
            };
            let parts = bucket.parts(volume).await?;
            let found = match bucket.manifest(volume, Part::Manifest(version)).await? {
                Some(manifest) => Restorable { bucket, id, version, manifest, lease: lease(version) },
                None if parts.contains(&Part::Progress(version)) => return Err(Fault::Unfinished),
                None => return Err(Fault::Missing(Part::Manifest(version).key(volume))),
            };
            // The lease comes before the look at the record, as a child's record does.
            found.renew().await?;
            if parts.contains(&Part::Lease(version, reader)) || found.exists().await? {
                return Ok(Some(found));
            }
            found.end_lease().await.map(|()| None)
        })
        .await
    }
}

impl Restorable {
    pub fn backup(&self) -> &Backup {
        &self.manifest.backup
    }

    fn volume(&self) -> VolumeKey {
        self.id.volume
    }

    /// Keys that may only read can restore too, with no lease.
    async fn renew(&self) -> Result<(), Fault> {
        match self.bucket.store.objects.put(&self.lease, Vec::new()).await {
            Err(fault @ Fault::Refused(_)) => tracing::warn!(%fault, "a deletion of the backup would fail its restore"),
            other => other?,
        }
        Ok(())
    }

    async fn exists(&self) -> Result<bool, Fault> {
        Ok(self.bucket.record(self.volume(), self.id.name).await?.is_some_and(|it| it.version == self.version))
    }

    async fn end_lease(&self) -> Result<(), Fault> {
        self.bucket.store.objects.delete(vec![self.lease.clone()]).await
    }

    pub fn download(&self, range: Range<u64>, stop: &CancellationToken) -> Result<Download, StoreError> {
        self.bucket.store.block_on(stop, self.renew())?;
        let (rest, (listed, receiving)) = (range.start / CHUNK..range.end.div_ceil(CHUNK), Default::default());
        Ok(Download {
            source: self.clone(),
            stop: stop.clone(),
            rest,
            listed,
            receiving,
            last: None,
            renewed: Instant::now(),
        })
    }

    /// Ends the lease. If the backup was deleted meanwhile, it is freed in the background.
    pub fn release(&self) {
        let (source, store) = (self.clone(), &self.bucket.store);
        let (ended, has_ended) = std::sync::mpsc::channel();
        let release = async move {
            source.end_lease().await?;
            let _ = ended.send(());
            if source.exists().await? { Ok(()) } else { source.bucket.collect(source.volume()).await }
        };
        let warn = |fault| tracing::warn!(%fault, "a restore's lease is left to run out");
        let _ = store.runtime().map(|it| it.spawn(async move { release.await.map_err(warn) }));
        let _ = has_ended.recv_timeout(RELEASE_WAIT);
    }
}

impl Download {
    /// The next chunk that is not zeros, with its offset.
    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>, StoreError> {
        let (store, stop) = (self.source.bucket.store.clone(), self.stop.clone());
        let next = store.block_on(&stop, async {
            if self.renewed.elapsed() > RENEWAL {
                self.source.renew().await?;
                self.renewed = Instant::now();
            }
            self.ask_ahead().await?;
            let Some((chunk, task)) = self.receiving.pop_front() else { return Ok(None) };
            Ok(Some((chunk * CHUNK, task.await??)))
        })?;
        Ok(next.map(|(offset, data)| (offset, self.last.insert(data).bytes())))
    }

    async fn ask_ahead(&mut self) -> Result<(), Fault> {
        let (Restorable { bucket, manifest, .. }, volume) = (&self.source, self.source.volume());
        while self.receiving.len() < IN_FLIGHT {
            if let Some((chunk, reference)) = self.listed.pop_first() {
                let (bucket, into) = (bucket.clone(), self.last.take().unwrap_or_default());
                let task = tokio::spawn(async move { bucket.get_data(volume, chunk / INDEXED, reference, into).await });
                self.receiving.push_back((chunk, AbortOnDropHandle::new(task)));
                continue;
            }
            let next = manifest.indexes.range(self.rest.start / INDEXED..).next();
            let Some((number, reference)) = next.filter(|_| !self.rest.is_empty()) else { break };
            self.listed = bucket.get_index(volume, *number, *reference).await?;
            self.listed.retain(|chunk, _| self.rest.contains(chunk));
            self.rest.start = number.saturating_add(1).saturating_mul(INDEXED);
        }
        Ok(())
    }
}
