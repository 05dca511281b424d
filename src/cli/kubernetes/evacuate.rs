//! `berth evacuate`. The controller plans and copies, and this stops the pods and makes the objects again.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use kube::{Api, ResourceExt, api::Patch};
use serde_json::json;
use tonic::Code;

use super::{Kubernetes, ask, handle_of, pods, unless, volume_name};
use crate::{
    cli::{
        Outcome,
        client::{Client, Refused, answer},
        output::{Report, label},
        tell, warn,
    },
    objects::{PendingClaim, Route, claim_for, key_of, pinned_to, unbound_claim, unbound_volume},
    proto::berth::{
        self, EvacuationPlan,
        evacuation_plan::{Action, Step},
    },
    volume::{IdType, Location, VolumeId},
};

const PAUSE: Duration = Duration::from_millis(500);
/// For kubelet to unstage a volume, and for a server to restart.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Args)]
pub struct EvacuateArgs {
    node: String,
    /// Only show what would go where, and which pods would stop
    #[arg(long)]
    dry_run: bool,
    /// Put pinned volumes and snapshots on this node [default: for each, the one with the most room that suits its pod]
    #[arg(long, value_name = "NODE")]
    to: Option<String>,
}

struct Evacuation<'a> {
    client: &'a Client,
    kubernetes: &'a Kubernetes,
    request: berth::EvacuationRequest,
}

pub async fn evacuate(client: &Client, EvacuateArgs { node, dry_run, to }: EvacuateArgs) -> Outcome<Report> {
    let request = berth::EvacuationRequest { node: node.trim().into(), to: to.unwrap_or_default().trim().into() };
    let evacuation = Evacuation { client, kubernetes: client.kubernetes()?, request };
    // What was cut off can be finished with no plan, as when the node has died since.
    let plan = evacuation.plan().await;
    let from = plan.as_ref().map_or_else(|_| Location::of(node.trim()).to_string(), |plan| plan.from.clone());
    let is_from_here = |pending: &PendingClaim| pending.nodes.as_ref().is_some_and(|route| route.from == from);
    let pvs = evacuation.kubernetes.all_volumes().await?.into_iter();
    let cut_off: Vec<_> = pvs.filter_map(|pv| Some((PendingClaim::on(&pv).filter(is_from_here)?, pv))).collect();
    if dry_run {
        let mut plan = plan?;
        plan.steps.extend(cut_off.iter().map(|(pending, pv)| step_to_finish(pv, pending)));
        return Ok(Report::evacuation(&plan, false));
    }
    if let Ok(plan) = &plan {
        let cordon = Patch::Merge(json!({"spec": {"unschedulable": true}}));
        ask(Api::<Node>::all(evacuation.kubernetes.api.clone()).patch(&plan.node, &Default::default(), &cordon))
            .await?;
    }
    for (pending, pv) in &cut_off {
        evacuation.replace_or_restore(pv, pending).await?.unwrap_or_else(warn);
    }
    plan?;
    Ok(Report::evacuation(&evacuation.carry_out().await?, true))
}

fn step_to_finish(pv: &PersistentVolume, pending: &PendingClaim) -> Step {
    let (id, claim) = (handle_of(pv).unwrap_or_default().into(), pending.claim_key().unwrap_or_default());
    Step {
        action: Action::Wait.into(),
        volumes: vec![berth::Volume { id, claim, name: pv.name_any(), ..Default::default() }],
        reason: "an earlier run was cut off, and the next one finishes it".into(),
        ..Default::default()
    }
}

