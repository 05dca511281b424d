//! Uncached calls to the API server. Each has a deadline, and a list is whole or an error.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::{Api, Client, Config, Resource, api::ListParams, core::Request};
use serde::{Deserialize, de::DeserializeOwned};

use super::caches::Slim;
use crate::cluster::root_cause;

const DEADLINE: Duration = Duration::from_secs(10);
const PAGE: u32 = 500;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    #[error("no configuration for the Kubernetes API: {0}; run in a pod, or set KUBECONFIG")]
    Unconfigured(String),
    #[error("the Kubernetes API answered {code}: {message}; check the API server and the controller's role")]
    Refused { code: u16, message: String },
    #[error("the Kubernetes API cannot be reached: {0}; check the API server")]
    Failed(String),
    #[error("the Kubernetes API did not answer in time; try again")]
    TimedOut,
    #[error("the list at {0} cannot be trusted: {1}; try again")]
    Doubtful(String, &'static str),
}

impl ApiError {
    pub fn has_code(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }
}

pub async fn connect() -> Result<Client, ApiError> {
    let mut config = Config::infer().await.map_err(|error| ApiError::Unconfigured(error.to_string()))?;
    // Callers repeat by themselves, and an admission must be refused while the API server still waits.
    config.default_retry = false;
    Client::try_from(config).map_err(|error| ApiError::Unconfigured(error.to_string()))
}

pub async fn ask<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    tokio::time::timeout(DEADLINE, call).await.map_err(|_| ApiError::TimedOut)?.map_err(|error| match error {
        kube::Error::Api(status) => ApiError::Refused { code: status.code, message: status.message },
        other => ApiError::Failed(root_cause(&other)),
    })
}

/// An object that has no namespace.
pub async fn get<T: Slim>(client: &Client, name: &str) -> Result<Option<T>, ApiError> {
    Ok(ask(Api::<T::Full>::all(client.clone()).get_opt(name)).await?.map(T::of))
}

#[derive(Deserialize)]
struct Page<K> {
    metadata: ListMeta,
    items: Vec<K>,
}

pub fn path_of<K: Resource<DynamicType = ()>>() -> String {
    K::url_path(&(), None)
}

/// Shows `each` every object at `path`, as of one revision, which it returns.
pub async fn list<K: DeserializeOwned>(
    client: &Client,
    path: &str,
    params: ListParams,
    mut each: impl FnMut(K),
) -> Result<String, ApiError> {
    let (mut params, mut revision) = (params.limit(PAGE), None);
    let doubt = |why| Err(ApiError::Doubtful(path.into(), why));
    loop {
        let request = Request::new(path).list(&params).map_err(|error| ApiError::Failed(error.to_string()))?;
        let Page { metadata, items } = ask(client.request::<Page<K>>(request)).await?;
        let Some(now) = metadata.resource_version.filter(|now| revision.get_or_insert(now.clone()) == now) else {
            return doubt("its pages are not of one revision");
        };
        items.into_iter().for_each(&mut each);
        params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return if metadata.remaining_item_count > Some(0) { doubt("it broke off between pages") } else { Ok(now) };
        }
    }
}
