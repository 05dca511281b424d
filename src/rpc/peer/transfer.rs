//! Data on its way from one node to another: tickets, checksums, and the stream as a view and as a target.
//!
//! The controller gets a ticket from the source's node and hands it to the target's, which then
//! reads by itself. The ticket says what may be read, and by which node.

use std::{
    collections::HashMap,
    num::NonZeroU64,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use sha2::{Digest, Sha256};
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tonic::{Code, Status, Streaming};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::digests;
use crate::{
    cluster::{self, Address, Credentials, Party},
    linux::{
        self, SysError,
        image::{self, LARGEST_IO},
    },
    node::{Bandwidth, Differences, Job, Node, NodeError, Offer, Piece, RemoteView, Since, Sink, Start, Target, View},
    proto::berth::{self, transfer_client::TransferClient},
    rpc::request::RequestError,
    volume::{Location, Shape, Version},
};

/// In each direction. More wait their turn, which bounds the memory.
const MOST_AT_ONCE: usize = 4;
/// Beside those, for rounds with a base, and as many for the long ones without.
const MOST_ROUNDS: usize = 2;
/// After which a round frees its slot, as when the standby's disk hangs.
pub(super) const LONGEST_STALL: Duration = Duration::from_secs(120);
const TICKET_LIFE: Duration = Duration::from_secs(3600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a stream that waits keeps its job from noticing that it is to end.
const LONGEST_SILENCE: Duration = Duration::from_millis(50);

pub struct Transfers {
    credentials: Arc<Credentials>,
    /// By the secret's digest, so that looking one up tells nothing about the others.
    tickets: Mutex<HashMap<[u8; 32], (Issued, Instant)>>,
    sending: Lane,
    receiving: Lane,
}

/// What a ticket lets its holder read.
#[derive(Clone)]
pub struct Issued {
    pub offer: Offer,
    pub is_round: bool,
    /// An older controller names none.
    pub reader: Option<Party>,
}

/// Where a ticket is redeemed.
pub struct TicketSource {
    pub address: Address,
    pub node: Option<Party>,
}

/// All transfers in one direction.
struct Lane {
    slots: [Semaphore; 3],
    bandwidth: Option<Arc<Bandwidth>>,
    bytes: Counter,
    running: Gauge,
    failures: Counter,
}

impl Lane {
    fn slots(&self, is_round: bool, has_base: bool) -> &Semaphore {
        &self.slots[if is_round { 1 + usize::from(has_base) } else { 0 }]
    }

    fn run(&self, transfer: impl FnOnce() -> Result<(), NodeError>) -> Result<(), NodeError> {
        self.running.inc();
        let outcome = transfer().inspect_err(|_| _ = self.failures.inc());
        self.running.dec();
        outcome
    }
}

/// Each checksum covers all chunks so far.
#[derive(Default)]
struct Chain(u64);

impl Chain {
    fn next(&mut self, chunk: &berth::Chunk) -> u64 {
        let ranges: Vec<_> = chunk.ranges.iter().flat_map(|bound| bound.to_le_bytes()).collect();
        let places = [chunk.offset, chunk.zeros.rotate_left(32), if ranges.is_empty() { 0 } else { xxh3_64(&ranges) }];
        self.0 = xxh3_64_with_seed(&chunk.data, places.into_iter().fold(self.0, u64::wrapping_add));
        self.0
    }
}

pub(super) fn broken(why: impl ToString) -> NodeError {
    NodeError::Transfer(why.to_string())
}

impl Transfers {
    pub fn new(
        credentials: Arc<Credentials>,
        bytes_per_second: Option<NonZeroU64>,
        registry: &mut Registry,
    ) -> Arc<Self> {
        let (bytes, running, failures): (Family<_, Counter>, Family<_, Gauge>, Family<_, Counter>) = Default::default();
        let lane = |direction: &'static str| Lane {
            slots: [MOST_AT_ONCE, MOST_ROUNDS, MOST_ROUNDS].map(Semaphore::new),
            bandwidth: bytes_per_second.map(Bandwidth::new),
            bytes: bytes.get_or_create_owned(&[("direction", direction)]),
            running: running.get_or_create_owned(&[("direction", direction)]),
            failures: failures.get_or_create_owned(&[("direction", direction)]),
        };
        let (sending, receiving) = (lane("sent"), lane("received"));
        registry.register("transfer_bytes", "Data to and from other nodes", bytes);
        registry.register("transfers_running", "Transfers under way", running);
        registry.register("transfer_failures", "Transfers that broke off", failures);
        Arc::new(Self { credentials, tickets: Mutex::default(), sending, receiving })
    }

    pub fn issue(&self, issued: Issued) -> Result<Vec<u8>, SysError> {
        let (secret, mut tickets) = (linux::random::<32>()?, self.tickets.lock());
        tickets.retain(|_, (_, issued)| issued.elapsed() < TICKET_LIFE);
        tickets.insert(Sha256::digest(secret).into(), (issued, Instant::now()));
        Ok(secret.into())
    }

    /// A ticket is good once, and another node's try does not use it up.
    pub fn redeem(&self, secret: &[u8], caller: Option<&Location>) -> Result<Issued, RequestError> {
        let (key, mut tickets): ([u8; 32], _) = (Sha256::digest(secret).into(), self.tickets.lock());
        let (issued, _) = tickets.get(&key).filter(|(_, at)| at.elapsed() < TICKET_LIFE).ok_or(RequestError::Ticket)?;
        let checked = issued.reader.as_ref().map_or(Ok(()), |reader| reader.check(caller));
        checked.inspect_err(|why| tracing::warn!("refused a ticket: {why}")).map_err(RequestError::TicketOfAnother)?;
        tickets.remove(&key).map(|(issued, _)| issued).ok_or(RequestError::Ticket)
    }

    /// Sends only what differs from `theirs`, or from `base` if this node has that version.
    pub async fn send(
        self: Arc<Self>,
        node: Arc<Node>,
        Issued { offer, is_round, .. }: Issued,
        request: berth::ReadRequest,
        theirs: Option<Streaming<berth::BlockDigests>>,
        chunks: mpsc::Sender<Result<berth::Chunk, Status>>,
    ) -> Result<(), NodeError> {
        let (_slot, transfers) = (self.sending.slots(is_round, request.base.is_some()).acquire().await, self.clone());
        let job = Job::new(&node, self.sending.bandwidth.clone());
        let _hung_up = job.stop.clone().drop_guard();
        node.concurrently(move |node| {
            let (lane, end) = (&transfers.sending, request.end);
            let base = request.base.filter(|_| theirs.is_none()).and_then(|version| offer.base(node, Version(version)));
            let since = match theirs {
                Some(mut theirs) => Since::Digests(Box::new({
                    let job = &job;
                    move || digests::next(&mut theirs, job, end)
                })),
                None => base.map_or(Since::Zeros, Since::Snapshot),
            };
            let mut stream = Outgoing {
                lane,
                job: &job,
                chunks,
                chain: Chain::default(),
                base: base.map(Version::of),
                end,
                is_round,
                gathers: request.takes_ranges,
                gathered: Default::default(),
            };
            lane.run(|| {
                job.copy(&mut offer.view(node, &job, since), &mut stream, request.start..end)?;
                stream.send_gathered()?;
                stream.send(|| berth::Chunk { offset: end, ..Default::default() })
            })
        })
        .await
    }

    pub fn differences(
        self: &Arc<Self>,
        source: TicketSource,
        secret: Vec<u8>,
        offered: berth::ticket::Differences,
    ) -> Differences {
        let (transfers, is_round) = (self.clone(), offered.is_round);
        Differences {
            bases: offered.bases.into_iter().map(Version).collect(),
            unix_nanos: offered.unix_nanos,
            is_round,
            open: Box::new(move |start| Box::new(Incoming { transfers, source, secret, start, is_round })),
        }
    }

    pub fn view(self: &Arc<Self>, source: TicketSource, secret: Vec<u8>, shape: Shape, version: Version) -> RemoteView {
        let view = Box::new(Incoming { transfers: self.clone(), source, secret, start: Start::Zeros, is_round: false });
        RemoteView {
            shape,
            version,
            view,
            bandwidth: self.receiving.bandwidth.clone(),
            turns: None,
            stop: None,
            is_read_back: true,
        }
    }
}

struct Outgoing<'a> {
    lane: &'a Lane,
    job: &'a Job,
    chunks: mpsc::Sender<Result<berth::Chunk, Status>>,
    chain: Chain,
    base: Option<Version>,
    end: u64,
    is_round: bool,
    /// Whether small writes share a chunk. One for each of a database's pages would cost more than the disk does.
    gathers: bool,
    /// The next chunk's `ranges` and `data`.
    gathered: (Vec<u64>, Vec<u8>),
}

