//! Deletes a volume wherever it has moved to, or writes it off if its node is confirmed lost.

use super::{Kubernetes, OwnershipError, custody::Standing};
use crate::{
    cluster::RouteError,
    volume::{Generation, Owner, VolumeId, VolumeName},
};

impl Kubernetes {
    pub async fn delete(&self, id: VolumeId) -> Result<(), OwnershipError> {
        let standing =
            if self.is_known_to_move(id) { self.settle(id).await } else { Err(OwnershipError::NoPersistentVolume) };
        let Standing { pv, title, owner } = match standing {
            Err(OwnershipError::NoPersistentVolume) => return self.delete_where_reported(id).await,
            Err(OwnershipError::Deleted) => return Ok(()),
            // An earlier try got as far as the owner.
            Err(OwnershipError::Missing(_)) => return self.finish_delete(id).await,
            other => other?,
        };
        match owner {
            Ok((link, _)) => link.delete(id).await?,
            Err(_) if self.is_lost(title.node.digest()).await? => self.cluster.write_off(id, &title.node),
            Err(why) => return Err(OwnershipError::OwnerAway { node: title.node, why }),
        }
        self.retire_others(id, &title, true).await;
        self.mark_deleted(&pv).await
    }

    /// Frees a name whose create was cut off by the loss of its node.
    pub async fn write_off_unfinished(&self, name: &VolumeName) -> Result<(), OwnershipError> {
        if let Some(node) = self.cluster.cut_off_on(name)
            && self.is_lost(node.digest()).await?
        {
            self.cluster.abandon(name, &node);
        }
        Ok(())
    }

    async fn finish_delete(&self, id: VolumeId) -> Result<(), OwnershipError> {
        let Some((title, pv)) = self.deed(id).await?.and_then(|pv| Some((pv.implied_title()?, pv))) else {
            return Ok(());
        };
        self.retire_others(id, &title, true).await;
        self.mark_deleted(&pv).await
    }

    async fn delete_where_reported(&self, id: VolumeId) -> Result<(), OwnershipError> {
        let title = self.cluster.directory().volume(id).filter(|copy| !copy.is_incoming()).map(|copy| copy.as_owner());
        let is_in_limbo = self.cluster.directory().volume(id).is_some_and(|copy| copy.is_changing_hands());
        let node = title.as_ref().map_or(id.node_digest(), |title| title.node.digest());
        match self.cluster.route(id) {
            // With no PersistentVolume, nothing else would ever end its move.
            Ok(link) if is_in_limbo => {
                link.retire(id, &Owner { node: link.node.clone(), generation: Generation(u64::MAX) }, true).await?;
            }
            Ok(link) => link.delete(id).await?,
            Err(conflict @ RouteError::Conflict(_)) => return Err(conflict.into()),
            // Until the PersistentVolumes are known, it may be one that has moved on from that node.
            Err(_) if self.volumes.is_filled() && self.is_lost(node).await? => {
                tracing::warn!(%id, "counted as deleted, since its node is lost; the data stays on that node's disk");
                title.iter().for_each(|title| self.cluster.write_off(id, &title.node));
            }
            Err(error) => return Err(error.into()),
        }
        if let Some(title) = title.filter(|title| title.generation.0 > 0) {
            self.retire_others(id, &title, true).await;
        }
        Ok(())
    }
}
