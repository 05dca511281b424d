//! What only loop devices can do.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::{
    Device, DeviceTable, Doing, SysError,
    device::{self, RELEASE_WAIT, attribute, open, read_attribute},
    filesystem::kernel_version,
    linear,
    sys::{self, LoopRequest},
};
use crate::volume::{KernelVersion, SectorSize};

/// From here on, a limit of 0 in sysfs stops discards. Before, it only hid that they work.
const HEEDS_DISCARD_LIMIT: KernelVersion = KernelVersion(5, 19);
/// From here on, a key no longer stops them.
const IGNORES_KEY: KernelVersion = KernelVersion(5, 16);

pub(super) fn name(index: u32) -> String {
    format!("loop{index}")
}

pub(super) fn index_of(name: &str) -> Option<u32> {
    name.strip_prefix("loop")?.parse().ok()
}

pub(super) fn all_indexes() -> Result<Vec<u32>, SysError> {
    Ok(device::whole_devices()?.iter().filter_map(|name| index_of(name)).collect())
}

/// The path as the attaching process saw it, or `None` for a free device.
pub(super) fn backing_path(index: u32) -> Result<Option<String>, SysError> {
    let path = attribute(&name(index), "loop/backing_file");
    match fs::read(&path).if_present("read", &path) {
        Err(error) if error.is(Errno::ENODEV) => Ok(None),
        other => Ok(other?.filter(|text| !text.is_empty()).map(|text| String::from_utf8_lossy(&text).into())),
    }
}

pub(super) fn forbid_discard(index: u32) -> Result<(), SysError> {
    let path = attribute(&name(index), "queue/discard_max_bytes");
    fs::write(&path, "0").at("write", &path)
}

/// Whether this kernel has a way to keep a loop device from punching holes in its file.
pub fn can_forbid_discard() -> bool {
    !(IGNORES_KEY..HEEDS_DISCARD_LIMIT).contains(&kernel_version())
}

impl Device {
    pub(super) fn configure_loop(
        index: u32,
        backing: &File,
        label: &str,
        read_only: bool,
        sector: SectorSize,
    ) -> Result<Self, SysError> {
        let device = open(&name(index), File::options().read(true).write(true))?;
        let flags = sys::LO_FLAGS_DIRECT_IO | if read_only { sys::LO_FLAGS_READ_ONLY } else { 0 };
        let attaching = || format!("attach loop{index}");
        sys::loop_configure(&device, backing, sector.0, flags, label).doing(attaching)?;
        Self::describe(index, &sys::loop_status(&device).doing(attaching)?, label)
    }

    fn describe(index: u32, info: &sys::LoopInfo, label: &str) -> Result<Self, SysError> {
        Ok(Self {
            name: name(index),
            mapper_name: None,
            number: read_attribute(&name(index), "dev")?,
            read_only: info.flags & sys::LO_FLAGS_READ_ONLY != 0,
            direct_io: info.flags & sys::LO_FLAGS_DIRECT_IO != 0,
            ours: info.label() == label.as_bytes(),
            displaced: false,
            below: None,
            ciphertext: None,
        })
    }

    fn describe_from_sysfs(index: u32) -> Result<Self, SysError> {
        let is_set = |attribute| read_attribute(&name(index), attribute).map(|value: u8| value != 0);
        let (read_only, direct_io) = (is_set("ro")?, is_set("loop/dio")?);
        let ours = super::loop_stock::INDEXES.contains(&index);
        Ok(Self { read_only, direct_io, ours, ..Self::describe(index, &sys::LoopInfo::default(), "")? })
    }

