//! Who owns which volume, by its PersistentVolume and by the nodes' reports.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{Api, Client, api::Patch};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{OwnershipError, observed::Reports, step::old_copies};
use crate::{
    cluster::{Cluster, VolumeReport},
    kubernetes::{
        ApiError, api,
        caches::{Caches, DELETED, GENERATION, MOVE_TO, OWNER, PASSED_OVER, Pv, STAGED, STANDBY, Slim},
        loss::Losses,
    },
    volume::{Disposal, Failover, Generation, Location, Owner, VolumeId},
};

pub struct Owners {
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub caches: Arc<Caches>,
    pub losses: Arc<Losses>,
    pub recorded: Mutex<HashMap<VolumeId, Owner>>,
}

impl Owners {
    /// A PersistentVolume that was written by hand may not say so, and then the volume's node does.
    pub fn is_unpinned(&self, pv: &Pv) -> bool {
        let says_so = pv.failover != Failover::Pinned || pv.owner.is_some();
        self.caches.is_ours(pv) && (says_so || pv.id.is_some_and(|id| self.is_reported_unpinned(id)))
    }

    fn is_reported_unpinned(&self, id: VolumeId) -> bool {
        self.cluster.directory().volume(id).is_some_and(|volume| !volume.is_pinned())
    }

    /// From memory.
    pub fn is_known_to_move(&self, id: VolumeId) -> bool {
        self.is_reported_unpinned(id) || self.caches.pv_of(id).is_some_and(|pv| self.is_unpinned(&pv))
    }

    pub fn reports(&self, pv: &Pv) -> Reports {
        let Some(id) = pv.id else { return Reports::default() };
        let owner = pv.implied_owner().map(|owner| owner.node);
        let owner_looks_gone = owner.as_ref().is_some_and(|node| self.losses.looks_gone(node.digest()));
        let (has_heard_all, recorded) = (self.cluster.has_heard_all(), self.recorded.lock().get(&id).cloned());
        let directory = self.cluster.directory();
        let copies = directory.copies(id).to_vec();
        Reports {
            in_reach: copies.iter().map(|copy| copy.holder.clone()).filter(|node| directory.reaches(node)).collect(),
            copies,
            standbys: directory.standbys(id).to_vec(),
            conflict: directory.conflict(id),
            has_heard_all,
            has_heard_owner: owner.is_some_and(|node| directory.node(&node).is_some()),
            owner_looks_gone,
            recorded,
        }
    }

    /// The last report of the owner's copy, unless that is changing hands or the PersistentVolume says otherwise.
    pub fn copy_at_rest(&self, pv: &Pv) -> Option<VolumeReport> {
        let (owner, directory) = (pv.implied_owner()?, self.cluster.directory());
        directory.copies(pv.id?).iter().find(|copy| copy.is_claimed() && copy.as_owner() == owner).cloned()
    }

    /// Uncached, and `None` only after a whole list.
    pub async fn read_pv(&self, id: VolumeId) -> Result<Option<Pv>, ApiError> {
        let is_its = |pv: &Pv| pv.id == Some(id) && self.caches.is_ours(pv);
        if let Some(cached) = self.caches.pv_of(id)
            && let Some(pv) = api::get(&self.client, &cached.name).await?.filter(is_its)
        {
            return Ok(Some(pv));
        }
        let mut found = Vec::new();
        let consider = |pv| found.extend(Some(Pv::of(pv)).filter(is_its));
        api::list(&self.client, &api::path_of::<PersistentVolume>(), Default::default(), consider).await?;
        Ok(found.into_iter().min_by_key(Pv::rank))
    }

    /// Fails if anyone has changed the object since it was read.
    async fn annotate(&self, pv: &Pv, annotations: Value) -> Result<(), OwnershipError> {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": pv.version, "annotations": annotations}}));
        let all = Api::<PersistentVolume>::all(self.client.clone());
        match api::ask(all.patch(&pv.name, &Default::default(), &patch)).await {
            Err(error) if error.has_code(409) || error.has_code(404) => Err(OwnershipError::Contended),
            other => Ok(other.map(drop)?),
        }
    }

