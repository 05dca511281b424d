//! On which other node a volume's copy belongs: as its standby, or ahead of a move. A pod's volumes get one node.
//!
//! It depends only on what all controllers see, and favours a node that has a copy, so they come to agree.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Placer, affinity,
    room::{Load, standing_by},
};
use crate::{
    cluster::VolumeReport,
    kubernetes::caches::{Host, Pv, Workload},
    volume::{Location, standby_every},
};

const MOST_EXPLAINED: usize = 3;
const ZONE_MEMORY: Duration = Duration::from_millis(500);

pub struct Plan {
    /// The owner's.
    pub copy: VolumeReport,
    /// Its `standbyEvery`.
    pub every: Option<Duration>,
    /// Where the volume is to go, or else why it cannot. `None` if it stays.
    pub move_to: Option<Result<Location, String>>,
    /// The same for its standby, unless that lies where the volume is going.
    pub standby_on: Option<Result<Location, String>>,
    pub is_drained: bool,
    /// A pod on the owner's node has it.
    pub is_in_use: bool,
    /// All such pods are terminating.
    pub is_stopping: bool,
    /// Those that use it or wait for it.
    pub pods: Vec<Arc<Workload>>,
}

impl Plan {
    pub fn node(&self) -> Option<&Location> {
        [&self.move_to, &self.standby_on].into_iter().flatten().flatten().next()
    }

    pub fn is_move(&self) -> bool {
        matches!(self.move_to, Some(Ok(_)))
    }
}

/// What a choice depends on.
struct Search<'a> {
    placer: &'a Placer,
    home: &'a Host,
    pod: Option<&'a Workload>,
    loads: Vec<Load>,
}

impl Placer {
    /// `None` while its owner's report or Node is unknown.
    pub fn plan(&self, pv: &Pv) -> Option<Plan> {
        let copy = self.owners.copy_at_rest(pv)?;
        self.caches.host_at(&copy.holder).map(|home| self.plan_at(pv, copy, &home))
    }

    /// `home` is the Node of the owner, which has `copy`.
    pub fn plan_at(&self, pv: &Pv, copy: VolumeReport, home: &Host) -> Plan {
        let mut pods = self.caches.users_of(pv);
        pods.sort_by_key(|pod| (pod.node.as_ref() != Some(&home.name), pod.name.clone()));
        let pod = pods.first().map(Arc::as_ref);
        let others: Vec<_> = pod.into_iter().flat_map(|pod| self.caches.volumes_of(pod)).collect();
        let all: Vec<_> = others.iter().map(Arc::as_ref).filter(|other| other.name != pv.name).chain([pv]).collect();
        let is_tied = all.iter().any(|pv| pv.affinity.is_some()) || pods.iter().any(|pod| pod.is_daemon);
        let unpinned = || all.iter().filter(|pv| self.owners.is_unpinned(pv));
        let search = |loads| Search { placer: self, home, pod, loads };

        // A pod that tolerates the drain's taint would come back.
        let is_drained = home.is_draining() && !is_tied && pod.is_none_or(|pod| !pod.may_run_on(home));
        let asked = unpinned().filter(|_| !is_tied).find_map(|pv| pv.move_to.as_ref().filter(|to| **to != copy.holder));
        let move_to = (is_drained || asked.is_some())
            .then(|| search(unpinned().map(|pv| self.load_of(pv)).collect()).for_move(asked, is_drained));
        let every = standby_every(&copy.parameters);
        let standby_on = (every.is_some() && !matches!(move_to, Some(Ok(_)))).then(|| {
            let has_standby =
                |pv: &&&Pv| self.owners.copy_at_rest(pv).is_some_and(|it| standby_every(&it.parameters).is_some());
            search(unpinned().filter(has_standby).map(|pv| self.load_of(pv)).collect()).for_standby(&copy)
        });
        let is_in_use = pod.is_some_and(|pod| pod.node.as_ref() == Some(&home.name));
        let is_stopping =
            is_in_use && pods.iter().all(|pod| pod.is_terminating || pod.node.as_ref() != Some(&home.name));
        Plan { copy, every, move_to, standby_on, is_drained, is_in_use, is_stopping, pods }
    }

    /// Remembered for a moment, since each volume asks.
    fn has_several_zones(&self) -> bool {
        let mut known = self.several_zones.lock();
        known.take_if(|(since, _)| since.elapsed() > ZONE_MEMORY);
        let count = || self.caches.hosts.filter(|_| true).iter().map(|host| host.zone()).collect::<HashSet<_>>().len();
        known.get_or_insert_with(|| (Instant::now(), count() > 1)).1
    }
}

impl Workload {
    fn may_run_on(&self, host: &Host) -> bool {
        self.wishes.allow(host, self.placement.as_deref().map(affinity::confinement).as_ref())
    }
}

