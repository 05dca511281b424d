//! Agents that only report their volumes, so that one machine can give a controller 1,000 of them.

use std::{convert::Infallible, fs, sync::Arc};

use tokio_stream::StreamExt;
use tonic::transport::{self, Certificate, Identity, ServerTlsConfig, server::TcpIncoming};

use super::launch;
use crate::support::*;

pub const AGENTS: usize = 1000;
const VOLUMES_EACH: usize = 100;

/// Serves `Agent.Watch` with one inventory, modelled on a real agent's report of a real volume.
fn simulate(number: usize, model: &own::Volume, pool: &own::Pool, tls: ServerTlsConfig) -> String {
    let node = format!("node-{number:04}");
    let volume = |index: usize| {
        let serial = number * VOLUMES_EACH + index;
        own::Volume {
            id: format!(
                "v-{number:016x}-{}-{:016x}-{serial:016x}",
                &model.id[19..27],
                xxhash_rust::xxh3::xxh3_64(&serial.to_le_bytes())
            ),
            name: format!("pvc-{serial:036}"),
            claim: format!("production/data-database-{serial}"),
            cluster: format!("{:036}", 0),
            node: node.clone(),
            ..model.clone()
        }
    };
    let pools = vec![own::Pool { node: node.clone(), ..pool.clone() }];
    let inventory = Arc::new(own::Inventory {
        changed: (0..VOLUMES_EACH).map(volume).collect(),
        node,
        pools,
        ..Default::default()
    });
    let watch = tower::service_fn(move |_: tonic::Request<own::WatchRequest>| {
        let stream = tokio_stream::once(Ok(own::Inventory::clone(&inventory))).chain(tokio_stream::pending());
        std::future::ready(Ok(tonic::Response::new(stream)))
    });
    let service = tower::service_fn(move |request: axum::http::Request<tonic::body::Body>| {
        let watch = watch.clone();
        async move {
            Ok::<_, Infallible>(
                tonic::server::Grpc::new(tonic_prost::ProstCodec::default()).server_streaming(watch, request).await,
            )
        }
    });
    let address = new_address();
    let incoming = RUNTIME.block_on(async { TcpIncoming::bind(address.parse().unwrap()).unwrap() });
    RUNTIME.spawn(transport::Server::builder().tls_config(tls).unwrap().serve_with_incoming(service, incoming));
    address
}

pub struct SimulatedAgents {
    peers: Vec<String>,
    /// Of them all.
    room: u64,
}

impl SimulatedAgents {
    /// With the certificates in the sandbox's `tls`.
    pub fn start(sandbox: &Arc<Sandbox>) -> Self {
        // They take two descriptors each.
        run("prlimit", &["--pid", &std::process::id().to_string(), "--nofile=8192:"]);
        let real = Server::serve(sandbox, &["--pool", "default=dir:model"]);
        real.create(&Spec::new("model", "ext4", MI)).unwrap();
        let mut admin = own::admin_client::AdminClient::new(real.0.clone());
        let model = call(admin.list_volumes(own::ListVolumesRequest::default())).unwrap().volumes.remove(0);
        let pool = call(admin.list_pools(own::ListPoolsRequest {})).unwrap().pools.remove(0);
        let [ca, certificate, key] =
            ["ca.crt", "tls.crt", "tls.key"].map(|name| fs::read(sandbox.path("tls/node").join(name)).unwrap());
        let tls = ServerTlsConfig::new()
            .identity(Identity::from_pem(certificate, key))
            .client_ca_root(Certificate::from_pem(ca));
        let peers = (0..AGENTS).map(|number| simulate(number, &model, &pool, tls.clone())).collect();
        Self { peers, room: pool.available_thick_bytes * AGENTS as u64 }
    }

    /// Returns once it has heard them all.
    pub fn controller(&self, program: &'static str, sandbox: &Arc<Sandbox>) -> Server {
        let flags = ["controller", "--tls-dir", "tls/controller", "--peer", &self.peers.join(",")];
        let berth = launch(program, sandbox, "large", &flags);
        eventually("all agents are heard", || berth.capacity(&[]).unsigned_abs() == self.room);
        berth
    }
}
