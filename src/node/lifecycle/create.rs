//! Creates a volume, or finds the one that an earlier call created.

use std::{path::Path, sync::Arc};

use crate::{
    linux::{
        filesystem::{self, FormatError},
        image::Image,
        mount,
    },
    node::{
        NameLock, Node, NodeError, OpenPool, Remote,
        pools::{LockedVolume, PoolSlot},
        threads::Work,
    },
    pool::{Host, Prepare},
    volume::{AccessType, CreateRequest, Generation, IdType, PoolName, Secrets, Settings, Volume, VolumeName},
};

impl Node {
    /// Returns only a whole volume. A copy that takes long goes on, and the caller is told to ask again.
    pub async fn create(self: &Arc<Self>, request: CreateRequest, remote: Remote) -> Result<Arc<Volume>, NodeError> {
        match request.backup_id() {
            Some(backup) => self.restore(request, backup).await,
            None => self.create_from(request, remote).await,
        }
    }

    pub(in crate::node) async fn create_from(
        self: &Arc<Self>,
        request: CreateRequest,
        remote: Remote,
    ) -> Result<Arc<Volume>, NodeError> {
        let (name, slot) = (request.name.clone(), self.pools.slot(&request.parameters.pool).ok());
        let begin = move |lock: &NameLock| lock.begin_create(&request, remote);
        // A pool that has failed still knows its names, so a new one can go to another node.
        let is_new = || {
            slot.is_some_and(|slot| slot.last_opened().is_some())
                && self.pools.last_opened().all(|pool| pool.named(IdType::Volume, &name).is_empty())
        };
        match self.exclusively_in(slot.map(|slot| (slot, Work::Change)), name.digest(), begin).await {
            Err(NodeError::PoolFailed { pool, why }) if slot.is_some_and(|slot| slot.spec.name == pool) && is_new() => {
                Err(NodeError::TakesNoVolumes { pool, why })
            }
            other => self.await_whole(other?).await,
        }
    }

    /// False only if `pool`, where the name is expected, has been read or is not served here.
    pub async fn has_name(self: &Arc<Self>, name: VolumeName, pool: PoolName) -> Result<bool, NodeError> {
        let share = self.pools.slot(&pool).ok().map(|slot| (slot, Work::Read));
        self.exclusively_in(share, name.digest(), move |lock| {
            let opened = lock.node.pools.slot(&pool).ok().map(PoolSlot::open).transpose();
            if lock.node.pools.id_of(IdType::Volume, &name).is_some() { Ok(true) } else { opened.map(|_| false) }
        })
        .await
    }
}

impl NameLock {
    /// A copy may be returned before it is whole.
    fn begin_create(&self, request: &CreateRequest, remote: Remote) -> Result<Arc<Volume>, NodeError> {
        let node = &self.node;
        // Opened before the name is looked up, so that a disk that has just returned is heard.
        let pool = node.pools.slot(&request.parameters.pool).and_then(|slot| slot.open());
        if let Some(id) = node.pools.id_of(IdType::Volume, &request.name) {
            let volume = self.stored(id)?;
            volume
                .satisfies(request)
                .map_err(|mismatch| NodeError::Incompatible { name: request.name.clone(), mismatch })?;
            return match volume.state() {
                state if state.is_changing_hands() => Err(NodeError::ChangingHands),
                state if state.is_ready() => volume.finish_create(&request.secrets),
                _ => volume.resume_clone(request, remote),
            };
        }
        // While the pool is unavailable the name may be in it, so no answer can be final.
        if !request.topology.allows(&node.location) && !matches!(pool, Err(NodeError::PoolUnavailable { .. })) {
            return Err(NodeError::NodeNotAllowed(node.location.clone()));
        }
        let pool = pool?;
        super::modify::check_limits(node, &pool.spec, &request.parameters.change, &Settings::default())?;
        node.check_schedule(&request.parameters.change, &Settings::default())?;
        if request.source.is_some() {
            return self.create_clone(&pool, request, remote);
        }

        expect_known_flags(request.kind, request)?;
        let volume = Volume::new(request, request.size(None, pool.disks().step())?, pool.birth(&node.location)?);
        node.check_standby(&pool, &volume, &Settings::default())?;
        if volume.is_encrypted() {
            request.secrets.passphrase()?;
        }
        self.create_empty(&pool, volume)?.finish_create(&request.secrets)
    }

    /// An encrypted one is left to be formatted.
    pub fn create_empty(&self, pool: &Arc<OpenPool>, mut volume: Volume) -> Result<LockedVolume<'_>, NodeError> {
        pool.expect_crypt_for(&volume)?;
        volume.needs = pool.needs_of(&volume);
        let mkfs: Prepare = &|data, volume| Ok(make_filesystem(&self.node.pools.host, volume, data)?);
        let mkfs = (volume.kind != AccessType::Block && !volume.needs.awaits_format).then_some(mkfs);
        let hold = pool.book_new(&volume)?;
        let volume = self.create(pool, volume, hold, None, mkfs)?;
        tracing::info!(id = %volume.id, size = %volume.size, kind = %volume.kind, pool = %pool.spec.name, "created");
        crate::node::log_warnings(&volume);
        Ok(volume)
    }
}

impl LockedVolume<'_> {
    /// Formats an encrypted volume that no caller has been given yet. An error leaves nothing of it.
    fn finish_create(mut self, secrets: &Secrets) -> Result<Arc<Volume>, NodeError> {
        if !self.needs.awaits_format || self.is_copy() || self.generation() > Generation::FIRST {
            return Ok(self.record());
        }
        let formatted = self.unlock(secrets);
        self.stack().detach_unused();
        match formatted {
            Ok(()) => Ok(self.record()),
            Err(error) => {
                let pool = self.pool.spec.name.clone();
                self.erase().map_err(|_| NodeError::unsaved(&pool, &error)).and(Err(error))
            }
        }
    }
}

/// The only call to mkfs in Berth, on space that is not yet a volume, or whose record says that it awaits this.
pub fn make_filesystem(host: &Host, volume: &mut Volume, data: &Path) -> Result<(), FormatError> {
    let AccessType::Mount(kind) = volume.kind else { return Ok(()) };
    filesystem::format(kind, data, &volume.mkfs_options, !volume.is_encrypted())?;
    if volume.mkfs_options.is_empty() {
        return Ok(());
    }
    // Options can ask for what the kernel lacks, and that must fail now and not at every stage.
    volume.needs.oldest_kernel = filesystem::oldest_kernel(kind, &Image::open(data, false)?, None)?;
    let refusal = || FormatError::bad_options(kind, &volume.mkfs_options, "the result could not be mounted");
    host.can_mount(volume.id, kind, data)?.then_some(()).ok_or_else(refusal)
}

/// A volume that could never be staged is refused at once.
pub fn expect_known_flags(kind: AccessType, request: &CreateRequest) -> Result<(), NodeError> {
    let AccessType::Mount(filesystem) = kind else { return Ok(()) };
    Ok(mount::expect_known(filesystem, &request.mount_options.0)?)
}
