//! The CSI Controller service of one node.

use tonic::Request;

use crate::rpc::{Local, backups, call::Reply, catalogue::Catalogue, reply, request};
use crate::{
    node::Remote,
    proto::csi::{self, controller_server::Controller, validate_volume_capabilities_response::Confirmed},
    volume::{AccessType, Bytes, CLUSTER_KEY, Volume},
};

#[tonic::async_trait]
impl Controller for Local {
    async fn create_volume(&self, call: Request<csi::CreateVolumeRequest>) -> Reply<csi::CreateVolumeResponse> {
        let work = async {
            let request = request::create(call.get_ref())?;
            if !self.is_routed {
                request::expect_pinned(&request)?;
            }
            let volume = self.node.create(request, Remote::No).await?;
            Ok(csi::CreateVolumeResponse { volume: Some(reply::volume(reply::record(&volume))) })
        };
        self.calls.change("CreateVolume", &call.get_ref().name, work).await
    }

    async fn delete_volume(&self, call: Request<csi::DeleteVolumeRequest>) -> Reply<csi::DeleteVolumeResponse> {
        let volume_id = &call.get_ref().volume_id;
        let work = async {
            if let Some(id) = request::possible_id(volume_id)? {
                self.node.exclusively(id, move |lock| lock.delete(id)).await?;
            }
            Ok(csi::DeleteVolumeResponse {})
        };
        self.calls.change("DeleteVolume", volume_id, work).await
    }

    async fn controller_modify_volume(
        &self,
        call: Request<csi::ControllerModifyVolumeRequest>,
    ) -> Reply<csi::ControllerModifyVolumeResponse> {
        let work = async {
            let (id, change) = request::modify(call.get_ref())?;
            self.node.exclusively(id, move |lock| lock.ready(id)?.modify(&change)).await?;
            Ok(csi::ControllerModifyVolumeResponse {})
        };
        self.calls.change("ControllerModifyVolume", &call.get_ref().volume_id, work).await
    }

    async fn controller_expand_volume(
        &self,
        call: Request<csi::ControllerExpandVolumeRequest>,
    ) -> Reply<csi::ControllerExpandVolumeResponse> {
        let work = async {
            let (id, range) = request::expand(call.get_ref())?;
            let volume = self
                .node
                .exclusively(id, move |lock| lock.ready(id).and_then(|mut it| it.expand(range).map(|()| it.record())))
                .await?;
            let node_expansion_required = volume.kind != AccessType::Block;
            Ok(csi::ControllerExpandVolumeResponse {
                capacity_bytes: volume.capacity().signed(),
                node_expansion_required,
            })
        };
        self.calls.change("ControllerExpandVolume", &call.get_ref().volume_id, work).await
    }

