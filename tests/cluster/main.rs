//! A controller and several agents, each a process of its own, on loopback.

#[path = "../support/mod.rs"]
mod support;

mod backups;
mod conflicts;
mod dead_nodes;
mod identities;
mod kubernetes;
mod names;
mod proxy;
mod routing;
mod security;
mod snapshots;
mod transfers;

use std::sync::Arc;

use support::*;

struct Cluster {
    controller: Server,
    nodes: Vec<Server>,
    addresses: Vec<String>,
}

impl Cluster {
    /// The nodes `a`, `b` and so on, with pools of these sizes.
    fn start(sizes: &[&str]) -> Self {
        Self::with_nodes(&["a", "b", "c"].into_iter().zip(sizes.iter().copied()).collect::<Vec<_>>())
    }

    /// The same, with reflinks.
    fn on_xfs(sizes: &[&str]) -> Self {
        let sandbox = Arc::new(Sandbox::new());
        (0..sizes.len()).for_each(|index| drop(sandbox.disk(&format!("pool{index}"), "xfs", GI)));
        Self::within(sandbox, &["a", "b", "c"].into_iter().zip(sizes.iter().copied()).collect::<Vec<_>>())
    }

    fn with_nodes(nodes: &[(&str, &str)]) -> Self {
        Self::within(Arc::new(Sandbox::new()), nodes)
    }

    fn within(sandbox: Arc<Sandbox>, nodes: &[(&str, &str)]) -> Self {
        run(BERTH, &["certs", text(&sandbox.path("tls"))]);
        let addresses: Vec<_> = nodes.iter().map(|_| new_address()).collect();
        let nodes = nodes.iter().zip(&addresses).enumerate().map(|(index, ((id, size), address))| {
            let pool = format!("default=dir:pool{index},size={size}");
            let args = ["node", "--node-id", id, "--pool", &pool, "--listen", address, "--tls-dir", "tls/node"];
            Server::launch(&sandbox, &format!("node{index}"), &args)
        });
        Self { nodes: nodes.collect(), controller: controller(&sandbox, "controller", &addresses), addresses }
    }

    fn second_controller(&self) -> Server {
        controller(&self.controller.sandbox, "second", &self.addresses)
    }

    /// How many volumes each node holds, by its own word.
    fn counts(&self) -> Vec<usize> {
        self.nodes.iter().map(|node| node.ids().len()).collect()
    }

    fn await_node(&self, node: &str, up: bool) {
        let room = || self.controller.try_capacity_at(Some(node), &[]).map_or(0, |reply| reply.available_capacity);
        // Just after an agent's restart, the controller may still trust the connection that has ended.
        let request = || own::ListUsageRequest { node: node.into() };
        let answers =
            || call(own::admin_client::AdminClient::new(self.controller.0.clone()).list_usage(request())).is_ok();
        eventually("the controller has noticed", || if up { answers() && room() > 0 } else { room() == 0 });
    }
}

fn controller(sandbox: &Arc<Sandbox>, name: &str, peers: &[String]) -> Server {
    let peers = peers.iter().flat_map(|peer| ["--peer", peer]);
    Server::launch(
        sandbox,
        name,
        &["controller", "--tls-dir", "tls/controller"].into_iter().chain(peers).collect::<Vec<_>>(),
    )
}

fn block(name: &str, mebibytes: i64) -> Spec {
    Spec::new(name, "block", mebibytes * MI)
}

fn node_of(volume: &csi::Volume) -> &str {
    &volume.accessible_topology[0].segments["berth.csi.local/node"]
}
