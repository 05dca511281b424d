//! What a claim that has no volume yet will take, by its classes.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::core::Request;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{Placer, placement::is_object_name, room::Load};
use crate::{
    kubernetes::{
        ApiError, api,
        caches::{Claim, key},
    },
    volume::{
        AccessType, Bytes, Encryption, IdType, Map, VolumeName, filesystem_of, placement_of, prefixed_filesystem_of,
    },
};

/// A class cannot change, but it can be made again.
const MEMORY: Duration = Duration::from_secs(10);

/// A StorageClass or a VolumeAttributesClass.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Class {
    provisioner: String,
    volume_binding_mode: String,
    parameters: Map,
}

#[derive(Default)]
pub struct Classes(Mutex<HashMap<String, (Instant, Arc<Class>)>>);

pub(super) struct NewClaim {
    /// `NAMESPACE/NAME`.
    pub key: String,
    /// That of its volume, as the provisioner will give it.
    pub name: VolumeName,
    pub load: Load,
    pub selected_node: Option<String>,
}

impl Placer {
    /// Empty if there is none.
    async fn class(&self, kind: &str, name: &str) -> Result<Arc<Class>, ApiError> {
        let known = self.classes.0.lock().get(&key(kind, name)).filter(|(since, _)| since.elapsed() < MEMORY).cloned();
        if known.is_some() || !is_object_name(name) {
            return Ok(known.map(|(_, class)| class).unwrap_or_default());
        }
        let request = Request::new(format!("/apis/storage.k8s.io/v1/{kind}")).get(name, &Default::default());
        let request = request.map_err(|error| ApiError::Failed(error.to_string()))?;
        let class = match api::ask(self.client.request::<Class>(request)).await {
            Err(error) if error.has_code(404) => return Ok(Arc::default()),
            other => Arc::new(other?),
        };
        let mut all = self.classes.0.lock();
        all.retain(|_, (since, _)| since.elapsed() < MEMORY);
        all.insert(key(kind, name), (Instant::now(), class.clone()));
        Ok(class)
    }

    /// Those of `claims` for which Berth is yet to make a volume, on the node of their pod.
    pub(super) async fn new_claims(
        &self,
        namespace: &str,
        claims: &[(String, Arc<Claim>)],
    ) -> Result<Vec<NewClaim>, ApiError> {
        let mut found = Vec::new();
        for (key, request) in claims.iter().filter_map(|(name, it)| Some((key(namespace, name), it.request.as_ref()?)))
        {
            let Ok(name) = format!("pvc-{}", request.uid).parse() else { continue };
            if self.is_made(&name) || !self.caches.volumes.by_alias(&key).is_empty() {
                continue;
            }
            let class = self.class("storageclasses", &request.class).await?;
            if class.provisioner != self.caches.driver_name || class.volume_binding_mode != "WaitForFirstConsumer" {
                continue;
            }
            let mut parameters = class.parameters.clone();
            if let Some(attributes) = &request.attributes_class {
                parameters.extend(self.class("volumeattributesclasses", attributes).await?.parameters.clone());
            }
            let Ok((pool, provisioning)) = placement_of(&parameters) else { continue };
            let named = [prefixed_filesystem_of, filesystem_of].into_iter().find_map(|of| of(&parameters).ok()?);
            let kind = if request.is_block { AccessType::Block } else { AccessType::Mount(named.unwrap_or_default()) };
            let size = request.size.max(kind.minimum_size()).round_up(Bytes::FINEST_STEP);
            let load = Load::new(pool, provisioning, size.plus(Encryption::among(&parameters).data_offset()));
            found.push(NewClaim { key, name, load, selected_node: request.selected_node.clone() });
        }
        Ok(found)
    }

    pub(super) fn is_made(&self, name: &VolumeName) -> bool {
        self.cluster.directory().named(IdType::Volume, name).is_some()
    }
}
