//! Gives the snapshot metadata sidecar in this pod a certificate, and tells backup tools whom to trust.

use std::path::PathBuf;

use k8s_openapi::ByteString;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use parking_lot::Mutex;
use serde_json::json;

use super::api;
use crate::{
    cluster::{Address, Authority, Failure},
    linux::durable,
};

pub struct MetadataService {
    pub driver_name: String,
    pub address: Address,
    /// Shared with the sidecar, and in memory.
    pub dir: PathBuf,
    /// The authority that has signed what is there.
    pub signed_by: Mutex<String>,
}

impl MetadataService {
    pub(super) async fn keep(&self, client: &Client, authority: &Authority) -> Result<(), Failure> {
        if *self.signed_by.lock() != authority.certificate {
            for (name, content) in ["tls.key", "tls.crt"].into_iter().zip(authority.issue_for_host(&self.address.host)?)
            {
                durable::replace(&self.dir.join(name), content.as_bytes())?;
            }
            self.signed_by.lock().clone_from(&authority.certificate);
        }
        let kind = GroupVersionKind::gvk("cbt.storage.k8s.io", "v1beta1", "SnapshotMetadataService");
        let object = json!({
            "apiVersion": kind.api_version(),
            "kind": kind.kind,
            "metadata": {"name": self.driver_name},
            "spec": {
                "address": self.address.to_string(),
                "audience": self.address.host,
                "caCert": ByteString(authority.certificate.clone().into()),
            },
        });
        let all = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
        api::ask(all.patch(&self.driver_name, &PatchParams::apply("berth").force(), &Patch::Apply(object))).await?;
        Ok(())
    }
}
