//! The controller's picture of the cluster: what each node last reported.

mod conflicts;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    ops::RangeInclusive,
    sync::Arc,
    time::Instant,
};

pub use conflicts::Conflict;

use super::{Address, RouteError, link::Link};
use crate::{
    proto::berth,
    volume::{
        Bytes, Digest, IdType, Location, Map, Needs, PoolName, Provisioning, Reason, Selection, VolumeId, VolumeName,
    },
};

const DOWN: &str = "its agent is not connected";

pub type Held = (Location, berth::Volume);

#[derive(Default)]
pub struct Directory {
    nodes: BTreeMap<Location, NodeState>,
    /// Each volume's copies with the nodes that reported them, the one that counts first.
    volumes: BTreeMap<VolumeId, Vec<Held>>,
    /// Those of pinned volumes, kept apart because most volumes have the same.
    parameters: HashMap<VolumeId, Arc<Map>>,
    distinct_parameters: HashSet<Arc<Map>>,
    /// Of volumes with several copies: whom the PersistentVolume was last found to name.
    owners: HashMap<VolumeId, Location>,
    by_digest: HashMap<Digest, Location>,
    /// Who has a pool that was once served under another node's name.
    heirs: HashMap<Digest, Location>,
}

#[derive(Default)]
pub struct NodeState {
    /// `None` while the node is down.
    pub link: Option<Link>,
    pub down_since: Option<Instant>,
    /// Where it last answered, for as long as that is among the peers.
    address: Option<Address>,
    pools: Vec<berth::Pool>,
    reported: HashSet<VolumeId>,
    /// No longer reported, but not known to be deleted: their pool is unavailable.
    unconfirmed: HashSet<VolumeId>,
}

impl NodeState {
    fn pool(&self, name: &PoolName) -> Option<&berth::Pool> {
        self.pools.iter().find(|pool| pool.name == name.as_str())
    }

    pub fn has_volumes(&self) -> bool {
        !self.reported.is_empty() || !self.unconfirmed.is_empty()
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
        Bytes(self.link.as_ref().and(self.pool(pool)).map_or(0, |pool| match provisioning {
            Provisioning::Thick => pool.available_thick_bytes,
            Provisioning::Thin => pool.available_thin_bytes,
        }))
    }

    pub fn pool_reports(&self) -> impl Iterator<Item = berth::Pool> {
        self.pools.iter().cloned().map(|pool| match self.link {
            Some(_) => pool,
            None => berth::Pool { problem: DOWN.into(), available_thick_bytes: 0, available_thin_bytes: 0, ..pool },
        })
    }
}

