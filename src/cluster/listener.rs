//! A node's network listener: mutual TLS, and each identity may call only what is meant for it.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{
    Status,
    body::Body,
    codegen::http,
    service::Routes,
    transport::{
        Server,
        server::{TcpConnectInfo, TlsConnectInfo},
    },
};
use tower::ServiceExt;

use super::{
    Address, Credentials, Identity, Particulars,
    link::{BULK_PING_TIMEOUT, PING_INTERVAL, PING_TIMEOUT, REVISION_HEADER, VERDICT_HEADER, bulk_runtime},
};
use crate::{
    linux::{Doing, SysError},
    volume::Location,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Lets a shortage of descriptors pass.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// In the extensions of a node's request: the node that its certificate names.
#[derive(Clone)]
pub struct Caller(pub Option<Location>);

pub struct Listener {
    socket: TcpListener,
    credentials: Arc<Credentials>,
}

impl Listener {
    pub async fn bind(address: &Address, credentials: Arc<Credentials>) -> Result<Self, SysError> {
        let socket = address.listen().await?;
        tracing::info!(address = %socket.local_addr().doing(|| format!("listen on {address}"))?, "listening");
        Ok(Self { socket, credentials })
    }

    pub async fn serve(
        self,
        routes: Routes,
        revisions: watch::Receiver<u64>,
        stop: CancellationToken,
    ) -> Result<(), tonic::transport::Error> {
        let (sender, connections) = mpsc::channel(1);
        let _accepting = AbortOnDropHandle::new(tokio::spawn(self.accept(sender)));
        let routes = routes.prepare();
        let service = tower::service_fn(move |request| answer(routes.clone(), revisions.clone(), request));
        let for_nodes = service.clone();
        let connections = ReceiverStream::new(connections).filter_map(move |stream: TlsStream<TcpStream>| {
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
            let is = |identity: Identity| chain.first().is_some_and(|certificate| identity.is_named_in(certificate));
            if !is(Identity::Node) || is(Identity::Controller) {
                return Some(Ok::<_, Infallible>(stream));
            }
            let only = tokio_stream::once(Ok::<_, Infallible>(stream));
            bulk_runtime().spawn(server(BULK_PING_TIMEOUT).serve_with_incoming(for_nodes.clone(), only));
            None
        });
        server(PING_TIMEOUT).serve_with_incoming_shutdown(service, connections, stop.cancelled()).await
    }

    /// Each handshake is a task of its own, so that a silent caller holds up nobody.
    async fn accept(self, connections: mpsc::Sender<TlsStream<TcpStream>>) {
        loop {
            let Ok((stream, peer)) = self.socket.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (credentials, connections) = (self.credentials.clone(), connections.clone());
            tokio::spawn(async move {
                let _ = stream.set_nodelay(true);
                let Ok(acceptor) = credentials.current().await.map(|it| TlsAcceptor::from(it.server)) else { return };
                match timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
                    Ok(Ok(stream)) => drop(connections.send(stream).await),
                    Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                        tracing::warn!(%peer, %error, "refused a connection");
                    }
                    // A TCP probe, or a caller that gave up.
                    Ok(Err(_)) | Err(_) => {}
                }
            });
        }
    }
}

fn server(ping_timeout: Duration) -> Server {
    Server::builder()
        // A controller that has frozen must not keep its holds on names.
        .http2_keepalive_interval(Some(PING_INTERVAL * 5))
        .http2_keepalive_timeout(Some(ping_timeout))
        // A burst of callers that hang up is no attack.
        .http2_max_pending_accept_reset_streams(Some(4096))
}

async fn answer(
    routes: Routes,
    revisions: watch::Receiver<u64>,
    mut request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    let connection = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>();
    let chain = connection.and_then(TlsConnectInfo::peer_certs).unwrap_or_default();
    let (allowed, refusal) = match request.uri().path() {
        "/berth.v1.Transfer/Read" | "/berth.v1.Transfer/ReadDifferences" => {
            (Identity::Node, "only a node's identity may read a transfer")
        }
        "/berth.v1.Sweeper/Reclaim" => (Identity::Sweeper, "only the sweeper's identity may reclaim an orphan"),
        _ => (Identity::Controller, "only the controller's identity may call a node"),
    };
    if !chain.first().is_some_and(|certificate| allowed.is_named_in(certificate)) {
        let peer = connection.and_then(|connection| connection.get_ref().remote_addr());
        tracing::warn!(?peer, method = ?request.uri().path(), "refused a caller: {refusal}");
        return Ok(Status::permission_denied(refusal).into_http());
    }
    if allowed == Identity::Node {
        request.extensions_mut().insert(Caller(chain.first().and_then(|first| Particulars::of(first)?.node)));
    }
    let mut response = routes.oneshot(request).await?;
    let headers = response.headers_mut();
    headers.insert(REVISION_HEADER, (*revisions.borrow()).into());
    if headers.contains_key(Status::GRPC_STATUS) {
        headers.insert(VERDICT_HEADER, 1.into());
    }
    Ok(response)
}
