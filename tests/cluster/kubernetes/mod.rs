//! A controller with a real API server. There is no kubelet or scheduler, so the tests play their parts.

mod admission;
mod authority;
mod backups;
mod conflicts;
mod drains;
mod failover;
mod guards;
mod monitoring;
mod move_checks;
mod moves;
mod standbys;
mod sweeper;

use std::ops::{Deref, DerefMut};

use serde_json::json;

use crate::{
    Cluster, block,
    proxy::{Proxy, Trap},
    support::*,
};

const NAMES: [&str; 3] = ["a", "b", "c"];

struct Lab {
    // Stopped first, since its files lie in the cluster's sandbox.
    api: ApiServer,
    trap: Trap,
    _proxies: Vec<Proxy>,
    cluster: Cluster,
}

impl Deref for Lab {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Lab {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Lab {
    fn start(sizes: &[&str], flags: &[&str]) -> Self {
        Self::around(Cluster::start(sizes), flags)
    }

    fn on_xfs(sizes: &[&str], flags: &[&str]) -> Self {
        Self::around(Cluster::on_xfs(sizes), flags)
    }

    fn around(mut cluster: Cluster, flags: &[&str]) -> Self {
        let (api, trap) = (ApiServer::start(&cluster.controller.path("")), Trap::default());
        NAMES[..cluster.nodes.len()].iter().for_each(|node| api.add_node(node));
        let proxies: Vec<_> = (0..cluster.nodes.len()).map(|node| trap.before(&cluster, node)).collect();
        let peers = proxies.iter().map(|proxy| proxy.address.as_str()).collect::<Vec<_>>().join(",");
        cluster.controller.args.clear();
        let own = [
            "controller",
            "--tls-dir",
            "tls/controller",
            "--kubernetes",
            "default",
            "--lost-after",
            "1s",
            "--peer",
            &peers,
        ];
        cluster.controller.restart_with(&[&own, flags].concat());
        Self { api, trap, _proxies: proxies, cluster }
    }

    /// Creates a block volume with a PersistentVolume and a claim, all called `name`.
    fn provision(&self, name: &str, mebibytes: i64, failover: &str, node: &str) -> (Spec, String) {
        let spec = block(name, mebibytes).with("failover", failover).on(&[node], &[]);
        let volume = self.controller.create(&spec).unwrap();
        self.api.bind(name, &volume);
        (spec, volume.volume_id)
    }

    /// The paths for one node's use of a volume.
    fn at(&self, node: usize, (spec, id): &(Spec, String)) -> Mounted {
        let paths = self.nodes[node].paths(&format!("{id}.{node}"), spec);
        Mounted { id: id.clone(), ..paths }
    }

    /// Repeats the stage, as kubelet does.
    fn mount(&self, node: usize, volume: &(Spec, String)) -> Mounted {
        let at = self.at(node, volume);
        eventually("the volume is staged", || self.nodes[node].stage(&at).is_ok());
        self.nodes[node].publish(&at, false).unwrap();
        at
    }

    fn fill(&self, node: usize, volume: &(Spec, String), seed: u8) {
        let at = self.mount(node, volume);
        write_data(&at.target, seed).unwrap();
        self.nodes[node].unmount(&at);
    }

    /// Writes to the volume on `a`, and kills the controller after this step of its move to `b`.
    fn interrupt_move(&mut self, volume: &(Spec, String), step: &str) {
        self.interrupt_move_with(volume, step, 1);
    }

    fn interrupt_move_with(&mut self, volume: &(Spec, String), step: &str, seed: u8) {
        self.fill(0, volume, seed);
        self.trap.arm(step, true);
        let (client, at) = (Client::clone(&self.nodes[1]), self.at(1, volume));
        std::thread::spawn(move || client.stage(&at));
        eventually("the step is taken", || self.trap.is_holding());
        self.controller.kill();
    }

    fn cordon(&self, node: &str, is_cordoned: bool) {
        self.api.patch(NODES, node, json!({"spec": {"unschedulable": is_cordoned}}));
    }

    fn trash(&self, node: usize) -> Vec<serde_json::Value> {
        self.nodes[node].json(&["volume", "list", "--deleted"]).as_array().unwrap().clone()
    }
}
