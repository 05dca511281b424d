//! Creates a volume, or finds the one that an earlier call created.

use std::{path::Path, sync::Arc};

use super::{Node, NodeError, OpenPool, restore::Remote};
use crate::{
    linux::{
        self, SysError,
        filesystem::{self, FormatError},
        image::Image,
        mount,
    },
    volume::{AccessType, Birth, Bytes, CreateRequest, Filesystem, IdType, Phase, SectorSize, Settings, Volume},
};

impl Node {
    /// A copy may be returned before it is whole.
    pub(super) fn begin_create(
        self: &Arc<Self>,
        request: &CreateRequest,
        remote: Remote,
    ) -> Result<Arc<Volume>, NodeError> {
        // Opened before the name is looked up, so that a disk that has just returned is heard.
        let pool = self.slot(&request.parameters.pool).and_then(|slot| slot.open());
        if let Some(id) = self.id_of(IdType::Volume, &request.name) {
            let (pool, volume) = self.stored(id)?;
            let incompatible = |mismatch| NodeError::Incompatible { name: request.name.clone(), mismatch };
            volume.satisfies(request).map_err(incompatible)?;
            if *volume.phase() != Phase::Owned {
                return Err(NodeError::ChangingHands);
            }
            return if volume.filling.is_some() { self.resume_copy(pool, volume, request, remote) } else { Ok(volume) };
        }
        // While the pool is unavailable the name may be in it, so no answer can be final.
        if !request.topology.allows(&self.location) && !matches!(pool, Err(NodeError::PoolUnavailable { .. })) {
            return Err(NodeError::NodeNotAllowed(self.location.clone()));
        }
        let pool = pool?;
        self.check_limits(&pool.spec, &request.parameters.change, Settings::default())?;
        if request.source.is_some() {
            return self.create_copy(pool, request, self.origin(request, remote, None)?);
        }

        expect_known_flags(request.kind, request)?;
        let size = request.range.size_for_new(request.kind, pool.store.step())?;
        self.make_empty(&pool, Volume::new(request, size, self.birth(&pool)?))
    }

    pub(super) fn make_empty(&self, pool: &OpenPool, mut volume: Volume) -> Result<Arc<Volume>, NodeError> {
        volume.needs = pool.needs_of(&volume);
        let hold = pool.book(&volume, Bytes(0))?.map_err(|why| NodeError::no_room(&volume, why))?;
        // The only call to mkfs in Berth, on space that is not yet a volume.
        let created = match volume.kind {
            AccessType::Block => pool.store.create(&mut volume, &hold, None),
            AccessType::Mount(kind) => {
                pool.store.create(&mut volume, &hold, Some(&|data, volume| Ok(self.format(volume, kind, data)?)))
            }
        };
        created.map_err(|error| NodeError::unmade(&volume, error))?;
        hold.keep();
        tracing::info!(id = %volume.id, size = %volume.size, kind = %volume.kind, pool = %volume.pool, "created");
        super::log_warnings(&volume);
        Ok(pool.insert(volume))
    }

    pub(super) fn birth(&self, pool: &OpenPool) -> Result<Birth, SysError> {
        let random = u32::from_ne_bytes(linux::random()?);
        Ok(Birth { node: self.location.clone(), tag: pool.store.tag(), random, unix_nanos: linux::unix_nanos() })
    }

    /// Options can ask for what the kernel lacks, and that must fail now and not at every stage.
    fn format(&self, volume: &mut Volume, kind: Filesystem, data: &Path) -> Result<(), FormatError> {
        filesystem::format(kind, data, &volume.mkfs_options)?;
        if volume.mkfs_options.is_empty() {
            return Ok(());
        }
        volume.needs.oldest_kernel = filesystem::oldest_kernel(kind, &Image::open(data, false)?, None)?;
        let mountable = if data.is_file() {
            let device = self.host.stock.attach(data, &volume.id.to_string(), false, false, SectorSize::OF_LOOPS)?;
            let mountable = filesystem::is_mountable(kind, &device.path());
            self.host.stock.detach(&device).and(mountable)
        } else {
            filesystem::is_mountable(kind, data)
        };
        mountable?
            .then_some(())
            .ok_or_else(|| FormatError::bad_options(kind, &volume.mkfs_options, "the result could not be mounted"))
    }
}

/// A volume that could never be staged is refused at once.
pub(super) fn expect_known_flags(kind: AccessType, request: &CreateRequest) -> Result<(), NodeError> {
    let AccessType::Mount(filesystem) = kind else { return Ok(()) };
    Ok(mount::expect_known(filesystem, &request.mount_options.0)?)
}
