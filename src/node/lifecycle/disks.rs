//! Takes a disk out of whichever pool has it.

use std::path::PathBuf;

use crate::{
    linux::disk::{self, NotBlank},
    node::{Node, NodeError},
    pool::{Removal, RemovalError, RemovalOrder},
    volume::{Bytes, PoolName, Quoted},
};

impl Node {
    /// `which` is a path or a serial. With no pool, the disk has been removed.
    pub fn remove_disk(
        &self,
        which: &str,
        order: RemovalOrder,
    ) -> Result<(PathBuf, Option<(PoolName, Removal)>), NodeError> {
        let device = std::fs::canonicalize(which).unwrap_or_else(|_| which.into());
        let mut found = disk::all()?;
        found.retain(|disk| disk.path() == device || (!which.is_empty() && disk.serial == which));
        if found.len() > 1 {
            return Err(RemovalError::Refused("several disks have that serial; give the path".into()).into());
        }
        // A partition can be in a volume group too.
        let path = found.first().map_or(device, disk::Disk::path);
        for pool in self.pools.iter().filter_map(|slot| slot.open().ok()) {
            let provisioned = pool.ledger.room(pool.disks())?.provisioned;
            let least_size = Bytes((provisioned.0 / pool.spec.overcommit_percent.max(1)).saturating_mul(100));
            if let Some(removal) = pool.disks().remove_disk(&path, least_size, order)? {
                self.announce_change();
                return Ok((path, Some((pool.spec.name.clone(), removal))));
            }
        }
        self.pools.first_unavailable().map_or(Ok(()), Err)?;
        match found.first().map(disk::Disk::check_blank) {
            Some(Err(NotBlank::Signature(signature)))
                if signature == "LVM2_member" && order != RemovalOrder::Cancel =>
            {
                Ok((path, None))
            }
            _ => {
                let why = format!("no lvm pool on this node has {}; see `berth disk list`", Quoted(which));
                Err(RemovalError::Refused(why).into())
            }
        }
    }
}
