//! A real agent seen through a proxy, which makes it look older or breaks its calls.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Code::{self, *},
    Status,
    body::Body,
    codegen::http,
    transport::{self, ServerTlsConfig, server::TcpIncoming},
};
use tower::ServiceExt;

use crate::{
    Cluster, block, controller,
    security::{dial, dial_node},
    support::*,
};

pub struct Proxy {
    pub address: String,
    _serving: AbortOnDropHandle<()>,
}

/// Poses as a node.
pub fn proxy<F>(cluster: &Cluster, forward: impl Fn(http::Request<Body>) -> F + Clone + Send + Sync + 'static) -> Proxy
where
    F: Future<Output = http::Response<Body>> + Send + 'static,
{
    let service = tower::service_fn(move |request| {
        let response = forward(request);
        async { Result::<_, Infallible>::Ok(response.await) }
    });
    let (address, (ca, identity)) = (new_address(), credentials(&cluster.controller.path("tls/node")));
    let tls = ServerTlsConfig::new().identity(identity).client_ca_root(ca);
    let incoming = RUNTIME.block_on(async { TcpIncoming::bind(address.parse().unwrap()).unwrap() });
    let serving = transport::Server::builder().tls_config(tls).unwrap().serve_with_incoming(service, incoming);
    Proxy { address, _serving: AbortOnDropHandle::new(RUNTIME.spawn(async { serving.await.unwrap() })) }
}

/// A controller that reaches the first node through `proxy`, and the others as they are.
pub fn through(cluster: &Cluster, proxy: Proxy) -> (Server, Proxy) {
    let peers = [std::slice::from_ref(&proxy.address), &cluster.addresses[1..]].concat();
    (controller(&cluster.controller.sandbox, "proxied", &peers), proxy)
}

/// Passes a call on to a node, under the identity that the node expects for it.
pub fn relay(cluster: &Cluster, node: usize) -> impl Fn(http::Request<Body>) -> Relayed + Clone + Send + Sync + use<> {
    let [as_controller, as_node, as_sweeper] =
        ["tls/controller", "tls/node", "tls/sweeper"].map(|dir| dial_node(cluster, node, Some(dir)));
    move |request| {
        let upstream = match request.uri().path() {
            "/berth.v1.Transfer/Read" | "/berth.v1.Transfer/ReadDifferences" => as_node.clone(),
            "/berth.v1.Sweeper/Reclaim" => as_sweeper.clone(),
            _ => as_controller.clone(),
        };
        Box::pin(async {
            upstream.oneshot(request).await.unwrap_or_else(|_| Status::unavailable("the node is down").into_http())
        })
    }
}

type Relayed = std::pin::Pin<Box<dyn Future<Output = http::Response<Body>> + Send>>;

/// Holds one call, before or after its node has acted on it, and then breaks it.
#[derive(Clone, Default)]
pub struct Trap {
    armed: Arc<Mutex<Option<(String, bool)>>>,
    is_holding: Arc<AtomicBool>,
    /// Whether the call that was held goes on to the node, and so is only late.
    is_delaying: Arc<AtomicBool>,
}

impl Trap {
    pub fn before(&self, cluster: &Cluster, node: usize) -> Proxy {
        let (trap, relay) = (self.clone(), relay(cluster, node));
        proxy(cluster, move |request| {
            let caught =
                trap.armed.lock().unwrap().take_if(|(method, _)| request.uri().path().ends_with(method.as_str()));
            let (relayed, is_holding) = (relay(request), trap.is_holding.clone());
            let is_delaying = caught.is_some() && trap.is_delaying.swap(false, Ordering::SeqCst);
            async move {
                let Some((_, has_acted)) = caught else { return relayed.await };
                let mut relayed = Box::pin(relayed);
                if has_acted {
                    (&mut relayed).await;
                }
                is_holding.store(true, Ordering::SeqCst);
                while is_holding.load(Ordering::SeqCst) {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                if is_delaying { relayed.await } else { Status::unavailable("trapped").into_http() }
            }
        })
    }

    pub fn arm(&self, method: &str, has_acted: bool) {
        *self.armed.lock().unwrap() = Some((method.into(), has_acted));
    }

    pub fn delay(&self, method: &str) {
        self.is_delaying.store(true, Ordering::SeqCst);
        self.arm(method, false);
    }

    pub fn is_holding(&self) -> bool {
        self.is_holding.load(Ordering::SeqCst)
    }

    pub fn open(&self) {
        self.is_holding.store(false, Ordering::SeqCst);
    }
}

/// The proxy answers `faults` itself.
fn behind_proxy(cluster: &Cluster, faults: &'static [(&str, Code)]) -> (Server, Proxy) {
    let upstream = dial(cluster, Some("tls/controller"));
    let faulty = proxy(cluster, move |request| {
        let upstream = upstream.clone();
        async move {
            let fault = faults.iter().find(|(method, _)| request.uri().path().ends_with(method));
            let Some((_, code)) = fault else { return upstream.oneshot(request).await.unwrap() };
            let mut response = Status::new(*code, "injected").into_http();
            // An agent marks even its refusal of a call that it does not know.
            response
                .headers_mut()
                .extend((*code == Unimplemented).then(|| (http::HeaderName::from_static("berth-verdict"), 1.into())));
            response
        }
    });
    through(cluster, faulty)
}

#[test]
fn an_agent_that_lacks_newer_calls_still_serves_the_rest() {
    let cluster = Cluster::start(&["64Mi"]);
    let (berth, _proxy) =
        behind_proxy(&cluster, &[("HoldName", Unimplemented), ("ControllerModifyVolume", Unimplemented)]);
    let id = berth.create(&block("data", 1)).unwrap().volume_id;
    berth.expand(&id, 2 * MI).unwrap();
    // Uncertain, so that the caller tries again after the agent's upgrade.
    refused(berth.modify(&id, &[("provisioning", "thin")]), Unavailable, &["too old"]);
    berth.delete(&id).unwrap();
    assert_eq!(cluster.counts(), [0]);
}

#[test]
fn a_code_that_is_not_the_nodes_own_becomes_unavailable() {
    let cluster = Cluster::start(&["64Mi"]);
    let id = cluster.controller.create(&block("data", 1)).unwrap().volume_id;
    let faults = &[
        ("CreateVolume", ResourceExhausted),
        ("ControllerModifyVolume", InvalidArgument),
        ("ControllerExpandVolume", Internal),
        ("DeleteVolume", Unknown),
        ("GetVolume", NotFound),
    ];
    let (berth, _proxy) = behind_proxy(&cluster, faults);
    refused(berth.create(&block("more", 1)), Unavailable, &["injected"]);
    refused(berth.modify(&id, &[]), Unavailable, &["injected"]);
    refused(berth.expand(&id, 2 * MI), Unavailable, &["injected"]);
    refused(berth.delete(&id), Unavailable, &["injected"]);
    refused(berth.get(&id), Unavailable, &["injected"]);
}
