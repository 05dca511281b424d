//! Ends the standbys that nothing wants any more. While one may be all that is left of its volume, it stays.

use std::{collections::HashSet, sync::Arc, time::Duration};

use super::Standbys;
use crate::{
    cluster::{Holding, VolumeReport},
    kubernetes::{OwnershipError, admission::Plan, caches::Pv},
    volume::{Disposal, IdType, VolumeId},
};

const PAUSE_AFTER_CHORE: Duration = Duration::from_secs(2);
const ORPHAN_PAUSE: Duration = Duration::from_secs(60);

impl Standbys {
    pub(super) fn end_unwanted(self: &Arc<Self>, plans: &[(Arc<Pv>, Plan)]) {
        let (mut unwanted, before) = (HashSet::new(), std::mem::take(&mut *self.memory.unwanted.lock()));
        for (_, plan) in plans {
            let (id, all) = (plan.copy.id, self.cluster.directory().standbys(plan.copy.id).to_vec());
            for (node, disposal) in all.iter().filter_map(|it| Some((it.holder.clone(), self.fate(plan, it)?))) {
                // Twice in a row, since two nodes' reports need not come in their order.
                unwanted.insert((id, node.clone()));
                if before.contains(&(id, node.clone())) {
                    let (standbys, owner) = (self.clone(), plan.copy.as_owner());
                    self.memory.endings.start(id, PAUSE_AFTER_CHORE, async move {
                        let settled = standbys.ownership.settle(id).await?;
                        let link = standbys.cluster.directory().link(&node)?;
                        if settled.owner == owner && settled.reached().is_ok() {
                            link.drop_standby(id, owner.generation, disposal).await?;
                        }
                        Ok(())
                    });
                }
            }
        }
        *self.memory.unwanted.lock() = unwanted;
        self.end_strays();
    }

    /// `None` if it stays.
    fn fate(&self, plan: &Plan, standby: &VolumeReport) -> Option<Disposal> {
        let Plan { copy, pods, .. } = plan;
        let is_sound = {
            let directory = self.cluster.directory();
            directory.serves(&standby.holder, &standby.pool) && directory.is_sound(copy)
        };
        let hosts = pods.iter().filter_map(|pod| self.caches.hosts.get("", pod.node.as_ref()?));
        let is_awaited = standby.holder != copy.holder && hosts.into_iter().any(|host| host.location == standby.holder);
        let has_offer = |it: &VolumeReport| copy.version.is_some() && copy.version == it.version;
        let is_spare =
            || self.copy_for(plan).is_some_and(|it| it.holder != standby.holder && it.is_whole() && has_offer(&it));
        let is_last_round = has_offer(standby) && !is_spare();
        let is_replaced = || self.copy_for(plan).and_then(|it| it.point_unix_nanos) >= standby.point_unix_nanos;
        match plan.node() {
            _ if !is_sound || standby.name.is_none() => None,
            _ if standby.created_unix_nanos != copy.created_unix_nanos => Some(Disposal::Trash),
            _ if standby.holder == copy.holder => Some(Disposal::Erase),
            _ if is_awaited || is_last_round => None,
            Some(node) => {
                (*node != standby.holder && (plan.every.is_none() || is_replaced())).then_some(Disposal::Erase)
            }
            None => (plan.every.is_none() && plan.move_to.is_none()).then_some(Disposal::Erase),
        }
    }

    /// Those on lost nodes, and those of volumes that were deleted while the standby's node was away.
    fn end_strays(self: &Arc<Self>) {
        let (mut away, mut orphans) = (Vec::new(), Vec::new());
        let has_heard_all = self.cluster.has_heard_all();
        {
            let directory = self.cluster.directory();
            for first in directory.all(VolumeId::starting_at(IdType::Standby, None)) {
                let id = first.id.as_type(IdType::Volume);
                for standby in directory.standbys(id) {
                    let is_ours = self.ownership.is_of_this_cluster(standby);
                    if !directory.reaches(&standby.holder) {
                        away.push((id, standby.holder.clone()));
                    } else if has_heard_all && is_ours && directory.copies(id).is_empty() {
                        orphans.push(standby.clone());
                    }
                }
            }
        }
        for (id, node) in away.into_iter().filter(|(_, node)| self.placer.owners.losses.looks_gone(node.digest())) {
            let standbys = self.clone();
            self.memory.endings.start(id, PAUSE_AFTER_CHORE, async move {
                if standbys.placer.owners.losses.is_lost(node.digest()).await? {
                    standbys.cluster.write_off(id.as_type(IdType::Standby), &node);
                }
                Ok(())
            });
        }
        for orphan in orphans {
            let (standbys, id) = (self.clone(), orphan.id.as_type(IdType::Volume));
            if self.caches.pv_of(id).is_none_or(|pv| pv.is_deleted) {
                self.memory.endings.start(id, ORPHAN_PAUSE, async move { standbys.end_orphan(id, &orphan).await });
            }
        }
    }

    /// Into the trash, once both its owner and the API server have said that the volume is no more.
    async fn end_orphan(&self, id: VolumeId, standby: &VolumeReport) -> Result<(), OwnershipError> {
        let link = |node| self.cluster.directory().link(node);
        let Some((owner, Ok(its))) = standby.followed().map(|owner| (owner, link(&owner.node))) else { return Ok(()) };
        if !matches!(its.holding(id).await?, Holding::Copy(_))
            && self.placer.owners.read_pv(id).await?.is_none_or(|pv| pv.is_deleted)
        {
            link(&standby.holder)?.drop_standby(id, owner.generation, Disposal::Trash).await?;
        }
        Ok(())
    }
}
