//! The admission webhook's HTTPS server.
//!
//! Each controller makes a key that never leaves its memory, and adds the certificate to the
//! webhook's configuration. So there is no Secret, however the other certificates are managed.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::Uri,
    routing::post,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration, WebhookClientConfig},
};
use kube::{Api, api::Patch};
use parking_lot::RwLock;
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::Admission;
use crate::{
    cluster::{Failure, self_signed},
    kubernetes::api,
};

const CHECK_PAUSE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Those of controllers that have gone drop out as new ones come.
const MOST_CERTIFICATES: usize = 16;
const PEM_END: &str = "-----END CERTIFICATE-----\n";
/// Above the API server's limit for an object.
const LARGEST_REVIEW: usize = 8 << 20;

pub struct Webhook {
    pub admission: Arc<Admission>,
    /// The MutatingWebhookConfiguration's name.
    pub configuration: String,
}

struct Certificate {
    host: String,
    pem: String,
    server: Arc<ServerConfig>,
}

fn host_of(config: &WebhookClientConfig) -> Option<String> {
    let by_url = || Some(config.url.as_ref()?.parse::<Uri>().ok()?.host()?.trim_matches(['[', ']']).into());
    config.service.as_ref().map(|service| format!("{}.{}.svc", service.name, service.namespace)).or_else(by_url)
}

impl Webhook {
    pub async fn serve(self, listener: TcpListener) {
        let certificate = RwLock::new(None);
        let publish = async {
            loop {
                let outcome = self
                    .publish(&certificate)
                    .await
                    .inspect_err(|error| tracing::warn!(%error, "the API server may not trust this webhook"));
                sleep(if outcome.is_ok() { CHECK_PAUSE } else { RETRY_PAUSE }).await;
            }
        };
        tokio::join!(publish, self.accept(listener, &certificate));
    }

    async fn publish(&self, certificate: &RwLock<Option<Certificate>>) -> Result<(), Failure> {
        let all = Api::<MutatingWebhookConfiguration>::all(self.admission.client.clone());
        let configuration = api::ask(all.get(&self.configuration)).await?;
        let webhooks = configuration.webhooks.unwrap_or_default();
        let first = webhooks.first().ok_or("its configuration has no webhook")?;
        let host = host_of(&first.client_config).ok_or("its configuration names no host")?;
        if certificate.read().as_ref().is_none_or(|made| made.host != host) {
            let (pem, server) = self_signed(&host)?;
            *certificate.write() = Some(Certificate { host, pem, server });
        }
        let pem = certificate.read().as_ref().map(|made| made.pem.clone()).unwrap_or_default();
        let with_ours = |webhook: &MutatingWebhook| {
            let bundle = String::from_utf8_lossy(webhook.client_config.ca_bundle.as_ref().map_or(&[], |it| &it.0));
            let all = [pem.as_str()].into_iter().chain(bundle.split_inclusive(PEM_END)).take(MOST_CERTIFICATES);
            let config = json!({"caBundle": ByteString(all.collect::<String>().into())});
            (!bundle.contains(&pem)).then(|| json!({"name": webhook.name, "clientConfig": config}))
        };
        let webhooks: Vec<_> = webhooks.iter().filter_map(with_ours).collect();
        if webhooks.is_empty() {
            return Ok(());
        }
        let version = configuration.metadata.resource_version;
        let patch = Patch::Strategic(json!({"metadata": {"resourceVersion": version}, "webhooks": webhooks}));
        api::ask(all.patch(&self.configuration, &Default::default(), &patch)).await?;
        tracing::info!(configuration = self.configuration, "published the webhook's certificate");
        Ok(())
    }

    async fn accept(&self, listener: TcpListener, certificate: &RwLock<Option<Certificate>>) {
        let answer = async |State(admission): State<Arc<Admission>>, Json(review): Json<Value>| {
            Json(admission.review(&review).await)
        };
        let evict = async |State(admission): State<Arc<Admission>>, Json(review): Json<Value>| {
            Json(admission.review_eviction(&review).await)
        };
        let router = Router::new()
            .route("/pods", post(answer))
            .route("/evictions", post(evict))
            .layer(DefaultBodyLimit::max(LARGEST_REVIEW))
            .with_state(self.admission.clone());
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            let Some(acceptor) = certificate.read().as_ref().map(|made| TlsAcceptor::from(made.server.clone())) else {
                continue;
            };
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(async move {
                let _ = stream.set_nodelay(true);
                if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
                    let _ =
                        auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await;
                }
            });
        }
    }
}
