//! Carries out what `step` has decided.

use std::time::{Duration, SystemTime};

use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::{
    Ownership, OwnershipError,
    observed::Observed,
    step::{Arrival, Order},
};
use crate::{
    cluster::{Replacement, VerdictKind},
    kubernetes::{ApiError, api, caches::Pv},
    volume::{Location, Map, Owner, VolumeId},
};

const ARRIVAL_MEMORY: Duration = Duration::from_secs(600);
const PROGRESS_PAUSE: Duration = Duration::from_secs(30);

impl Ownership {
    pub(super) async fn perform(
        &self,
        id: VolumeId,
        seen: &Observed,
        orders: Vec<Order>,
    ) -> Result<(), OwnershipError> {
        let link = |node: &Location| self.cluster.directory().link(node);
        for order in orders {
            match order {
                Order::Record(owner) => self.owners.record(&seen.pv, &owner).await?,
                Order::Copy { from, to } => self.copy(id, seen, &from, &to).await?,
                Order::Seal { node, version, to } => match link(&node)?.seal(id, version, &to).await {
                    Err(error) if error.is(VerdictKind::WrongState) => return Err(OwnershipError::Contended),
                    other => other?,
                },
                Order::Retire { node, owner } => self.owners.retire(id, &node, &owner, false).await,
                Order::Announce { owner, arrival } => self.announce(id, &seen.pv, &owner, arrival).await,
                Order::Confirm(owner) => link(&owner.node)?.confirm(id, &owner).await?,
                Order::Replace(next) => link(&next.node)?.replace(self.replacement(id, seen, &next).await?).await?,
                Order::Promote(next) => link(&next.node)?.promote(id, next.generation, seen.pv.size).await?,
                Order::Refuse(node) => return Err(OwnershipError::Draining(node)),
            }
        }
        Ok(())
    }

    async fn copy(&self, id: VolumeId, seen: &Observed, from: &Owner, to: &Location) -> Result<(), OwnershipError> {
        let (source, target) = {
            let directory = self.cluster.directory();
            seen.copy_on(&from.node).map_or(Ok(()), |copy| directory.expect_fit(to, &copy.pool, copy.needs))?;
            (directory.link(&from.node)?, directory.link(to)?)
        };
        let handover = source.release(id, from, &target).await?;
        if self.events.is_news(format!("moving {id} {}", from.generation), PROGRESS_PAUSE) {
            let there = seen.copy_on(to).filter(|there| there.generation > from.generation);
            let there = there.or(seen.reports.standbys.iter().find(|standby| standby.holder == *to));
            let progress = there.and_then(|there| there.progress()).unwrap_or_default();
            let percent = progress.done.0.saturating_mul(100) / progress.total.0.max(1);
            let message = format!("Moving the volume {} from {} to {to}: {percent}% done", seen.pv.name, from.node);
            self.events.note(seen.pv.claim.as_ref(), "VolumeMoving", message).await;
        }
        Ok(target.adopt(handover).await?)
    }

    async fn announce(&self, id: VolumeId, pv: &Pv, owner: &Owner, arrival: Arrival) {
        // Several callers can settle one arrival at once.
        if !self.events.is_news(format!("arrived {id} {}", owner.generation), ARRIVAL_MEMORY) {
            return;
        }
        let (claim, message) =
            (pv.claim.as_ref(), |what: &str| format!("The volume {} {what} on the node {}", pv.name, owner.node));
        let count = |outcome| self.arrivals.get_or_create(&[("outcome", outcome)]).inc();
        match arrival {
            Arrival::Moved => {
                count("moved");
                self.events.note(claim, "VolumeMoved", message("has arrived with all its data")).await;
            }
            Arrival::Promoted(unix_nanos) => {
                count("promoted");
                let time = humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_nanos(unix_nanos));
                let what = format!("has lost its node and what was written after {time}, and is now its standby");
                self.events.warn(claim, "StandbyPromoted", message(&what)).await;
            }
            Arrival::Replaced => {
                count("replaced");
                self.events
                    .warn(claim, "VolumeReplaced", message("has lost its node, and is now a new, empty volume"))
                    .await;
            }
        }
    }

    async fn replacement(&self, id: VolumeId, seen: &Observed, next: &Owner) -> Result<Replacement, OwnershipError> {
        let lacking =
            || OwnershipError::Unreplaceable("its PersistentVolume lacks the volumeAttributes that Berth gave it");
        let (pv, mut context) = (&seen.pv, seen.context().clone());
        let kind = context.remove("kind").and_then(|kind| kind.parse().ok()).ok_or_else(lacking)?;
        let name = context.remove("name").ok_or_else(lacking)?;
        let lost = pv.owner.as_ref().map(|owner| owner.node.clone());
        let origin = pv.context.get("origin").map(|origin| Location::of(origin)).or(lost).ok_or_else(lacking)?;
        // The provisioner adds a key of its own.
        context.retain(|key, _| key != "origin" && !key.contains('/'));
        let (parameters, mutable_parameters) = match seen.last_report() {
            Some(report) => (Map::clone(&report.parameters), Map::new()),
            None => (context, self.attributes_of(pv).await?),
        };
        let claim = pv.claim.clone().and_then(|claim| claim.namespace.zip(claim.name));
        let (generation, size, cluster) = (next.generation, pv.size, self.identity.get().cloned());
        Ok(Replacement { id, generation, origin, name, kind, size, parameters, mutable_parameters, cluster, claim })
    }

    /// The parameters of the volume's VolumeAttributesClass.
    async fn attributes_of(&self, pv: &Pv) -> Result<Map, ApiError> {
        let Some(name) = &pv.attributes_class else { return Ok(Map::new()) };
        for version in ["v1", "v1beta1"] {
            let kind =
                ApiResource::from_gvk(&GroupVersionKind::gvk("storage.k8s.io", version, "VolumeAttributesClass"));
            match api::ask(Api::<DynamicObject>::all_with(self.owners.client.clone(), &kind).get(name)).await {
                Err(error) if error.has_code(404) => {}
                other => return Ok(serde_json::from_value(other?.data["parameters"].take()).unwrap_or_default()),
            }
        }
        Ok(Map::new())
    }
}
