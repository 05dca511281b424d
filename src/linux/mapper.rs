//! Device-mapper devices: finding a volume's, and laying a read-only device over one.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use super::{
    Device, DeviceTable, Doing, SysError, command,
    device::{self, RELEASE_WAIT, read_attribute},
};
use crate::volume::VolumeId;

const DEADLINE: Duration = Duration::from_secs(30);
/// Starts the name of each device that Berth makes without LVM, which never puts a '#' in a name.
const OWN_PREFIX: &str = "berth#";
const READ_ONLY_PREFIX: &str = "berth#ro#";
/// The others have their name as their UUID too, but `cryptsetup` chooses its own.
pub(super) const CRYPT_PREFIX: &str = "berth#crypt#";

/// A logical volume's group and name. LVM joins them with a hyphen, and doubles their own.
fn split(mapper_name: &str) -> Option<(String, String)> {
    let marked = mapper_name.replace("--", "/");
    marked.split_once('-').map(|(group, name)| (group.replace('/', "-"), name.replace('/', "-")))
}

/// The name of a logical volume, or the parts of a name of Berth's own.
pub(super) fn words_of(name: &str) -> Result<Vec<String>, SysError> {
    let mapper_name: String = read_attribute(name, "dm/name")?;
    Ok(match mapper_name.strip_prefix(OWN_PREFIX) {
        Some(own) => own.split('#').skip(1).map(String::from).collect(),
        None => split(&mapper_name).map(|(_, volume)| volume).into_iter().collect(),
    })
}

pub(super) fn volume_on(name: &str) -> Option<VolumeId> {
    words_of(name).ok()?.first()?.parse().ok()
}

fn has_uuid(name: &str, prefix: &str) -> bool {
    read_attribute::<String>(name, "dm/uuid").is_ok_and(|uuid| uuid.starts_with(prefix))
}

pub(super) fn is_read_only(name: &str) -> bool {
    has_uuid(name, READ_ONLY_PREFIX)
}

pub(super) fn is_own(name: &str) -> bool {
    has_uuid(name, OWN_PREFIX) || is_crypt(name)
}

pub(super) fn is_crypt(name: &str) -> bool {
    read_attribute::<String>(name, "dm/name").is_ok_and(|its| its.starts_with(CRYPT_PREFIX))
}

pub(super) fn is_logical_volume(name: &str) -> bool {
    has_uuid(name, "LVM-") || is_own(name)
}

/// `None` unless it has a wanted mapper name. A device can go at any moment.
pub(super) fn describe(name: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Option<Device>, SysError> {
    let mapper_name = read_attribute::<String>(name, "dm/name").ok().filter(|its| is_wanted(its));
    let Some(number) = mapper_name.as_ref().and_then(|_| read_attribute(name, "dev").ok()) else { return Ok(None) };
    device::node(name)?;
    let (name, read_only) = (name.into(), mapper_name.as_ref().is_some_and(|its| its.starts_with(READ_ONLY_PREFIX)));
    Ok(Some(Device {
        name,
        mapper_name,
        number,
        read_only,
        direct_io: true,
        ours: true,
        displaced: false,
        below: None,
        ciphertext: None,
    }))
}

/// The active logical volume of this name, in `group` or in any, after its read-only device.
pub fn find_in(table: &DeviceTable, group: Option<&str>, volume: &str) -> Result<Vec<Device>, SysError> {
    let is_wanted = |mapper_name: &str| match mapper_name.strip_prefix(OWN_PREFIX) {
        Some(_) => mapper_name.strip_prefix(READ_ONLY_PREFIX) == Some(volume),
        None => split(mapper_name).is_some_and(|(its, lv)| lv == volume && group.is_none_or(|group| group == its)),
    };
    let found = table.candidates(volume).filter_map(|name| describe(name, is_wanted).transpose());
    let mut found = found.collect::<Result<Vec<_>, _>>()?;
    found.sort_by_key(|device| !device.read_only);
    Ok(found)
}

pub fn find(group: Option<&str>, volume: &str) -> Result<Vec<Device>, SysError> {
    find_in(&*DeviceTable::read()?, group, volume)
}

/// udev is left out, since there may be none.
pub(super) fn dmsetup(verb: &str, mapper_name: &str, arguments: &[&str]) -> Result<String, SysError> {
    let mut dmsetup = Command::new("dmsetup");
    dmsetup.args(["--noudevsync", "--noudevrules", verb, mapper_name]).args(arguments);
    command::run(&mut dmsetup, DEADLINE).doing(|| format!("{verb} the device {mapper_name}"))
}

pub(super) fn read_only_name(volume: &str) -> String {
    format!("{READ_ONLY_PREFIX}{volume}")
}

/// All of `base` as one target.
pub(super) fn table(base: &Device, target: &str, more: &str) -> Result<String, SysError> {
    Ok(format!("0 {} {target} {} {more}", base.size()?.0 / 512, base.number))
}

pub(super) fn create(mapper_name: &str, arguments: &[&str]) -> Result<(), SysError> {
    dmsetup("create", mapper_name, &[&["--uuid", mapper_name], arguments].concat()).map(drop)
}

/// Waits for the requests under way. The swap is one system call, so no crash leaves the device suspended.
pub(super) fn reload(mapper_name: &str, arguments: &[&str]) -> Result<(), SysError> {
    dmsetup("load", mapper_name, arguments)?;
    dmsetup("resume", mapper_name, &["--nolockfs"]).map(drop)
}

pub fn add_read_only(volume: &str, base: &Device) -> Result<(), SysError> {
    create(&read_only_name(volume), &["--readonly", "--table", &table(base, "linear", "0")?])
}

pub fn resize_read_only(volume: &str, base: &Device) -> Result<(), SysError> {
    reload(&read_only_name(volume), &["--readonly", "--table", &table(base, "linear", "0")?])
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
    let name = device.mapper_name.as_deref().unwrap_or_default();
    dmsetup("remove", name, &["--retry"])?;
    // No udev would remove the node that `cryptsetup` has needed, and its number is soon another device's.
    if name.starts_with(OWN_PREFIX) {
        let _ = std::fs::remove_file(Path::new("/dev/mapper").join(name));
    }
    Ok(())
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
