//! The controller's picture of the cluster: what each node last reported.

mod backups;
mod conflicts;
mod evacuation;
mod standbys;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    ops::RangeInclusive,
    sync::Arc,
    time::Instant,
};

pub use conflicts::Conflict;

use super::{Address, Link, PoolReport, RouteError, VolumeReport, reports::Update};
use crate::volume::{
    Bytes, Digest, IdType, Location, Map, Needs, PoolName, Problem, Provisioning, Reason, Selection, StoreName,
    VolumeId, VolumeName,
};

const DOWN: &str = "its agent is not connected";

#[derive(Default)]
pub struct Directory {
    nodes: BTreeMap<Location, NodeState>,
    /// Each volume's copies, the one that counts first.
    volumes: BTreeMap<VolumeId, Vec<VolumeReport>>,
    /// Shared, because most volumes have the same.
    parameters: HashSet<Arc<Map>>,
    /// Of volumes with several copies: whom the PersistentVolume was last found to name.
    owners: HashMap<VolumeId, Location>,
    by_digest: HashMap<Digest, Location>,
    /// Who has a pool that was once served under another node's name.
    former_names: HashMap<Digest, Location>,
    /// For each volume that asks for a standby, what is wrong with that.
    pub(super) standby_troubles: BTreeMap<VolumeId, Option<String>>,
}

#[derive(Default)]
pub struct NodeState {
    /// `None` while the node is down.
    pub link: Option<Link>,
    pub down_since: Option<Instant>,
    /// Where it last answered, for as long as that is among the peers.
    address: Option<Address>,
    pools: Vec<PoolReport>,
    pub stores: Vec<StoreName>,
    makes_rounds: bool,
    reported: HashSet<VolumeId>,
    /// No longer reported, but not known to be deleted: their pool is unavailable.
    unconfirmed: HashSet<VolumeId>,
}

impl NodeState {
    fn pool(&self, name: &PoolName) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| pool.name == *name)
    }

    /// Trash does not count: it is all that an evacuation leaves.
    pub fn has_volumes(&self) -> bool {
        self.reported.iter().chain(&self.unconfirmed).any(|id| id.id_type() != IdType::Trash)
    }

    /// It has left the cluster and took nothing with it, as when an autoscaler removes it.
    pub fn has_left(&self) -> bool {
        self.link.is_none() && self.address.is_none() && !self.has_volumes()
    }

    pub fn has_pool(&self, name: &PoolName) -> bool {
        self.pool(name).is_some()
    }

    /// A node that is down has no room, which keeps the scheduler away from it.
    pub fn available(&self, pool: &PoolName, provisioning: Provisioning) -> Bytes {
        self.link.as_ref().and(self.pool(pool)).map_or(Bytes(0), |pool| match provisioning {
            Provisioning::Thick => pool.available_thick,
            Provisioning::Thin => pool.available_thin,
        })
    }

    pub fn pool_reports(&self) -> impl Iterator<Item = PoolReport> {
        self.pools.iter().cloned().map(|pool| match self.link {
            Some(_) => pool,
            None => {
                PoolReport { problem: Some(DOWN.into()), available_thick: Bytes(0), available_thin: Bytes(0), ..pool }
            }
        })
    }
}

impl Directory {
    /// False if the node is connected already, through another address.
    pub(super) fn connect(&mut self, link: Link, inventory: Update) -> bool {
        let node = link.node.clone();
        let state = self.nodes.entry(node.clone()).or_default();
        if state.link.is_some() {
            return false;
        }
        (state.address, state.link) = (Some(link.address.clone()), Some(link));
        state.unconfirmed.extend(state.reported.drain());
        self.by_digest.insert(node.digest(), node.clone());
        self.apply(&node, inventory);
        true
    }

    pub(super) fn keep_addresses(&mut self, peers: &BTreeSet<Address>) {
        for state in self.nodes.values_mut() {
            state.address.take_if(|address| !peers.contains(address));
        }
    }

    pub(super) fn disconnect(&mut self, node: &Location) {
        if let Some(state) = self.nodes.get_mut(node) {
            (state.link, state.down_since) = (None, Some(Instant::now()));
        }
    }

    pub(super) fn apply(&mut self, node: &Location, update: Update) {
        self.former_names.extend(update.homes.iter().map(|home| (home.digest(), node.clone())));
        let Some(state) = self.nodes.get_mut(node) else { return };
        (state.pools, state.stores, state.makes_rounds) = (update.pools, update.stores, update.makes_rounds);
        let mut arrivals = Vec::new();
        for volume in update.changed {
            arrivals.extend(self.copies(volume.id).is_empty().then_some(volume.id));
            self.enter(volume);
        }
        let Some(state) = self.nodes.get_mut(node) else { return };
        for id in update.removed {
            state.reported.remove(&id);
            state.unconfirmed.insert(id);
        }
        let was_read =
            |id: &VolumeId| state.pools.iter().any(|pool| pool.problem.is_none() && id.is_in(pool.name.as_str()));
        let deleted: Vec<_> = state.unconfirmed.extract_if(was_read).collect();
        deleted.into_iter().for_each(|id| self.drop_copy(id, node));
        for (id, clash) in arrivals.into_iter().filter_map(|id| Some((id, self.clash(id)?))) {
            tracing::error!(volume = %id, %node, "{clash}");
        }
    }

