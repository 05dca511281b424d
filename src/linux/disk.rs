//! The machine's disks, and whether one is provably blank and unused.

use std::{
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use super::{
    MountTable, SysError, command,
    device::{self, attribute, read_attribute},
    lvm_label::{self, Label},
    mapper, stack,
};
use crate::volume::{Bytes, VolumeId};

const DEADLINE: Duration = Duration::from_secs(4);
/// Less would hold little more than LVM's metadata.
const SMALLEST: Bytes = Bytes::mebi(64);
/// Signatures lie this near to a disk's two ends.
const EDGE: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Disk {
    pub name: String,
    pub size: Bytes,
    pub model: String,
    pub serial: String,
    pub rotational: bool,
    pub attachment: Attachment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attachment {
    Local,
    /// Of local disks.
    Raid,
    /// Made in software or reached over a network, as storage drivers give volumes to workloads.
    Dynamic,
}

impl Attachment {
    fn of(name: &str) -> Self {
        let Ok(place) = std::fs::canonicalize(attribute(name, "")) else { return Self::Dynamic };
        // A multipath NVMe disk belongs to a subsystem, which has the controllers.
        let controllers = device::names_in(&place.join("device")).unwrap_or_default().into_iter().chain([".".into()]);
        let mut transports =
            controllers.filter_map(|it| read_attribute::<String>(name, &format!("device/{it}/transport")).ok());
        let is_local = |member: &String| match stack::below(member) {
            Ok(whole) if attribute(member, "partition").exists() => {
                whole.iter().all(|it| Self::of(it) != Self::Dynamic)
            }
            _ => Self::of(member) != Self::Dynamic,
        };
        if place.join("md").exists() && stack::below(name).is_ok_and(|members| members.iter().all(is_local)) {
            Self::Raid
        } else if !place.join("device").exists() || is_on_a_network(&place) || transports.any(|it| it != "pcie") {
            Self::Dynamic
        } else {
            Self::Local
        }
    }
}

/// Ceph, iSCSI and Fibre Channel, by the disk's place in /sys/devices.
fn is_on_a_network(place: &Path) -> bool {
    place.iter().any(|part| ["rbd", "session", "rport-"].iter().any(|start| part.to_string_lossy().starts_with(start)))
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NotBlank {
    #[error("it belongs to the volume group {0:?}")]
    InGroup(String),
    #[error("it lies on the volume {0}")]
    OnVolume(VolumeId),
    #[error("it is {0}")]
    Unfit(&'static str),
    #[error("it has partitions")]
    Partitioned,
    #[error("it is held by {0}")]
    Held(String),
    #[error("it is mounted at {0:?}")]
    Mounted(PathBuf),
    #[error("it is in use, as swap or by a mount or program elsewhere")]
    Claimed,
    #[error("it has a signature: {0}")]
    Signature(String),
    #[error("it could not be probed: {0}")]
    Unknown(String),
}

/// All whole disks. Volumes are not disks, whether Berth's or LVM's.
pub fn all() -> Result<Vec<Disk>, SysError> {
    let mut names = device::whole_devices()?;
    // NVMe multipath lists each path as a hidden device.
    names.retain(|name| device::volume_on(name).is_none() && !mapper::is_logical_volume(name) && !flag(name, "hidden"));
    names.sort();
    Ok(names.into_iter().map(Disk::describe).filter(|disk| disk.size > Bytes(0)).collect())
}

fn flag(name: &str, which: &str) -> bool {
    matches!(read_attribute(name, which), Ok(1u8))
}

impl Disk {
    fn describe(name: String) -> Self {
        let text = |which: &str| read_attribute::<String>(&name, which).ok();
        // SCSI and SATA disks give their serial in a page with a header of four bytes.
        let page = || {
            Some(
                String::from_utf8_lossy(std::fs::read(attribute(&name, "device/vpd_pg80")).ok()?.get(4..)?)
                    .trim()
                    .into(),
            )
        };
        Self {
            size: Bytes(read_attribute(&name, "size").unwrap_or(0u64) * 512),
            model: text("device/model").unwrap_or_default(),
            serial: text("device/serial").or_else(|| text("serial")).or_else(page).unwrap_or_default(),
            rotational: flag(&name, "queue/rotational"),
            attachment: Attachment::of(&name),
            name,
        }
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    /// Only reads. Every doubt counts against the disk.
    pub fn check_blank(&self) -> Result<(), NotBlank> {
        let unknown = |error: &dyn ToString| NotBlank::Unknown(error.to_string());
        let unused = self.check_unused().map_err(|error| unknown(&error))?;
        let look_below = |name: &str| stack::volume_under(name).map_err(io::Error::other);
        for (_, volume) in lvm_label::probe_all(vec![self.name.clone()], look_below) {
            volume.map_err(|error| unknown(&error))?.map_or(Ok(()), |id| Err(NotBlank::OnVolume(id)))?;
        }
        // Of the disks in use, only one that LVM may hold is read at all.
        if !matches!(unused, Ok(()) | Err(NotBlank::Held(_))) {
            return unused;
        }
        let probe = |name: &str| read_edges(name).and_then(|()| lvm_label::read_label(name));
        let probed = lvm_label::probe_all(vec![self.name.clone()], probe);
        if let Some((_, Ok(Some(Label { group: Some((group, _)), .. })))) = probed.first() {
            return Err(NotBlank::InGroup(group.clone()));
        }
        unused?;
        probed.into_iter().try_for_each(|(_, outcome)| outcome.map(drop)).map_err(|error| unknown(&error))?;

        // With no -a or -o, wipefs only lists.
        let mut wipefs = Command::new("wipefs");
        let listed =
            command::run(wipefs.args(["--no-act", "--noheadings", "--output", "TYPE"]).arg(self.path()), DEADLINE);
        let listed = listed.map_err(|error| unknown(&error))?;
        let mut signatures: Vec<_> = listed.lines().map(str::trim).collect();
        signatures.dedup();
        if signatures.is_empty() { Ok(()) } else { Err(NotBlank::Signature(signatures.join(", "))) }
    }

    fn check_unused(&self) -> Result<Result<(), NotBlank>, SysError> {
        let name = self.name.as_str();
        let unfit = [
            (flag(name, "ro"), "read-only"),
            (flag(name, "removable"), "removable"),
            (self.size < SMALLEST, "too small"),
            (
                read_attribute::<String>(name, "loop/backing_file").is_ok_and(|file| file.contains("/volumeDevices/")),
                "kubelet's hold on a pod's block volume",
            ),
        ];
        let number = read_attribute(name, "dev")?;
        let backs = |other: &String| {
            read_attribute::<PathBuf>(other, "loop/backing_file").is_ok_and(|file| file == self.path())
        };
        let mut holders = device::names_in(&attribute(name, "holders"))?;
        holders.extend(device::whole_devices()?.into_iter().filter(backs));

        Ok(Err(if let Some((_, why)) = unfit.into_iter().find(|(holds, _)| *holds) {
            NotBlank::Unfit(why)
        } else if device::names_in(&attribute(name, ""))?.iter().any(|entry| entry.starts_with(name)) {
            NotBlank::Partitioned
        } else if !holders.is_empty() {
            NotBlank::Held(holders.join(", "))
        } else if let Some(mount) =
            MountTable::read()?.iter().find(|mount| mount.device == number || mount.is_of_name(name))
        {
            NotBlank::Mounted(mount.path.clone())
        } else if device::is_claimed(name)? {
            NotBlank::Claimed
        } else {
            return Ok(Ok(()));
        }))
    }
}

/// libblkid takes some read errors for "no signature".
fn read_edges(name: &str) -> io::Result<()> {
    let mut device = lvm_label::open_uncached(name)?;
    let end = device.seek(SeekFrom::End(0))?.saturating_sub(EDGE as u64);
    let mut chunk = vec![0; 64 << 10];
    let offsets = (0..EDGE as u64).step_by(chunk.len());
    offsets.flat_map(|offset| [offset, end + offset]).try_for_each(|offset| device.read_exact_at(&mut chunk, offset))
}

#[cfg(test)]
mod tests {
    #[test]
    fn disks_on_a_network_are_told_from_local_ones() {
        for (place, is_remote) in [
            ("/sys/devices/rbd/0/block/rbd0", true),
            ("/sys/devices/platform/host3/session1/target3:0:0/3:0:0:1/block/sdb", true),
            ("/sys/devices/pci0000:00/0000:00:03.0/host1/rport-1:0-2/target1:0:0/1:0:0:0/block/sdc", true),
            ("/sys/devices/pci0000:00/0000:00:17.0/ata1/host0/target0:0:0/0:0:0:0/block/sda", false),
            ("/sys/devices/pci0000:00/0000:00:04.0/nvme/nvme0/nvme0n1", false),
        ] {
            assert_eq!(super::is_on_a_network(place.as_ref()), is_remote, "{place}");
        }
    }
}
