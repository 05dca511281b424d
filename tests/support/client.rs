//! A blocking CSI client, and the requests it sends.

use std::{
    cell::Cell,
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use hyper_util::rt::TokioIo;
use tokio::{net::UnixStream, runtime::Runtime};
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};

pub use super::csi::volume_capability::access_mode::Mode;
use super::{
    csi::{
        self,
        controller_client::ControllerClient,
        node_client::NodeClient,
        volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume},
    },
    text,
};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

thread_local! {
    static PATIENCE: Cell<Option<Duration>> = const { Cell::new(None) };
}

pub fn call<T>(reply: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    let reply = async {
        let Some(patience) = PATIENCE.get() else { return reply.await };
        tokio::time::timeout(patience, reply).await.unwrap_or_else(|_| Err(Status::cancelled("hung up")))
    };
    RUNTIME.block_on(reply).map(Response::into_inner)
}

/// Has this thread give up on each call in `work` after that long.
pub fn hanging_up_after<T>(patience: Duration, work: impl FnOnce() -> T) -> T {
    PATIENCE.set(Some(patience));
    let outcome = work();
    PATIENCE.set(None);
    outcome
}

pub fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
}

pub fn topology(node: &str) -> csi::Topology {
    csi::Topology { segments: map(&[("berth.csi.local/node", node)]) }
}

/// `kind` is "block" or an fs_type.
pub fn capability(kind: &str, mode: Mode, flags: &[&str]) -> csi::VolumeCapability {
    let mount_flags = flags.iter().map(|flag| (*flag).into()).collect();
    let access_type = match kind {
        "block" => AccessType::Block(BlockVolume {}),
        _ => AccessType::Mount(MountVolume { fs_type: kind.into(), mount_flags, ..Default::default() }),
    };
    csi::VolumeCapability { access_type: Some(access_type), access_mode: Some(AccessMode { mode: mode.into() }) }
}

/// A create request.
#[derive(Clone)]
pub struct Spec(pub csi::CreateVolumeRequest);

impl Spec {
    pub fn new(name: &str, kind: &str, size: i64) -> Self {
        let volume_capabilities = vec![capability(kind, Mode::SingleNodeMultiWriter, &[])];
        Self(csi::CreateVolumeRequest { name: name.into(), volume_capabilities, ..Default::default() }).range(size, 0)
    }

    pub fn range(mut self, required_bytes: i64, limit_bytes: i64) -> Self {
        self.0.capacity_range = Some(csi::CapacityRange { required_bytes, limit_bytes });
        self
    }

    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.0.parameters.insert(key.into(), value.into());
        self
    }

    pub fn encrypted(mut self, passphrase: &str) -> Self {
        self.0.secrets = map(&[("passphrase", passphrase)]);
        self.with("encryption", "luks2")
    }

    pub fn with_mutable(mut self, key: &str, value: &str) -> Self {
        self.0.mutable_parameters.insert(key.into(), value.into());
        self
    }

    pub fn on(mut self, requisite: &[&str], preferred: &[&str]) -> Self {
        let [requisite, preferred] =
            [requisite, preferred].map(|nodes| nodes.iter().map(|node| topology(node)).collect());
        self.0.accessibility_requirements = Some(csi::TopologyRequirement { requisite, preferred });
        self
    }

    pub fn capability(&self) -> csi::VolumeCapability {
        self.0.volume_capabilities[0].clone()
    }
}

/// One use of a volume.
#[derive(Clone)]
pub struct Mounted {
    pub id: String,
    pub staging: PathBuf,
    pub target: PathBuf,
    pub capability: csi::VolumeCapability,
    pub secrets: BTreeMap<String, String>,
}

impl Mounted {
    /// The same staged volume, at another target.
    pub fn beside(&self, name: &str) -> Self {
        Self { target: self.target.with_file_name(name), ..self.clone() }
    }
}

#[derive(Clone)]
pub struct Client(pub Channel);

