//! The CSI Controller service of a cluster.
//!
//! A request is parsed only to route it. The node gets it as it came, and has the last word.

use std::sync::Arc;

use tonic::Request;

use crate::rpc::{Calls, call::Reply, catalogue::Catalogue, reply, request, status::Refusal};
use crate::{
    cluster::{Cluster, CreateCall, Link, RouteError},
    kubernetes::Kubernetes,
    proto::csi::{self, controller_client::ControllerClient, controller_server::Controller},
    store::Stores,
    volume::{Bytes, CLUSTER_KEY, IdType, Map, VolumeId, is_from_sidecar},
};

/// Answers calls by asking the cluster's nodes, or from what they have reported.
#[derive(Clone)]
pub struct Routed {
    pub cluster: Arc<Cluster>,
    pub calls: Calls,
    /// Those that it reaches by itself. For others it asks a node.
    pub stores: Stores,
    pub kubernetes: Option<Arc<Kubernetes>>,
    /// About its flags.
    pub warnings: Arc<[String]>,
}

impl Routed {
    /// A volume that moves is where its PersistentVolume says, whatever older copies are in reach.
    pub async fn locate(&self, id: VolumeId) -> Result<Link, Refusal> {
        match &self.kubernetes {
            Some(kubernetes) => Ok(kubernetes.ownership.locate(id).await?),
            None => Ok(self.cluster.route(id)?),
        }
    }

    /// Marks what a sidecar asks for as this cluster's, and nothing else.
    pub fn stamp(&self, parameters: &mut Map) {
        parameters.remove(CLUSTER_KEY);
        let identity = self.kubernetes.as_ref().and_then(|kubernetes| kubernetes.identity());
        parameters.extend(
            identity.filter(|_| is_from_sidecar(parameters)).map(|identity| (CLUSTER_KEY.into(), identity.into())),
        );
    }

    pub async fn delete(&self, id: VolumeId) -> Result<(), Refusal> {
        match &self.kubernetes {
            Some(kubernetes) => Ok(kubernetes.ownership.delete(id).await?),
            None => Ok(self.cluster.route(id)?.delete(id).await?),
        }
    }
}

#[tonic::async_trait]
impl Controller for Routed {
    async fn create_volume(&self, call: Request<csi::CreateVolumeRequest>) -> Reply<csi::CreateVolumeResponse> {
        let mut asked = call.into_inner();
        self.stamp(&mut asked.parameters);
        let work = async {
            let request = request::create(&asked)?;
            match &self.kubernetes {
                Some(kubernetes) => kubernetes.ownership.write_off_unfinished(&request.name).await?,
                None => request::expect_pinned(&request)?,
            }
            let is_new = self.cluster.directory().named(IdType::Volume, &request.name).is_none();
            if let Some(kubernetes) = self.kubernetes.as_ref().filter(|_| is_new) {
                kubernetes.new_claims.admit(&request).await?;
            }
            if let Some(source) = request.source_id().filter(|_| is_new) {
                // So that no stale copy is cloned.
                self.locate(source).await?;
            }
            Ok(self.cluster.create(&request, &CreateCall(&asked)).await?.0)
        };
        self.calls.change("CreateVolume", &asked.name, work).await
    }

    async fn delete_volume(&self, call: Request<csi::DeleteVolumeRequest>) -> Reply<csi::DeleteVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            let Some(id) = request::possible_id(&asked.volume_id)? else { return Ok(csi::DeleteVolumeResponse {}) };
            if let Some(kubernetes) = &self.kubernetes {
                kubernetes.ownership.note_objects(id).await;
            }
            self.delete(id).await.map(|()| csi::DeleteVolumeResponse {})
        };
        self.calls.change("DeleteVolume", &asked.volume_id, work).await
    }

    async fn controller_modify_volume(
        &self,
        call: Request<csi::ControllerModifyVolumeRequest>,
    ) -> Reply<csi::ControllerModifyVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            let link = self.locate(request::id(&asked.volume_id)?).await?;
            Ok(link.change(ControllerClient::new(link.channel()).controller_modify_volume(asked.clone())).await?)
        };
        self.calls.change("ControllerModifyVolume", &asked.volume_id, work).await
    }

    async fn controller_expand_volume(
        &self,
        call: Request<csi::ControllerExpandVolumeRequest>,
    ) -> Reply<csi::ControllerExpandVolumeResponse> {
        let asked = call.get_ref();
        let work = async {
            let link = self.locate(request::expand(asked)?.0).await?;
            Ok(link.change(ControllerClient::new(link.channel()).controller_expand_volume(asked.clone())).await?)
        };
        self.calls.change("ControllerExpandVolume", &asked.volume_id, work).await
    }

    async fn validate_volume_capabilities(
        &self,
        call: Request<csi::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<csi::ValidateVolumeCapabilitiesResponse> {
        let asked = call.get_ref();
        let work = async {
            let link = self.locate(request::validate(asked)?).await?;
            Ok(link.ask(ControllerClient::new(link.channel()).validate_volume_capabilities(asked.clone())).await?)
        };
        self.calls.read("ValidateVolumeCapabilities", &asked.volume_id, work).await
    }

    async fn create_snapshot(&self, call: Request<csi::CreateSnapshotRequest>) -> Reply<csi::CreateSnapshotResponse> {
        let mut asked = call.into_inner();
        self.stamp(&mut asked.parameters);
        let work = async {
            let (name, source, parameters) = request::snapshot(&asked)?;
            // Whoever has the name judges whether the source is the same.
            let taken = self.cluster.directory().named(IdType::Snapshot, &name);
            let link = match self.locate(taken.or(source).ok_or(RouteError::NotFound(IdType::Volume))?).await {
                Ok(link) => link,
                Err(error) => {
                    let backup = request::backup(&name, source.as_slice(), &parameters, false);
                    let snapshot = self.ready_backups(backup, error).await?.pop().map(reply::snapshot);
                    return Ok(csi::CreateSnapshotResponse { snapshot });
                }
            };
            Ok(link.change(ControllerClient::new(link.channel()).create_snapshot(asked.clone())).await?)
        };
        self.calls.change("CreateSnapshot", &asked.name, work).await
    }

    async fn delete_snapshot(&self, call: Request<csi::DeleteSnapshotRequest>) -> Reply<csi::DeleteSnapshotResponse> {
        let asked = call.get_ref();
        let work = async {
            if let Ok(backup) = asked.snapshot_id.parse() {
                return self.delete_backup(&backup).await.map(|()| csi::DeleteSnapshotResponse {});
            }
            let Some(id) = request::possible_snapshot_id(&asked.snapshot_id)? else {
                return Ok(csi::DeleteSnapshotResponse {});
            };
            self.delete(id).await.map(|()| csi::DeleteSnapshotResponse {})
        };
        self.calls.change("DeleteSnapshot", &asked.snapshot_id, work).await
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
            let (total, largest) = match request::capacity(call.get_ref())? {
                Some((segment, pool, provisioning)) => self.cluster.capacity(&segment, &pool, provisioning)?,
                None => (Bytes(0), Bytes(0)),
            };
            Ok(reply::capacity(total, largest, &call.get_ref().parameters))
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