    fn share(&mut self, parameters: Arc<Map>) -> Arc<Map> {
        if let Some(shared) = self.parameters.get(&parameters) {
            return shared.clone();
        } else if self.parameters.len() == self.parameters.capacity() {
            self.parameters.retain(|shared| Arc::strong_count(shared) > 1);
            self.parameters.reserve(self.parameters.len());
        }
        self.parameters.insert(parameters.clone());
        parameters
    }

    fn enter(&mut self, mut volume: VolumeReport) {
        let id = volume.id;
        let is_news = self.copies(id).iter().all(|copy| copy.holder != volume.holder);
        if is_news {
            self.drop_copies_of_moved_disks(id);
        }
        if let Some(state) = self.nodes.get_mut(&volume.holder) {
            state.unconfirmed.remove(&id);
            state.reported.insert(id);
        }
        volume.parameters = self.share(volume.parameters);
        let copies = self.volumes.entry(id).or_insert_with(|| Vec::with_capacity(1));
        copies.retain(|copy| copy.holder != volume.holder);
        copies.insert(0, volume);
        self.rank_copies(id);
        if let Some(conflict) = self.conflict(id).filter(|_| is_news) {
            tracing::error!(volume = %id, "{conflict}");
        }
    }

    pub(super) fn drop_copy(&mut self, id: VolumeId, node: &Location) {
        if let Some(state) = self.nodes.get_mut(node) {
            state.reported.remove(&id);
            state.unconfirmed.remove(&id);
        }
        self.volumes.entry(id).and_modify(|copies| copies.retain(|copy| copy.holder != *node));
        if self.copies(id).len() < 2 {
            self.owners.remove(&id);
        }
        if self.copies(id).is_empty() {
            self.volumes.remove(&id);
        }
    }

    /// The node whose name has this digest, if it has ever been heard.
    pub fn node_by_digest(&self, digest: Digest) -> Option<&Location> {
        self.by_digest.get(&digest)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Location, &NodeState)> {
        self.nodes.iter()
    }

    pub fn node(&self, node: &Location) -> Option<&NodeState> {
        self.nodes.get(node)
    }

    /// By the reports, which spares a source the work of an offer. The node has the last word.
    pub fn expect_fit(&self, node: &Location, pool: &PoolName, needs: Needs) -> Result<(), RouteError> {
        let Some(report) = self.node(node).and_then(|state| state.pool(pool)) else { return Ok(()) };
        let met = needs.check(report.sector_sizes.as_deref(), report.kernel);
        met.map_err(|why| RouteError::Unfit { node: node.clone(), pool: pool.clone(), why: why.to_string() })
    }

    pub fn reaches(&self, node: &Location) -> bool {
        self.node(node).is_some_and(|state| state.link.is_some())
    }

    pub fn link(&self, node: &Location) -> Result<Link, RouteError> {
        let state = self.node(node).ok_or_else(|| RouteError::Unheard(format!("the node {node}")))?;
        state.link.clone().ok_or_else(|| RouteError::Unreachable { node: node.clone(), why: DOWN.into() })
    }

    /// Only a node may say that a volume is absent, so an unknown id goes to the node it names.
    /// The node that now has its pool speaks for it only when it cannot be among the peers.
    pub(super) fn route(&self, id: VolumeId, all_heard: bool) -> Result<Link, RouteError> {
        if let Some(conflict) = self.conflict(id).filter(|conflict| conflict.owner.is_none()) {
            return Err(RouteError::Conflict(conflict));
        }
        let home =
            self.by_digest.get(&id.node_digest()).or(self.former_names.get(&id.node_digest()).filter(|_| all_heard));
        let holder = self.volume(id).map(|copy| &copy.holder).or(home);
        self.link(holder.ok_or_else(|| RouteError::Unheard("the volume's node".into()))?)
    }

    /// The volumes with this name, or with its digest and an unreadable record, newest first.
    fn namesakes(&self, id_type: IdType, digest: Digest, name: Option<&VolumeName>) -> Vec<&VolumeReport> {
        let all = self
            .all(VolumeId::range_of(id_type, digest))
            .filter(|it| !it.is_condemned && !matches!(id_type, IdType::Trash | IdType::Standby))
            .filter(|it| !self.awaits_its_turn(it));
        let mut found: Vec<_> = all.filter(|it| it.name.is_none() || it.name.as_ref() == name).collect();
        found.sort_by_key(|it| Reverse((it.name.is_none(), it.created_unix_nanos)));
        found
    }

    pub fn copies(&self, id: VolumeId) -> &[VolumeReport] {
        self.volumes.get(&id).map_or(&[], Vec::as_slice)
    }

    /// The copy that counts.
    pub fn volume(&self, id: VolumeId) -> Option<&VolumeReport> {
        self.copies(id).first()
    }

