//! Changes a volume's provisioning and I/O limits: all of it, or nothing.

use std::sync::Arc;

use super::{Node, NodeError, OpenPool};
use crate::{
    linux::Device,
    pool::PoolSpec,
    volume::{Change, ParameterError, Provisioning, Settings, Volume, VolumeId},
};

impl Node {
    pub fn modify(&self, id: VolumeId, change: &Change) -> Result<(), NodeError> {
        let (pool, before) = self.sound(id)?;
        self.check_limits(&pool.spec, change, before.settings)?;
        let after = Volume { settings: change.applied_to(before.settings), ..Volume::clone(&before) };
        let devices = self.own_devices(&pool, id)?;
        if after.settings == before.settings {
            // A change that failed may have reached the disk all the same.
            if pool.store.load(id).is_ok_and(|stored| stored.settings != after.settings) {
                pool.save(after)?;
            }
            // An earlier try may have been cut short after its record was written.
            return self.configure_all(&pool, &devices, &before);
        }

        let hold = if after.settings.provisioning == before.settings.provisioning {
            None
        } else if !pool.store.changes_provisioning() {
            let why = format!("the pool \"{}\" is an lvm pool, where provisioning is fixed at creation", before.pool);
            let (asked, has) = (after.settings.provisioning.to_string(), before.settings.provisioning);
            return Err(ParameterError::new("provisioning", &asked, why, has).into());
        } else if after.is_reserved() && !pool.spec.thick_may_share() && shares_blocks(&pool, id)? {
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
        let changed = self.store_settings(&pool, &devices, &before, after);
        let now = changed.inspect_err(|_| drop(self.configure_all(&pool, &devices, &before)))?;
        hold.into_iter().for_each(|hold| hold.keep());
        tracing::info!(settings = ?now.effective_parameters(), "modified");
        super::log_warnings(&now);
        self.configure_all(&pool, &devices, &now).map_err(|error| NodeError::unsaved(&now.pool, error))
    }

    fn store_settings(
        &self,
        pool: &OpenPool,
        devices: &[Device],
        before: &Volume,
        after: Volume,
    ) -> Result<Arc<Volume>, NodeError> {
        // Discards stop before the space is reserved, and resume only once the record says thin.
        if after.settings.provisioning == Provisioning::Thick {
            self.configure_all(pool, devices, &after)?;
            if before.settings.provisioning == Provisioning::Thin {
                pool.changing(after.id)?.provide(&after).map_err(|error| NodeError::unsaved(&after.pool, error))?;
            }
        } else {
            devices.iter().try_for_each(|device| self.throttle.set(device.number, after.settings.limits))?;
        }
        pool.save(after)
    }

    /// A limit that the volume has already is always feasible, so going back cannot fail.
    pub(super) fn check_limits(
        &self,
        pool: &PoolSpec,
        change: &Change,
        current: Settings,
    ) -> Result<(), ParameterError> {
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
            self.throttle.can_enforce(limit).map_err(|cause| {
                refuse(format!("it cannot be enforced on the node {}: {cause}", self.location), "unlimited".into())
            })?;
        }
        Ok(())
    }
}

fn shares_blocks(pool: &OpenPool, id: VolumeId) -> Result<bool, NodeError> {
    pool.store.remeasure(true);
    match (pool.store.footprint(id)?.is_shared, pool.store.space()?.passing_shortage) {
        (true, Some(why)) => Err(NodeError::unsaved(&pool.spec.name, why)),
        (is_shared, _) => Ok(is_shared),
    }
}
