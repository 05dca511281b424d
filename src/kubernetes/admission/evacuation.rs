//! Plans where all that a node holds is to go. The client carries it out, with its caller's rights.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{Placer, fit::Fitting, room::Load};
use crate::{
    cluster::{RouteError, VolumeReport},
    kubernetes::{
        ApiError, OwnershipError,
        caches::{Claim, Host, Pv, Workload},
    },
    volume::{IdType, Location, Quoted, VolumeId},
};

const EPHEMERAL: &str = "it is ephemeral, and is deleted with its pod";

pub enum EvacuationAction {
    Copy(Location),
    /// It goes by itself once its pods have stopped, and likely to that node.
    Wait(Option<Location>, &'static str),
    /// Nothing is lost with it.
    Leave(&'static str),
    Blocked(String),
}

/// What goes to one node together.
pub struct EvacuationStep {
    pub action: EvacuationAction,
    pub copies: Vec<VolumeReport>,
    pub pods: Vec<String>,
}

struct Planner<'a> {
    placer: &'a Placer,
    home: Arc<Host>,
    candidates: Vec<Arc<Host>>,
    fitting: Fitting<'a>,
    planned: HashMap<Location, Vec<Load>>,
    /// Where each volume is going, so that its snapshots can follow.
    destinations: HashMap<VolumeId, Location>,
}

impl Placer {
    fn host_called(&self, name: &str) -> Result<Arc<Host>, RouteError> {
        let found = self.caches.hosts.get("", name).or_else(|| self.caches.host_at(&Location::of(name)));
        found.ok_or_else(|| RouteError::CannotEvacuate(format!("Kubernetes has no node {}", Quoted(name))))
    }

    pub async fn plan_evacuation(
        &self,
        node: &str,
        to: Option<&str>,
    ) -> Result<(Arc<Host>, Vec<EvacuationStep>), OwnershipError> {
        let caches = &self.caches;
        if !(caches.volumes.is_filled()
            && caches.claims.is_filled()
            && caches.hosts.is_filled()
            && caches.pods.is_filled())
        {
            return Err(ApiError::Failed("not all objects have been listed yet".into()).into());
        }
        let (home, only) = (self.host_called(node)?, to.map(|to| self.host_called(to)).transpose()?);
        let held = {
            let directory = self.cluster.directory();
            directory.link(&home.location)?;
            if !directory.makes_rounds(&home.location) {
                return Err(RouteError::CannotEvacuate("its agent is too old for that; upgrade it".into()).into());
            }
            let mut pools = directory.node(&home.location).into_iter().flat_map(|state| state.pool_reports());
            if let Some((pool, problem)) = pools.find_map(|pool| Some((pool.name, pool.problem?))) {
                let why = format!(
                    "what the pool \"{pool}\" holds is unknown: {problem}; mend it, or run `berth pool forget`"
                );
                return Err(RouteError::CannotEvacuate(why).into());
            }
            directory.held_by(&home.location)
        };
        let is_candidate = |host: &Host| {
            let is_allowed = only.as_ref().is_none_or(|only| only.name == host.name);
            let is_current = self.cluster.directory().makes_rounds(&host.location);
            is_allowed && is_current && host.name != home.name && !host.is_draining()
        };
        let (candidates, fitting) = (caches.hosts.filter(is_candidate), Fitting::new(self));
        let (planned, destinations) = Default::default();
        let mut planner = Planner { placer: self, home: home.clone(), candidates, fitting, planned, destinations };
        Ok((home, planner.plan(held).await?))
    }
}

impl Planner<'_> {
    fn pv_of(&self, copy: &VolumeReport) -> Option<Arc<Pv>> {
        self.placer.caches.pv_of(copy.id)
    }

    /// Its claim, if that goes with a pod.
    fn claim_of_a_pod(&self, copy: &VolumeReport) -> Option<Arc<Claim>> {
        let (pv, claims) = (self.pv_of(copy)?, &self.placer.caches.claims);
        let claim = pv.claim.as_ref().and_then(|it| claims.get(it.namespace.as_ref()?, it.name.as_ref()?))?;
        (claim.is_a_pods && claim.volume.as_ref() == Some(&pv.name)).then_some(claim)
    }

    fn users_of(&self, copy: &VolumeReport) -> Vec<Arc<Workload>> {
        self.pv_of(copy).map(|pv| self.placer.caches.users_of(&pv)).unwrap_or_default()
    }

