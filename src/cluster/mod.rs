//! Peers, routing and placement: how one controller reaches many nodes.

mod address;
mod authority;
mod certificates;
mod create;
mod directory;
mod evacuation;
mod handshake;
mod identity;
mod import;
mod issuing;
mod link;
mod listener;
mod name_holds;
mod peers;
mod placement;
mod protocol;
mod reports;
mod tls;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use address::Address;
pub use authority::Authority;
pub use certificates::{self_signed, write_certificates, write_node_certificate};
pub use directory::{Conflict, Directory};
pub use identity::{Identity, Particulars, Party};
pub use issuing::Registrar;
pub use link::{Failure, Link, bulk_runtime, connect_for_bulk, root_cause};
pub use listener::{Caller, Listener};
pub use name_holds::NameHolds;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
pub use protocol::{CreateCall, Replacement, Verdict, VerdictKind};
#[cfg(test)]
pub use reports::Following;
pub use reports::{BackupStatus, CopyState, Fullness, Holding, PoolReport, VolumeReport};
pub use tls::{Credentials, Sources};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

use crate::{
    node::Locks,
    volume::{Bytes, IdType, Location, PoolName, Provisioning, Segment, StoreName, VolumeId, VolumeName},
};

/// For a node with a hung disk, which still answers pings.
const SURVEY_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, thiserror::Error)]
pub enum RouteError {
    /// The node's own answer, to be passed on as it is.
    #[error(transparent)]
    Verdict(Verdict),
    #[error(
        "the node {node} cannot be reached: {why}; check its agent with `berth doctor`, or run `berth forget {node}` if it is gone for good"
    )]
    Unreachable { node: Location, why: String },
    #[error("the controller has not heard from {0}; try again, and see `berth doctor` if that lasts")]
    Unheard(String),
    #[error("another call for this volume is still running; try again")]
    Busy,
    #[error(
        "accessibility_requirements allow no node that has the pool \"{0}\"; allow such a node, or see `berth pool list` for another pool"
    )]
    NoNode(PoolName),
    #[error("no node has the store \"{0}\"; name it with --store, or in the configuration file")]
    NoStore(StoreName),
    #[error("the pool \"{pool}\" on the node {node} cannot take the volume: {why}")]
    Unfit { node: Location, pool: PoolName, why: String },
    #[error(transparent)]
    Conflict(Conflict),
    #[error("there is no such {0}; check its name or id")]
    NotFound(IdType),
    #[error("this needs the Kubernetes API; run it against the controller of a Kubernetes cluster")]
    OnlyWithKubernetes,
    #[error("the node cannot be forgotten: {0}")]
    CannotForget(&'static str),
    #[error("it cannot be evacuated: {0}")]
    CannotEvacuate(String),
}

impl RouteError {
    /// Whether it is a node's own refusal, of this kind.
    pub fn is(&self, kind: VerdictKind) -> bool {
        matches!(self, Self::Verdict(verdict) if verdict.kind() == kind)
    }

    /// Whether the work is known to have ended.
    fn is_final<T>(result: &Result<T, Self>) -> bool {
        match result {
            Err(Self::Verdict(verdict)) => !matches!(verdict.kind(), VerdictKind::Busy | VerdictKind::Unsure),
            other => other.is_ok(),
        }
    }
}

/// All of it is in memory, and is rebuilt from the nodes after a restart.
pub struct Cluster {
    pub credentials: Arc<Credentials>,
    registrar: Option<Arc<dyn Registrar>>,
    /// Whether a node must have a certificate of its own.
    refuses_shared: bool,
    /// `None` until discovery has answered.
    peers: Mutex<Option<BTreeMap<Address, peers::Peer>>>,
    directory: RwLock<Directory>,
    names: Locks,
    attempts: create::Attempts,
    new_links: mpsc::UnboundedSender<Link>,
}

impl Cluster {
    /// With each link as it is made. Drop the receiver if they are of no interest.
    pub fn new(
        credentials: Arc<Credentials>,
        registrar: Option<Arc<dyn Registrar>>,
        refuses_shared: bool,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Link>) {
        let (new_links, links) = mpsc::unbounded_channel();
        let (peers, directory, names, attempts) = Default::default();
        (Arc::new(Self { credentials, registrar, refuses_shared, peers, directory, names, attempts, new_links }), links)
    }

