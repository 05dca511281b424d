//! The files from which an unfinished growth or repair of an ext4 is undone.

use std::path::{Path, PathBuf};

use super::{ext4_offline, ext4_repair};
use crate::linux::{Doing, SysError, durable};

pub struct UndoFiles {
    pub growth: PathBuf,
    pub repair: PathBuf,
}

impl UndoFiles {
    pub fn both(&self) -> [&Path; 2] {
        [&self.growth, &self.repair]
    }

    pub fn any_exists(&self) -> Result<bool, SysError> {
        self.both().into_iter().try_fold(false, |found, path| Ok(found || path.try_exists().at("inspect", path)?))
    }

    pub fn remove(&self) -> Result<(), SysError> {
        self.both().into_iter().try_for_each(durable::remove)
    }

    pub fn roll_back(&self, device: &Path) -> Result<(), SysError> {
        ext4_offline::roll_back(device, &self.growth).and_then(|()| ext4_repair::roll_back(device, &self.repair))
    }
}
