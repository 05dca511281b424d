//! The CSI Node service.

use tonic::Request;

use crate::rpc::{
    Local,
    call::Reply,
    catalogue::Catalogue,
    csi::health,
    reply,
    request::{self, RequestError},
};
use crate::{
    node::Usage,
    proto::csi::{self, node_server::Node, node_service_capability as capability, volume_usage::Unit},
    volume::{Bytes, Secrets},
};

#[tonic::async_trait]
impl Node for Local {
    async fn node_stage_volume(
        &self,
        call: Request<csi::NodeStageVolumeRequest>,
    ) -> Reply<csi::NodeStageVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            request::required("volume_id", &asked.volume_id)?;
            let staging = request::mount_point("staging_target_path", &asked.staging_target_path)?;
            let capability = request::capability(asked.volume_capability.as_ref())?;
            let id = request::id(&asked.volume_id)?;
            let stage = |consent| {
                let (staging, capability, secrets) =
                    (staging.clone(), capability.clone(), Secrets::parse(&asked.secrets));
                self.node.exclusively(id, move |lock| lock.ready(id)?.stage(&staging, &capability, consent, &secrets))
            };
            if let Err(refusal) = stage(None).await {
                stage(Some(self.consents.ask_after(id, refusal).await?)).await?;
            }
            Ok(csi::NodeStageVolumeResponse {})
        };
        self.calls.change("NodeStageVolume", &asked.volume_id, work).await
    }

    async fn node_unstage_volume(
        &self,
        call: Request<csi::NodeUnstageVolumeRequest>,
    ) -> Reply<csi::NodeUnstageVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            let id = request::possible_id(&asked.volume_id)?;
            let staging = request::mount_point("staging_target_path", &asked.staging_target_path)?;
            if let Some(id) = id {
                self.node.unstage(id, staging).await?;
            }
            Ok(csi::NodeUnstageVolumeResponse {})
        };
        self.calls.change("NodeUnstageVolume", &asked.volume_id, work).await
    }

    async fn node_publish_volume(
        &self,
        call: Request<csi::NodePublishVolumeRequest>,
    ) -> Reply<csi::NodePublishVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            request::required("volume_id", &asked.volume_id)?;
            let target = request::mount_point("target_path", &asked.target_path)?;
            let capability = request::capability(asked.volume_capability.as_ref())?;
            let (id, read_only) = (request::id(&asked.volume_id)?, asked.readonly);
            let staging = match asked.staging_target_path.as_str() {
                "" => Err(RequestError::NoStagingPath),
                path => request::mount_point("staging_target_path", path),
            }?;
            self.node
                .exclusively(id, move |lock| lock.ready(id)?.publish(&staging, &target, &capability, read_only))
                .await?;
            Ok(csi::NodePublishVolumeResponse {})
        };
        self.calls.change("NodePublishVolume", &asked.volume_id, work).await
    }

    async fn node_unpublish_volume(
        &self,
        call: Request<csi::NodeUnpublishVolumeRequest>,
    ) -> Reply<csi::NodeUnpublishVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            let id = request::possible_id(&asked.volume_id)?;
            let target = request::mount_point("target_path", &asked.target_path)?;
            if let Some(id) = id {
                self.node.unpublish(id, target).await?;
            }
            Ok(csi::NodeUnpublishVolumeResponse {})
        };
        self.calls.change("NodeUnpublishVolume", &asked.volume_id, work).await
    }

    async fn node_expand_volume(
        &self,
        call: Request<csi::NodeExpandVolumeRequest>,
    ) -> Reply<csi::NodeExpandVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            let range = request::range(asked.capacity_range.as_ref())?;
            let (id, path) = request::mounted_volume(&asked.volume_id, &asked.volume_path)?;
            let size = self.node.exclusively(id, move |lock| lock.ready(id)?.expand_mounted(&path, range)).await?;
            Ok(csi::NodeExpandVolumeResponse { capacity_bytes: size.signed() })
        };
        self.calls.change("NodeExpandVolume", &asked.volume_id, work).await
    }

    async fn node_get_volume_stats(
        &self,
        call: Request<csi::NodeGetVolumeStatsRequest>,
    ) -> Reply<csi::NodeGetVolumeStatsResponse> {
        let asked = call.get_ref();
        let work = async {
            let (id, path) = request::mounted_volume(&asked.volume_id, &asked.volume_path)?;
            let stats = self.node.inspect("the state", Some(id), move |node| node.stats(id, &path)).await?;
            let inodes = stats.inodes.map(|inodes| usage(inodes, Unit::Inodes));
            Ok(csi::NodeGetVolumeStatsResponse {
                usage: [usage(stats.bytes, Unit::Bytes)].into_iter().chain(inodes).collect(),
                volume_condition: Some(reply::condition(
                    stats.problem.map(|problem| problem.message).unwrap_or_default(),
                )),
            })
        };
        self.calls.read("NodeGetVolumeStats", &asked.volume_id, work).await
    }

    async fn node_get_volume_health(
        &self,
        call: Request<csi::NodeGetVolumeHealthRequest>,
    ) -> Reply<csi::NodeGetVolumeHealthResponse> {
        let volume_id = &call.get_ref().volume_id;
        let work =
            async { Ok(csi::NodeGetVolumeHealthResponse { volume_health: Some(self.health(volume_id).await?) }) };
        self.calls.read("NodeGetVolumeHealth", volume_id, work).await
    }

    async fn node_get_storage_health(
        &self,
        _: Request<csi::NodeGetStorageHealthRequest>,
    ) -> Reply<csi::NodeGetStorageHealthResponse> {
        let work = async { Ok(health::storage(self.node.concurrently(|node| Ok(node.pool_reports())).await?)) };
        self.calls.read("NodeGetStorageHealth", "", work).await
    }

    async fn node_get_capabilities(
        &self,
        _: Request<csi::NodeGetCapabilitiesRequest>,
    ) -> Reply<csi::NodeGetCapabilitiesResponse> {
        use capability::rpc::Type::*;
        let all = [
            StageUnstageVolume,
            GetVolumeStats,
            ExpandVolume,
            VolumeCondition,
            SingleNodeMultiWriter,
            GetVolumeHealth,
            GetStorageHealth,
        ];
        let wrap = |kind: capability::rpc::Type| csi::NodeServiceCapability {
            r#type: Some(capability::Type::Rpc(capability::Rpc { r#type: kind.into() })),
        };
        let capabilities = all.map(wrap).into();
        self.calls
            .read("NodeGetCapabilities", "", async { Ok(csi::NodeGetCapabilitiesResponse { capabilities }) })
            .await
    }

    async fn node_get_info(&self, _: Request<csi::NodeGetInfoRequest>) -> Reply<csi::NodeGetInfoResponse> {
        let accessible_topology = Some(crate::messages::topology(self.node.location.as_str()));
        let info = csi::NodeGetInfoResponse { node_id: self.node.id.as_str().into(), accessible_topology };
        self.calls.read("NodeGetInfo", "", async { Ok(info) }).await
    }
}

fn usage(usage: Usage, unit: Unit) -> csi::VolumeUsage {
    let [total, used, available] = [usage.total, usage.used, usage.available].map(|count| Bytes(count).signed());
    csi::VolumeUsage { available, total, used, unit: unit.into() }
}
