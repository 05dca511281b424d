//! Backups in object storage. docs/backup-format.md has the format, and the rules that need no lock.

mod bucket;
mod catalogue;
mod check;
mod codec;
mod collect;
mod credentials;
mod dir;
mod download;
mod error;
mod format;
mod objects;
mod s3;
mod spec;
mod upload;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use bucket::Bucket;
pub use catalogue::{BackupReport, BackupState};
pub use check::Verdict;
use codec::Keys;
pub use download::Restorable;
pub use error::{Fault, StoreError};
pub use format::{Backup, CHUNK, Membership};
use format::{MARKER, Marker};
pub use objects::Meters;
use objects::Objects;
use spec::Place;
pub use spec::StoreSpec;
use tokio::runtime::{Builder, Handle};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
pub use upload::{Beginning, Begun, Upload};

use crate::{
    linux::{Doing, durable},
    volume::{Digest, StoreName, did_you_mean},
};

/// Requests that one backup, restore or listing has under way.
const IN_FLIGHT: usize = 16;
/// For what a caller waits for.
const PATIENCE: Duration = Duration::from_secs(25);
/// Longer than the retries of one request, and well under what a controller gives a node's checks.
const PROBE_PATIENCE: Duration = Duration::from_secs(12);

#[derive(Clone, Default)]
pub struct Stores(BTreeMap<StoreName, Arc<Store>>);

impl Stores {
    /// Reads their keys and passphrases, and reaches none of them. `memory` is where shares are noted once they are seen.
    pub fn open(specs: Vec<StoreSpec>, memory: Option<&Path>) -> Result<Self, StoreError> {
        let mut all = BTreeMap::new();
        for spec in specs {
            let name = spec.name.clone();
            let store = Store::new(spec, memory).map_err(|fault| fault.at(&name))?;
            all.insert(name.clone(), store.into()).map_or(Ok(()), |_| Err(Fault::Twice.at(&name)))?;
        }
        Ok(Self(all))
    }

    pub fn get(&self, name: &StoreName) -> Result<&Arc<Store>, StoreError> {
        let hint = || did_you_mean(name.as_str(), self.0.keys().map(StoreName::as_str));
        self.0.get(name).ok_or_else(|| Fault::Unknown(hint()).at(name))
    }

    pub fn names(&self) -> Vec<String> {
        self.0.keys().map(ToString::to_string).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Store>> {
        self.0.values()
    }
}

pub struct Store {
    pub spec: StoreSpec,
    objects: Objects,
    /// `None` with no passphrase.
    keys: Option<Arc<Keys>>,
    /// Threads of its own, so that one that hangs holds up no volume and no other store.
    runtime: OnceLock<Handle>,
    /// For a share: a file that says it has held a store, so that its empty mount point never passes for a new one.
    note: Option<PathBuf>,
}

impl Store {
    fn new(spec: StoreSpec, memory: Option<&Path>) -> Result<Self, Fault> {
        let keys = spec.passphrase_file.as_deref().map(Keys::read).transpose()?.map(Arc::new);
        let memory = memory.filter(|_| matches!(spec.place, Place::Dir(_)));
        let note = memory.map(|dir| dir.join(Digest::of(spec.place.to_string()).to_string()));
        Ok(Self { objects: Objects::new(&spec.place)?, keys, spec, runtime: OnceLock::new(), note })
    }

    pub fn meters(&self) -> &Meters {
        &self.objects.meters
    }

    fn runtime(&self) -> Result<&Handle, Fault> {
        static STARTING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _turn = STARTING.lock();
        if let Some(handle) = self.runtime.get() {
            return Ok(handle);
        }
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(2).max_blocking_threads(IN_FLIGHT).thread_name("store").enable_all();
        // Never dropped, since that would wait for a share that hangs.
        let runtime = Box::leak(builder.build().doing(|| "start its threads".into())?.into());
        Ok(self.runtime.get_or_init(|| tokio::runtime::Runtime::handle(runtime).clone()))
    }

    /// Runs `work` on the store's threads, until it ends or the caller hangs up.
    async fn run<T: Send + 'static, F: Future<Output = Result<T, Fault>> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T, StoreError> {
        let run = async { AbortOnDropHandle::new(self.runtime()?.spawn(work(self.clone()))).await? };
        run.await.map_err(|fault| fault.at(&self.spec.name))
    }

    /// As `run`, for what takes only a few requests.
    async fn ask<T: Send + 'static, F: Future<Output = Result<T, Fault>> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T, StoreError> {
        let answer = tokio::time::timeout(PATIENCE, self.run(work)).await;
        answer.unwrap_or_else(|_| Err(Fault::Silent.at(&self.spec.name)))
    }

    /// For a job's thread. `work` must start nothing but tasks.
    fn block_on<T>(
        &self,
        stop: &CancellationToken,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, StoreError> {
        let outcome =
            self.runtime().and_then(|it| it.block_on(stop.run_until_cancelled(work)).ok_or(Fault::Stopped)?);
        outcome.map_err(|fault| fault.at(&self.spec.name))
    }

    /// `None` if no backup was ever begun in it.
    async fn open_if_marked(self: Arc<Self>) -> Result<Option<Bucket>, Fault> {
        let (marker, store) = (self.objects.get(MARKER).await?, self.clone());
        let open = move || match (marker, store.note.as_deref()) {
            (None, Some(note)) if note.exists() => Err(Fault::Unmounted(note.into())),
            (None, _) => Ok(None),
            (Some(marker), note) => {
                if let Some((note, dir)) = note.filter(|note| !note.exists()).and_then(|it| Some((it, it.parent()?))) {
                    let noted = durable::create_dir(dir)
                        .and_then(|()| durable::private_file(note))
                        .and_then(|_| durable::sync(dir));
                    noted.unwrap_or_else(|error| tracing::warn!(%error, "the share is not noted as known"));
                }
                Marker::parse(&marker)?.codec(store.keys.clone()).map(Some)
            }
        };
        let Some(codec) = tokio::task::spawn_blocking(open).await?? else { return Ok(None) };
        Ok(Some(Bucket { store: self, codec }))
    }

    /// An id is issued only once its store is marked, so an unmarked one is not the store that it names.
    async fn open(self: Arc<Self>) -> Result<Bucket, Fault> {
        self.open_if_marked().await?.ok_or(Fault::Unmarked)
    }

    /// Makes sure that it can take backups. Should two nodes mark it at once, either's salt serves.
    pub async fn mark(self: &Arc<Self>) -> Result<(), StoreError> {
        self.ask(async |store| {
            if store.clone().open_if_marked().await?.is_none() {
                let keys = store.keys.clone();
                let marker = tokio::task::spawn_blocking(move || Marker::new(keys)?.to_bytes()).await??;
                store.objects.put(MARKER, marker).await?;
            }
            Ok(())
        })
        .await
    }

    /// Changes nothing.
    pub async fn probe(self: &Arc<Self>) -> Result<(), StoreError> {
        let probe = self.run(async |store| store.open_if_marked().await.map(drop));
        tokio::time::timeout(PROBE_PATIENCE, probe).await.unwrap_or_else(|_| Err(Fault::Silent.at(&self.spec.name)))
    }
}
