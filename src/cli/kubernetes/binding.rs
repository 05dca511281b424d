//! Gives a claim's name to another PersistentVolume. Each step can be repeated, and none lets a reclaim policy fire.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim, ResourceQuota},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, Patch, PostParams, Preconditions},
};
use serde_json::{Value, json};

use super::{ApiError, Kubernetes, ask, handle_of, is_bound, list, pods, unless, volume_name};
use crate::{
    cli::{Outcome, tell},
    objects::{PENDING_CLAIM, PendingClaim, key_of, pinned_to},
    volume::parse_quantity,
};

/// A StatefulSet makes a missing claim again, so the name must not stay free for long.
const POLL: Duration = Duration::from_millis(50);
const POLLS_PER_LOOK: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(120);
const PATIENCE_BEFORE_TELLING: Duration = Duration::from_secs(10);
/// Changing it has Kubernetes look at the claim now, and not in 15 s.
const NUDGE: &str = "berth.csi.local/binding";

fn is_over_quota(error: &ApiError) -> bool {
    error.code == 403 && error.message.contains("exceeded quota")
}

impl Kubernetes {
    /// Fails now, with nothing changed, where the caller could delete this claim and then not make it again.
    pub(super) async fn expect_allowed(&self, claim: &PersistentVolumeClaim) -> Outcome {
        let (key, dry_run) = (key_of(&claim.metadata), PostParams { dry_run: true, field_manager: None });
        let (claims, name) = self.object(&key)?;
        let present = self.claim(&key).await?;
        if let Some(finalizer) = present.iter().flat_map(|it| it.finalizers()).find(|it| !it.contains("kubernetes.io/"))
        {
            return Err(
                format!("the finalizer {finalizer} may keep the claim {key} from going; remove it first").into()
            );
        }
        match unless(&[409], ask(claims.create(&dry_run, claim)).await) {
            Err(error) if !is_over_quota(&error) || self.is_past_quota(&key).await? => return Err(error.into()),
            _ => unless(&[404], ask(claims.delete(name, &DeleteParams::default().dry_run())).await)?,
        };
        let spec = json!({
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1"}, "nodeAffinity": pinned_to("none"),
            "csi": {"driver": "berth.csi.local", "volumeHandle": "none"},
        });
        let pv = serde_json::from_value(json!({"metadata": {"generateName": "berth-"}, "spec": spec}))?;
        Ok(ask(self.volumes().create(&dry_run, &pv)).await.map(drop)?)
    }

    /// Whether the claim's namespace uses more than it may, so that deleting a claim leaves no room for its like.
    async fn is_past_quota(&self, claim: &str) -> Outcome<bool> {
        let quotas = list::<ResourceQuota>(&self.object(claim)?.0, Default::default()).await?;
        Ok(quotas.into_iter().filter_map(|quota| quota.status.and_then(|it| it.hard.zip(it.used))).any(
            |(hard, used)| {
                let amount = |of: Option<&Quantity>| parse_quantity(&of?.0).ok();
                let mut names =
                    hard.keys().filter(|it| it.ends_with("requests.storage") || it.ends_with("persistentvolumeclaims"));
                names.any(|name| amount(used.get(name)) > amount(hard.get(name)))
            },
        ))
    }

