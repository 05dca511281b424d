//! Puts, gets, lists and deletes objects, in a bucket or a directory.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::SystemTime,
};

use super::{Fault, dir::Dir, s3::S3, spec::Place};

/// No object of the format is larger, so no store can make Berth take more memory.
pub const LARGEST_OBJECT: u64 = 32 << 20;

#[derive(Default)]
pub struct Meters {
    pub sent_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
    pub failures: AtomicU64,
}

/// An object or a directory in a listing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listed {
    pub name: String,
    pub modified: SystemTime,
    /// With the time, it differs once the object is written again.
    pub tag: Option<String>,
}

impl Listed {
    pub fn undated(self) -> Self {
        Self { modified: SystemTime::UNIX_EPOCH, tag: None, ..self }
    }

    pub fn is_undated(&self) -> bool {
        self.modified == SystemTime::UNIX_EPOCH
    }
}

enum Backend {
    S3(S3),
    Dir(Dir),
}

pub struct Objects {
    backend: Backend,
    pub meters: Meters,
}

impl Objects {
    pub fn new(place: &Place) -> Result<Self, Fault> {
        let backend = match place {
            Place::S3(spec) => Backend::S3(S3::new(spec)?),
            Place::Dir(path) => Backend::Dir(Dir::new(path)),
        };
        Ok(Self { backend, meters: Meters::default() })
    }

    fn count_failure(&self, _: &Fault) {
        self.meters.failures.fetch_add(1, Ordering::Relaxed);
    }

    /// All or nothing, and durable when it returns.
    pub async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        let length = bytes.len() as u64;
        match &self.backend {
            Backend::S3(s3) => s3.put(key, bytes).await,
            Backend::Dir(dir) => dir.put(key, bytes).await,
        }
        .inspect_err(|fault| self.count_failure(fault))?;
        self.meters.sent_bytes.fetch_add(length, Ordering::Relaxed);
        Ok(())
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        let found = match &self.backend {
            Backend::S3(s3) => s3.get(key).await,
            Backend::Dir(dir) => dir.get(key).await,
        }
        .inspect_err(|fault| self.count_failure(fault))?;
        self.meters.received_bytes.fetch_add(found.as_ref().map_or(0, Vec::len) as u64, Ordering::Relaxed);
        Ok(found)
    }

    /// All that lies directly under `prefix`, in order, or an error.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Listed>, Fault> {
        let mut all = match &self.backend {
            Backend::S3(s3) => s3.list(prefix).await,
            Backend::Dir(dir) => dir.list(prefix).await,
        }
        .inspect_err(|fault| self.count_failure(fault))?;
        all.sort();
        Ok(all)
    }

    /// Those that are gone already are no error.
    pub async fn delete(&self, keys: Vec<String>) -> Result<(), Fault> {
        match &self.backend {
            _ if keys.is_empty() => Ok(()),
            Backend::S3(s3) => s3.delete(keys).await,
            Backend::Dir(dir) => dir.delete(keys).await,
        }
        .inspect_err(|fault| self.count_failure(fault))
    }
}

pub fn expect_small(key: &str, size: u64) -> Result<(), Fault> {
    if size > LARGEST_OBJECT { Err(Fault::Damaged { key: key.into(), why: "it is too large" }) } else { Ok(()) }
}
