//! What the client does with the Kubernetes API, under its caller's own kubeconfig and rights.

mod binding;
mod claims;
mod evacuate;
mod import;
mod import_pod;
mod pods;
mod tunnel;
mod undelete;

use std::{fmt::Debug, path::PathBuf, time::Duration};

use clap::Args;
pub use evacuate::{EvacuateArgs, evacuate};
pub use import::{ImportArgs, import};
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{PersistentVolume, PersistentVolumeClaim},
};
use kube::{
    Api, Config, Resource,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;
pub use undelete::restore_claim;

use super::Outcome;

const NAMESPACE_VARIABLE: &str = "BERTH_NAMESPACE";
const USUAL_NAMESPACE: &str = "berth";
const DEADLINE: Duration = Duration::from_secs(60);
const PAGE: u32 = 500;

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubernetesArgs {
    /// The namespace of the claims [default: the context's]
    #[arg(short, long, global = true, value_name = "NAME")]
    namespace: Option<String>,
    /// The context in the kubeconfig [default: the current one]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The namespace that Berth runs in
    #[arg(long, global = true, env = NAMESPACE_VARIABLE, default_value = USUAL_NAMESPACE, value_name = "NAME")]
    berth_namespace: String,
}

impl KubernetesArgs {
    pub fn from_environment() -> Self {
        let berth_namespace = std::env::var(NAMESPACE_VARIABLE).unwrap_or(USUAL_NAMESPACE.into());
        Self { namespace: None, context: None, kubeconfig: None, berth_namespace }
    }
}

#[derive(Clone)]
pub struct Kubernetes {
    api: kube::Client,
    /// As it was given.
    namespace: Option<String>,
    berth_namespace: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// 0 if there was no answer.
    code: u16,
    message: String,
}

async fn ask<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    let (code, message) = match tokio::time::timeout(DEADLINE, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => (status.code, format!("Kubernetes answers: {}", status.message)),
        Ok(Err(error)) => (0, format!("cannot reach Kubernetes: {}", crate::causes::deepest(&error))),
        Err(_) => (0, "Kubernetes does not answer".into()),
    };
    Err(ApiError { code, message })
}

/// `None` where the answer is one of these codes.
fn unless<T>(codes: &[u16], answer: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    answer.map(Some).or_else(|error| if codes.contains(&error.code) { Ok(None) } else { Err(error) })
}

/// By pages.
async fn list<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, params: ListParams) -> Result<Vec<K>, ApiError> {
    let (mut all, mut params) = (Vec::new(), params.limit(PAGE));
    loop {
        let page = ask(api.list(&params)).await?;
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// A name that no object can have must not become a part of a path.
fn is_name(text: &str) -> bool {
    text.split('.').all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'))
}

fn handle_of(pv: &PersistentVolume) -> Option<&str> {
    Some(&pv.spec.as_ref()?.csi.as_ref()?.volume_handle)
}

fn volume_name(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

/// Also while Kubernetes is yet to say so in its status.
fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    kube::ResourceExt::annotations(claim).contains_key("pv.kubernetes.io/bind-completed")
}

impl Kubernetes {
    pub async fn connect(args: KubernetesArgs) -> Outcome<Self> {
        let KubernetesArgs { namespace, context, kubeconfig, berth_namespace } = args;
        if let Some(wrong) = namespace.iter().chain([&berth_namespace]).find(|name| !is_name(name)) {
            return Err(format!("{wrong:?} is not a namespace's name").into());
        }
        let options = KubeConfigOptions { context, ..Default::default() };
        let config: Outcome<_> = match kubeconfig {
            Some(path) => Ok(Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?),
            None if options.context.is_some() => Ok(Config::from_kubeconfig(&options).await?),
            None => Config::infer().await.map_err(|error| {
                format!("this needs Kubernetes, and there is no kubeconfig: {}", crate::causes::deepest(&error)).into()
            }),
        };
        let mut config = config?;
        // A refused eviction is told to the user, and not tried again in silence.
        config.default_retry = false;
        Ok(Self { api: kube::Client::try_from(config)?, namespace, berth_namespace })
    }

    fn default_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or(self.api.default_namespace())
    }

    /// `None` is all of them.
    pub fn namespace_of_list(&self, is_wide: bool) -> Option<&str> {
        if is_wide { self.namespace.as_deref() } else { Some(self.default_namespace()) }
    }

    /// `NAMESPACE/NAME`, which `which` may be already.
    pub fn claim_key(&self, which: &str) -> String {
        if which.contains('/') { which.into() } else { format!("{}/{which}", self.default_namespace()) }
    }

    /// The API of the namespace in `key`, and the name there.
    fn object<'a, K>(&self, key: &'a str) -> Outcome<(Api<K>, &'a str)>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        let parts = key.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
        let (namespace, name) = parts.ok_or_else(|| format!("{key:?} cannot be the name of a {}", K::kind(&())))?;
        Ok((Api::namespaced(self.api.clone(), namespace), name))
    }

    fn volumes(&self) -> Api<PersistentVolume> {
        Api::all(self.api.clone())
    }

    async fn claim(&self, key: &str) -> Outcome<Option<PersistentVolumeClaim>> {
        let (claims, name) = self.object(key)?;
        Ok(ask(claims.get_opt(name)).await?)
    }
}