    /// Keeps a StatefulSet from making an empty claim while `pv` is yet to be made. `bind` deals with one that it has made.
    pub(super) async fn reserve_name(&self, claim: &PersistentVolumeClaim, pv: &str) -> Outcome {
        let mut claim = claim.clone();
        claim.spec.get_or_insert_default().volume_name = Some(pv.into());
        match unless(&[409], ask(self.object(&key_of(&claim.metadata))?.0.create(&Default::default(), &claim)).await) {
            Err(error) if !is_over_quota(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn patch_volume(&self, name: &str, patch: Value) -> Result<PersistentVolume, ApiError> {
        ask(self.volumes().patch(name, &Default::default(), &Patch::Merge(patch))).await
    }

    /// Retains it, and notes there what is left to do.
    pub(super) async fn note_pending(&self, pv: &PersistentVolume, pending: &PendingClaim) -> Outcome {
        let patch = json!({
            "metadata": {"uid": pv.uid(), "annotations": {PENDING_CLAIM: json!(pending).to_string()}},
            "spec": {"persistentVolumeReclaimPolicy": "Retain"},
        });
        Ok(self.patch_volume(&pv.name_any(), patch).await.map(drop)?)
    }

    /// Drops that note.
    pub(super) async fn set_policy(&self, pv: &str, policy: &str) -> Result<(), ApiError> {
        let patch = json!({"metadata": {"annotations": {PENDING_CLAIM: null}}, "spec": {"persistentVolumeReclaimPolicy": policy}});
        self.patch_volume(pv, patch).await.map(drop)
    }

    /// Deletes the claim if it is as it was read, evicts what keeps it from going, and retains its volume.
    pub(super) async fn release(&self, claim: &PersistentVolumeClaim) -> Outcome {
        if let Some(pv) = volume_name(claim) {
            unless(&[404], self.patch_volume(pv, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})).await)?;
        }
        let key = key_of(&claim.metadata);
        let (claims, name) = self.object::<PersistentVolumeClaim>(&key)?;
        let as_read = Preconditions { uid: claim.uid(), resource_version: claim.resource_version() };
        if unless(&[404, 409], ask(claims.delete(name, &DeleteParams::default().preconditions(as_read))).await)?
            .is_none()
        {
            return Ok(());
        }
        let (start, mut is_told) = (Instant::now(), false);
        for poll in 1u32.. {
            let Some(now) = self.claim(&key).await?.filter(|now| now.uid() == claim.uid()) else { break };
            if poll.is_multiple_of(POLLS_PER_LOOK) {
                for pod in self.users_of(&key).await?.iter().filter(|pod| pods::node_of(pod).is_some()) {
                    self.evict(pod).await?;
                }
            } else if start.elapsed() > PATIENCE_BEFORE_TELLING && !std::mem::replace(&mut is_told, true) {
                tell(format!("waiting for the claim {key} to go, which has the finalizers {:?}", now.finalizers()));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// As `release`, for the claim of this name for as long as it is bound to `pv`.
    pub(super) async fn release_from(&self, key: &str, pv: &str) -> Outcome {
        while let Some(claim) = self.claim(key).await?.filter(|claim| volume_name(claim) == Some(pv)) {
            self.release(&claim).await?;
        }
        Ok(())
    }

    /// Returns the claim, and the PersistentVolumes that other claims of its name have left behind.
    async fn take_name(&self, wanted: &PersistentVolumeClaim) -> Outcome<(PersistentVolumeClaim, BTreeSet<String>)> {
        let (key, mut retained, mut refused_since) = (key_of(&wanted.metadata), BTreeSet::new(), None);
        let claims = self.object(&key)?.0;
        loop {
            let refusal = match ask(claims.create(&Default::default(), wanted)).await {
                Ok(made) => return Ok((made, retained)),
                Err(refusal) if refusal.code == 409 || is_over_quota(&refusal) => refusal,
                Err(refusal) => return Err(refusal.into()),
            };
            match self.claim(&key).await? {
                Some(it) if volume_name(&it) == volume_name(wanted) && it.metadata.deletion_timestamp.is_none() => {
                    return Ok((it, retained));
                }
                Some(other) => {
                    let left = volume_name(&other).filter(|pv| is_bound(&other) && Some(*pv) != volume_name(wanted));
                    retained.extend(left.map(String::from));
                    self.release(&other).await?;
                }
                // A quota takes a moment to notice that the old claim has gone.
                None if refused_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE => {
                    return Err(refusal.into());
                }
                None => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// Makes the pending claim, and `pv` unless it is there, and gives that its policy once the two are bound.
    /// Returns the PersistentVolumes that claims of the same name have left behind.
    pub(super) async fn bind(&self, mut pv: PersistentVolume, pending: &PendingClaim) -> Outcome<BTreeSet<String>> {
        let (name, mut retained) = (pv.name_any(), BTreeSet::new());
        let present = ask(self.volumes().get_opt(&name)).await?;
        if present.as_ref().is_some_and(|it| handle_of(it) != handle_of(&pv)) {
            return Err(format!("the PersistentVolume {name} is another volume's").into());
        }
        let spec = pv.spec.get_or_insert_default();
        spec.persistent_volume_reclaim_policy = Some("Retain".into());
        // The claim comes first. It names its volume, so nothing is provisioned for it.
        if let Some(mut claim) = pending.claim.clone() {
            claim.spec.get_or_insert_default().volume_name = Some(name.clone());
            (claim, retained) = self.take_name(&claim).await?;
            spec.claim_ref = Some(claim.object_ref(&()));
        }
        if present.is_some() {
            self.patch_volume(&name, json!({"spec": {"claimRef": spec.claim_ref}})).await?;
        } else {
            pv.annotations_mut()
                .insert(PENDING_CLAIM.into(), json!(PendingClaim { nodes: None, ..pending.clone() }).to_string());
            ask(self.volumes().create(&Default::default(), &pv)).await?;
        }
        if let Some(key) = pending.claim_key() {
            self.await_bound(&key).await?;
        }
        Ok(self.set_policy(&name, &pending.reclaim_policy).await.map(|()| retained)?)
    }

    async fn await_bound(&self, key: &str) -> Outcome {
        let ((claims, name), start) = (self.object::<PersistentVolumeClaim>(key)?, Instant::now());
        let nudge = async |value: Option<String>| {
            let patch = Patch::Merge(json!({"metadata": {"annotations": {NUDGE: value}}}));
            ask(claims.patch(name, &Default::default(), &patch)).await
        };
        let says_so =
            |claim: PersistentVolumeClaim| claim.status.is_some_and(|it| it.phase.as_deref() == Some("Bound"));
        while !says_so(nudge(Some(start.elapsed().as_millis().to_string())).await?) {
            if start.elapsed() > PATIENCE {
                return Err(
                    format!("Kubernetes does not bind the claim {key}; see its events, and run this again").into()
                );
            }
            tokio::time::sleep(POLL * 4).await;
        }
        Ok(nudge(None).await.map(drop)?)
    }
}
