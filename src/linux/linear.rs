//! A linear mapping over a loop device, which becomes the origin of temporary snapshots while they last.

use std::{fs, io, path::Path};

use super::{
    Device, DeviceTable, Doing, SysError, command,
    device::{attribute, names_in},
    mapper,
};
use crate::volume::{Version, VolumeId};

/// In sectors.
const CHUNK: u32 = 128;

fn linear_name(volume: &str) -> String {
    format!("berth#linear#{volume}")
}

fn snapshot_name(source: VolumeId, view: Version) -> String {
    format!("berth#view#{view}#{source}")
}

/// Opening the control node loads the module, and `dmsetup` makes the node if the module is there.
pub fn is_available() -> bool {
    let is_loaded = || fs::read_to_string("/proc/misc").is_ok_and(|drivers| drivers.contains("device-mapper"));
    (Path::new("/dev/mapper/control").exists() || is_loaded()) && command::is_on_path("dmsetup")
}

/// The mapping over this loop device, if it has one.
pub(super) fn over(base: &Device, volume: &str) -> Option<Device> {
    let describe = |holder: &String| mapper::describe(holder, |name| name == linear_name(volume)).ok()?;
    let mapping = names_in(&attribute(&base.name, "holders")).ok()?.iter().find_map(describe)?;
    Some(Device { direct_io: base.direct_io, displaced: base.displaced, below: Some(base.clone().into()), ..mapping })
}

/// Whether a snapshot lies on this loop device, beside its mapping.
pub(super) fn has_snapshots(base: &Device) -> Result<bool, SysError> {
    Ok(names_in(&attribute(&base.name, "holders"))?.len() > 1)
}

pub fn add(volume: &str, base: &Device) -> Result<Device, SysError> {
    let (name, table) = (linear_name(volume), mapper::table(base, "linear", "0")?);
    let create = || mapper::create(&name, &["--table", &table]);
    // A `dmsetup` that was killed leaves the name, with no table.
    let retry = |error| mapper::dmsetup("remove", &name, &[]).or(Err(error)).and_then(|_| create());
    create().or_else(retry)?;
    over(base, volume).ok_or(io::ErrorKind::NotFound).doing(|| format!("find the device {name}"))
}

/// Makes it follow the size and the discards of its loop device. An origin takes no discards.
pub fn reload(mapping: &Device, is_origin: bool) -> Result<(), SysError> {
    let Some((name, base)) = mapping.mapper_name.as_ref().zip(mapping.below.as_ref()) else { return Ok(()) };
    let (target, offset) = if is_origin { ("snapshot-origin", "") } else { ("linear", "0") };
    mapper::reload(name, &["--table", &mapper::table(base, target, offset)?])
}

/// It does nothing until it is started. What it notes is in memory, so no reboot leaves one that has missed a write.
pub fn load_snapshot(source: VolumeId, view: Version, base: &Device, overwrites: &Device) -> Result<(), SysError> {
    let name = snapshot_name(source, view);
    let table = mapper::table(base, "snapshot", &format!("{} N {CHUNK}", overwrites.number))?;
    mapper::create(&name, &["--notable"])?;
    mapper::dmsetup("load", &name, &["--table", &table]).map(drop)
}

pub fn start_snapshot(source: VolumeId, view: Version) -> Result<(), SysError> {
    mapper::dmsetup("resume", &snapshot_name(source, view), &[]).map(drop)
}

pub fn find_snapshot(source: VolumeId, view: Version) -> Result<Option<Device>, SysError> {
    let (table, word, name) = (DeviceTable::read()?, view.to_string(), snapshot_name(source, view));
    table.candidates(&word).find_map(|device| mapper::describe(device, |its| its == name).transpose()).transpose()
}

/// It is no error that there is none.
pub fn remove_snapshot(source: VolumeId, view: Version) -> Result<(), SysError> {
    // One with no table may not show in sysfs.
    let removed = mapper::dmsetup("remove", &snapshot_name(source, view), &["--retry"]);
    removed.map(drop).or_else(|error| find_snapshot(source, view)?.map_or(Ok(()), |_| Err(error)))
}