impl Outgoing<'_> {
    fn send_gathered(&mut self) -> Result<(), NodeError> {
        let (ranges, data) = std::mem::take(&mut self.gathered);
        let Some(&offset) = ranges.first() else { return Ok(()) };
        self.send(|| berth::Chunk { offset, data: data.into(), ranges, ..Default::default() })
    }

    /// Makes the chunk once the stream has room for it, so that none waits in memory.
    fn send(&mut self, chunk: impl FnOnce() -> berth::Chunk) -> Result<(), NodeError> {
        let patience = if self.is_round { LONGEST_STALL } else { Duration::MAX };
        let room = async { timeout(patience, self.chunks.reserve()).await };
        let room = cluster::bulk_runtime().block_on(self.job.stop.run_until_cancelled(room));
        self.job.expect_wanted()?;
        let Some(Ok(Ok(room))) = room else { return Err(broken("the other side has left or stalled")) };
        let mut chunk = chunk();
        (chunk.checksum, chunk.base) = (self.chain.next(&chunk), self.base.map(|version| version.0));
        self.lane.bytes.inc_by(chunk.data.len() as u64);
        room.send(Ok(chunk));
        Ok(())
    }
}

impl Target for Outgoing<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), NodeError> {
        let is_gathered = self.gathers && (1..LARGEST_IO / 4).contains(&bytes.len());
        if !is_gathered || self.gathered.1.len() + bytes.len() > LARGEST_IO {
            self.send_gathered()?;
        }
        if is_gathered {
            let (ranges, data) = &mut self.gathered;
            ranges.extend([offset, offset + bytes.len() as u64]);
            data.reserve_exact(LARGEST_IO - data.len());
            data.extend(bytes);
        } else if offset < self.end {
            // Only the last chunk lies at the end.
            self.send(|| berth::Chunk { offset, data: bytes.to_vec().into(), ..Default::default() })?;
        }
        Ok(())
    }

    fn zero(&mut self, range: Range<u64>) -> Result<(), NodeError> {
        self.send_gathered()?;
        self.send(|| berth::Chunk { offset: range.start, zeros: range.end - range.start, ..Default::default() })
    }

    /// The other node keeps the progress.
    fn checkpoint(&mut self, _: u64) -> Result<(), NodeError> {
        self.send_gathered()
    }
}

