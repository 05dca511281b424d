//! What a block device lies on, through partitions, device-mapper, RAID and loop devices.

use std::{
    fs, io,
    ops::Range,
    path::{Path, PathBuf},
};

use super::{
    DeviceNumber, Doing, MountTable, SysError,
    device::{self, attribute, read_attribute},
    mapper, sys,
};
use crate::volume::VolumeId;

/// The devices right below this one.
pub(super) fn below(name: &str) -> Result<Vec<String>, SysError> {
    if attribute(name, "partition").exists() {
        let whole = fs::canonicalize(attribute(name, "..")).at("follow", &attribute(name, ".."))?;
        return Ok(whole.file_name().map(|whole| whole.to_string_lossy().into()).into_iter().collect());
    }
    let Ok(file) = read_attribute::<String>(name, "loop/backing_file") else {
        return Ok(device::names_in(&attribute(name, "slaves")).unwrap_or_default());
    };
    let opened = device::open(name, fs::File::options().read(true))?;
    let info = sys::loop_status(&opened).doing(|| format!("inspect {name}"))?;
    let number = if info.backing_block_device == 0 { info.backing_device } else { info.backing_block_device };
    if let Ok(name) = device::name_of(&DeviceNumber::of(number).to_string()) {
        return Ok(vec![name]);
    }
    // A file on btrfs shows the number of no device.
    let table = MountTable::read()?;
    let mounts = table.iter().filter(|mount| mount.device == DeviceNumber::of(number));
    let sources = mounts.chain(table.holding(Path::new(&file))).filter_map(|mount| mount.source.canonicalize().ok());
    let names = sources.filter_map(|source| Some(source.strip_prefix("/dev").ok()?.to_str()?.to_owned()));
    Ok(names.filter(|other| other != name).collect())
}

/// The volume whose data this device shows. It may wait for the filesystem under a loop device.
pub(super) fn volume_under(name: &str) -> Result<Option<VolumeId>, SysError> {
    let mut stack = vec![name.to_owned()];
    for index in 0.. {
        let Some(name) = stack.get(index) else { break };
        if let Some(volume) = device::volume_on(name) {
            return Ok(Some(volume));
        }
        let unseen: Vec<_> = below(name)?.into_iter().filter(|lower| !stack.contains(lower)).collect();
        stack.extend(unseen);
    }
    Ok(None)
}

/// The names of the devices at the bottom of what a device or directory lies on. A loop device counts as one.
pub(super) fn disks_under(place: &Path) -> Vec<String> {
    let name_of = |path: &Path| Some(path.canonicalize().ok()?.strip_prefix("/dev").ok()?.to_str()?.to_owned());
    let mounted = || {
        let table = MountTable::read().ok()?;
        let mount = table.holding(&place.canonicalize().ok()?)?;
        device::name_of(&mount.device.to_string()).ok().or_else(|| name_of(&mount.source))
    };
    let (mut open, mut disks) = (Vec::from_iter(name_of(place).or_else(mounted)), Vec::new());
    while let Some(name) = open.pop() {
        match (!attribute(&name, "loop").exists()).then(|| below(&name).ok()).flatten() {
            Some(lower) if !lower.is_empty() => open.extend(lower),
            _ => disks.push(name),
        }
    }
    disks
}

/// What a volume's device passes its requests to.
pub enum Backing {
    File(PathBuf),
    /// Of the first segment, or of its first stripe.
    Disk(PathBuf, Range<u64>),
}

/// `None` for a thin logical volume, which has no fixed place.
pub fn backing_of(name: &str) -> Result<Option<Backing>, SysError> {
    let Ok(mapper_name) = read_attribute::<String>(name, "dm/name") else {
        return read_attribute(name, "loop/backing_file").map(|file| Some(Backing::File(file)));
    };
    let table = mapper::dmsetup("table", &mapper_name, &[])?;
    let (length, stripes, disk, start) = match table.split_whitespace().collect::<Vec<_>>()[..] {
        [_, length, "linear", disk, start, ..] => (length, "1", disk, start),
        [_, length, "striped", stripes, _, disk, start, ..] => (length, stripes, disk, start),
        _ => return Ok(None),
    };
    let disk = device::name_of(disk)?;
    if mapper::is_own(name) {
        return backing_of(&disk);
    }
    let number =
        |text: &str| text.parse::<u64>().map_err(io::Error::other).doing(|| format!("read the table of {name}"));
    let (start, length) = (number(start)? * 512, number(length)? * 512 / number(stripes)?.max(1));
    Ok(Some(Backing::Disk(device::node(&disk)?, start..start + length)))
}
