//! Finds a node for a pod whose new claims have lost a race for room.
//!
//! The scheduler would choose the same node again, and a claim that is bound there would keep the pod there for good.

use std::{collections::HashSet, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, Preconditions},
};
use serde_json::{Value, json};

use super::{
    NewClaims,
    classes::NewClaim,
    fit::Fitting,
    room::{Lack, Load},
};
use crate::{
    cluster::VolumeReport,
    kubernetes::{
        ApiError, api,
        caches::{Host, Pv, REMADE_CLAIM, Workload},
    },
    objects::{PendingClaim, SELECTED_NODE, unbound_claim},
};

const REMINDER_PAUSE: Duration = Duration::from_secs(600);

impl NewClaims {
    /// Acts on the pods that were in `stranded` already, and leaves there those that are stranded now.
    pub async fn tend(&self, stranded: &mut HashSet<Option<String>>) {
        let (caches, earlier) = (&self.placer.caches, std::mem::take(stranded));
        for pv in caches.volumes.filter(|pv| pv.has_remade_claim && caches.is_ours(pv)) {
            let remade = self.remake_claim(&pv).await;
            remade.unwrap_or_else(|error| tracing::warn!(pv = pv.name, %error, "its claim is not made again yet"));
        }
        for pod in caches.pods.filter(|pod| pod.node.is_none() && !pod.is_terminating && !pod.is_finished) {
            let claim = |name| caches.claims.get(&pod.namespace, name);
            let is_waiting = pod.claims.iter().filter_map(|used| claim(&used.name)).any(|it| it.request.is_some());
            let is_tied = || caches.volumes_of(&pod).iter().any(|pv| caches.is_ours(pv) && pv.affinity.is_some());
            if !is_waiting || !(self.refused.lasts(&pod.key()) || is_tied()) {
                continue;
            }
            match self.rescue(&pod, earlier.contains(&pod.reference.uid)).await {
                Ok(is_stranded) => stranded.extend(is_stranded.then(|| pod.reference.uid.clone())),
                Err(error) => tracing::warn!(pod = pod.key(), %error, "no node is found for its claims yet"),
            }
        }
    }

    /// Its volume, if nothing has ever used that and no other pod wants it.
    fn unused(&self, pv: &Pv) -> Option<VolumeReport> {
        let volume = self.placer.cluster.directory().volume(pv.id?)?.clone();
        let is_in_reach = self.placer.cluster.directory().reaches(&volume.holder);
        let is_free = self.placer.caches.users_of(pv).len() <= 1 && !pv.has_pending_claim;
        // A claim that was bound by hand would get no other volume.
        let is_provisioned = pv.claim.as_ref().and_then(|it| it.uid.as_ref()).is_some_and(|uid| pv.name.ends_with(uid));
        (volume.is_untouched && volume.is_pinned() && is_in_reach && is_free && is_provisioned).then_some(volume)
    }

    /// Whether it is stranded. With `act`, it gets another node.
    async fn rescue(&self, pod: &Workload, act: bool) -> Result<bool, ApiError> {
        let (placer, claims) = (&self.placer, self.placer.claims_of(pod).await?);
        let (new, bound) = (placer.new_claims(&pod.namespace, &claims).await?, placer.volumes_of(&claims).await?);
        let (pinned, others): (Vec<_>, Vec<_>) =
            bound.into_iter().partition(|pv| placer.caches.is_ours(pv) && pv.affinity.is_some());
        let Some(unused) = pinned.iter().map(|pv| self.unused(pv)).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let names: Vec<_> = new.iter().map(|claim| &claim.name).collect();
        let mut loads: Vec<_> = new.iter().map(|claim| claim.load.clone()).collect();
        let room = |host: &Host, loads: &[Load]| {
            placer.room_after(&host.location, &[loads, &self.booked_on(&host.location, &names)].concat())
        };
        let selected = |claim: &NewClaim| placer.caches.hosts.get("", claim.selected_node.as_ref()?);
        let given = unused.first().and_then(|it| placer.caches.host_at(&it.holder)).or(new.iter().find_map(selected));
        let is_stranded = given.is_none_or(|host| matches!(room(&host, &loads), Err(Lack::Room(..))));
        if new.is_empty() || !is_stranded || pinned.iter().any(|pv| pv.has_remade_claim) {
            return Ok(false);
        } else if !act {
            return Ok(true);
        }

        loads.extend(unused.iter().map(|volume| Load::of_copy(volume, &[])));
        let mut hosts: Vec<_> = placer
            .caches
            .hosts
            .filter(|_| true)
            .into_iter()
            .filter_map(|it| Some((room(&it, &loads).ok()?, it)))
            .collect();
        hosts.sort_by_key(|(room, host)| (std::cmp::Reverse(*room), host.name.clone()));
        let hosts: Vec<_> = hosts.into_iter().map(|(_, host)| host).collect();
        let Ok(host) = Fitting::new(placer).first_for(pod, &others, &hosts).await? else {
            if self.events.is_news(format!("stranded {:?}", pod.reference.uid), REMINDER_PAUSE) {
                let message =
                    "No node that would take the pod has room for all of its new claims; free space, or add one";
                self.events.warn(Some(&pod.reference), "NoRoomForClaims", message.into()).await;
            }
            return Ok(true);
        };
        self.send_to(&host, pod, &new, &pinned).await.map(|()| false)
    }