    pub fn all(&self, ids: RangeInclusive<VolumeId>) -> impl Iterator<Item = &VolumeReport> {
        self.volumes.range(ids).filter_map(|(_, copies)| copies.first())
    }

    pub fn named(&self, id_type: IdType, name: &VolumeName) -> Option<VolumeId> {
        self.namesakes(id_type, name.digest_as(id_type), Some(name)).first().map(|volume| volume.id)
    }

    /// Any member of the group snapshot with this name.
    pub fn group_named(&self, name: &VolumeName) -> Option<VolumeId> {
        let is_member = |it: &&VolumeReport| it.group.as_ref().is_some_and(|group| group.name == name.as_str());
        self.snapshots().find(is_member).map(|member| member.id)
    }

    pub fn snapshots(&self) -> impl Iterator<Item = &VolumeReport> {
        self.all(VolumeId::starting_at(IdType::Snapshot, None))
    }

    fn clash(&self, id: VolumeId) -> Option<String> {
        let namesakes = self.namesakes(id.id_type(), id.name_digest(), self.volume(id)?.name.as_ref());
        namesakes.iter().find(|it| it.id == id)?;
        let other = namesakes.iter().find(|other| other.id != id)?;
        let meant = if namesakes[0].id == id { "this one" } else { "that one" };
        Some(format!(
            "name clash: the volume {} on {} has the same name, which means {meant}, the newer; both keep their data",
            other.id, other.recorded_node
        ))
    }

    /// The problems that no single node can see.
    pub fn clashes(&self, id: VolumeId) -> impl Iterator<Item = Problem> + use<> {
        let clash = self.clash(id).map(|clash| Reason::NameClash.because(clash));
        let conflict = self.conflict(id).map(|conflict| Reason::Conflict.because(conflict));
        let standby = self.standby_troubles.get(&id).and_then(Option::as_ref);
        [clash, conflict, standby.map(|trouble| Reason::StandbyBehind.because(trouble))].into_iter().flatten()
    }

    /// The copies on `node`, or else those that count. Those out of reach are listed as such.
    pub fn list(&self, wanted: &Selection, node: Option<&Location>) -> Vec<VolumeReport> {
        let describe = |copy: &VolumeReport| {
            let down = self.link(&copy.holder).err().map(|error| Reason::NodeUnreachable.because(error));
            let unconfirmed = self.node(&copy.holder).filter(|state| state.unconfirmed.contains(&copy.id));
            let unconfirmed = unconfirmed.map(|_| Reason::PoolUnavailable.because("its pool is unavailable"));
            let mut copy = copy.clone();
            down.into_iter().chain(unconfirmed).chain(self.clashes(copy.id)).for_each(|it| copy.problems.add(it));
            copy
        };
        let is_here = |copy: &&VolumeReport| node.is_none_or(|node| *node == copy.holder);
        let found = self.volumes.range(wanted.range()).filter_map(|(_, copies)| copies.iter().find(is_here));
        found.filter(|copy| wanted.admits(|| copy.source)).take(wanted.most).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::reports::Group;

    fn update(node: &Location, changed: Vec<VolumeReport>) -> Update {
        Update {
            stores: Vec::new(),
            makes_rounds: true,
            node: node.clone(),
            homes: Vec::new(),
            revision: 0,
            pools: Vec::new(),
            changed,
            removed: Vec::new(),
        }
    }

    #[test]
    fn a_group_is_found_by_a_member_and_unused_parameters_are_forgotten() {
        let (id, mut directory) = (*VolumeId::starting_at(IdType::Snapshot, None).start(), Directory::default());
        for round in 0..100 {
            let group = Some(Group { id, name: "nightly".into() }.into());
            let parameters = Map::from([("iops".into(), round.to_string())]).into();
            directory.enter(VolumeReport { group, parameters, ..VolumeReport::blank(id, &Location::of("a")) });
        }
        assert_eq!(["nightly", "other"].map(|name| directory.group_named(&name.parse().unwrap())), [Some(id), None]);
        assert!(directory.parameters.len() < 10);
    }

    #[tokio::test]
    async fn a_node_has_left_once_its_address_and_its_volumes_are_gone() {
        let (node, address) = (Location::of("a"), "127.0.0.1:1".parse::<Address>().unwrap());
        let id = VolumeId::starting_at(IdType::Volume, None).start().to_owned();
        let channel = tonic::transport::Endpoint::from_static("http://127.0.0.1:1").connect_lazy();
        let party = crate::cluster::Party { node: node.clone(), has_own_certificate: false };
        let link = Link::new(party, address.clone(), channel, tokio::sync::watch::channel(0).1);
        let mut directory = Directory::default();
        directory.connect(link.clone(), update(&node, vec![VolumeReport::blank(id, &node)]));
        directory.disconnect(&node);
        let has_left = |directory: &Directory| directory.node(&node).unwrap().has_left();
        directory.keep_addresses(&BTreeSet::new());
        assert!(!has_left(&directory));
        directory.drop_copy(id, &node);
        assert!(has_left(&directory));
        directory.connect(link, update(&node, Vec::new()));
        directory.disconnect(&node);
        assert!(!has_left(&directory), "its address is still among the peers");
    }
}
