//! Reflinks, on XFS and btrfs.

use std::{fs::File, os::unix::fs::MetadataExt, path::Path};

use super::{DATA, DirPool, SCRATCH, SHARED, classify};
use crate::{
    linux::{self, Doing, SysError, durable, extents, image::Image},
    pool::{Hold, Pause, Pool, PoolError, Prepare, Still},
    volume::{Bytes, IdType, Volume},
};

impl DirPool {
    pub(super) fn find_sharers(&self) -> Result<(), SysError> {
        self.sharing.add(self.ids()?.into_iter().filter(|id| self.file(*id, SHARED).exists()), Bytes(0));
        self.sharing.measure(true, |id| self.file(id, DATA))
    }

    /// An empty file that can take another's blocks. `None` if the filesystem has no reflinks.
    fn blank_for_reflink(&self) -> Result<Option<Image>, SysError> {
        let image = Image::nameless(&self.root.join(SCRATCH))?;
        extents::overwrite_in_place(&image.file).at("prepare", &image.path)?;
        Ok(extents::reflink(&image.file, &image.file).is_ok().then_some(image))
    }

    /// Returns how much is shared, and as of when.
    fn reflink(&self, source: &Volume, to: &File, pause: Pause) -> Result<(Bytes, u64), SysError> {
        let path = self.file(source.id, DATA);
        let from = File::open(&path).at("open", &path)?;
        [&from, to].into_iter().try_for_each(extents::overwrite_block_by_block).at("prepare", &path)?;
        let paused = pause()?;
        extents::reflink(&from, to).at("share the blocks of", &path)?;
        let cut = linux::unix_nanos();
        drop(paused);
        Ok((Bytes(to.metadata().at("measure a copy of", &path)?.blocks() * 512), cut))
    }

    pub(super) fn create_sharing(
        &self,
        source: &Volume,
        copy: &mut Volume,
        hold: &Hold,
        pause: Pause,
        prepare: Option<Prepare>,
    ) -> Result<bool, PoolError> {
        let endangers_thick = (source.is_reserved() || copy.is_reserved()) && !self.thick_may_share;
        if endangers_thick || self.blank_for_reflink().map_err(classify)?.is_none() {
            return Ok(false);
        }
        let both_owe = [source, &*copy].iter().all(|it| it.id.id_type() == IdType::Volume) && self.is_on_btrfs;
        let unseen = if both_owe {
            self.sharing.borrow(source.size, || hold.ledger.spare(self))?
        } else {
            Some(self.sharing.begin())
        };
        let Some(_unseen) = unseen else { return Ok(false) };
        let mark = |path: &Path| durable::private_file(path).and_then(|_| durable::sync_parent(path));
        mark(&self.file(source.id, SHARED)).map_err(classify)?;
        let seed = |data: &File, copy: &mut Volume| {
            durable::private_file(&self.dir(SCRATCH, copy.id).join(SHARED))?;
            let (shared, cut) = self.reflink(source, data, pause)?;
            self.sharing.add([source.id, copy.id], shared);
            copy.note_cut(cut);
            Ok(())
        };
        self.create_from(copy, hold, &seed, prepare).map(|()| true)
    }

    pub(super) fn hold_still(
        &self,
        source: &Volume,
        spare: Bytes,
        pause: Pause,
    ) -> Result<Option<Still<'_>>, SysError> {
        let Some(image) = self.blank_for_reflink()? else { return Ok(None) };
        let allocated = self.footprint(source.id)?.allocated;
        let Some(unseen) = self.sharing.borrow(allocated, || Ok(spare.min(self.space()?.free)))? else {
            return Ok(None);
        };
        let (shared, cut_unix_nanos) = self.reflink(source, &image.file, pause)?;
        self.sharing.add([], shared.minus(allocated));
        Ok(Some(Still { image, cut_unix_nanos, _support: Box::new(unseen) }))
    }
}
