//! A real etcd and kube-apiserver, behind a proxy that can inject faults.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::Request,
    http::{self, Method},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{RUNTIME, eventually, new_host};

pub const PVS: &str = "/api/v1/persistentvolumes";
pub const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const NODES: &str = "/api/v1/nodes";

#[derive(Clone)]
pub enum Fault {
    Status(u16),
    Hang,
    /// Edits the real answer.
    Edit(Arc<dyn Fn(&mut Value) + Send + Sync>),
}

type Faults = Box<dyn Fn(&str) -> Option<Fault> + Send>;

#[derive(Default)]
struct Proxy {
    faults: Option<Faults>,
    /// Each request as `METHOD URI`.
    seen: Vec<String>,
}

/// Killed when dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

pub struct ApiServer {
    dir: PathBuf,
    host: String,
    client: kube::Client,
    proxy: Arc<Mutex<Proxy>>,
    processes: Vec<Running>,
    _proxying: AbortOnDropHandle<()>,
}

async fn forward(client: kube::Client, proxy: Arc<Mutex<Proxy>>, request: Request) -> Response {
    let line = format!("{} {}", request.method(), request.uri());
    let fault = {
        let mut proxy = proxy.lock().unwrap();
        proxy.seen.push(line.clone());
        proxy.faults.as_ref().and_then(|faults| faults(&line))
    };
    let refusal = |code: u16| {
        let status = json!({"kind": "Status", "status": "Failure", "code": code, "reason": if code == 404 { "NotFound" } else { "" }, "message": "injected"});
        (http::StatusCode::from_u16(code).unwrap(), status.to_string()).into_response()
    };
    match fault {
        Some(Fault::Status(code)) => return refusal(code),
        Some(Fault::Hang) => std::future::pending().await,
        Some(Fault::Edit(_)) | None => {}
    }
    let (mut parts, body) = request.into_parts();
    parts.headers.remove("host");
    let body = to_bytes(body, usize::MAX).await.unwrap().to_vec();
    let Ok(response) = client.send(http::Request::from_parts(parts, body.into())).await else { return refusal(502) };
    let response = response.map(Body::new);
    let Some(Fault::Edit(edit)) = fault else { return response };
    let mut answer = serde_json::from_slice(&to_bytes(response.into_body(), usize::MAX).await.unwrap()).unwrap();
    edit(&mut answer);
    answer.to_string().into_response()
}