impl Client {
    pub fn new(socket: &Path) -> Self {
        let socket = socket.to_owned();
        let connect = tower::service_fn(move |_| {
            let connecting = UnixStream::connect(socket.clone());
            async { connecting.await.map(TokioIo::new) }
        });
        let _inside = RUNTIME.enter();
        Self(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect))
    }

    pub fn controller(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.0.clone())
    }

    pub fn node(&self) -> NodeClient<Channel> {
        NodeClient::new(self.0.clone())
    }

    /// A call with a message that the generated client cannot send.
    pub fn call_raw<Q, A>(&self, method: &'static str, request: Q) -> Result<A, Status>
    where
        Q: prost::Message + 'static,
        A: prost::Message + Default + 'static,
    {
        let mut grpc = tonic::client::Grpc::new(self.0.clone());
        call(async {
            grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
            grpc.unary(tonic::Request::new(request), method.parse().unwrap(), tonic_prost::ProstCodec::default()).await
        })
    }

    pub fn create(&self, spec: &Spec) -> Result<csi::Volume, Status> {
        Ok(call(self.controller().create_volume(spec.0.clone()))?.volume.unwrap())
    }

    pub fn delete(&self, id: &str) -> Result<(), Status> {
        call(self.controller().delete_volume(csi::DeleteVolumeRequest { volume_id: id.into() })).map(drop)
    }

    pub fn modify(&self, id: &str, pairs: &[(&str, &str)]) -> Result<(), Status> {
        let request = csi::ControllerModifyVolumeRequest { volume_id: id.into(), mutable_parameters: map(pairs) };
        call(self.controller().controller_modify_volume(request)).map(drop)
    }

    pub fn expand(&self, id: &str, required_bytes: i64) -> Result<i64, Status> {
        let capacity_range = Some(csi::CapacityRange { required_bytes, limit_bytes: 0 });
        let request =
            csi::ControllerExpandVolumeRequest { volume_id: id.into(), capacity_range, volume_capability: None };
        Ok(call(self.controller().controller_expand_volume(request))?.capacity_bytes)
    }

    pub fn get(&self, id: &str) -> Result<(csi::Volume, csi::VolumeCondition), Status> {
        let reply =
            call(self.controller().controller_get_volume(csi::ControllerGetVolumeRequest { volume_id: id.into() }))?;
        Ok((reply.volume.unwrap(), reply.status.unwrap().volume_condition.unwrap()))
    }

    pub fn page(&self, token: &str, max_entries: i32) -> Result<csi::ListVolumesResponse, Status> {
        call(self.controller().list_volumes(csi::ListVolumesRequest { max_entries, starting_token: token.into() }))
    }

    pub fn ids(&self) -> Vec<String> {
        self.page("", 0).unwrap().entries.into_iter().map(|entry| entry.volume.unwrap().volume_id).collect()
    }

    pub fn capacity_at(&self, node: Option<&str>, pairs: &[(&str, &str)]) -> csi::GetCapacityResponse {
        self.try_capacity_at(node, pairs).unwrap()
    }

    pub fn try_capacity_at(
        &self,
        node: Option<&str>,
        pairs: &[(&str, &str)],
    ) -> Result<csi::GetCapacityResponse, Status> {
        let request = csi::GetCapacityRequest {
            parameters: map(pairs),
            accessible_topology: node.map(topology),
            ..Default::default()
        };
        call(self.controller().get_capacity(request))
    }

    pub fn capacity(&self, pairs: &[(&str, &str)]) -> i64 {
        self.capacity_at(None, pairs).available_capacity
    }

    pub fn stage(&self, at: &Mounted) -> Result<(), Status> {
        let request = csi::NodeStageVolumeRequest {
            volume_id: at.id.clone(),
            staging_target_path: text(&at.staging).into(),
            volume_capability: Some(at.capability.clone()),
            secrets: at.secrets.clone(),
        };
        call(self.node().node_stage_volume(request)).map(drop)
    }

    pub fn publish(&self, at: &Mounted, readonly: bool) -> Result<(), Status> {
        let request = csi::NodePublishVolumeRequest {
            volume_id: at.id.clone(),
            staging_target_path: text(&at.staging).into(),
            target_path: text(&at.target).into(),
            volume_capability: Some(at.capability.clone()),
            readonly,
        };
        call(self.node().node_publish_volume(request)).map(drop)
    }

    pub fn unpublish(&self, at: &Mounted) -> Result<(), Status> {
        let request =
            csi::NodeUnpublishVolumeRequest { volume_id: at.id.clone(), target_path: text(&at.target).into() };
        call(self.node().node_unpublish_volume(request)).map(drop)
    }

    pub fn unstage(&self, at: &Mounted) -> Result<(), Status> {
        let request =
            csi::NodeUnstageVolumeRequest { volume_id: at.id.clone(), staging_target_path: text(&at.staging).into() };
        call(self.node().node_unstage_volume(request)).map(drop)
    }

    #[track_caller]
    pub fn mount(&self, at: &Mounted) {
        self.stage(at).unwrap();
        self.publish(at, false).unwrap();
    }

    #[track_caller]
    pub fn unmount(&self, at: &Mounted) {
        self.unpublish(at).unwrap();
        self.unstage(at).unwrap();
    }

    pub fn node_expand(&self, at: &Mounted) -> Result<i64, Status> {
        let request = csi::NodeExpandVolumeRequest {
            volume_id: at.id.clone(),
            volume_path: text(&at.target).into(),
            capacity_range: None,
        };
        Ok(call(self.node().node_expand_volume(request))?.capacity_bytes)
    }

    pub fn stats(&self, at: &Mounted) -> Result<csi::NodeGetVolumeStatsResponse, Status> {
        let request = csi::NodeGetVolumeStatsRequest { volume_id: at.id.clone(), volume_path: text(&at.target).into() };
        call(self.node().node_get_volume_stats(request))
    }
}
