//! The cluster's identity: the UID of kube-system. An emptied etcd gets a new one, and so no right to the old volumes.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use super::{ApiError, api};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub async fn read(client: &Client) -> Result<String, ApiError> {
    let namespace = api::ask(Api::<Namespace>::all(client.clone()).get("kube-system")).await?;
    let uid = namespace.metadata.uid.filter(|uid| !uid.is_empty());
    uid.ok_or_else(|| ApiError::Failed("kube-system has no UID".into()))
}

pub async fn learn(client: Client, identity: Arc<OnceLock<String>>) {
    loop {
        match read(&client).await {
            Ok(uid) => return drop(identity.set(uid)),
            Err(error) => {
                tracing::warn!(%error, "the cluster's identity is unknown, so new volumes will never be swept")
            }
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
