//! A volume's block device. The kernel is asked every time, so nothing here can go stale.

use std::{
    fmt,
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use nix::{
    errno::Errno,
    libc,
    sys::stat::{Mode, SFlag, makedev, mknod},
};

use super::{DeviceTable, Doing, SysError, crypt, mapper};
use crate::volume::{Bytes, SectorSize, VolumeId};

/// udev and blkid hold a device for a moment after any change.
pub(super) const RELEASE_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceNumber {
    major: u64,
    minor: u64,
}

impl FromStr for DeviceNumber {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let parts = text.trim().split_once(':');
        let number =
            parts.and_then(|(major, minor)| Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? }));
        number.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}

impl DeviceNumber {
    pub(super) fn of(packed: u64) -> Self {
        Self { major: nix::sys::stat::major(packed), minor: nix::sys::stat::minor(packed) }
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}

#[derive(Clone, Debug)]
pub struct Device {
    /// The kernel's name, such as `loop8192` or `dm-3`.
    pub name: String,
    /// Its name under /dev/mapper. `None` for a loop device.
    pub mapper_name: Option<String>,
    pub number: DeviceNumber,
    pub read_only: bool,
    pub direct_io: bool,
    /// Whether Berth made it. Anyone else's device is only ever looked at.
    pub ours: bool,
    /// Its file has been unlinked or renamed since.
    pub displaced: bool,
    /// The loop device under a linear mapping.
    pub below: Option<Box<Device>>,
    /// If it shows an encrypted volume decrypted: the device that its pool has attached.
    pub ciphertext: Option<Box<Device>>,
}

pub(super) fn attribute(name: &str, attribute: &str) -> PathBuf {
    format!("/sys/class/block/{name}/{attribute}").into()
}

pub(super) fn read_attribute<T: FromStr>(name: &str, which: &str) -> Result<T, SysError> {
    let path = attribute(name, which);
    let text = fs::read_to_string(&path).at("read", &path)?;
    text.trim().parse().map_err(|_| io::ErrorKind::InvalidData).at("understand", &path)
}

pub(super) fn names_in(dir: &Path) -> Result<Vec<String>, SysError> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>).at("list", dir)?;
    Ok(entries.iter().map(|entry| entry.file_name().to_string_lossy().into()).collect())
}

/// All block devices but partitions.
pub fn whole_devices() -> Result<Vec<String>, SysError> {
    names_in(Path::new("/sys/block"))
}

/// The kernel's name for the device with this `MAJOR:MINOR`.
pub(super) fn name_of(number: &str) -> Result<String, SysError> {
    let link = Path::new("/sys/dev/block").join(number);
    Ok(fs::read_link(&link).at("follow", &link)?.file_name().unwrap_or_default().to_string_lossy().into())
}

/// The device's path, made if need be: a container with a /dev of its own does not see new devices.
pub(super) fn node(name: &str) -> Result<PathBuf, SysError> {
    let path = Path::new("/dev").join(name);
    if !path.exists() {
        let DeviceNumber { major, minor } = read_attribute(name, "dev")?;
        match mknod(&path, SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, makedev(major, minor)) {
            Err(Errno::EEXIST) => {}
            other => other.at("create", &path)?,
        }
    }
    Ok(path)
}

pub(super) fn open(name: &str, options: &fs::OpenOptions) -> Result<File, SysError> {
    node(name).and_then(|path| options.open(&path).at("open", &path))
}

/// Whether a filesystem, swap or another device sits on it, in any namespace.
pub(super) fn is_claimed(name: &str) -> Result<bool, SysError> {
    match open(name, File::options().read(true).custom_flags(libc::O_EXCL)) {
        Err(error) if error.is(Errno::EBUSY) => Ok(true),
        other => other.map(|_| false),
    }
}

/// Since the device was made.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub reads: u64,
    pub writes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    discarded_bytes: u64,
}

impl Counters {
    pub fn add(&mut self, more: Self) {
        self.reads += more.reads;
        self.writes += more.writes;
        self.read_bytes += more.read_bytes;
        self.written_bytes += more.written_bytes;
        self.discarded_bytes += more.discarded_bytes;
    }
}

pub fn counters(name: &str) -> Result<Counters, SysError> {
    let line: String = read_attribute(name, "stat")?;
    let fields: Vec<u64> = line.split_whitespace().map_while(|field| field.parse().ok()).collect();
    let [reads, _, read, _, writes, _, written, _, _, _, _, _, _, discarded, ..] = fields[..] else {
        return Err(io::ErrorKind::InvalidData).at("understand", &attribute(name, "stat"));
    };
    let [read_bytes, written_bytes, discarded_bytes] =
        [read, written, discarded].map(|sectors| sectors.wrapping_mul(512));
    Ok(Counters { reads, writes, read_bytes, written_bytes, discarded_bytes })
}

/// Of a disk or a partition.
pub fn sector_size(device: &Path) -> Result<SectorSize, SysError> {
    let name = device.file_name().unwrap_or_default().to_string_lossy();
    let of = |queue| read_attribute(&name, &format!("{queue}/logical_block_size"));
    of("queue").or_else(|_| of("../queue")).map(SectorSize)
}

pub fn is_read_only(device: &Path) -> bool {
    matches!(read_attribute(&device.file_name().unwrap_or_default().to_string_lossy(), "ro"), Ok(1u8))
}

/// The volume that a device serves, going by its backing file or its mapper name.
pub fn volume_on(name: &str) -> Option<VolumeId> {
    let backing = read_attribute::<String>(name, "loop/backing_file").ok();
    let in_path = |path: String| path.rsplit(['/', '.']).find_map(|part| part.parse().ok());
    backing.map_or_else(|| mapper::volume_on(name), in_path)
}

/// Whether a workload's requests are counted on it, and on no other of the volume's devices.
pub fn counts_traffic(name: &str) -> bool {
    let lies_under = |is_wanted: fn(&str) -> bool| {
        names_in(&attribute(name, "holders")).is_ok_and(|all| all.iter().any(|it| is_wanted(it)))
    };
    match name.starts_with("dm-") {
        true => !mapper::is_read_only(name) && !lies_under(mapper::is_crypt),
        false => !lies_under(mapper::is_own),
    }
}

impl Device {
    /// A volume's devices, found with no help from its pool.
    pub fn labelled(table: &DeviceTable, id: VolumeId) -> Result<Vec<Self>, SysError> {
        let label = &id.to_string();
        crypt::over([Self::loops(table, label, None)?, mapper::find_in(table, None, label)?].concat(), id, table)
    }

    /// The device with the volume's bytes as they are stored.
    pub fn stored(&self) -> &Self {
        self.ciphertext.as_deref().unwrap_or(self)
    }

    pub fn is_attached(name: &str) -> bool {
        ["loop", "dm"].iter().any(|kind| attribute(name, kind).exists())
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    pub fn size(&self) -> Result<Bytes, SysError> {
        read_attribute(&self.name, "size").map(|sectors: u64| Bytes(sectors * 512))
    }

    /// Differs once anything has been written or discarded.
    pub fn changes(&self) -> Result<u64, SysError> {
        // A tuning rule may have turned the counters off.
        if matches!(read_attribute(&self.name, "queue/iostats"), Ok(0u8)) {
            let path = attribute(&self.name, "queue/iostats");
            fs::write(&path, "1").at("write", &path)?;
        }
        counters(&self.name).map(|counters| counters.written_bytes.wrapping_add(counters.discarded_bytes))
    }

    pub fn is_claimed(&self) -> Result<bool, SysError> {
        is_claimed(&self.name)
    }
}