impl ApiServer {
    /// Writes `kubeconfig` in `dir`, which leads through the proxy.
    pub fn start(dir: &Path) -> Self {
        let (host, proxy) = (new_host(), Arc::<Mutex<Proxy>>::default());
        let mut config = kube::Config::new(format!("https://{host}:16443").parse().unwrap());
        (config.accept_invalid_certs, config.default_retry, config.auth_info.token) =
            (true, false, Some("admin".into()));
        let client = RUNTIME.block_on(async { kube::Client::try_from(config).unwrap() });
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind(format!("{host}:16080"))).unwrap();
        let (upstream, state) = (client.clone(), proxy.clone());
        let router = Router::new().fallback(move |request| forward(upstream.clone(), state.clone(), request));
        let proxying = AbortOnDropHandle::new(RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() }));
        let kubeconfig = json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{host}:16080")}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        });
        fs::write(dir.join("kubeconfig"), kubeconfig.to_string()).unwrap();
        fs::write(dir.join("tokens"), "admin,admin,1,system:masters\n").unwrap();
        super::run(
            "openssl",
            &["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", super::text(&dir.join("accounts.key"))],
        );
        let mut server = Self { dir: dir.into(), host, client, proxy, processes: Vec::new(), _proxying: proxying };
        server.start_empty();
        server
    }

    /// Also stands for the loss of etcd.
    pub fn start_empty(&mut self) {
        self.processes.clear();
        let _ = fs::remove_dir_all(self.dir.join("etcd"));
        let (host, spawn) = (&self.host, |command: String| {
            let (program, flags) = command.split_once(' ').unwrap();
            let log = File::create(self.dir.join(format!("{program}.log"))).unwrap();
            let child = Command::new(program).args(flags.split_whitespace()).current_dir(&self.dir).stderr(log).spawn();
            Running(
                child.unwrap_or_else(|error| panic!("these tests need {program}; `make test` installs it: {error}")),
            )
        });
        self.processes = vec![
            spawn(format!(
                "etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls http://{host}:12379 --advertise-client-urls http://{host}:12379
                 --listen-peer-urls http://{host}:12380 --initial-advertise-peer-urls http://{host}:12380 --initial-cluster default=http://{host}:12380"
            )),
            spawn(format!(
                "kube-apiserver --etcd-servers http://{host}:12379 --bind-address {host} --advertise-address {host} --secure-port 16443
                 --endpoint-reconciler-type none --cert-dir certificates --token-auth-file tokens --authorization-mode RBAC
                 --service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer berth
                 --service-cluster-ip-range 10.96.0.0/24 --enable-priority-and-fairness=false
                 --disable-admission-plugins ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection"
            )),
        ];
        let has =
            |namespace| self.try_call(Method::GET, &format!("/api/v1/namespaces/{namespace}"), &Value::Null).is_ok();
        eventually("the API server is ready", || has("default") && has("kube-system"));
    }

    /// Kubernetes' own controller that binds claims and releases volumes. It does not go through the proxy.
    pub fn start_binder(&mut self) {
        let cluster = json!({"server": format!("https://{}:16443", self.host), "insecure-skip-tls-verify": true});
        let kubeconfig = json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "admin"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        fs::write(self.dir.join("binder.kubeconfig"), kubeconfig.to_string()).unwrap();
        // Some bindings take several syncs, which are 15 s apart by default.
        let flags = "--kubeconfig binder.kubeconfig --controllers persistentvolume-binder-controller --leader-elect=false \
            --secure-port 0 --flex-volume-plugin-dir plugins --kube-api-qps 200 --pvclaimbinder-sync-period 1s";
        let mut binder = Command::new("kube-controller-manager");
        binder
            .args(flags.split_whitespace())
            .current_dir(&self.dir)
            .stderr(File::create(self.dir.join("binder.log")).unwrap());
        self.processes.push(Running(binder.spawn().expect("`make test` installs kube-controller-manager")));
    }

    pub fn try_call(&self, method: Method, path: &str, body: &Value) -> Result<Value, kube::Error> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        RUNTIME.block_on(self.client.request(
            http::Request::builder().method(method).uri(path).header("content-type", kind).body(body).unwrap(),
        ))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.try_call(Method::GET, path, &Value::Null).unwrap()
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: Value) -> Value {
        self.try_call(Method::POST, path, &object).unwrap()
    }

    #[track_caller]
    pub fn patch(&self, path: &str, name: &str, patch: Value) -> Value {
        self.try_call(Method::PATCH, &format!("{path}/{name}"), &patch).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, path: &str, name: &str) {
        self.try_call(Method::DELETE, &format!("{path}/{name}?gracePeriodSeconds=0"), &Value::Null).unwrap();
    }

    pub fn names(&self, path: &str) -> Vec<String> {
        self.get(path)["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item["metadata"]["name"].as_str().unwrap().into())
            .collect()
    }

    /// Each one as `TYPE OBJECT: MESSAGE`.
    pub fn events(&self, reason: &str) -> Vec<String> {
        let line = |event: &Value| {
            ["/type", "/involvedObject/name", "/message"]
                .map(|field| event.pointer(field).unwrap().as_str().unwrap().to_owned())
        };
        let events = self.get(&format!("/api/v1/events?fieldSelector=reason={reason}"));
        events["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .map(|[kind, object, message]| format!("{kind} {object}: {message}"))
            .collect()
    }

    /// `faults` is asked about each request through the proxy, as `METHOD URI`.
    pub fn inject(&self, faults: impl Fn(&str) -> Option<Fault> + Send + 'static) {
        self.proxy.lock().unwrap().faults = Some(Box::new(faults));
    }

    pub fn heal(&self) {
        self.inject(|_| None);
    }

    /// The requests through the proxy since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.proxy.lock().unwrap().seen)
    }

    pub fn add_node(&self, name: &str) {
        self.create(NODES, json!({"metadata": {"name": name, "labels": {"berth.csi.local/node": name}}}));
    }

    /// A PersistentVolume as the provisioner writes it, and a claim bound to it. Both are called `name`.
    pub fn bind(&self, name: &str, volume: &super::csi::Volume) {
        let mut spec = json!({
            "capacity": {"storage": volume.capacity_bytes.to_string()},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"kind": "PersistentVolumeClaim", "namespace": "default", "name": name},
            "csi": {"driver": "berth.csi.local", "volumeHandle": volume.volume_id, "volumeAttributes": volume.volume_context},
        });
        for (key, node) in volume.accessible_topology.iter().flat_map(|topology| &topology.segments) {
            spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [node]}]}]}});
        }
        self.create(PVS, json!({"metadata": {"name": name}, "spec": spec}));
        self.add_claim(name, name);
    }

    /// Unbound if `volume` is empty.
    pub fn add_claim(&self, name: &str, volume: &str) -> Value {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}, "volumeName": volume});
        self.create(CLAIMS, json!({"metadata": {"name": name}, "spec": spec}))
    }

    /// Registers a webhook called `berth`, with the chart's rules, which the controller must serve at `address`.
    pub fn add_webhook(&self, address: &str) {
        let manifest = std::fs::read_to_string("deploy/kubernetes/berth.yaml").unwrap();
        let shipped = manifest.split("\n---\n").find(|it| it.contains("\nkind: MutatingWebhookConfiguration"));
        let shipped: Value = serde_saphyr::from_str(shipped.unwrap()).unwrap();
        let webhook = |shipped: &Value| {
            let path = shipped["clientConfig"]["service"]["path"].as_str().unwrap();
            json!({
                "name": shipped["name"],
                "clientConfig": {"url": format!("https://{address}{path}")},
                "rules": shipped["rules"],
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "failurePolicy": shipped["failurePolicy"],
            })
        };
        let webhooks: Vec<_> = shipped["webhooks"].as_array().unwrap().iter().map(webhook).collect();
        self.create(
            "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
            json!({"metadata": {"name": "berth"}, "webhooks": webhooks}),
        );
    }
}

/// A pod that uses these claims.
pub fn pod(name: &str, claims: &[&str]) -> Value {
    let volume = |(index, claim)| json!({"name": format!("v{index}"), "persistentVolumeClaim": {"claimName": claim}});
    let volumes: Vec<_> = claims.iter().enumerate().map(volume).collect();
    json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "main", "image": "none"}], "volumes": volumes}})
}
