//! Where one volume is attached and mounted right now, according to the kernel.

use std::{path::Path, sync::Arc};

use nix::errno::Errno;

use super::{
    DeviceStack, MountPoint,
    mount_point::staged_device,
    uses::{Target, Use},
};
use crate::{
    linux::{Device, DeviceTable, Mount, MountTable, SysError, mount},
    node::{Node, NodeError},
    volume::VolumeId,
};

pub struct Attachments<'a> {
    node: &'a Node,
    id: VolumeId,
    pub devices: Vec<Device>,
    table: Arc<MountTable>,
    notes: Vec<Use>,
}

impl<'a> Attachments<'a> {
    /// Works with no record and no pool, since pods must be able to stop when a disk has failed.
    pub fn survey(node: &'a Node, id: VolumeId) -> Result<Self, SysError> {
        Self::survey_in(node, id, MountTable::read()?.into(), &*DeviceTable::read()?)
    }

    /// For a look at many volumes, with one reading of each table.
    pub fn survey_in(
        node: &'a Node,
        id: VolumeId,
        table: Arc<MountTable>,
        all: &DeviceTable,
    ) -> Result<Self, SysError> {
        let mut devices = match node.pools.find(id) {
            Ok((pool, _)) => pool.attached_in(id, all)?,
            Err(_) => Device::labelled(all, id)?,
        };
        devices.retain(|device| device.ours);
        Ok(Self { node, id, devices, table, notes: node.uses.of(id) })
    }

    /// As `survey`, after unmounting the binds of any device that was detached behind Berth's back.
    pub fn survey_for_change(node: &'a Node, id: VolumeId) -> Result<Self, SysError> {
        let mut attachments = Self::survey(node, id)?;
        for note in attachments.notes.iter().filter(|note| !Device::is_attached(&note.device)) {
            if attachments.table.top(&note.path).is_some_and(|mount| mount.is_of_name(&note.device)) {
                mount::unmount(&note.path)?;
                attachments.table = MountTable::read()?.into();
            }
        }
        Ok(attachments)
    }

    fn device_of(&self, mount: &Mount) -> Option<&Device> {
        self.devices.iter().find(|device| mount.is_of(device))
    }

    /// The volume's mount at `path`, unless something else covers it.
    pub fn at(&self, path: &Path) -> Option<(&Mount, &Device)> {
        let mount = self.table.top(path)?;
        Some((mount, self.device_of(mount)?))
    }

    /// The mount that a caller means by a target or staging path.
    pub fn locate(&self, path: &MountPoint) -> Result<(&Mount, &Device), NodeError> {
        let path = path.resolve();
        self.at(&path).or_else(|| self.at(&staged_device(&path))).ok_or(NodeError::NotMounted(path))
    }

    /// Those through which the volume can be reached.
    fn mounts(&self) -> impl Iterator<Item = (&Mount, &Device)> {
        self.table.iter().filter(|mount| self.device_of(mount).is_some()).filter_map(|mount| self.at(&mount.path))
    }

    pub fn writable_mount(&self) -> Option<&Mount> {
        self.mounts().map(|(mount, _)| mount).find(|mount| !mount.read_only)
    }

    pub fn any_mount(&self) -> Option<(&Mount, &Device)> {
        self.mounts().next()
    }

    /// Whether a workload can write to it.
    pub fn has_writable_target(&self) -> bool {
        self.targets().filter_map(|(path, _)| self.at(path)).any(|(_, device)| !device.read_only)
    }

    pub fn is_mount_point(&self, path: &Path) -> bool {
        self.table.top(path).is_some()
    }

    /// The notes that the mount table bears out.
    pub fn uses(&self) -> impl Iterator<Item = &Use> {
        self.notes.iter().filter(|note| self.table.stack(&note.path).any(|mount| self.device_of(mount).is_some()))
    }

    pub fn targets(&self) -> impl Iterator<Item = (&Path, &Target)> {
        self.uses().filter_map(|note| Some((note.path.as_path(), note.target.as_ref()?)))
    }

    /// The device that is mounted at `path` already, if `same` accepts how that was asked for.
    pub fn repeated(
        &self,
        path: &Path,
        same: impl Fn(&Mount, Option<&Use>) -> bool,
    ) -> Result<Option<Device>, NodeError> {
        match self.at(path) {
            Some((mount, device)) if same(mount, self.uses().find(|note| note.path == path)) => {
                Ok(Some(device.clone()))
            }
            Some(_) => Err(NodeError::MountedDifferently(path.into())),
            None if self.is_mount_point(path) => Err(NodeError::Occupied(path.into())),
            None => Ok(None),
        }
    }

    /// Called before mounting, so that no crash leaves a mount without its note.
    pub fn note(&self, new: Use) {
        let others = self.uses().filter(|note| note.path != new.path).cloned();
        let notes: Vec<_> = others.chain([new.clone()]).collect();
        if notes != self.notes {
            self.node.uses.replace(self.id, notes);
        }
    }

    /// Clears the volume's whole stack of mounts at `path`, and leaves anyone else's alone.
    pub fn unmount(&mut self, path: &Path) -> Result<(), NodeError> {
        while self.at(path).is_some() {
            mount::unmount(path).map_err(|error| match error.is(Errno::EBUSY) {
                true => NodeError::InUse(format!("a process or another mount is using {path:?}")),
                false => error.into(),
            })?;
            self.table = MountTable::read()?.into();
        }
        if self.table.stack(path).any(|mount| self.device_of(mount).is_some()) {
            return Err(NodeError::Occupied(path.into()));
        }
        Ok(())
    }

    /// Drops the notes and detaches the devices that no mount needs any more.
    pub fn tidy(&self) -> Result<(), SysError> {
        for device in self.devices.iter().filter(|device| !self.table.iter().any(|mount| mount.is_of(device))) {
            if !(DeviceStack { node: self.node, id: self.id }).detach(device)? {
                tracing::warn!(device = ?device.path(), "someone holds the device open, so it stays attached");
            }
        }
        let live: Vec<_> = self.uses().cloned().collect();
        if live != self.notes {
            self.node.uses.replace(self.id, live);
        }
        Ok(())
    }
}
