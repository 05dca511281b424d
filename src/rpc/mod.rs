//! The gRPC edge: protobuf in, typed requests out, and one exhaustive map from errors to codes.

mod admin;
mod backups;
mod call;
mod catalogue;
mod certificate;
mod csi;
mod metrics;
mod page;
mod peer;
mod reply;
mod request;
mod routed_status;
mod socket;
mod sources;
mod status;

use std::{path::PathBuf, sync::Arc};

pub use call::Calls;
pub use certificate::AgentIdentity;
use csi::identity::Identity;
pub use csi::{identity::DriverName, routed::Routed};
pub use metrics::{CertificateMetrics, ClusterMetrics, NodeMetrics};
pub use peer::transfer::Transfers;
use peer::{agent, consent};
pub use reply::{check, disk};
pub use socket::serve_on_loopback;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::{
    node::Node,
    proto::{
        berth::{
            admin_server::{Admin, AdminServer},
            agent_server::AgentServer,
            custodian_server::CustodianServer,
            sweeper_server::SweeperServer,
            transfer_server::TransferServer,
        },
        csi::{
            controller_server::{Controller, ControllerServer},
            group_controller_server::{GroupController, GroupControllerServer},
            identity_server::IdentityServer,
            node_server::NodeServer,
            snapshot_metadata_server::{SnapshotMetadata, SnapshotMetadataServer},
        },
    },
};

/// Answers calls from one node's own volumes.
#[derive(Clone)]
pub struct Local {
    pub node: Arc<Node>,
    pub calls: Calls,
    socket: PathBuf,
    /// `None` with no network.
    identity: Option<AgentIdentity>,
    consents: Arc<consent::Consents>,
    /// Whether the caller is the controller.
    is_routed: bool,
}

impl Local {
    pub fn new(node: Arc<Node>, calls: Calls, socket: PathBuf, identity: Option<AgentIdentity>) -> Self {
        Self { node, calls, socket, identity, consents: Arc::default(), is_routed: false }
    }

    pub fn socket_routes(&self, name: DriverName) -> Routes {
        controller_routes(self)
            .add_service(IdentityServer::new(Identity { name, calls: self.calls.clone() }))
            .add_service(NodeServer::new(self.clone()))
    }

    /// Mounting is for the node's own socket alone.
    pub fn network_routes(&self, transfers: Arc<Transfers>, stop: CancellationToken) -> Routes {
        let agent = agent::AgentService { local: self.clone(), holds: Arc::default(), transfers, stop };
        controller_routes(&Self { is_routed: true, ..self.clone() })
            .add_service(AgentServer::new(agent.clone()))
            .add_service(CustodianServer::new(agent.clone()))
            .add_service(SweeperServer::new(agent.clone()))
            .add_service(TransferServer::new(agent))
    }
}

impl Routed {
    pub fn socket_routes(&self, name: DriverName) -> Routes {
        controller_routes(self).add_service(IdentityServer::new(Identity { name, calls: self.calls.clone() }))
    }
}

/// What a node and a cluster both serve.
fn controller_routes(server: &(impl Controller + GroupController + SnapshotMetadata + Admin + Clone)) -> Routes {
    Routes::new(ControllerServer::new(server.clone()))
        .add_service(GroupControllerServer::new(server.clone()))
        .add_service(SnapshotMetadataServer::new(server.clone()))
        .add_service(AdminServer::new(server.clone()))
}
