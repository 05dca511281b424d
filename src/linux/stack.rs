//! What a block device lies on, through partitions, device-mapper, RAID and loop devices.

use std::{fs, path::Path};

use super::{
    DeviceNumber, Doing, MountTable, SysError,
    device::{self, attribute, read_attribute},
    sys,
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
