//! Deletes a volume wherever it has moved to, or writes it off if its node is confirmed lost.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use kube::Api;

use super::{Ownership, OwnershipError, Settled};
use crate::{
    cluster::{RouteError, VolumeReport},
    kubernetes::api,
    objects::{Objects, unbound_volume},
    volume::{Generation, Owner, VolumeId, VolumeName},
};

const WATCH_LAG: Duration = Duration::from_secs(2);

impl Ownership {
    pub async fn delete(&self, id: VolumeId) -> Result<(), OwnershipError> {
        let Settled { pv, owner, link } = match self.settle_if_it_moves(id).await.transpose() {
            None => return self.delete_where_reported(id).await,
            Some(Err(OwnershipError::Deleted)) => return Ok(()),
            // An earlier try got as far as the owner.
            Some(Err(OwnershipError::Missing(_))) => return self.finish_delete(id).await,
            Some(other) => other?,
        };
        match link {
            Ok(link) => link.delete(id).await?,
            Err(_) if self.losses.is_lost(owner.node.digest()).await? => self.cluster.write_off(id, &owner.node),
            Err(why) => return Err(OwnershipError::OwnerAway { node: owner.node, why }),
        }
        self.owners.retire_remains(id, &owner).await;
        self.owners.mark_deleted(&pv).await
    }

    /// Has the record of a volume that is about to go to the trash keep its objects.
    pub async fn note_objects(&self, id: VolumeId) {
        if let Err(error) = self.try_noting_objects(id).await {
            tracing::warn!(%id, %error, "an undelete will need the claim's class and access mode");
        }
    }

    async fn try_noting_objects(&self, id: VolumeId) -> Result<(), OwnershipError> {
        let is_kept = |it: &VolumeReport| it.parameters.get("keepDeletedFor").is_some_and(|keep| keep != "0");
        let is_kept = self.cluster.directory().volume(id).is_some_and(is_kept);
        let Some(cached) = self.caches.pv_of(id).filter(|_| is_kept) else { return Ok(()) };
        let all = Api::<PersistentVolume>::all(self.owners.client.clone());
        let Some(pv) = api::ask(all.get_opt(&cached.name)).await? else { return Ok(()) };
        let Some(ObjectReference { namespace: Some(namespace), name: Some(name), uid, .. }) = &cached.claim else {
            return Ok(());
        };
        // The watch of claims may be behind the provisioner's.
        let (start, claims) = (Instant::now(), &self.caches.claims);
        let is_listed = || claims.get(namespace, name).is_some_and(|it| it.volume.as_ref() == Some(&cached.name));
        while cached.is_released && is_listed() && start.elapsed() < WATCH_LAG {
            tokio::time::sleep(WATCH_LAG / 40).await;
        }
        let claim = uid.as_ref().and_then(|uid| self.caches.deleted_claims.get(uid));
        let objects = Objects { volume: unbound_volume(&pv), claim }.to_json().map(Into::into);
        Ok(self.cluster.route(id)?.note_claim(id, cached.claim_key(), objects).await?)
    }

    /// Frees a name whose create was cut off by the loss of its node.
    pub async fn write_off_unfinished(&self, name: &VolumeName) -> Result<(), OwnershipError> {
        if let Some(node) = self.cluster.cut_off_on(name)
            && self.losses.is_lost(node.digest()).await?
        {
            self.cluster.abandon(name, &node);
        }
        Ok(())
    }

    async fn finish_delete(&self, id: VolumeId) -> Result<(), OwnershipError> {
        let Some((owner, pv)) = self.owners.read_pv(id).await?.and_then(|pv| Some((pv.implied_owner()?, pv))) else {
            return Ok(());
        };
        self.owners.retire_remains(id, &owner).await;
        self.owners.mark_deleted(&pv).await
    }

    /// Whether the group snapshot counts as deleted.
    pub async fn write_off_group_if_lost(&self, group: VolumeId) -> Result<bool, OwnershipError> {
        let is_member = |it: &&VolumeReport| it.group.as_ref().is_some_and(|its| its.id == group);
        let members: Vec<_> =
            self.cluster.directory().snapshots().filter(is_member).map(|it| (it.id, it.as_owner())).collect();
        let mut is_lost = !members.is_empty() || self.write_off_if_lost(group, None).await?;
        for (id, owner) in members {
            is_lost &= self.write_off_if_lost(id, Some(&owner)).await?;
        }
        Ok(is_lost)
    }

    async fn write_off_if_lost(&self, id: VolumeId, owner: Option<&Owner>) -> Result<bool, OwnershipError> {
        let node = owner.map_or(id.node_digest(), |owner| owner.node.digest());
        // Until the PersistentVolumes are known, it may be one that has moved on from that node.
        let is_lost = self.caches.volumes.is_filled() && self.losses.is_lost(node).await?;
        if is_lost {
            tracing::warn!(%id, "counted as deleted, since its node is lost; the data stays on that node's disk");
            owner.iter().for_each(|owner| self.cluster.write_off(id, &owner.node));
        }
        Ok(is_lost)
    }

    async fn delete_where_reported(&self, id: VolumeId) -> Result<(), OwnershipError> {
        self.expect_findable(id)?;
        let owner = self.cluster.directory().volume(id).filter(|copy| !copy.is_incoming()).map(|copy| copy.as_owner());
        let is_in_limbo = self.cluster.directory().volume(id).is_some_and(|copy| copy.is_changing_hands());
        match self.cluster.route(id) {
            // With no PersistentVolume, nothing else would ever end its move.
            Ok(link) if is_in_limbo => {
                link.retire(id, &Owner { node: link.node.clone(), generation: Generation(u64::MAX) }, true).await?;
            }
            Ok(link) => {
                self.cluster.drop_replacements(id, &link).await;
                link.delete(id).await?;
            }
            Err(conflict @ RouteError::Conflict(_)) => return Err(conflict.into()),
            Err(_) if self.write_off_if_lost(id, owner.as_ref()).await? => {}
            Err(error) => return Err(error.into()),
        }
        if let Some(owner) = owner.filter(|owner| owner.generation.0 > 0) {
            self.owners.retire_remains(id, &owner).await;
        }
        Ok(())
    }
}
