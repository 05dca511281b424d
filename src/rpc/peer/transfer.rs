//! Data on its way from one node to another: tickets, checksums and the bandwidth cap.
//!
//! The controller gets a ticket from the source's node and hands it to the target's, which then
//! reads by itself. Nodes share one certificate, so the ticket alone says what may be read.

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
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cluster::{self, Address, Credentials};
use crate::{
    linux::{self, SysError, image::Sink},
    node::{Feed, Loan, Node, NodeError},
    proto::berth::{self, transfer_client::TransferClient},
};

/// In each direction. More wait their turn, which bounds the memory.
const MOST_AT_ONCE: usize = 4;
const TICKET_LIFE: Duration = Duration::from_secs(3600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_NAP: Duration = Duration::from_millis(50);

pub struct Transfers {
    credentials: Arc<Credentials>,
    /// By the secret's digest, so that looking one up tells nothing about the others.
    tickets: Mutex<HashMap<[u8; 32], (Loan, Instant)>>,
    sending: Lane,
    receiving: Lane,
}

/// All transfers in one direction.
struct Lane {
    slots: Semaphore,
    bytes_per_second: Option<NonZeroU64>,
    /// When all that has been let through is paid for.
    free_at: Mutex<Instant>,
    bytes: Counter,
    running: Gauge,
    failures: Counter,
}

impl Lane {
    fn run(&self, transfer: impl FnOnce() -> Result<(), NodeError>) -> Result<(), NodeError> {
        self.running.inc();
        let outcome = transfer().inspect_err(|_| _ = self.failures.inc());
        self.running.dec();
        outcome
    }

    fn pace(&self, bytes: usize, is_over: impl Fn() -> bool) {
        self.bytes.inc_by(bytes as u64);
        let Some(rate) = self.bytes_per_second else { return };
        let due = {
            let mut free_at = self.free_at.lock();
            // Time spent on the disk counts, but a long rest earns no burst.
            let earliest = Instant::now().checked_sub(LONGEST_NAP).unwrap_or(*free_at);
            *free_at = earliest.max(*free_at) + Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
            *free_at
        };
        while let Some(left) = due.checked_duration_since(Instant::now()).filter(|_| !is_over()) {
            std::thread::sleep(left.min(LONGEST_NAP));
        }
    }
}

/// Each checksum covers all chunks so far.
#[derive(Default)]
struct Chain(u64);

impl Chain {
    fn next(&mut self, offset: u64, data: &[u8]) -> u64 {
        self.0 = xxh3_64_with_seed(data, self.0.wrapping_add(offset));
        self.0
    }
}

fn broken(why: impl ToString) -> NodeError {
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
            slots: Semaphore::new(MOST_AT_ONCE),
            bytes_per_second,
            free_at: Mutex::new(Instant::now()),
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

    pub fn issue(&self, loan: Loan) -> Result<Vec<u8>, SysError> {
        let (secret, mut tickets) = (linux::random::<32>()?, self.tickets.lock());
        tickets.retain(|_, (_, issued)| issued.elapsed() < TICKET_LIFE);
        tickets.insert(Sha256::digest(secret).into(), (loan, Instant::now()));
        Ok(secret.into())
    }

    /// A ticket is good once.
    pub fn redeem(&self, secret: &[u8]) -> Option<Loan> {
        let (loan, issued) = self.tickets.lock().remove(Sha256::digest(secret).as_slice())?;
        (issued.elapsed() < TICKET_LIFE).then_some(loan)
    }

    pub async fn send(
        self: Arc<Self>,
        node: Arc<Node>,
        loan: Loan,
        range: Range<u64>,
        chunks: mpsc::Sender<Result<berth::Chunk, Status>>,
    ) -> Result<(), NodeError> {
        let (_slot, transfers) = (self.sending.slots.acquire().await, self.clone());
        node.concurrently(move |node| {
            transfers.sending.run(|| {
                let (mut chain, is_over) = (Chain::default(), || chunks.is_closed() || node.stopping.is_cancelled());
                let mut emit = |offset, data: &[u8]| {
                    let chunk = berth::Chunk { offset, checksum: chain.next(offset, data), data: data.to_vec().into() };
                    transfers.sending.pace(data.len(), is_over);
                    if is_over() || chunks.blocking_send(Ok(chunk)).is_err() {
                        Err(broken("one side has left"))
                    } else {
                        Ok(())
                    }
                };
                let end = range.end;
                node.read_loan(loan, range, &mut |offset, data| {
                    if offset < end { emit(offset, data) } else { Ok(()) }
                })?;
                emit(end, &[])
            })
        })
        .await
    }

    pub fn feed(self: &Arc<Self>, source: Address, secret: Vec<u8>) -> Feed {
        let transfers = self.clone();
        Box::new(move |range, cancel, sink| {
            let request = berth::ReadRequest { secret, start: range.start, end: range.end };
            transfers.receiving.run(|| transfers.receive(&source, request, cancel, sink))
        })
    }

    async fn open(
        &self,
        source: &Address,
        request: berth::ReadRequest,
    ) -> Result<Streaming<berth::Chunk>, cluster::Failure> {
        let channel = timeout(CONNECT_TIMEOUT, cluster::connect_for_bulk(source, &self.credentials)).await??;
        Ok(TransferClient::new(channel).read(request).await?.into_inner())
    }

    fn receive(
        &self,
        source: &Address,
        request: berth::ReadRequest,
        cancel: &CancellationToken,
        sink: Sink<NodeError>,
    ) -> Result<(), NodeError> {
        fn wait<T>(cancel: &CancellationToken, event: impl Future<Output = T>) -> Result<T, NodeError> {
            cluster::bulk_runtime()
                .block_on(cancel.run_until_cancelled(event))
                .ok_or_else(|| broken("it was called off"))
        }
        let lost =
            |error: &(dyn std::error::Error + 'static)| broken(format!("{source}: {}", cluster::root_cause(error)));
        let (_slot, end) = (wait(cancel, self.receiving.slots.acquire())?, request.end);
        let mut stream = wait(cancel, self.open(source, request))?.map_err(|error| lost(error.as_ref()))?;
        let mut chain = Chain::default();
        loop {
            let chunk = wait(cancel, stream.message())?.map_err(|status| match status.code() {
                Code::FailedPrecondition => NodeError::CannotCopy(format!("on {source}, {}", status.message())),
                _ => lost(&status),
            })?;
            let berth::Chunk { offset, data, checksum } = chunk.ok_or_else(|| broken("the source stopped early"))?;
            if chain.next(offset, &data) != checksum {
                return Err(broken(format!("the checksum at offset {offset} does not match")));
            }
            if offset == end {
                return Ok(());
            }
            sink(offset, &data)?;
            self.receiving.pace(data.len(), || cancel.is_cancelled());
        }
    }
}