    fn step(&self, action: EvacuationAction, copies: Vec<VolumeReport>, pods: &[Arc<Workload>]) -> EvacuationStep {
        let here = pods.iter().filter(|pod| pod.node.as_ref() == Some(&self.home.name));
        EvacuationStep { action, copies, pods: here.map(|pod| pod.key()).collect() }
    }

    /// `None` for what needs a node.
    fn without_a_node(&self, copy: &VolumeReport) -> Option<EvacuationAction> {
        use EvacuationAction::{Blocked, Leave, Wait};
        let directory = self.placer.cluster.directory();
        let is_elsewhere =
            |id| directory.volume(id).is_some_and(|it| it.holder != copy.holder && directory.is_sound(it));
        let is_being_sent = copy.backups.as_ref().is_some_and(|it| it.serves.is_some() && !it.is_sent);
        let pv = self.pv_of(copy);
        Some(match copy.id.id_type() {
            _ if copy.name.is_none() => Blocked(copy.problems.message.clone()),
            IdType::Trash if copy.deleted.as_ref().is_some_and(|it| it.is_old_copy) => Leave("it is an old copy"),
            IdType::Trash => Blocked("it is in the trash; undelete it, or purge it".into()),
            IdType::Standby if is_elsewhere(copy.id.as_type(IdType::Volume)) => Leave("it is a standby"),
            IdType::Standby => {
                Blocked("it is the standby of a volume that is out of reach; promote it, or purge it".into())
            }
            _ if copy.has_failed() => Blocked("it has failed; delete it".into()),
            _ if directory.awaits_its_turn(copy) => Leave("it is the copy of an evacuation that was not finished"),
            // A pod is the controller of its ephemeral claims.
            _ if self.claim_of_a_pod(copy).is_some_and(|claim| claim.owner.is_none()) => {
                Blocked("a pod owns its claim, and would take it along; remove that ownerReference".into())
            }
            _ if is_being_sent => Wait(None, "its backup is being sent"),
            _ if copy.is_temporary => Leave("it only serves a backup or a copy"),
            _ if copy.is_condemned || pv.as_ref().is_some_and(|pv| pv.is_released && !pv.is_retained) => {
                Wait(None, "it is being deleted")
            }
            _ if !copy.is_claimed() || copy.is_only_copying => Wait(None, "it is being copied"),
            _ if copy.problems.endanger_data() => Blocked(copy.problems.message.clone()),
            IdType::Volume if !copy.is_pinned() && pv.is_none() => {
                Blocked("it is not pinned, and has no PersistentVolume; make one, or delete it".into())
            }
            _ => return None,
        })
    }

