//! The calls of a round, and those that end a standby.

use super::{Handover, Link, RouteError, VolumeReport, berth};
use crate::volume::{Bytes, Disposal, Generation, Owner, Version, VolumeId};

impl Link {
    pub async fn cut_round(
        &self,
        id: VolumeId,
        owner: &Owner,
        standby: Option<&VolumeReport>,
        reader: &Self,
    ) -> Result<Handover, RouteError> {
        let request = berth::RoundRequest {
            version: standby.and_then(|it| it.version).map(|version| version.0),
            point_unix_nanos: standby.and_then(|it| it.point_unix_nanos),
            ..Default::default()
        };
        self.ask_for_round(request, id, owner, reader).await
    }

    /// It is `Busy` if the volume is not unstaged within some seconds.
    pub async fn offer_last_round(&self, id: VolumeId, owner: &Owner, reader: &Self) -> Result<Handover, RouteError> {
        self.ask_for_round(berth::RoundRequest { is_last: true, ..Default::default() }, id, owner, reader).await
    }

    async fn ask_for_round(
        &self,
        request: berth::RoundRequest,
        id: VolumeId,
        owner: &Owner,
        reader: &Self,
    ) -> Result<Handover, RouteError> {
        let request = berth::RoundRequest {
            volume: id.into(),
            generation: owner.generation.0,
            reader: reader.party(self),
            ..request
        };
        self.ask(self.handovers().cut_round(request)).await.map(|handover| self.addressed(handover, reader))
    }

    /// Returns the version that the standby has then.
    pub async fn follow(&self, Handover(handover): Handover, base: Option<Version>) -> Result<Version, RouteError> {
        let version = Version(handover.ticket.as_ref().map_or(0, |ticket| ticket.version));
        let request = berth::FollowRequest { handover: Some(handover), base: base.map(|base| base.0) };
        self.change(self.handovers().follow(request)).await.map(|_| version)
    }

    /// With no point, the owner keeps no base.
    pub async fn end_round(&self, id: VolumeId, point: Option<Version>) -> Result<(), RouteError> {
        let request = berth::RoundRequest { volume: id.into(), version: point.map(|it| it.0), ..Default::default() };
        self.ask(self.handovers().end_round(request)).await.map(drop)
    }

    pub async fn has_standby(&self, id: VolumeId) -> Result<bool, RouteError> {
        Ok(self.ask(self.handovers().get_holding(berth::GetVolumeRequest { volume: id.into() })).await?.has_standby)
    }

    pub async fn drop_standby(&self, id: VolumeId, owner: Generation, disposal: Disposal) -> Result<(), RouteError> {
        let (generation, to_trash) = (owner.0, disposal == Disposal::Trash);
        let request = berth::DropStandbyRequest { volume: id.into(), generation, to_trash };
        self.change(self.handovers().drop_standby(request)).await.map(drop)
    }

    pub async fn promote(&self, id: VolumeId, generation: Generation, size: Bytes) -> Result<(), RouteError> {
        let request = berth::PromoteRequest { volume: id.into(), generation: generation.0, size_bytes: size.0 };
        self.change(self.handovers().promote(request)).await.map(drop)
    }
}