    /// For a volume that was deleted while its node is lost. Should the node return, it reports it again.
    pub fn write_off(&self, id: VolumeId, node: &Location) {
        self.directory.write().drop_copy(id, node);
    }

    /// Says which copy counts, should several nodes claim an unpinned volume.
    pub fn note_owner(&self, id: VolumeId, node: &Location) {
        if self.directory().copies(id).len() > 1 {
            self.directory.write().note_owner(id, node);
        }
    }

    pub fn note_standby_troubles(&self, troubles: BTreeMap<VolumeId, Option<String>>) {
        self.directory.write().standby_troubles = troubles;
    }

    pub fn directory(&self) -> RwLockReadGuard<'_, Directory> {
        self.directory.read()
    }

    pub fn route(&self, id: VolumeId) -> Result<Link, RouteError> {
        let direct = self.directory().route(id, false);
        direct.or_else(|error| if self.has_heard_all() { self.directory().route(id, true) } else { Err(error) })
    }

    /// The room on all of the segment's nodes, and on the one with the most.
    pub fn capacity(
        &self,
        segment: &Segment,
        pool: &PoolName,
        provisioning: Provisioning,
    ) -> Result<(Bytes, Bytes), RouteError> {
        let room = |state: &directory::NodeState| state.available(pool, provisioning);
        let Some(node) = segment.node() else {
            let directory = self.directory();
            let rooms = directory.nodes().filter(|(node, _)| segment.includes(node)).map(|(_, state)| room(state));
            return Ok(rooms.fold((Bytes(0), Bytes(0)), |(total, most), room| (total.plus(room), most.max(room))));
        };
        let known = self.directory().node(node).map(room);
        match known {
            Some(room) => Ok((room, room)),
            // An error leaves the last figure published, where a zero would stall scheduling.
            None if !self.has_heard_all() => Err(RouteError::Unheard(format!("the node {node}"))),
            None => Ok((Bytes(0), Bytes(0))),
        }
    }

    /// `NotFound` only when every pool of every node has been read.
    pub fn resolve(&self, id_type: IdType, name: &VolumeName) -> Result<VolumeId, RouteError> {
        let found = self.directory().named(id_type, name);
        found.ok_or_else(|| {
            let unread = self.pools().into_iter().filter_map(|pool| Some((pool.node.to_string(), pool.problem?)));
            match unread.chain(self.unheard_peers()).next() {
                Some((node, problem)) => RouteError::Unheard(format!("all pools; on {node}, {problem}")),
                None => RouteError::NotFound(id_type),
            }
        })
    }

    /// Each node with its link or why there is none, and each peer that has never answered.
    pub fn reach(&self) -> Vec<(String, Result<Link, String>)> {
        let unheard = self.unheard_peers().into_iter().map(|(peer, why)| (peer, Err(why)));
        let directory = self.directory();
        directory
            .nodes()
            .filter(|(_, state)| !state.has_left())
            .map(|(node, _)| (node.to_string(), directory.link(node).map_err(|error| error.to_string())))
            .chain(unheard)
            .collect()
    }

    /// Asks all nodes at once.
    pub async fn ask_all<T, F>(&self, ask: impl Fn(Link) -> F) -> Vec<(String, Result<T, String>)>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, RouteError>> + Send + 'static,
    {
        let mut asking = JoinSet::new();
        for (node, link) in self.reach() {
            let answer = link.map(&ask);
            asking.spawn(async move {
                let answer = async {
                    timeout(SURVEY_DEADLINE, answer?)
                        .await
                        .map_err(|_| "it does not answer")?
                        .map_err(|error| error.to_string())
                };
                (node, answer.await)
            });
        }
        let mut answers = asking.join_all().await;
        answers.sort_by(|(a, _), (b, _)| a.cmp(b));
        answers
    }

    pub fn pools(&self) -> Vec<PoolReport> {
        let directory = self.directory();
        directory.nodes().filter(|(_, state)| !state.has_left()).flat_map(|(_, state)| state.pool_reports()).collect()
    }
}