    async fn plan(&mut self, held: Vec<VolumeReport>) -> Result<Vec<EvacuationStep>, ApiError> {
        let (mut steps, mut others, mut snapshots) = (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let mut batches: Vec<(Vec<VolumeReport>, Vec<Arc<Workload>>)> = Vec::new();
        for copy in held {
            if let Some(action) = self.without_a_node(&copy) {
                others.push(self.step(action, vec![copy], &[]));
            } else if copy.id.id_type() == IdType::Snapshot {
                snapshots.entry(copy.group.as_ref().map_or(copy.id, |group| group.id)).or_default().push(copy);
            } else {
                let (mut pods, mut copies) = (self.users_of(&copy), vec![copy]);
                let keys: Vec<_> = pods.iter().map(|pod| pod.key()).collect();
                for (more, theirs) in
                    batches.extract_if(.., |(_, theirs)| theirs.iter().any(|it| keys.contains(&it.key())))
                {
                    copies.extend(more);
                    pods.extend(theirs.into_iter().filter(|pod| !keys.contains(&pod.key())));
                }
                batches.push((copies, pods));
            }
        }
        // The largest have the fewest nodes to choose from.
        batches.sort_by_key(|(copies, _)| Reverse(copies.iter().map(|copy| copy.size.0).sum::<u64>()));
        for (copies, pods) in batches.into_iter().chain(snapshots.into_values().map(|members| (members, Vec::new()))) {
            let (ephemeral, lasting): (Vec<_>, Vec<_>) =
                copies.into_iter().partition(|it| self.claim_of_a_pod(it).is_some());
            let action = match pods.iter().find_map(|pod| self.objection(pod)) {
                Some(objection) => EvacuationAction::Blocked(objection),
                None if lasting.is_empty() => EvacuationAction::Wait(None, EPHEMERAL),
                None => self.choose(&lasting, &pods).await?,
            };
            let of_ephemeral = match &action {
                EvacuationAction::Blocked(why) => EvacuationAction::Blocked(why.clone()),
                _ => EvacuationAction::Wait(None, EPHEMERAL),
            };
            let both = [self.step(action, lasting, &pods), self.step(of_ephemeral, ephemeral, &pods)];
            steps.extend(both.into_iter().filter(|step| !step.copies.is_empty()));
        }
        Ok(steps.into_iter().chain(others).collect())
    }

    fn objection(&self, pod: &Workload) -> Option<String> {
        let why = match &pod.node {
            _ if pod.is_daemon => "belongs to a DaemonSet; take that off the node",
            Some(_) if !pod.is_controlled => "would not be made again on another node; delete it yourself",
            _ => return None,
        };
        Some(format!("the pod {} {why}", pod.key()))
    }

    async fn choose(&mut self, copies: &[VolumeReport], pods: &[Arc<Workload>]) -> Result<EvacuationAction, ApiError> {
        let (placer, home) = (self.placer, &self.home.location);
        let (mut loads, mut begun) = (Vec::new(), Vec::new());
        for copy in copies {
            let earlier = placer.cluster.directory().replacements(copy.id, home);
            let unpinned = self.pv_of(copy).filter(|_| !copy.is_pinned());
            loads.push(unpinned.map_or_else(|| Load::of_copy(copy, &earlier), |pv| placer.load_of(&pv)));
            begun.extend(earlier.into_iter().map(|it| it.holder));
        }
        // A group's members must end on one node, also those that an earlier run has finished.
        begun.extend(copies.first().and_then(|it| placer.cluster.directory().group_elsewhere(it)));
        let source = copies.first().and_then(|it| it.source).filter(|_| copies[0].id.id_type() == IdType::Snapshot);
        let beside = source.and_then(|id| self.destinations.get(&id).cloned());
        let is_bound_to = |host: &Host| source.is_none() || begun.is_empty() || begun.contains(&host.location);

        let (mut roomy, mut lacks) = (Vec::new(), Vec::new());
        for (host, node) in self.candidates.iter().filter(|host| is_bound_to(host)).map(|host| (host, &host.location)) {
            let all = [self.planned.get(node).map_or(&[][..], Vec::as_slice), &loads].concat();
            let has_part = begun.contains(node) || loads.iter().any(|load| load.booked_on(node).is_some());
            match placer.room_after(node, &all) {
                Ok(room) => roomy.push((Reverse((has_part, beside.as_ref() == Some(node), room)), host.clone())),
                Err(lack) => lacks.push((lack, node)),
            }
        }
        roomy.sort_by(|(a, one), (b, other)| (a, &one.name).cmp(&(b, &other.name)));
        let roomy: Vec<_> = roomy.into_iter().map(|(_, host)| host).collect();
        let chosen = match pods.first() {
            _ if roomy.is_empty() => Err(match lacks.into_iter().min() {
                Some((lack, node)) => format!("no other node has room: {}", placer.explain(node, lack)),
                None => "no other node can take it; uncordon one, or upgrade its agent".into(),
            }),
            Some(pod) => {
                let mut staying = placer.caches.volumes_of(pod);
                staying.retain(|pv| copies.iter().all(|copy| Some(copy.id) != pv.id));
                self.fitting.first_for(pod, &staying, &roomy).await?
            }
            None => {
                let like_home = self.home.wishes_of_its_pods();
                let found = roomy.into_iter().find(|host| source.is_some() || like_home.allow(host, None));
                found.ok_or_else(|| "the nodes with room have taints that this one lacks".into())
            }
        };
        let node = match chosen {
            Ok(host) => host.location.clone(),
            Err(why) => return Ok(EvacuationAction::Blocked(why)),
        };
        loads.iter().for_each(|load| load.add_to(&node, self.planned.entry(node.clone()).or_default()));
        self.destinations.extend(copies.iter().map(|copy| (copy.id, node.clone())));
        Ok(match copies.iter().any(VolumeReport::is_pinned) {
            true => EvacuationAction::Copy(node),
            false => EvacuationAction::Wait(Some(node), "it is not pinned, and moves as in a drain"),
        })
    }
}
