//! The pod that has both claims of an import, and copies or compares them.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use kube::{ResourceExt, api::LogParams};
use serde_json::json;

use super::{Kubernetes, ask, pods, unless, volume_name};
use crate::{
    cli::{Outcome, tell},
    objects::key_of,
    volume::TOPOLOGY_KEY,
};

const POLL: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(600);
const PATIENCE_BEFORE_TELLING: Duration = Duration::from_secs(20);
/// All within the baseline of Pod Security.
const CAPABILITIES: [&str; 6] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"];

pub struct Copier<'a> {
    pub kubernetes: &'a Kubernetes,
    pub old: &'a PersistentVolumeClaim,
    pub source: &'a PersistentVolume,
    /// The key of the new claim, and of the pod.
    pub scratch: String,
    pub image: String,
    pub node: Option<String>,
}

fn why_it_waits(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Pending"))?;
    let waiting = status.container_statuses.iter().flatten().find_map(|it| it.state.as_ref()?.waiting.clone());
    let unscheduled = || status.conditions.iter().flatten().find_map(|condition| condition.message.clone());
    Some(waiting.and_then(|it| it.message.or(it.reason)).or_else(unscheduled).unwrap_or("it is pending".into()))
}

impl Copier<'_> {
    /// A copy is good only if nothing else has had the claim since it began.
    pub async fn expect_unused(&self) -> Outcome {
        let key = key_of(&self.old.metadata);
        let users = self.kubernetes.users_of(&key).await?;
        match users.iter().find(|pod| !pods::is_finished(pod) && key_of(&pod.metadata) != self.scratch) {
            Some(pod) => {
                Err(format!("the pod {} uses the claim {key}; stop its workload first", pod.name_any()).into())
            }
            None => Ok(()),
        }
    }

    pub async fn wait_a_moment(&self, since: Instant, why: &str) -> Outcome {
        tokio::time::sleep(POLL).await;
        if since.elapsed() > PATIENCE { Err(why.into()) } else { self.expect_unused().await }
    }

    async fn remove_pod(&self) -> Outcome {
        let (pods, name) = self.kubernetes.object::<Pod>(&self.scratch)?;
        let Some(pod) = self.kubernetes.pod(&self.scratch).await? else { return Ok(()) };
        unless(&[404], ask(pods.delete(name, &Default::default())).await)?;
        self.kubernetes.await_end_of(&pod).await
    }

    /// Removes the pod and the copy of an earlier try.
    pub async fn clear(&self) -> Outcome {
        self.remove_pod().await?;
        while let Some(claim) = self.kubernetes.claim(&self.scratch).await? {
            let (claims, name) = self.kubernetes.object::<PersistentVolumeClaim>(&self.scratch)?;
            if let Some(pv) = volume_name(&claim) {
                unless(&[404], self.kubernetes.set_policy(pv, "Delete").await)?;
            }
            unless(&[404], ask(claims.delete(name, &Default::default())).await)?;
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Where the old volume's node is fixed, its taints are no reason to stay away.
    fn is_bound_to_a_node(&self) -> bool {
        let affinity = self.source.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
        let terms = affinity.iter().flat_map(|it| &it.node_selector_terms);
        let mut keys = terms.flat_map(|it| it.match_expressions.iter().chain(&it.match_fields).flatten());
        self.node.is_some() || keys.any(|it| !it.key.contains("zone") && !it.key.contains("region"))
    }

    fn manifest(&self, name: &str, check: bool) -> serde_json::Value {
        let is_block = self.old.spec.as_ref().is_some_and(|spec| spec.volume_mode.as_deref() == Some("Block"));
        let (list, place) = if is_block { ("volumeDevices", "devicePath") } else { ("volumeMounts", "mountPath") };
        let args: Vec<_> = ["copy-claim", "/old", "/new"].into_iter().chain(check.then_some("--check")).collect();
        let container = json!({
            "name": "copy",
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "args": args,
            list: [{"name": "old", place: "/old"}, {"name": "new", place: "/new"}],
            "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
            "securityContext": {"runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": CAPABILITIES}},
        });
        let spec = json!({
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            "nodeSelector": self.node.as_ref().map(|node| json!({TOPOLOGY_KEY: node.trim()})),
            "tolerations": self.is_bound_to_a_node().then(|| json!([{"operator": "Exists"}])),
            "containers": [container],
            "volumes": [
                {"name": "old", "persistentVolumeClaim": {"claimName": self.old.name_any(), "readOnly": true}},
                {"name": "new", "persistentVolumeClaim": {"claimName": name}},
            ],
        });
        // A service mesh's sidecar would keep the pod from ending.
        let annotations = json!({"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"});
        json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec})
    }

    pub async fn run(&self, check: bool) -> Outcome {
        let (pods, name) = self.kubernetes.object::<Pod>(&self.scratch)?;
        let mut pod =
            ask(pods.create(&Default::default(), &serde_json::from_value(self.manifest(name, check))?)).await?;
        let (start, mut told) = (Instant::now(), None);
        while !pods::is_finished(&pod) {
            let why = why_it_waits(&pod);
            if let Some(why) = why.as_ref().filter(|_| start.elapsed() > PATIENCE_BEFORE_TELLING && why != told) {
                tell(format!("the pod {} waits: {why}", self.scratch));
                told = Some(why.clone());
            }
            let since = if why.is_some() { start } else { Instant::now() };
            self.wait_a_moment(since, &format!("its pod does not start: {}", why.unwrap_or_default())).await?;
            pod = ask(pods.get(name)).await?;
        }
        if pod.status.as_ref().and_then(|status| status.phase.as_deref()) != Some("Succeeded") {
            let log = ask(pods.logs(name, &LogParams { tail_lines: Some(5), ..Default::default() })).await;
            let why =
                log.ok().filter(|log| !log.is_empty()).or(pod.status.and_then(|it| it.message)).unwrap_or_default();
            let hint = if why.contains("No space left") { "; give a larger --size" } else { "" };
            return Err(format!("{}{hint}", why.trim().trim_start_matches("berth: ").escape_debug()).into());
        }
        self.remove_pod().await
    }
}