struct Incoming {
    transfers: Arc<Transfers>,
    source: TicketSource,
    secret: Vec<u8>,
    start: Start,
    is_round: bool,
}

/// Tells `sink` all the while that the view is still at `position`.
fn wait<T>(event: impl Future<Output = T>, position: u64, sink: Sink) -> Result<T, NodeError> {
    let mut event = std::pin::pin!(event);
    loop {
        match cluster::bulk_runtime().block_on(async { timeout(LONGEST_SILENCE, &mut event).await }) {
            Ok(outcome) => return Ok(outcome),
            Err(_) => sink(Piece::Data(position, &[]))?,
        }
    }
}

impl Incoming {
    fn base(&self) -> Option<u64> {
        if let Start::Version(version) = self.start { Some(version.0) } else { None }
    }

    async fn open(
        &self,
        range: &Range<u64>,
        ours: Option<digests::Ours>,
    ) -> Result<Streaming<berth::Chunk>, cluster::Failure> {
        let request = berth::ReadRequest {
            secret: self.secret.clone(),
            start: range.start,
            end: range.end,
            base: self.base(),
            takes_ranges: true,
        };
        let TicketSource { address, node } = &self.source;
        let connecting = cluster::connect_for_bulk(address, node.as_ref(), &self.transfers.credentials);
        let channel = timeout(CONNECT_TIMEOUT, connecting).await??;
        let mut client = TransferClient::new(channel);
        Ok(match ours {
            Some(ours) => client.read_differences(digests::after(request, ours)).await?.into_inner(),
            None => client.read(request).await?.into_inner(),
        })
    }

    fn receive(&self, range: Range<u64>, ours: Option<digests::Ours>, sink: Sink) -> Result<(), NodeError> {
        let (source, lane) = (&self.source.address, &self.transfers.receiving);
        let lost =
            |error: &(dyn std::error::Error + 'static)| broken(format!("{source}: {}", cluster::root_cause(error)));
        let (mut chain, mut position) = (Chain::default(), range.start);
        let _slot = wait(lane.slots(self.is_round, self.base().is_some()).acquire(), position, sink)?;
        let mut stream = wait(self.open(&range, ours), position, sink)?.map_err(|error| lost(error.as_ref()))?;
        loop {
            let chunk = wait(stream.message(), position, sink)?.map_err(|status| match status.code() {
                Code::FailedPrecondition => NodeError::CannotCopy(format!("on {source}, {}", status.message())),
                _ => lost(&status),
            })?;
            let chunk = chunk.ok_or_else(|| broken("the source stopped early"))?;
            if chain.next(&chunk) != chunk.checksum {
                return Err(broken(format!("the checksum at offset {} does not match", chunk.offset)));
            } else if chunk.base != self.base() {
                return Err(broken("the source no longer has the last round's snapshot"));
            } else if chunk.offset == range.end {
                return Ok(());
            }
            lane.bytes.inc_by(chunk.data.len() as u64);
            position = chunk.offset.saturating_add(chunk.zeros.max(chunk.data.len() as u64));
            if chunk.zeros > 0 {
                sink(Piece::Zeros(chunk.offset..position))?;
            } else if let Some(end) = chunk.ranges.last() {
                let ranges: Vec<_> = chunk.ranges.as_chunks().0.iter().map(|[start, end]| *start..*end).collect();
                let parts = image::scatter(&ranges, &chunk.data)
                    .ok_or_else(|| broken("a chunk's ranges do not fit its data"))?;
                parts.into_iter().try_for_each(|(offset, bytes)| sink(Piece::Data(offset, bytes)))?;
                position = *end;
            } else {
                sink(Piece::Data(chunk.offset, &chunk.data))?;
            }
        }
    }
}

impl View for Incoming {
    fn read(&mut self, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        self.transfers.receiving.run(|| match &self.start {
            Start::Content(image) => digests::of(image, range.clone(), |ours| self.receive(range, Some(ours), sink)),
            Start::Zeros | Start::Version(_) => self.receive(range, None, sink),
        })
    }
}