impl Search<'_> {
    fn takes_the_pod(&self, host: &Host) -> bool {
        self.pod.map_or_else(|| self.home.wishes_of_its_pods().allow(host, None), |pod| pod.may_run_on(host))
    }

    fn is_in_another_zone(&self, host: &Host) -> bool {
        self.home.zone().is_none() || host.zone() != self.home.zone() || !self.placer.has_several_zones()
    }

    fn others(&self, is_wanted: impl Fn(&Host) -> bool) -> Vec<Arc<Host>> {
        self.placer.caches.hosts.filter(|host| host.location != self.home.location && is_wanted(host))
    }

    /// The one with room that ranks highest, and then has the most of the data and of room.
    fn best<R: Ord>(&self, hosts: &[Arc<Host>], rank: impl Fn(&Host) -> R) -> Result<Location, String> {
        let (mut roomy, mut lacks) = (Vec::new(), Vec::new());
        for (host, node) in hosts.iter().map(|host| (host, &host.location)) {
            let booked = || self.loads.iter().filter_map(|load| load.booked_on(node)).count();
            match self.placer.room_after(node, &self.loads) {
                Ok(room) => roomy.push((rank(host), standing_by(node, &self.loads), booked(), room, node)),
                Err(lack) => lacks.push((lack, node)),
            }
        }
        roomy.into_iter().max().map(|(.., node)| node.clone()).ok_or_else(|| {
            lacks.sort();
            let lacks = lacks.into_iter().take(MOST_EXPLAINED).map(|(lack, node)| self.placer.explain(node, lack));
            match lacks.collect::<Vec<_>>().join("; ") {
                none if none.is_empty() => "no other node would take its pod; uncordon or add one".into(),
                lacks => format!("no other node has room for it: {lacks}; free that, or add a node"),
            }
        })
    }

    fn for_move(&self, asked: Option<&Location>, is_drained: bool) -> Result<Location, String> {
        let is_asked = |host: &Host| Some(&host.location) == asked;
        let hosts =
            self.others(|host| (is_drained || is_asked(host)) && !host.is_draining() && self.takes_the_pod(host));
        self.best(&hosts, |host| {
            let is = |of: fn(&Load) -> &Option<Location>| {
                self.loads.iter().any(|it| of(it).as_ref() == Some(&host.location))
            };
            (!is(|load| &load.passed_over), is_asked(host), is(|load| &load.owner))
        })
    }

    fn for_standby(&self, owned: &VolumeReport) -> Result<Location, String> {
        let Self { placer, loads, .. } = self;
        let has_one = |host: &Host| standing_by(&host.location, loads).0.0 > 0;
        let rank = |host: &Host| {
            // Between two pods nobody knows what the next will ask for, so the standby stays.
            let suits = self.takes_the_pod(&host.when_well()) || (self.pod.is_none() && has_one(host));
            (!host.is_draining(), suits, self.is_in_another_zone(host))
        };
        let is_there = |host: &Host| !host.is_out_of_service() && !placer.owners.losses.is_long_silent(&host.location);
        let holders = loads.iter().flat_map(|load| &load.standbys).filter_map(|(node, _)| placer.caches.host_at(node));
        let holders: Vec<_> = holders.filter(|host| host.location != self.home.location && is_there(host)).collect();
        let is_full = |host: &Arc<Host>| loads.iter().any(|load| load.full.contains(&host.location));
        let is_well_placed = |host: &&Arc<Host>| rank(host) == (true, true, true) && !is_full(host);
        let well_placed: Vec<_> = holders.iter().filter(is_well_placed).cloned().collect();
        if let Ok(node) = self.best(&well_placed, |_| ()) {
            return Ok(node);
        }
        // Its agent may only be restarting.
        let is_away = |host: &&Arc<Host>| !host.is_draining() && !placer.cluster.directory().reaches(&host.location);
        if let Some(away) = holders.iter().find(is_away) {
            return Ok(away.location.clone());
        }
        let is_open = |host: &Host| self.takes_the_pod(host) || self.home.wishes_of_its_pods().allow(host, None);
        let hosts = self.others(|host| has_one(host) || (!host.is_draining() && is_open(host)));
        let can_follow = |node| {
            let directory = placer.cluster.directory();
            directory.makes_rounds(node) && !directory.has_old_copy(owned, node)
        };
        let hosts: Vec<_> = hosts.iter().filter(|host| is_there(host) && can_follow(&host.location)).cloned().collect();
        // One whose rounds do not fit leaves only for a node where any round would, or it might never come to rest.
        let with_journals = || loads.iter().map(Load::with_largest_journal).collect::<Vec<_>>();
        let is_way_out = |host: &Host| placer.room_after(&host.location, &with_journals()).is_ok();
        self.best(&hosts, |host| (rank(host), holders.iter().any(is_full) && is_way_out(host)))
    }
}