impl Evacuation<'_> {
    async fn plan(&self) -> Outcome<EvacuationPlan> {
        Ok(answer(self.client.admin().plan_evacuation(self.request.clone()).await)?)
    }

    /// Returns what is left.
    async fn carry_out(&self) -> Outcome<EvacuationPlan> {
        let (mut failures, mut told) = (HashMap::new(), HashSet::new());
        loop {
            let (mut plan, mut is_busy) = (self.plan().await?, false);
            for step in &mut plan.steps {
                let first = step.volumes.first().cloned().unwrap_or_default();
                if let Some(why) = failures.get(&first.id) {
                    (step.action, step.reason) = (Action::Blocked.into(), String::clone(why));
                }
                if matches!(step.action(), Action::Copy | Action::Wait) {
                    if step.action() == Action::Wait && told.insert((first.id.clone(), step.reason.clone())) {
                        tell(format!("waiting for the {}: {}", label(&first), step.reason));
                    }
                    if let Err(why) = self.take(step, &plan.node, &plan.from).await? {
                        warn(format!("the {} stays: {why}", label(&first)));
                        failures.extend(step.volumes.iter().map(|copy| (copy.id.clone(), why.clone())));
                    }
                    is_busy = true;
                }
            }
            if !is_busy {
                return Ok(plan);
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// The inner error is about this step alone, and has left its claims as they were.
    async fn take(&self, step: &Step, node: &str, from: &str) -> Outcome<Result<(), String>> {
        let (kubernetes, route) = (self.kubernetes, Route { from: from.into(), to: step.to.clone() });
        let pinned = step.volumes.iter().filter(|copy| step.action() == Action::Copy && copy.custody.is_none());
        let movers: Vec<_> = pinned.collect();
        for copy in &movers {
            let Some((_, Some(claim))) = self.objects_of(copy).await? else { continue };
            if claim.owner_references().iter().any(|owner| owner.kind == "Pod") {
                return Ok(Err("a pod owns its claim, and would take it along".into()));
            }
            kubernetes.expect_allowed(&unbound_claim(&claim)).await?;
        }
        for key in &step.pods {
            if let Some(pod) = kubernetes.pod(key).await?.filter(|pod| pods::node_of(pod) == Some(node)) {
                kubernetes.evict(&pod).await?;
            }
        }
        // All are copied before any is retired, so that a lack of room parts no pod's claims and no group.
        let mut successors = Vec::new();
        for copy in &movers {
            tell(format!("copying the {} to {}", label(copy), step.to));
            match self.copy(&copy.id, &route, false).await {
                Ok(successor) => successors.push(successor.id),
                Err(refusal) => return Ok(Err(refusal.to_string())),
            }
        }
        for (copy, successor) in movers.into_iter().zip(successors) {
            if let Err(why) = self.finish(copy, &route, successor).await? {
                return Ok(Err(why));
            }
        }
        Ok(Ok(()))
    }

    /// Read afresh, since a volume that is retired under its PersistentVolume would be lost to its pod.
    async fn objects_of(
        &self,
        copy: &berth::Volume,
    ) -> Outcome<Option<(PersistentVolume, Option<PersistentVolumeClaim>)>> {
        if VolumeId::parse_as(IdType::Volume, &copy.id).is_none() {
            return Ok(None);
        }
        let mut pvs = self.kubernetes.all_volumes().await?;
        pvs.retain(|pv| handle_of(pv) == Some(&copy.id));
        let Some(pv) = pvs.pop() else { return Ok(None) };
        if let Some(other) = pvs.first() {
            return Err(format!(
                "both {} and {} name the {}; delete one",
                pv.name_any(),
                other.name_any(),
                label(copy)
            )
            .into());
        }
        let claim = match claim_for(&pv) {
            Some(named) => self.kubernetes.claim(&key_of(&named.metadata)).await?,
            None => None,
        };
        let claim = claim.filter(|claim| volume_name(claim) == pv.metadata.name.as_deref());
        Ok(Some((pv, claim)))
    }

    async fn finish(&self, copy: &berth::Volume, route: &Route, successor: String) -> Outcome<Result<(), String>> {
        let Some((pv, claim)) = self.objects_of(copy).await? else {
            let may_get_one = !copy.cluster.is_empty() && VolumeId::parse_as(IdType::Volume, &copy.id).is_some();
            let claim =
                if may_get_one && !copy.claim.is_empty() { self.kubernetes.claim(&copy.claim).await? } else { None };
            if claim.is_some_and(|claim| claim.uid().is_some_and(|uid| copy.name.ends_with(&uid))) {
                return Ok(Err("its PersistentVolume is yet to be made; run this again".into()));
            }
            return Ok(self.copy(&copy.id, route, true).await.map(drop).map_err(|refusal| refusal.to_string()));
        };
        if claim.as_ref().is_some_and(|claim| claim.metadata.deletion_timestamp.is_some())
            || pv.metadata.deletion_timestamp.is_some()
        {
            return Ok(Err("it is being deleted".into()));
        } else if PendingClaim::on(&pv).is_some() {
            return Ok(Err("its import or undelete was cut off; run that again first".into()));
        }
        let pending = PendingClaim {
            nodes: Some(route.clone()),
            successor: Some(successor),
            ..PendingClaim::new(&pv, claim.as_ref().map(unbound_claim))
        };
        self.kubernetes.note_pending(&pv, &pending).await?;
        self.replace_or_restore(&pv, &pending).await
    }

    /// Once its claim has gone nothing can use the original, so that is when the copy is known to be current.
    async fn replace_or_restore(&self, old: &PersistentVolume, pending: &PendingClaim) -> Outcome<Result<(), String>> {
        let (kubernetes, name, id) = (self.kubernetes, old.name_any(), handle_of(old).unwrap_or_default());
        let route = pending.nodes.as_ref().ok_or("its note names no nodes")?;
        if let Some(key) = pending.claim_key() {
            kubernetes.release_from(&key, &name).await?;
        }
        if let Some((claim, successor)) = pending.claim.as_ref().zip(pending.successor.as_ref()) {
            kubernetes.reserve_name(claim, successor).await?;
        }
        let has_it = |plan: EvacuationPlan| plan.steps.iter().flat_map(|step| &step.volumes).any(|it| it.id == id);
        let copy = match self.copy(id, route, true).await {
            Ok(copy) => copy,
            Err(refusal) if self.plan().await.is_ok_and(has_it) => {
                return kubernetes.bind(old.clone(), pending).await.map(|_| Err(refusal.to_string()));
            }
            Err(refusal) => return Err(format!("the claim of {name} waits for its volume: {refusal}").into()),
        };
        let mut new = unbound_volume(old);
        let spec = new.spec.get_or_insert_default();
        spec.csi.get_or_insert_default().volume_handle = copy.id.clone();
        (spec.node_affinity, new.metadata.name) = (Some(pinned_to(&copy.node)), Some(copy.id.clone()));
        for other in kubernetes.bind(new, pending).await? {
            warn(format!("another claim had taken the name meanwhile; its PersistentVolume {other} is retained"));
        }
        unless(&[404], ask(kubernetes.volumes().delete(&name, &Default::default())).await)?;
        tell(format!("the {} is on {}", label(&copy), copy.node));
        Ok(Ok(()))
    }

    async fn copy(&self, id: &str, Route { from, to }: &Route, retire: bool) -> Result<berth::Volume, Refused> {
        let request = berth::EvacuateRequest { id: id.into(), from: from.clone(), to: to.clone(), retire };
        let (spinner, mut since) = (ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear), Instant::now());
        loop {
            let refusal = match answer(self.client.admin().evacuate(request.clone()).await) {
                Err(refusal) => refusal,
                copied => return copied,
            };
            let (code, message) = (refusal.0.code(), refusal.0.message().to_owned());
            // The message says how far the copy has got.
            if code == Code::Aborted && message != spinner.message() {
                since = Instant::now();
            }
            let may_pass = matches!(code, Code::Aborted | Code::FailedPrecondition) || refusal.is_unanswered();
            if !may_pass || since.elapsed() > if code == Code::Aborted { PATIENCE * 10 } else { PATIENCE } {
                return Err(refusal);
            }
            spinner.set_message(message);
            tokio::time::sleep(PAUSE).await;
        }
    }
}
