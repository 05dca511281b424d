//! The reads that a node and the controller answer alike, each from its own source.

use tonic::Code;

use super::{
    Calls,
    call::Reply,
    csi::health,
    page::{Listed, Page},
    reply,
    request::{self, RequestError},
    status::Refusal,
};
use crate::{
    cluster::RouteError,
    proto::{berth, csi},
    volume::{BackupId, IdType, Location, Reason, VolumeId, VolumeName},
};

pub trait Catalogue {
    fn calls(&self) -> &Calls;
    /// With `node`, only the copies there.
    async fn page(&self, page: Page, node: Option<Location>) -> Result<Listed, Refusal>;
    async fn resolve(&self, id_type: IdType, name: VolumeName) -> Result<VolumeId, Refusal>;
    async fn detail(&self, id: VolumeId) -> Result<berth::VolumeDetail, Refusal>;
    async fn backup(&self, id: &BackupId) -> Result<berth::Volume, Refusal>;

    async fn snapshot_or_backup(&self, id: &str) -> Result<berth::Volume, Refusal> {
        match id.parse() {
            Ok(backup) => self.backup(&backup).await,
            Err(_) => self.known(request::snapshot_id(id)?).await,
        }
    }

    async fn known(&self, id: VolumeId) -> Result<berth::Volume, Refusal> {
        Ok(self.detail(id).await?.volume.unwrap_or_default())
    }

    async fn answer_get_volume(&self, volume_id: &str) -> Reply<csi::ControllerGetVolumeResponse> {
        let work = async { Ok(reply::get(self.known(request::id(volume_id)?).await?)) };
        self.calls().read("ControllerGetVolume", volume_id, work).await
    }

    async fn answer_list_volumes(&self, asked: &csi::ListVolumesRequest) -> Reply<csi::ListVolumesResponse> {
        let work = async {
            Ok(reply::list(
                self.page(Page::parse(IdType::Volume, &asked.starting_token, asked.max_entries)?, None).await?,
            ))
        };
        self.calls().read("ListVolumes", "", work).await
    }

    async fn health(&self, volume_id: &str) -> Result<csi::VolumeHealth, Refusal> {
        let id = request::id(volume_id)?;
        Ok(health::volume(match self.known(id).await {
            Err(Refusal::Route(error @ RouteError::Unreachable { .. })) => {
                health::out_of_reach(id, Reason::NodeUnreachable, error.to_string())
            }
            Err(refusal) if refusal.code() == Code::Unavailable => {
                health::out_of_reach(id, Reason::PoolUnavailable, refusal.to_string())
            }
            other => other?,
        }))
    }

    async fn answer_get_health(&self, volume_id: &str) -> Reply<csi::ControllerGetVolumeHealthResponse> {
        let work =
            async { Ok(csi::ControllerGetVolumeHealthResponse { volume_health: Some(self.health(volume_id).await?) }) };
        self.calls().read("ControllerGetVolumeHealth", volume_id, work).await
    }

    /// A page may be empty and yet have a successor.
    async fn answer_list_health(
        &self,
        asked: &csi::ControllerListVolumeHealthRequest,
    ) -> Reply<csi::ControllerListVolumeHealthResponse> {
        let work = async {
            let (volumes, next_token) =
                self.page(Page::parse(IdType::Volume, &asked.starting_token, asked.max_entries)?, None).await?;
            let unwell = volumes.into_iter().filter(|known| !known.problem.is_empty());
            Ok(csi::ControllerListVolumeHealthResponse { entries: unwell.map(health::volume).collect(), next_token })
        };
        self.calls().read("ControllerListVolumeHealth", "", work).await
    }

    async fn answer_get_snapshot(&self, snapshot_id: &str) -> Reply<csi::GetSnapshotResponse> {
        let work = async {
            let known = self.snapshot_or_backup(snapshot_id).await?;
            Ok(csi::GetSnapshotResponse { snapshot: Some(reply::snapshot(known)) })
        };
        self.calls().read("GetSnapshot", snapshot_id, work).await
    }

    async fn answer_list_snapshots(&self, asked: &csi::ListSnapshotsRequest) -> Reply<csi::ListSnapshotsResponse> {
        let csi::ListSnapshotsRequest { max_entries, starting_token, source_volume_id: source, snapshot_id } = asked;
        let work = async {
            let page = Page::parse(IdType::Snapshot, starting_token, *max_entries)?.made_from(source);
            if snapshot_id.is_empty() {
                return Ok(reply::snapshots(self.page(page, None).await?));
            }
            // An empty list says that it is absent, which only its node or store can know.
            let found = match self.snapshot_or_backup(snapshot_id).await {
                Err(refusal) if refusal.code() == Code::NotFound => None,
                other => Some(other?).filter(|known| source.is_empty() || known.source == *source),
            };
            Ok(reply::snapshots((found.into_iter().collect(), String::new())))
        };
        self.calls().read("ListSnapshots", snapshot_id, work).await
    }

    async fn answer_admin_list(
        &self,
        method: &'static str,
        id_type: IdType,
        asked: &berth::ListVolumesRequest,
    ) -> Reply<berth::ListVolumesResponse> {
        let work = async {
            let node = (!asked.node.is_empty()).then(|| Location::of(&asked.node));
            let (volumes, next_token) =
                self.page(Page::parse(id_type, &asked.starting_token, 0)?.made_from(&asked.source), node).await?;
            Ok(berth::ListVolumesResponse { volumes, next_token })
        };
        self.calls().read(method, "", work).await
    }

    /// `which` is an id or a name.
    async fn answer_admin_get(&self, method: &'static str, id_type: IdType, which: &str) -> Reply<berth::VolumeDetail> {
        let work = async {
            if let Some(backup) = which.parse().ok().filter(|_| id_type == IdType::Snapshot) {
                return Ok(berth::VolumeDetail { volume: Some(self.backup(&backup).await?), ..Default::default() });
            }
            let id = match VolumeId::parse_as(id_type, which) {
                Some(id) => id,
                None => self.resolve(id_type, which.parse().map_err(RequestError::Name)?).await?,
            };
            self.detail(id).await
        };
        self.calls().read(method, which, work).await
    }
}
