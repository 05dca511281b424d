//! Rewrites a record on a full filesystem, so that volumes can still be staged and deleted.
//!
//! A spare file is overwritten and swaps places with the record, which is then the next spare.
//! No block is freed on the way, so no other writer can take it.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use parking_lot::Mutex;

use crate::{
    linux::{Doing, SysError, durable, extents},
    volume::Bytes,
};

pub const SPARE: &str = "record.spare";

/// Fills an empty file so that it can serve as a spare. btrfs would otherwise need a new block to overwrite it.
pub fn write(file: &mut File, path: &Path, content: &[u8]) -> Result<(), SysError> {
    if extents::is_on_btrfs(file).at("inspect", path)? {
        let reserve = || extents::reserve(file, Bytes(content.len() as u64));
        extents::overwrite_in_place(file).and_then(|()| reserve()).at("reserve space for", path)?;
    }
    file.write_all(content).at("write", path)
}

/// Writes a file again that an earlier release wrote in another way.
pub fn make_fit(path: &Path) {
    if File::open(path).is_ok_and(|file| extents::is_overwritten_in_place(&file) == Ok(false))
        && let Ok(content) = fs::read(path)
        && let Err(error) = durable::replace_with(path, |file| write(file, path, &content))
    {
        tracing::warn!(%error, "records may not be changed while the pool is full");
    }
}

pub struct SpareRecord(Mutex<PathBuf>);

impl SpareRecord {
    pub fn prepare(root: &Path) -> Self {
        let path = root.join(SPARE);
        if path.metadata().is_ok_and(|meta| meta.len() > 0) {
            make_fit(&path);
        } else if let Err(error) =
            durable::private_file(&path).and_then(|mut file| write(&mut file, &path, &[b' '; 4096]))
        {
            tracing::warn!(%error, "no record can be changed while the pool is full");
        }
        Self(Mutex::new(path))
    }

    pub fn replace(&self, record: &Path, content: &[u8]) -> Result<(), SysError> {
        let spare = self.0.lock();
        // Until the last swap is durable, the spare may still be someone's record.
        durable::sync_parent(&spare)?;
        let mut file = File::options().write(true).open(&*spare).at("open", &spare)?;
        let written = file.write_all(content).and_then(|()| file.set_len(content.len() as u64));
        written.and_then(|()| file.sync_all()).at("write", &spare)?;
        renameat2(AT_FDCWD, &*spare, AT_FDCWD, record, RenameFlags::RENAME_EXCHANGE).at("replace", record)?;
        durable::sync_parent(record)
    }
}