    pub async fn record(&self, pv: &Pv, owner: &Owner) -> Result<(), OwnershipError> {
        let mut annotations = json!({OWNER: owner.node, GENERATION: owner.generation.to_string()});
        if let Some(before) = pv.implied_owner().filter(|before| before.node != owner.node) {
            // Its old copy becomes the standby.
            annotations[STANDBY] = json!(pv.standby_on.as_ref().map(|_| before.node));
            (annotations[MOVE_TO], annotations[PASSED_OVER]) = (Value::Null, Value::Null);
        }
        self.annotate(pv, annotations).await?;
        self.recorded.lock().extend(pv.id.map(|id| (id, owner.clone())));
        tracing::info!(pv = pv.name, owner = %owner.node, generation = %owner.generation, "recorded the owner");
        Ok(())
    }

    /// `None` calls the move off.
    pub async fn ask_for_move(&self, pv: &Pv, node: Option<&Location>) -> Result<(), OwnershipError> {
        self.annotate(pv, json!({MOVE_TO: node, PASSED_OVER: null})).await
    }

    pub async fn note_standby(&self, pv: &Pv, node: Option<&Location>) -> Result<(), OwnershipError> {
        self.annotate(pv, json!({STANDBY: node})).await
    }

    pub async fn pass_over(&self, pv: &Pv, node: &Location) -> Result<(), OwnershipError> {
        self.annotate(pv, json!({PASSED_OVER: node, MOVE_TO: pv.move_to.as_ref().filter(|to| *to != node)})).await
    }

    /// The value only has to be new, and the resourceVersion always is.
    pub async fn mark_staged(&self, pv: &Pv) -> Result<(), OwnershipError> {
        self.annotate(pv, json!({STAGED: pv.version})).await
    }

    pub async fn mark_deleted(&self, pv: &Pv) -> Result<(), OwnershipError> {
        pv.id.inspect(|id| _ = self.recorded.lock().remove(id));
        self.annotate(pv, json!({DELETED: "true"})).await
    }

    /// What is out of reach or in use is left for later.
    pub async fn retire(&self, id: VolumeId, node: &Location, owner: &Owner, is_deleted: bool) {
        let Ok(link) = self.cluster.directory().link(node) else { return };
        if let Err(error) = link.retire(id, owner, is_deleted).await {
            tracing::warn!(volume = %id, %node, %error, "an old copy is not set aside yet");
        }
    }

    /// Clears what is left of a deleted volume: old copies, standbys, and the note in the pool where it was made.
    pub async fn retire_remains(&self, id: VolumeId, owner: &Owner) {
        self.drop_standbys(id, owner).await;
        let nodes: Vec<_> = {
            let directory = self.cluster.directory();
            let origin = directory.node_by_digest(id.node_digest()).filter(|node| **node != owner.node);
            old_copies(directory.copies(id), owner, true).chain(origin.cloned()).collect()
        };
        for node in nodes {
            self.retire(id, &node, owner, true).await;
        }
    }

    async fn drop_standbys(&self, id: VolumeId, owner: &Owner) {
        let standbys = self.cluster.directory().standbys(id).to_vec();
        for standby in standbys {
            let Ok(link) = self.cluster.directory().link(&standby.holder) else { continue };
            // A lost node's trash is of no help.
            let is_kept = standby.parameters.get("keepDeletedFor").is_some_and(|keep| keep != "0");
            let is_last = !self.cluster.directory().reaches(&owner.node);
            let disposal = if is_kept && is_last { Disposal::Trash } else { Disposal::Erase };
            if let Err(error) = link.drop_standby(id, Generation(u64::MAX), disposal).await {
                tracing::warn!(volume = %id, node = %standby.holder, %error, "a standby is not removed yet");
            }
        }
    }
}
