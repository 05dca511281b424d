//! One connection from the controller to one node.

use std::{
    error::Error,
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::{
    io::BufReader,
    net::TcpStream,
    runtime::{Builder, Handle, Runtime},
    sync::watch,
};
use tokio_rustls::TlsConnector;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

use super::{Address, Credentials, Identity, Particulars, Party, RouteError};
use crate::volume::Location;

pub const REVISION_HEADER: &str = "berth-revision";
pub const VERDICT_HEADER: &str = "berth-verdict";
/// A node that goes silent is given up within the sum of these.
pub const PING_INTERVAL: Duration = Duration::from_secs(2);
pub const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// The inventory normally arrives with the reply. It is late only when one of the node's disks hangs.
const INVENTORY_WAIT: Duration = Duration::from_secs(1);

/// What a transfer may have under way, and so in memory.
const BULK_WINDOW: u32 = 8 << 20;
const BULK_THREADS: usize = 2;
const BULK_FRAME: u32 = 1 << 20;
/// rustls by itself takes 4 KiB from the socket at a time.
const BULK_READ: usize = 256 << 10;
/// A ping waits behind the data.
pub const BULK_PING_TIMEOUT: Duration = Duration::from_secs(20);

pub type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub struct Link {
    pub node: Location,
    pub address: Address,
    pub(super) has_own_certificate: bool,
    channel: Channel,
    /// How far the controller has read this connection's inventory.
    revision: watch::Receiver<u64>,
}

/// Transfers have threads of their own. Encrypting them would keep a slow node from answering its controller's pings.
pub fn bulk_runtime() -> Handle {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread().worker_threads(BULK_THREADS).thread_name("transfer").enable_all().build()
    });
    RUNTIME.as_ref().map_or_else(|_| Handle::current(), |runtime| runtime.handle().clone())
}

fn endpoint() -> Endpoint {
    Endpoint::from_static("http://node.berth.csi.local")
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
}

/// With what the node's certificate says.
pub async fn connect(address: &Address, credentials: &Arc<Credentials>) -> Result<(Channel, Particulars), Failure> {
    dial(endpoint(), 1, address, credentials.current().await?.client).await
}

/// Nothing that the other side says may be believed.
pub async fn connect_to_anyone(address: &Address, credentials: &Arc<Credentials>) -> Result<Channel, Failure> {
    Ok(dial(endpoint(), 1, address, credentials.current().await?.trusting_client).await?.0)
}

pub async fn connect_for_bulk(
    address: &Address,
    source: Option<&Party>,
    credentials: &Arc<Credentials>,
) -> Result<Channel, Failure> {
    let wide = endpoint().initial_stream_window_size(BULK_WINDOW).initial_connection_window_size(BULK_WINDOW);
    let wide = wide.max_frame_size(BULK_FRAME).keep_alive_timeout(BULK_PING_TIMEOUT);
    let (channel, shown) = dial(wide, BULK_READ, address, credentials.current().await?.client).await?;
    source.map_or(Ok(()), |source| source.check(shown.node.as_ref()))?;
    Ok(channel)
}

/// The channel never reconnects, because the address may be another node's by then.
async fn dial(
    endpoint: Endpoint,
    read_ahead: usize,
    address: &Address,
    config: Arc<ClientConfig>,
) -> Result<(Channel, Particulars), Failure> {
    let stream = TcpStream::connect((address.host.as_str(), address.port)).await?;
    stream.set_nodelay(true)?;
    let stream = BufReader::with_capacity(read_ahead, stream);
    let stream = TlsConnector::from(config).connect(Identity::Node.dns_name().try_into()?, stream).await?;
    let shown = stream.get_ref().1.peer_certificates().and_then(|chain| Particulars::of(chain.first()?));
    let (shown, mut stream) = (shown.ok_or("its certificate cannot be read")?, Some(TokioIo::new(stream)));
    let once = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or(io::Error::other("the connection has ended")))
    });
    Ok((endpoint.connect_with_connector(once).await?, shown))
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let cause = crate::causes::deepest(error);
    cause
        .downcast_ref::<Status>()
        .map_or_else(|| cause.to_string(), |status| format!("{:?}: {}", status.code(), status.message()))
}

impl Link {
    pub fn new(party: Party, address: Address, channel: Channel, revision: watch::Receiver<u64>) -> Self {
        Self { node: party.node, has_own_certificate: party.has_own_certificate, address, channel, revision }
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    /// Returns when the controller has given this connection up.
    pub async fn closed(&self) {
        let _ = self.revision.clone().wait_for(|_| false).await;
    }

    /// A link to the same node, over a connection of its own under another identity.
    pub async fn as_other(&self, credentials: &Arc<Credentials>) -> Result<Self, RouteError> {
        let connected = tokio::time::timeout(PING_TIMEOUT, connect(&self.address, credentials)).await;
        let party = Party { node: self.node.clone(), has_own_certificate: self.has_own_certificate };
        let checked = |(channel, shown): (_, Particulars)| Ok(party.check(shown.node.as_ref()).map(|()| channel)?);
        let channel = connected.map_err(Failure::from).flatten().and_then(checked);
        let unreachable =
            |error: Failure| RouteError::Unreachable { node: self.node.clone(), why: root_cause(error.as_ref()) };
        Ok(Self { channel: channel.map_err(unreachable)?, ..self.clone() })
    }

    /// Waits until lists and capacity show that revision of the node's inventory.
    pub(super) async fn catch_up(&self, revision: u64) {
        let _ = tokio::time::timeout(INVENTORY_WAIT, self.revision.clone().wait_for(|read| *read >= revision)).await;
    }
}
