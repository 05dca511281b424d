//! Takes a directory as a pool: locks it, and tells a new pool from a disk that is not mounted.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use nix::{errno::Errno, libc};
use parking_lot::Mutex;

use super::{MOVED, SCRATCH, VOLUMES, spare::SPARE, spare_room::SPARE_ROOM};
use crate::{
    linux::{Doing, SysError, durable, image},
    pool::{
        Condition, Host, OpenError, PoolSpec,
        marker::{self, Marker},
        record,
    },
};

const MARKER: &str = "pool.json";

/// The exclusive use of a pool's directory, for as long as this lives.
pub struct Claim {
    /// Closed when the filesystem fails, so that it can be unmounted and repaired.
    lock: Mutex<Option<File>>,
    read_failure: Mutex<Option<String>>,
    pub marker: Marker,
    identity: (u64, u64),
}

impl Claim {
    pub fn take(root: &Path, spec: &PoolSpec, host: &Host) -> Result<Self, OpenError> {
        match fs::metadata(root).if_present("inspect", root)? {
            Some(meta) if meta.is_dir() => {}
            found => {
                marker::expect_new(spec, host)?;
                found.map_or_else(|| Ok(durable::create_dir(root)?), |_| Err(OpenError::NotADirectory(root.into())))?;
            }
        }
        let directory = marker::lock(File::open(root).at("open", root)?, spec)?;

        let path = root.join(MARKER);
        let found = record::read_if_present(&path).map_err(|damage| OpenError::damaged(path.display(), damage))?;
        if found.is_none() {
            marker::expect_new(spec, host)?;
            expect_nothing_foreign(root)?;
            [VOLUMES, SCRATCH].iter().try_for_each(|dir| durable::create_dir(&root.join(dir)))?;
        }
        let marker = Marker::settle(found, spec, host, |marker| durable::replace(&path, &record::encode(marker)?))?;
        let volumes = root.join(VOLUMES);
        let meta = fs::metadata(&volumes).at("inspect", &volumes)?;
        Ok(Self { lock: Some(directory).into(), read_failure: None.into(), marker, identity: (meta.dev(), meta.ino()) })
    }

    pub fn holds_lock(&self) -> bool {
        self.lock.lock().is_some()
    }

    pub fn condition(&self, root: &Path) -> Condition {
        let condition = match self.is_at(root) {
            Err(error) if is_failure(&error) => Condition::Failed(error.to_string()),
            Ok(true) => self.read_failure.lock().clone().map_or(Condition::Sound, Condition::Failed),
            Ok(false) | Err(_) => Condition::Gone,
        };
        let mut lock = self.lock.lock();
        match condition {
            Condition::Failed(_) => *lock = None,
            // A repair may have changed anything.
            Condition::Sound if lock.is_none() => return Condition::Gone,
            Condition::Sound | Condition::Gone => {}
        }
        condition
    }

    /// False when `root` now leads somewhere else, as after a lazy unmount.
    fn is_at(&self, root: &Path) -> Result<bool, SysError> {
        let meta = fs::metadata(root.join(VOLUMES)).at("use", root)?;
        if (meta.dev(), meta.ino()) != self.identity {
            return Ok(false);
        }
        // An ext4 that has stopped still answers the above, and need not show as read-only.
        match File::options().write(true).custom_flags(libc::O_NONBLOCK).open(root.join(MARKER)).at("write to", root) {
            Err(error) if is_failure(&error) => Err(error),
            _ => Ok(true),
        }
    }

    pub fn probe(&self, root: &Path) {
        if !self.is_at(root).unwrap_or(false) {
            return;
        }
        // It fails, as that is no directory, but first it waits for a frozen filesystem to thaw.
        let _ = fs::remove_dir(root.join(MARKER));
        let read = image::reach_disk(&root.join(SPARE));
        *self.read_failure.lock() = read.err().filter(is_failure).map(|error| error.to_string());
    }
}

fn is_failure(error: &SysError) -> bool {
    [Errno::EIO, Errno::EROFS, Errno::EUCLEAN, Errno::EBADMSG, Errno::ENODATA].into_iter().any(|errno| error.is(errno))
}

/// Berth's own entries may be there: from a crash, or from a pool that lost its marker.
fn expect_nothing_foreign(root: &Path) -> Result<(), OpenError> {
    for entry in fs::read_dir(root).at("list", root)? {
        let entry = entry.at("list", root)?.file_name();
        if !["lost+found", VOLUMES, SCRATCH, MOVED, SPARE, SPARE_ROOM, "pool.json.next", "record.spare.next"]
            .iter()
            .any(|ours| entry == *ours)
        {
            return Err(OpenError::NotEmpty { path: root.into(), entry: entry.into() });
        }
    }
    Ok(())
}
