//! A PersistentVolume as the deed of an unpinned volume: read uncached, and changed by compare-and-swap.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{Api, api::Patch};
use serde_json::{Value, json};

use super::{
    ApiError, Kubernetes, OwnershipError, api,
    cache::Slim,
    objects::{DELETED, GENERATION, OWNER, Pv, Workload},
};
use crate::{
    cluster::{Conflict, RouteError, VolumeReport},
    volume::{Failover, Owner, VolumeId},
};

/// Should several name one volume, all controllers must choose the same.
fn precedence(pv: &Pv) -> (bool, bool, String) {
    (pv.is_deleted, pv.is_released, pv.name.clone())
}

impl Kubernetes {
    fn persistent_volumes(&self) -> Api<PersistentVolume> {
        Api::all(self.client.clone())
    }

    pub(super) fn is_ours(&self, pv: &Pv) -> bool {
        pv.id.is_some() && pv.driver == self.options.driver_name
    }

    /// A PersistentVolume that was written by hand may not say so, and then the volume's node does.
    pub(super) fn is_unpinned(&self, pv: &Pv) -> bool {
        self.is_ours(pv)
            && (pv.failover != Failover::Pinned
                || pv.title.is_some()
                || pv.id.is_some_and(|id| self.is_reported_unpinned(id)))
    }

    fn is_reported_unpinned(&self, id: VolumeId) -> bool {
        self.cluster.directory().volume(id).is_some_and(|volume| !volume.is_pinned())
    }

    /// From memory.
    pub(super) fn is_known_to_move(&self, id: VolumeId) -> bool {
        self.is_reported_unpinned(id) || self.cached_deed(id).is_some_and(|pv| self.is_unpinned(&pv))
    }

    pub(super) fn cached_deed(&self, id: VolumeId) -> Option<Arc<Pv>> {
        self.volumes.by_alias(&id.to_string()).into_iter().filter(|pv| self.is_ours(pv)).min_by_key(|pv| precedence(pv))
    }

    /// By the caches. The pods of a later claim with the same name do not count.
    pub(super) fn users_of(&self, pv: &Pv) -> Vec<Arc<Workload>> {
        let claim =
            pv.claim.as_ref().and_then(|claim| self.claims.get(claim.namespace.as_ref()?, claim.name.as_ref()?));
        let has_another = claim.is_some_and(|claim| claim.volume.as_ref().is_some_and(|name| *name != pv.name));
        if pv.is_released || has_another { Vec::new() } else { self.pods.by_alias(&pv.claim_key()) }
    }

    /// The best guess at the owner that memory allows.
    pub(super) fn likely_title(&self, pv: &Pv) -> Option<Owner> {
        let id = pv.id?;
        match (pv.implied_title(), self.reported_title(id)) {
            (Some(written), Some(reported)) if !self.outdates(id, &reported, &written) => Some(written),
            (None, _) if self.cluster.directory().conflict(id).is_some() => None,
            (written, reported) => reported.or(written),
        }
    }

    /// Whether a report shows that the PersistentVolume is behind, as after a restore of etcd.
    ///
    /// Not while another node has a copy that it never gave up. Only a failover gets past one, and makes a new volume.
    fn outdates(&self, id: VolumeId, reported: &Owner, written: &Owner) -> bool {
        if reported.generation <= written.generation {
            return false;
        } else if reported.node == written.node || self.recorded.lock().get(&id) == Some(reported) {
            return true;
        }
        let is_heard = self.cluster.directory().node(&written.node).is_some();
        if !is_heard && !self.cluster.has_heard_all() && !self.looks_gone(written.node.digest()) {
            return false;
        }
        let directory = self.cluster.directory();
        let (own, others): (Vec<_>, Vec<_>) =
            directory.copies(id).iter().partition(|copy| copy.holder == reported.node);
        let birth = own.first().map(|copy| copy.created_unix_nanos);
        !others.iter().any(|copy| {
            let (node, heir) = (&copy.holder, copy.sealed_for());
            (copy.generation >= written.generation || *node == written.node)
                && !copy.is_incoming()
                && heir.is_none_or(|heir| heir.node != reported.node)
                && (directory.link(node).is_ok() || Some(copy.created_unix_nanos) == birth)
        })
    }

    /// A younger `availability` volume under the same id may be a failover that etcd has forgotten.
    pub(super) fn expect_no_forgotten_failover(&self, id: VolumeId, owned: &VolumeReport) -> Result<(), RouteError> {
        let directory = self.cluster.directory();
        let is_replacement = |copy: &VolumeReport| {
            copy.is_claimed()
                && copy.generation > owned.generation
                && copy.created_unix_nanos != owned.created_unix_nanos
        };
        let may_fail_over = owned.parameters.get("failover").is_some_and(|mode| mode == Failover::Availability.name());
        let mut nodes: Vec<_> = directory
            .copies(id)
            .iter()
            .filter(|copy| may_fail_over && is_replacement(copy))
            .map(|copy| copy.holder.clone())
            .collect();
        if nodes.is_empty() {
            return Ok(());
        }
        nodes.insert(0, owned.recorded_node.clone());
        Err(RouteError::Conflict(Conflict { id, nodes, owner: None }))
    }

    /// The highest generation that any node has reported as its own.
    pub(super) fn reported_title(&self, id: VolumeId) -> Option<Owner> {
        let directory = self.cluster.directory();
        let own = directory.copies(id).iter().filter(|copy| !copy.is_incoming());
        own.rev().max_by_key(|copy| copy.generation).map(VolumeReport::as_owner)
    }

    pub(super) async fn read_pv(&self, name: &str) -> Result<Option<Pv>, ApiError> {
        Ok(api::ask(self.persistent_volumes().get_opt(name)).await?.map(Pv::of))
    }

    /// `None` only after a whole list.
    pub(super) async fn deed(&self, id: VolumeId) -> Result<Option<Pv>, ApiError> {
        let is_its = |pv: &Pv| pv.id == Some(id) && self.is_ours(pv);
        if let Some(cached) = self.cached_deed(id)
            && let Some(pv) = self.read_pv(&cached.name).await?.filter(is_its)
        {
            return Ok(Some(pv));
        }
        let mut found = Vec::new();
        let consider = |pv| found.extend(Some(Pv::of(pv)).filter(is_its));
        api::list(&self.client, &api::path_of::<PersistentVolume>(), Default::default(), consider).await?;
        Ok(found.into_iter().min_by_key(precedence))
    }

    /// Fails if anyone has changed the object since it was read.
    async fn annotate(&self, pv: &Pv, annotations: Value) -> Result<(), OwnershipError> {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": pv.version, "annotations": annotations}}));
        match api::ask(self.persistent_volumes().patch(&pv.name, &Default::default(), &patch)).await {
            Err(error) if error.has_code(409) || error.has_code(404) => Err(OwnershipError::Contended),
            other => Ok(other.map(drop)?),
        }
    }

    pub(super) async fn entitle(&self, pv: &Pv, title: &Owner) -> Result<(), OwnershipError> {
        self.annotate(pv, json!({OWNER: title.node, GENERATION: title.generation.to_string()})).await?;
        self.recorded.lock().extend(pv.id.map(|id| (id, title.clone())));
        tracing::info!(pv = pv.name, owner = %title.node, generation = %title.generation, "recorded the owner");
        Ok(())
    }

    pub(super) async fn mark_deleted(&self, pv: &Pv) -> Result<(), OwnershipError> {
        pv.id.inspect(|id| _ = self.recorded.lock().remove(id));
        self.annotate(pv, json!({DELETED: "true"})).await
    }
}
