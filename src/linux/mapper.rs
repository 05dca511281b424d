//! Device-mapper devices: finding a volume's, and laying a read-only device over one.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use super::{
    Device, Doing, SysError, command,
    device::{self, RELEASE_WAIT, read_attribute},
};
use crate::volume::VolumeId;

const DEADLINE: Duration = Duration::from_secs(30);
/// Starts a read-only device's name and UUID. LVM never makes a name with a '#'.
const READ_ONLY_PREFIX: &str = "berth#ro#";

/// A logical volume's group and name. LVM joins them with a hyphen, and doubles their own.
fn split(mapper_name: &str) -> Option<(String, String)> {
    let marked = mapper_name.replace("--", "/");
    marked.split_once('-').map(|(group, name)| (group.replace('/', "-"), name.replace('/', "-")))
}

pub(super) fn volume_on(name: &str) -> Option<VolumeId> {
    let mapper_name: String = read_attribute(name, "dm/name").ok()?;
    mapper_name.strip_prefix(READ_ONLY_PREFIX).map_or_else(|| split(&mapper_name)?.1.parse().ok(), |id| id.parse().ok())
}

pub fn is_read_only(name: &str) -> bool {
    read_attribute::<String>(name, "dm/uuid").is_ok_and(|uuid| uuid.starts_with(READ_ONLY_PREFIX))
}

pub(super) fn is_logical_volume(name: &str) -> bool {
    read_attribute::<String>(name, "dm/uuid")
        .is_ok_and(|uuid| uuid.starts_with("LVM-") || uuid.starts_with(READ_ONLY_PREFIX))
}

/// The active logical volume of this name, in `group` or in any, after its read-only device.
pub fn find(group: Option<&str>, volume: &str) -> Result<Vec<Device>, SysError> {
    let mut found = Vec::new();
    for name in device::whole_devices()?.into_iter().filter(|name| name.starts_with("dm-")) {
        // A device can go at any moment.
        let Ok(mapper_name) = read_attribute::<String>(&name, "dm/name") else { continue };
        let read_only = mapper_name.strip_prefix(READ_ONLY_PREFIX) == Some(volume);
        if read_only
            || split(&mapper_name).is_some_and(|(its, lv)| lv == volume && group.is_none_or(|group| group == its))
        {
            let Ok(number) = read_attribute(&name, "dev") else { continue };
            device::node(&name)?;
            let mapper_name = Some(mapper_name);
            found.push(Device { name, mapper_name, number, read_only, direct_io: true, ours: true, displaced: false });
        }
    }
    found.sort_by_key(|device| !device.read_only);
    Ok(found)
}

/// udev is left out, since there may be none.
pub(super) fn dmsetup(verb: &str, mapper_name: &str, arguments: &[&str]) -> Result<String, SysError> {
    let mut dmsetup = Command::new("dmsetup");
    dmsetup.args(["--noudevsync", "--noudevrules", verb, mapper_name]).args(arguments);
    command::run(&mut dmsetup, DEADLINE).doing(|| format!("{verb} the device {mapper_name}"))
}

fn read_only_name(volume: &str) -> String {
    format!("{READ_ONLY_PREFIX}{volume}")
}

fn table(base: &Device) -> Result<String, SysError> {
    Ok(format!("0 {} linear {} 0", base.size()?.0 / 512, base.number))
}

pub fn add_read_only(volume: &str, base: &Device) -> Result<(), SysError> {
    dmsetup(
        "create",
        &read_only_name(volume),
        &["--readonly", "--uuid", &read_only_name(volume), "--table", &table(base)?],
    )
    .map(drop)
}

pub fn resize_read_only(volume: &str, base: &Device) -> Result<(), SysError> {
    dmsetup("load", &read_only_name(volume), &["--readonly", "--table", &table(base)?])?;
    dmsetup("resume", &read_only_name(volume), &["--nolockfs"]).map(drop)
}

/// Whether any process, filesystem or device has it open beside Berth, once udev has had a moment to let go.
pub fn stays_open(device: &Device, own_opens: impl Fn() -> usize) -> Result<bool, SysError> {
    let (name, start) = (device.mapper_name.as_deref().unwrap_or_default(), Instant::now());
    while dmsetup("info", name, &["--columns", "--noheadings", "--options", "open"])?.trim() != own_opens().to_string()
    {
        if start.elapsed() > RELEASE_WAIT {
            return Ok(true);
        }
        std::thread::sleep(RELEASE_WAIT / 20);
    }
    Ok(false)
}

/// Fails while the device is open.
pub fn remove(device: &Device) -> Result<(), SysError> {
    dmsetup("remove", device.mapper_name.as_deref().unwrap_or_default(), &["--retry"]).map(drop)
}

pub fn is_suspended(name: &str) -> bool {
    matches!(read_attribute(name, "dm/suspended"), Ok(1u8))
}

#[cfg(test)]
mod tests {
    #[test]
    fn hyphens_in_names_survive() {
        assert_eq!(super::split("my--vg-v--1--2"), Some(("my-vg".into(), "v-1-2".into())));
    }
}
