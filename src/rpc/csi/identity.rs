//! The CSI Identity service.

use std::str::FromStr;

use tonic::Request;

use crate::proto::csi::{
    self, identity_server,
    plugin_capability::{Service, Type, VolumeExpansion, service, volume_expansion},
};
use crate::rpc::{Calls, call::Reply};

#[derive(Clone, Debug)]
pub struct DriverName(pub String);

#[derive(Debug, thiserror::Error)]
#[error("a driver name has up to 63 letters, digits, '-' and '.', with a letter or digit at both ends")]
pub struct BadDriverName;

impl FromStr for DriverName {
    type Err = BadDriverName;

    fn from_str(text: &str) -> Result<Self, BadDriverName> {
        let valid = crate::volume::is_label_value(text) && !text.contains('_');
        valid.then(|| Self(text.into())).ok_or(BadDriverName)
    }
}

pub struct Identity {
    pub name: DriverName,
    pub calls: Calls,
}

#[tonic::async_trait]
impl identity_server::Identity for Identity {
    async fn get_plugin_info(&self, _: Request<csi::GetPluginInfoRequest>) -> Reply<csi::GetPluginInfoResponse> {
        let info =
            csi::GetPluginInfoResponse { name: self.name.0.clone(), vendor_version: env!("CARGO_PKG_VERSION").into() };
        self.calls.read("GetPluginInfo", "", async { Ok(info) }).await
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<csi::GetPluginCapabilitiesRequest>,
    ) -> Reply<csi::GetPluginCapabilitiesResponse> {
        let service = |kind: service::Type| Type::Service(Service { r#type: kind.into() });
        let all = [
            service(service::Type::ControllerService),
            service(service::Type::VolumeAccessibilityConstraints),
            service(service::Type::GroupControllerService),
            service(service::Type::SnapshotMetadataService),
            Type::VolumeExpansion(VolumeExpansion { r#type: volume_expansion::Type::Online.into() }),
        ];
        let capabilities = all.map(|kind| csi::PluginCapability { r#type: Some(kind) }).into();
        self.calls
            .read("GetPluginCapabilities", "", async { Ok(csi::GetPluginCapabilitiesResponse { capabilities }) })
            .await
    }

    /// The socket appears only after start-up. A missing disk is no reason to restart the driver.
    async fn probe(&self, _: Request<csi::ProbeRequest>) -> Reply<csi::ProbeResponse> {
        self.calls.read("Probe", "", async { Ok(csi::ProbeResponse { ready: Some(true) }) }).await
    }
}