    /// The devices on a file whose path holds `label` in every mount namespace.
    ///
    /// The path only narrows the search, so that no stranger's device is opened. The file's inode
    /// decides. Where the file is out of reach or was replaced, the label that Berth gave does.
    ///
    /// A linear mapping stands for the loop device under it.
    pub fn loops(table: &DeviceTable, label: &str, file: Option<&Path>) -> Result<Vec<Self>, SysError> {
        let inode = file.and_then(|file| fs::metadata(file).ok()).map(|meta| (meta.dev(), meta.ino()));
        let mut found = Vec::new();
        for index in table.candidates(label).filter_map(index_of) {
            let Some(backing) = backing_path(index)?.filter(|path| path.contains(label)) else { continue };
            let status = open(&name(index), File::options().read(true))
                .and_then(|device| sys::loop_status(&device).doing(|| format!("inspect loop{index}")));
            let info = match status {
                Err(error) if error.is(Errno::ENXIO) || error.is(Errno::ENOENT) => continue,
                // The kernel asks the file's filesystem, which has failed.
                Err(error) if error.is(Errno::EIO) => {
                    found.push(Self::describe_from_sysfs(index)?);
                    continue;
                }
                other => other?,
            };
            let mut device = Self::describe(index, &info, label)?;
            let is_on_file = inode == Some((info.backing_device, info.backing_inode));
            let file_name = Path::new(backing.trim_end()).file_name();
            device.displaced = !is_on_file && file.is_some_and(|file| file.file_name() != file_name);
            if is_on_file || (device.ours && (inode.is_none() || device.displaced)) {
                found.push(device);
            }
        }
        Ok(found.into_iter().map(|device| linear::over(&device, label).unwrap_or(device)).collect())
    }

    pub(super) fn loop_index(&self) -> Result<u32, SysError> {
        index_of(&self.name).ok_or(Errno::ENOTTY).at("use as a loop device", &self.path())
    }

    fn open(&self) -> Result<File, SysError> {
        open(&self.name, File::options().read(true))
    }

    /// Follows a backing file that has grown.
    pub fn reread_size(&self) -> Result<(), SysError> {
        sys::loop_request(&self.open()?, LoopRequest::RereadSize, 0).at("resize", &self.path())
    }

    pub fn discards(&self) -> Result<bool, SysError> {
        read_attribute(&self.name, "queue/discard_max_bytes").map(|most: u64| most > 0)
    }

    /// A discard punches a hole in the backing file, which gives a thick volume's space away.
    pub fn forbid_discard(&self) -> Result<(), SysError> {
        self.set_unused_key(true)?;
        if self.discards()? { forbid_discard(self.loop_index()?) } else { Ok(()) }
    }

    /// Old kernels take a device with a key for encrypted, and refuse its discards. With no cipher the data is as it was.
    fn set_unused_key(&self, has_key: bool) -> Result<(), SysError> {
        if kernel_version() >= IGNORES_KEY {
            return Ok(());
        }
        let device = self.open()?;
        let mut info = sys::loop_status(&device).at("inspect", &self.path())?;
        if std::mem::replace(&mut info.key_size, has_key.into()) == info.key_size {
            return Ok(());
        }
        sys::loop_set_status(&device, info).at("set the discards of", &self.path())
    }

    /// Newer kernels refuse this. Discards then return with the volume's next device.
    pub fn try_allow_discard(&self) {
        let _ = self.set_unused_key(false);
        if matches!(self.discards(), Ok(false)) {
            let most = u32::MAX - u32::MAX % SectorSize::OF_LOOPS.0;
            let _ = fs::write(attribute(&self.name, "queue/discard_max_bytes"), most.to_string());
        }
    }

    /// Calls off a pending detach, which would pull the device from under its next user.
    pub fn cancel_detach(&self) -> Result<(), SysError> {
        if self.mapper_name.is_some() {
            return Ok(());
        }
        let device = self.open()?;
        let mut info = sys::loop_status(&device).at("inspect", &self.path())?;
        if info.flags & sys::LO_FLAGS_AUTOCLEAR == 0 {
            return Ok(());
        }
        info.flags &= !sys::LO_FLAGS_AUTOCLEAR;
        sys::loop_set_status(&device, info).at("keep", &self.path())
    }

    /// False, with the device left as it was, when someone still holds it open.
    pub(super) fn detach(&self) -> Result<bool, SysError> {
        let backing = backing_path(self.loop_index()?)?;
        sys::loop_request(&self.open()?, LoopRequest::Detach, 0).at("detach", &self.path())?;
        let start = Instant::now();
        while backing_path(self.loop_index()?)? == backing {
            if start.elapsed() > RELEASE_WAIT {
                return match self.cancel_detach() {
                    Err(error) if error.is(Errno::ENXIO) => Ok(true),
                    // On a filesystem that has failed, it goes with its last user.
                    Err(error) if error.is(Errno::EIO) => Ok(false),
                    other => other.map(|()| false),
                };
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(true)
    }
}