impl Directory {
    /// False if the node is connected already, through another address.
    pub(super) fn connect(&mut self, link: Link, inventory: berth::Inventory) -> bool {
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

    pub(super) fn apply(&mut self, node: &Location, update: berth::Inventory) {
        self.heirs.extend(update.homes.iter().map(|home| (Location::of(home).digest(), node.clone())));
        let Some(state) = self.nodes.get_mut(node) else { return };
        state.pools = update.pools;
        let mut arrivals = Vec::new();
        for (id, volume) in update.changed.into_iter().filter_map(|volume| Some((volume.id.parse().ok()?, volume))) {
            arrivals.extend(self.copies(id).is_empty().then_some(id));
            self.enter(id, node, volume);
        }
        let Some(state) = self.nodes.get_mut(node) else { return };
        for id in update.removed.iter().filter_map(|id| id.parse().ok()) {
            state.reported.remove(&id);
            state.unconfirmed.insert(id);
        }
        let was_read = |id: &VolumeId| state.pools.iter().any(|pool| pool.problem.is_empty() && id.is_in(&pool.name));
        let deleted: Vec<_> = state.unconfirmed.extract_if(was_read).collect();
        deleted.into_iter().for_each(|id| self.drop_copy(id, node));
        for (id, clash) in arrivals.into_iter().filter_map(|id| Some((id, self.clash(id)?))) {
            tracing::error!(volume = %id, %node, "{clash}");
        }
    }

    fn enter(&mut self, id: VolumeId, node: &Location, mut volume: berth::Volume) {
        let is_news = self.copies(id).iter().all(|(holder, _)| holder != node);
        if is_news {
            self.drop_copies_of_moved_disks(id);
        }
        if let Some(state) = self.nodes.get_mut(node) {
            state.unconfirmed.remove(&id);
            state.reported.insert(id);
        }
        let copies = self.volumes.entry(id).or_insert_with(|| Vec::with_capacity(1));
        copies.retain(|(holder, _)| holder != node);
        if volume.custody.is_none() && copies.is_empty() {
            let parameters = std::mem::take(&mut volume.parameters);
            let shared = self.distinct_parameters.get(&parameters).cloned().unwrap_or_else(|| Arc::new(parameters));
            self.distinct_parameters.insert(shared.clone());
            release(&mut self.distinct_parameters, self.parameters.insert(id, shared));
        }
        copies.insert(0, (node.clone(), volume));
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
        self.volumes.entry(id).and_modify(|copies| copies.retain(|(holder, _)| holder != node));
        if self.copies(id).len() < 2 {
            self.owners.remove(&id);
        }
        if self.copies(id).is_empty() {
            self.volumes.remove(&id);
            release(&mut self.distinct_parameters, self.parameters.remove(&id));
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
        let met = self.node(node).and_then(|state| state.pool(pool)).map_or(Ok(()), |report| report.meets(needs));
        met.map_err(|why| RouteError::Unfit { node: node.clone(), pool: pool.clone(), why })
    }

    pub fn link(&self, node: &Location) -> Result<Link, RouteError> {
        let state = self.node(node).ok_or_else(|| RouteError::Unheard(format!("the node {node}")))?;
        state.link.clone().ok_or_else(|| RouteError::Unreachable { node: node.clone(), why: DOWN.into() })
    }

    /// Only a node may say that a volume is absent, so an unknown id goes to the node it names.
    /// An heir speaks for that node only when it cannot be among the peers.
    pub(super) fn route(&self, id: VolumeId, all_heard: bool) -> Result<Link, RouteError> {
        if let Some(conflict) = self.conflict(id).filter(|conflict| conflict.owner.is_none()) {
            return Err(RouteError::Conflict(conflict));
        }
        let home = self.by_digest.get(&id.node_digest()).or(self.heirs.get(&id.node_digest()).filter(|_| all_heard));
        let holder = self.volume(id).map(|(holder, _)| holder).or(home);
        self.link(holder.ok_or_else(|| RouteError::Unheard("the volume's node".into()))?)
    }

    /// The volumes with this name, or with its digest and an unreadable record, newest first.
    fn namesakes(&self, id_type: IdType, digest: Digest, name: &str) -> Vec<(VolumeId, &berth::Volume)> {
        let all = self.all(VolumeId::range_of(id_type, digest)).map(|(id, (_, volume))| (id, volume));
        let all = all.filter(|(_, volume)| !volume.condemned && id_type != IdType::Trash);
        let mut found: Vec<_> = all.filter(|(_, volume)| volume.name == name || volume.name.is_empty()).collect();
        found.sort_by_key(|(_, volume)| Reverse((volume.name.is_empty(), volume.created_unix_nanos)));
        found
    }

    pub fn copies(&self, id: VolumeId) -> &[Held] {
        self.volumes.get(&id).map_or(&[], Vec::as_slice)
    }

    /// The copy that counts.
    pub fn volume(&self, id: VolumeId) -> Option<&Held> {
        self.copies(id).first()
    }

    pub fn all(&self, ids: RangeInclusive<VolumeId>) -> impl Iterator<Item = (VolumeId, &Held)> {
        self.volumes.range(ids).filter_map(|(id, copies)| Some((*id, copies.first()?)))
    }

    pub fn named(&self, id_type: IdType, name: &VolumeName) -> Option<VolumeId> {
        self.namesakes(id_type, name.digest_as(id_type), name.as_str()).first().map(|(id, _)| *id)
    }

    fn clash(&self, id: VolumeId) -> Option<String> {
        let namesakes = self.namesakes(id.id_type(), id.name_digest(), &self.volume(id)?.1.name);
        let (_, other) = namesakes.iter().find(|(other, _)| *other != id)?;
        let meant = if namesakes[0].0 == id { "this one" } else { "that one" };
        Some(format!(
            "name clash: the volume {} on {} has the same name, which means {meant}, the newer; both keep their data",
            other.id, other.node
        ))
    }

    pub fn note_clash(&self, id: VolumeId, volume: &mut berth::Volume) {
        add_problem(volume, Reason::NameClash, self.clash(id));
        add_problem(volume, Reason::Conflict, self.conflict(id).map(|conflict| conflict.to_string()));
    }

    /// The copies on `node`, or else those that count. Those out of reach are listed as such.
    pub fn list(&self, wanted: &Selection, node: Option<&Location>) -> Vec<berth::Volume> {
        let describe = |(id, (holder, volume)): (&VolumeId, &Held)| {
            let mut volume = volume.clone();
            volume.parameters.extend(
                self.parameters
                    .get(id)
                    .filter(|_| volume.parameters.is_empty())
                    .map(|it| Map::clone(it))
                    .unwrap_or_default(),
            );
            let unconfirmed = self.node(holder).is_some_and(|state| state.unconfirmed.contains(id));
            add_problem(&mut volume, Reason::NodeUnreachable, self.link(holder).err().map(|error| error.to_string()));
            add_problem(&mut volume, Reason::PoolUnavailable, unconfirmed.then(|| "its pool is unavailable".into()));
            self.note_clash(*id, &mut volume);
            volume
        };
        let is_here = |(holder, _): &&Held| node.is_none_or(|node| node == holder);
        let found =
            self.volumes.range(wanted.range()).filter_map(|(id, copies)| Some((id, copies.iter().find(is_here)?)));
        let found = found.filter(|(_, (_, volume))| wanted.admits(|| volume.source.parse().ok()));
        found.take(wanted.most).map(describe).collect()
    }
}

/// Forgets parameters that no volume has any more.
fn release(distinct: &mut HashSet<Arc<Map>>, parameters: Option<Arc<Map>>) {
    if let Some(last) = parameters.filter(|parameters| Arc::strong_count(parameters) == 2) {
        distinct.remove(&last);
    }
}

fn add_problem(volume: &mut berth::Volume, ailment: Reason, problem: Option<String>) {
    let Some(problem) = problem else { return };
    volume.ailments.push(ailment.into());
    volume.problem = if volume.problem.is_empty() { problem } else { format!("{}; {problem}", volume.problem) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_node_has_left_once_its_address_and_its_volumes_are_gone() {
        let (node, address) = (Location::of("a"), "127.0.0.1:1".parse::<Address>().unwrap());
        let id = VolumeId::starting_at(IdType::Volume, None).start().to_owned();
        let channel = tonic::transport::Endpoint::from_static("http://127.0.0.1:1").connect_lazy();
        let link = Link::new(node.clone(), address.clone(), channel, tokio::sync::watch::channel(0).1);
        let changed = vec![berth::Volume { id: id.into(), ..Default::default() }];
        let mut directory = Directory::default();
        directory.connect(link.clone(), berth::Inventory { changed, ..Default::default() });
        directory.disconnect(&node);
        let has_left = |directory: &Directory| directory.node(&node).unwrap().has_left();
        directory.keep_addresses(&BTreeSet::new());
        assert!(!has_left(&directory));
        directory.drop_copy(id, &node);
        assert!(has_left(&directory));
        directory.connect(link, berth::Inventory::default());
        directory.disconnect(&node);
        assert!(!has_left(&directory), "its address is still among the peers");
    }
}
