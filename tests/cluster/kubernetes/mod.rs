//! A controller with a real API server. There is no kubelet or scheduler, so the tests play their parts.

mod admission;
mod authority;
mod backups;
mod conflicts;
mod drains;
mod evacuation;
mod failover;
mod forgetting;
mod guards;
mod monitoring;
mod move_checks;
mod moves;
mod plugin;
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

    /// Runs the client as `kubectl berth`, at the controller's socket.
    fn plugin(&self, args: &[&str]) -> std::process::Output {
        self.plugin_command(args).output().unwrap()
    }

    fn plugin_command(&self, args: &[&str]) -> std::process::Command {
        let mut command = self.controller.command();
        std::os::unix::process::CommandExt::arg0(&mut command, "kubectl-berth").args(args);
        command
    }

    #[track_caller]
    fn plugin_json(&self, args: &[&str]) -> serde_json::Value {
        let output = self.plugin(&[args, &["-o", "json"]].concat());
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Has the PersistentVolume of `provision` deleted with its claim, and waits for the binder.
    fn await_bound(&self, name: &str) {
        self.api.patch(PVS, name, json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
        self.api.patch(CLAIMS, name, json!({"metadata": {"labels": {"app": "db"}, "annotations": {"note": "mine"}}}));
        eventually("the claim is bound", || self.api.get(&format!("{CLAIMS}/{name}"))["status"]["phase"] == "Bound");
    }

    /// The PersistentVolume that the claim is bound to, if there are both.
    fn pv_of(&self, claim: &str) -> Option<serde_json::Value> {
        let get = |path: String| self.api.try_call("GET".parse().unwrap(), &path, &serde_json::Value::Null).ok();
        get(format!("{PVS}/{}", get(format!("{CLAIMS}/{claim}"))?["spec"]["volumeName"].as_str()?))
    }

    /// Cuts the plugin off from the API server at its `step`th change of a claim or volume. False if it had fewer.
    fn is_cut_off_at(&self, step: usize, args: &[&str]) -> bool {
        let count = std::sync::atomic::AtomicUsize::new(0);
        self.api.inject(move |request| {
            let counts =
                request.contains("persistentvolume") && !request.contains("watch") && !request.contains("dryRun");
            let is_step = counts && (is_soak() || !request.starts_with("GET"));
            let before = count.fetch_add(is_step.into(), std::sync::atomic::Ordering::Relaxed);
            (is_step && before >= step).then_some(Fault::Status(500))
        });
        let output = self.plugin(args);
        self.api.heal();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() || complaint.contains("injected"), "{complaint}");
        !output.status.success()
    }

    fn cordon(&self, node: &str, is_cordoned: bool) {
        self.api.patch(NODES, node, json!({"spec": {"unschedulable": is_cordoned}}));
    }

    fn trash(&self, node: usize) -> Vec<serde_json::Value> {
        self.nodes[node].json(&["volume", "list", "--deleted"]).as_array().unwrap().clone()
    }
}
