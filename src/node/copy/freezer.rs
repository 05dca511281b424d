//! Stops the writes to a mounted volume for a moment.
//!
//! In a container the process that stands by to thaw dies with Berth. So each freeze is also noted
//! in the state directory, and the next start thaws what is noted there.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::{
    linux::{
        Device, DeviceTable, Doing, MountTable, SysError, durable,
        freeze::{self, Frozen},
    },
    volume::VolumeId,
};

pub struct Freezer {
    dir: PathBuf,
    pub longest: Duration,
    /// In seconds.
    pub pauses: Histogram,
}

/// Thaws, and then drops the note.
pub struct Freeze {
    _frozen: Frozen,
    _note: Note,
}

struct Note(PathBuf);

impl Drop for Note {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Freezer {
    pub fn start(dir: PathBuf, longest: Duration) -> Result<Self, SysError> {
        durable::create_dir(&dir)?;
        for entry in fs::read_dir(&dir).at("list", &dir)? {
            let entry = entry.at("list", &dir)?;
            match thaw(&entry.file_name().to_string_lossy()) {
                Ok(()) => drop(Note(entry.path())),
                Err(error) => tracing::error!(%error, "a volume may still be frozen"),
            }
        }
        Ok(Self { dir, longest, pauses: Histogram::new(exponential_buckets(0.001, 2.0, 16)) })
    }

    pub fn note_pause(&self, copy: VolumeId, pause: Duration) {
        tracing::info!(id = %copy, pause_micros = pause.as_micros(), "cut");
        if !pause.is_zero() {
            self.pauses.observe(pause.as_secs_f64());
        }
    }

    pub fn freeze(&self, id: VolumeId, mount: &Path) -> Result<Option<Freeze>, SysError> {
        let note = Note(self.dir.join(id.to_string()));
        durable::private_file(&note.0)?;
        Ok(freeze::freeze(mount, self.longest)?.map(|frozen| Freeze { _frozen: frozen, _note: note }))
    }
}

fn thaw(volume: &str) -> Result<(), SysError> {
    let Ok(id) = volume.parse() else { return Ok(()) };
    let (devices, table) = (Device::labelled(&*DeviceTable::read()?, id)?, MountTable::read()?);
    let mut visible = table.iter().filter_map(|mount| table.top(&mount.path));
    let mount = visible.find(|mount| devices.iter().any(|device| device.ours && mount.is_of(device)));
    mount.map_or(Ok(()), |mount| freeze::thaw(&mount.path))
}
