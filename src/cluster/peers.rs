//! Keeps a connection to each peer, and feeds what it reports into the directory.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Address, Cluster, Party,
    link::{self, Failure, Link},
    protocol::Updates,
};
use crate::volume::Location;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a starting controller waits for nodes that neither answer nor refuse.
const SETTLE_TIME: Duration = Duration::from_secs(2);

pub struct Peer {
    _task: AbortOnDropHandle<()>,
    heard: bool,
    last_failure: Option<String>,
}

/// Marks the node as down however its session ends.
struct Session<'a> {
    cluster: &'a Cluster,
    node: Location,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.cluster.directory.write().disconnect(&self.node);
    }
}

impl Cluster {
    /// A node whose address goes stays known, as a node that is down.
    pub fn set_peers(self: &Arc<Self>, addresses: BTreeSet<Address>) {
        self.directory.write().keep_addresses(&addresses);
        let mut peers = self.peers.lock();
        let peers = peers.get_or_insert_default();
        peers.retain(|address, _| addresses.contains(address));
        for address in addresses {
            peers.entry(address).or_insert_with_key(|address| {
                let task = AbortOnDropHandle::new(tokio::spawn(self.clone().keep_connected(address.clone())));
                Peer { _task: task, heard: false, last_failure: None }
            });
        }
    }

    /// Waits for first contact, so that the first calls find the names that exist.
    pub async fn settle(&self) {
        let tried = |peer: &Peer| peer.heard || peer.last_failure.is_some();
        let start = Instant::now();
        while !self.peers.lock().as_ref().is_some_and(|peers| peers.values().all(tried))
            && start.elapsed() < SETTLE_TIME
        {
            sleep(Duration::from_millis(5)).await;
        }
    }

    pub fn has_heard_all(&self) -> bool {
        self.peers.lock().as_ref().is_some_and(|peers| peers.values().all(|peer| peer.heard))
    }

    /// Each address that has never answered, and why.
    pub fn unheard_peers(&self) -> Vec<(String, String)> {
        let peers = self.peers.lock();
        let Some(peers) = peers.as_ref() else {
            return vec![("any node".into(), "discovery has not answered yet".into())];
        };
        let why =
            |peer: &Peer| format!("no agent has answered: {}", peer.last_failure.as_deref().unwrap_or("still trying"));
        peers.iter().filter(|(_, peer)| !peer.heard).map(|(address, peer)| (address.to_string(), why(peer))).collect()
    }

    fn update_peer<T>(&self, address: &Address, update: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        self.peers.lock().as_mut()?.get_mut(address).map(update)
    }

    async fn keep_connected(self: Arc<Self>, address: Address) {
        let (mut pause, mut last_unissued) = (SHORTEST_PAUSE, None);
        loop {
            let start = Instant::now();
            // That a connection fails is said below.
            let unissued = self
                .issue_to(&address)
                .await
                .err()
                .filter(|why| !why.is::<std::io::Error>())
                .map(|why| link::root_cause(why.as_ref()));
            if let Some(why) = unissued.as_ref().filter(|_| unissued != last_unissued) {
                tracing::warn!(%address, %why, "no certificate is issued");
            }
            last_unissued = unissued;
            let Err(failure) = self.follow(&address).await;
            let why = link::root_cause(failure.as_ref());
            if self.update_peer(&address, |peer| peer.last_failure.replace(why.clone())).flatten().as_ref()
                != Some(&why)
            {
                tracing::warn!(%address, %why, "no connection to a node");
            }
            pause = if start.elapsed() > LONGEST_PAUSE { SHORTEST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
            sleep(pause).await;
        }
    }

    async fn follow(&self, address: &Address) -> Result<Infallible, Failure> {
        let (channel, shown) = timeout(CONNECT_TIMEOUT, link::connect(address, &self.credentials)).await??;
        let mut updates = Updates::watch(channel.clone()).await?;
        let first = updates.next().await?;
        let node = first.node.clone();
        let party = Party { node: node.clone(), has_own_certificate: shown.node.is_some() || self.refuses_shared };
        party.check(shown.node.as_ref()).map_err(|why| format!("refused a node's report: {why}"))?;
        let (revision, read) = watch::channel(first.revision);
        let link = Link::new(party.clone(), address.clone(), channel, read);
        if !self.directory.write().connect(link.clone(), first) {
            return Err(format!("another peer has the node id {node}").into());
        }
        let session = Session { cluster: self, node };
        let _ = self.new_links.send(link);
        self.update_peer(address, |peer| (peer.heard, peer.last_failure) = (true, None));
        tracing::info!(%address, node = %session.node, "connected to a node");
        let read_updates = async {
            loop {
                let update = updates.next().await?;
                if update.node != session.node {
                    return Err(format!("refused a node's report: {} speaks as {}", session.node, update.node).into());
                }
                let number = update.revision;
                self.directory.write().apply(&session.node, update);
                revision.send_replace(number);
            }
        };
        tokio::select! {
            ended = read_updates => ended,
            ended = self.keep_certified(address, &party, shown) => ended,
        }
    }
}