    async fn send_to(&self, host: &Host, pod: &Workload, new: &[NewClaim], pinned: &[Arc<Pv>]) -> Result<(), ApiError> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.placer.client.clone(), &pod.namespace);
        for (_, name) in new.iter().filter_map(|claim| claim.key.split_once('/')) {
            let patch = Patch::Merge(json!({"metadata": {"annotations": {SELECTED_NODE: host.name}}}));
            api::ask(claims.patch(name, &Default::default(), &patch)).await?;
        }
        for (pv, name) in pinned.iter().filter_map(|pv| Some((pv, pv.claim.as_ref()?.name.as_ref()?))) {
            let mut claim = unbound_claim(&api::ask(claims.get(name)).await?);
            claim.annotations_mut().insert(SELECTED_NODE.into(), host.name.clone());
            // Retained, so that this note outlasts the claim.
            let reclaim_policy = if pv.is_retained { "Retain" } else { "Delete" }.into();
            let note = PendingClaim { claim: Some(claim), reclaim_policy, ..Default::default() };
            self.note_on(pv, json!(note).to_string().into(), "Retain").await?;
        }
        let message = format!("Its new claims did not all fit on one node, so they are made on {}", host.name);
        self.events.note(Some(&pod.reference), "ClaimsPlaced", message).await;
        Ok(())
    }

    async fn note_on(&self, pv: &Pv, claim: Value, policy: &str) -> Result<(), ApiError> {
        let patch = json!({
            "metadata": {"resourceVersion": pv.version, "annotations": {REMADE_CLAIM: claim}},
            "spec": {"persistentVolumeReclaimPolicy": policy},
        });
        let all = Api::<PersistentVolume>::all(self.placer.client.clone());
        api::ask(all.patch(&pv.name, &Default::default(), &Patch::Merge(patch))).await.map(drop)
    }

    /// One step: the old claim goes, the new one is made, and then the empty volume gets its policy back.
    async fn remake_claim(&self, cached: &Pv) -> Result<(), ApiError> {
        let pv = api::ask(Api::<PersistentVolume>::all(self.placer.client.clone()).get(&cached.name)).await?;
        let noted = pv.annotations().get(REMADE_CLAIM).and_then(|json| serde_json::from_str(json).ok());
        let Some(PendingClaim { claim: Some(claim), reclaim_policy, .. }) = noted else { return Ok(()) };
        let claims = Api::<PersistentVolumeClaim>::namespaced(
            self.placer.client.clone(),
            &claim.namespace().unwrap_or_default(),
        );
        let is_old =
            |it: &PersistentVolumeClaim| it.spec.as_ref().and_then(|it| it.volume_name.as_ref()) == Some(&cached.name);
        let is_empty = self.unused(cached).is_some();
        let present = api::ask(claims.get_opt(&claim.name_any())).await?;
        let has_its_claim = present.as_ref().is_some_and(is_old);
        match present {
            Some(old) if is_old(&old) && old.metadata.deletion_timestamp.is_some() => return Ok(()),
            Some(old) if is_old(&old) && is_empty => {
                let same =
                    DeleteParams::default().preconditions(Preconditions { uid: old.uid(), resource_version: None });
                return api::ask(claims.delete(&old.name_any(), &same)).await.map(drop);
            }
            Some(_) => {}
            // Its StatefulSet may be quicker, and its namespace may have gone.
            None => match api::ask(claims.create(&Default::default(), &claim)).await {
                Err(error) if !error.has_code(409) && !error.has_code(404) => return Err(error),
                _ => {}
            },
        }
        let directory = || self.placer.cluster.directory();
        let holder = cached.id.and_then(|id| Some(directory().volume(id)?.holder.clone()));
        if holder.is_none_or(|holder| !directory().reaches(&holder)) {
            return Ok(());
        }
        self.note_on(cached, Value::Null, if is_empty || has_its_claim { &reclaim_policy } else { "Retain" }).await
    }
}