    async fn validate_volume_capabilities(
        &self,
        call: Request<csi::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<csi::ValidateVolumeCapabilitiesResponse> {
        let asked = call.get_ref();
        let work = async {
            let id = request::validate(asked)?;
            let volume = self.node.inspect("the record", Some(id), move |node| node.volume(id)).await?;
            Ok(match confirm(&volume, asked) {
                Ok(confirmed) => {
                    csi::ValidateVolumeCapabilitiesResponse { confirmed: Some(confirmed), message: String::new() }
                }
                Err(why) => csi::ValidateVolumeCapabilitiesResponse { confirmed: None, message: why.to_string() },
            })
        };
        self.calls.read("ValidateVolumeCapabilities", &asked.volume_id, work).await
    }

    async fn create_snapshot(&self, call: Request<csi::CreateSnapshotRequest>) -> Reply<csi::CreateSnapshotResponse> {
        let work = async {
            let (name, source, parameters) = request::snapshot(call.get_ref())?;
            if let Some(backup) = request::backup(&name, source.as_slice(), &parameters, false) {
                let snapshot = self.node.back_up(&backup).await?.pop().map(backups::report).map(reply::snapshot);
                return Ok(csi::CreateSnapshotResponse { snapshot });
            }
            let cluster = call.get_ref().parameters.get(CLUSTER_KEY).cloned();
            let taken =
                self.node.create_snapshot(name, source, parameters, |snapshot| snapshot.cluster = cluster).await?;
            Ok(csi::CreateSnapshotResponse { snapshot: Some(reply::snapshot(reply::record(&taken))) })
        };
        self.calls.change("CreateSnapshot", &call.get_ref().name, work).await
    }

    async fn delete_snapshot(&self, call: Request<csi::DeleteSnapshotRequest>) -> Reply<csi::DeleteSnapshotResponse> {
        let snapshot_id = &call.get_ref().snapshot_id;
        let work = async {
            if let Ok(backup) = snapshot_id.parse() {
                self.node.delete_backup(&backup).await?;
            } else if let Some(id) = request::possible_snapshot_id(snapshot_id)? {
                self.node.exclusively(id, move |lock| lock.delete(id)).await?;
            }
            Ok(csi::DeleteSnapshotResponse {})
        };
        self.calls.change("DeleteSnapshot", snapshot_id, work).await
    }

    async fn controller_get_volume(
        &self,
        call: Request<csi::ControllerGetVolumeRequest>,
    ) -> Reply<csi::ControllerGetVolumeResponse> {
        self.answer_get_volume(&call.get_ref().volume_id).await
    }

    async fn list_volumes(&self, call: Request<csi::ListVolumesRequest>) -> Reply<csi::ListVolumesResponse> {
        self.answer_list_volumes(call.get_ref()).await
    }

    async fn controller_get_volume_health(
        &self,
        call: Request<csi::ControllerGetVolumeHealthRequest>,
    ) -> Reply<csi::ControllerGetVolumeHealthResponse> {
        self.answer_get_health(&call.get_ref().volume_id).await
    }

    async fn controller_list_volume_health(
        &self,
        call: Request<csi::ControllerListVolumeHealthRequest>,
    ) -> Reply<csi::ControllerListVolumeHealthResponse> {
        self.answer_list_health(call.get_ref()).await
    }

    async fn get_snapshot(&self, call: Request<csi::GetSnapshotRequest>) -> Reply<csi::GetSnapshotResponse> {
        self.answer_get_snapshot(&call.get_ref().snapshot_id).await
    }

    async fn list_snapshots(&self, call: Request<csi::ListSnapshotsRequest>) -> Reply<csi::ListSnapshotsResponse> {
        self.answer_list_snapshots(call.get_ref()).await
    }

    async fn get_capacity(&self, call: Request<csi::GetCapacityRequest>) -> Reply<csi::GetCapacityResponse> {
        let work = async {
            let available = match request::capacity(call.get_ref())? {
                Some((segment, pool, provisioning)) if segment.includes(&self.node.location) => {
                    self.node
                        .inspect(&format!("the room of {pool}"), None, move |node| {
                            Ok(node.available(&pool, provisioning))
                        })
                        .await?
                }
                _ => Bytes(0),
            };
            Ok(reply::capacity(available, available, &call.get_ref().parameters))
        };
        self.calls.read("GetCapacity", "", work).await
    }

    async fn controller_get_capabilities(
        &self,
        _: Request<csi::ControllerGetCapabilitiesRequest>,
    ) -> Reply<csi::ControllerGetCapabilitiesResponse> {
        self.calls.read("ControllerGetCapabilities", "", async { Ok(reply::controller_capabilities()) }).await
    }
}

fn confirm(
    volume: &Volume,
    asked: &csi::ValidateVolumeCapabilitiesRequest,
) -> Result<Confirmed, Box<dyn std::error::Error>> {
    request::capabilities(&asked.volume_capabilities)?
        .iter()
        .try_for_each(|capability| capability.check(volume.kind))?;
    let parameters = request::parameters(volume.kind, &asked.parameters, &asked.mutable_parameters)?;
    volume.agrees_with(&parameters, &asked.parameters)?;
    Ok(Confirmed {
        volume_context: asked.volume_context.clone(),
        volume_capabilities: asked.volume_capabilities.clone(),
        parameters: asked.parameters.clone(),
        mutable_parameters: asked.mutable_parameters.clone(),
    })
}
