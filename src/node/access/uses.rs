//! Notes on what each mount was made for, which the mount table cannot tell.
//!
//! A note counts only while the mount table agrees with it. It must outlive the process but not
//! the kernel, so it is never flushed, and a full disk does not keep a volume from mounting.

use std::{collections::HashMap, fs, path::PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    linux::{Doing, SysError, durable, unflushed},
    volume::{AccessMode, VolumeId},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Use {
    pub path: PathBuf,
    pub device: String,
    /// A fingerprint of the mount flags, `readonly` included.
    pub flags: String,
    /// `None` for a staging mount.
    pub target: Option<Target>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub staging: PathBuf,
    pub mode: AccessMode,
}

pub struct UseBook {
    dir: PathBuf,
    notes: Mutex<HashMap<VolumeId, Vec<Use>>>,
}

impl UseBook {
    pub fn open(dir: PathBuf) -> Result<Self, SysError> {
        durable::create_dir(&dir)?;
        Ok(Self { dir, notes: Mutex::default() })
    }

    fn path(&self, id: VolumeId) -> PathBuf {
        self.dir.join(format!("{id}.json"))
    }

    pub fn of(&self, id: VolumeId) -> Vec<Use> {
        let remembered = self.notes.lock().get(&id).cloned();
        remembered.or_else(|| serde_json::from_slice(&fs::read(self.path(id)).ok()?).ok()).unwrap_or_default()
    }

    pub fn replace(&self, id: VolumeId, uses: Vec<Use>) {
        let path = self.path(id);
        let written = if uses.is_empty() {
            self.notes.lock().remove(&id);
            unflushed::remove(&path)
        } else {
            let json = serde_json::to_vec(&uses).at("encode", &path);
            self.notes.lock().insert(id, uses);
            json.and_then(|json| unflushed::replace(&path, &json))
        };
        if let Err(error) = written {
            tracing::warn!(%error, "access modes and mount flags will not be compared after a restart");
        }
    }
}
