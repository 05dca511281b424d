//! Changes a volume's provisioning, I/O limits, backup schedule, standby and growth: all of it, or nothing.

use crate::{
    linux::Device,
    node::{Node, NodeError, OpenPool, log_warnings, pools::LockedVolume},
    pool::PoolSpec,
    volume::{Change, ParameterError, Provisioning, Settings, Volume, VolumeId},
};

impl LockedVolume<'_> {
    pub fn modify(&mut self, change: &Change) -> Result<(), NodeError> {
        let (pool, before) = (self.pool.clone(), self.record());
        check_limits(self.node(), &pool.spec, change, &before.settings)?;
        change.growth.check_kind(before.kind)?;
        self.node().check_schedule(change, &before.settings)?;
        let after = Volume { settings: change.applied_to(&before.settings), ..Volume::clone(&before) };
        self.node().check_standby(&pool, &after, &before.settings)?;
        let devices = self.stack().own(&pool)?;
        if after.settings == before.settings {
            if self.differs_on_disk() {
                self.change(|_| {})?;
            }
            // An earlier try may have been cut short after its record was written.
            return self.configure(&devices);
        }

        let hold = if after.settings.provisioning == before.settings.provisioning {
            None
        } else if !pool.disks().changes_provisioning() {
            let why = format!(
                "the pool \"{}\" is an {} pool, where provisioning is fixed at creation",
                before.pool,
                pool.spec.backend.parts().0
            );
            let (asked, has) = (after.settings.provisioning.to_string(), before.settings.provisioning);
            return Err(ParameterError::new("provisioning", &asked, why, has).into());
        } else if after.is_reserved() && !pool.spec.thick_may_share() && shares_blocks(&pool, self.id)? {
            let why =
                format!("it shares blocks with a snapshot or clone, which the pool \"{}\" cannot reserve", before.pool);
            return Err(ParameterError::new("provisioning", "thick", why, "thin, until those are deleted").into());
        } else {
            Some(pool.book_change(&before, &after)?.map_err(|no_room| {
                let why = format!("the pool \"{}\" lacks the room to reserve the volume: {no_room}", before.pool);
                ParameterError::new("provisioning", "thick", why, "thin, until the pool has more room")
            })?)
        };

        // Decided. From here on, no failure is the request's fault.
        self.store_settings(&devices, &after).inspect_err(|_| drop(self.configure(&devices)))?;
        hold.into_iter().for_each(|hold| hold.keep());
        tracing::info!(settings = ?self.effective_parameters(), "modified");
        log_warnings(self);
        if after.settings.backups != before.settings.backups {
            self.node().forget_backup_failure(self.id);
        }
        self.configure(&devices).map_err(|error| NodeError::unsaved(&after.pool, error))
    }

    fn store_settings(&mut self, devices: &[Device], after: &Volume) -> Result<(), NodeError> {
        // Discards stop before the space is reserved, and resume only once the record says thin.
        if after.settings.provisioning == Provisioning::Thick {
            self.stack().configure(&self.pool, devices, after)?;
            if self.settings.provisioning == Provisioning::Thin {
                self.provide(after)?.map_err(|error| NodeError::unsaved(&after.pool, error))?;
            }
        } else {
            devices.iter().try_for_each(|device| self.node().throttle.set(device.number, after.settings.limits))?;
        }
        self.change(|volume| volume.settings = after.settings.clone())
    }
}

/// A limit that the volume has already is always feasible, so going back cannot fail.
pub fn check_limits(node: &Node, pool: &PoolSpec, change: &Change, current: &Settings) -> Result<(), ParameterError> {
    for asked in change.limits.iter().filter(|asked| asked.limit != current.limits.get(asked.kind)) {
        let Some(limit) = asked.limit else { continue };
        let refuse = |why: String, accepted: String| ParameterError::new(&asked.key, &asked.value, why, accepted);
        asked.check_meaning()?;
        if let (Some(ceiling), option) = pool.ceiling(asked.kind)
            && limit > ceiling
        {
            let most = asked.kind.show(Some(ceiling));
            let why = format!("it exceeds {option}={most} of the pool \"{}\"", pool.name);
            return Err(refuse(why, format!("at most {most}, or unlimited")));
        }
        node.throttle.can_enforce(limit).map_err(|cause| {
            refuse(format!("it cannot be enforced on the node {}: {cause}", node.location), "unlimited".into())
        })?;
    }
    Ok(())
}

fn shares_blocks(pool: &OpenPool, id: VolumeId) -> Result<bool, NodeError> {
    pool.disks().remeasure(true);
    match (pool.disks().footprint(id)?.is_shared, pool.disks().space()?.passing_shortage) {
        (true, Some(why)) => Err(NodeError::unsaved(&pool.spec.name, why)),
        (is_shared, _) => Ok(is_shared),
    }
}
