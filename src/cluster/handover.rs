//! The controller's calls by which a volume changes hands or ends.

use tonic::transport::Channel;

use super::{Link, RouteError};
use crate::{
    proto::{
        berth::{self, custodian_client::CustodianClient},
        csi::{self, controller_client::ControllerClient},
    },
    volume::{IdType, Owner, VolumeId},
};

fn order(id: VolumeId, title: &Owner) -> berth::Order {
    berth::Order { volume: id.into(), title: Some(title.into()), ..Default::default() }
}

impl Link {
    pub fn custodian(&self) -> CustodianClient<Channel> {
        CustodianClient::new(self.channel())
    }

    pub async fn delete(&self, id: VolumeId) -> Result<(), RouteError> {
        let mut controller = ControllerClient::new(self.channel());
        if id.id_type() == IdType::Snapshot {
            return self
                .change(controller.delete_snapshot(csi::DeleteSnapshotRequest { snapshot_id: id.into() }))
                .await
                .map(drop);
        }
        self.change(controller.delete_volume(csi::DeleteVolumeRequest { volume_id: id.into() })).await.map(drop)
    }

    pub async fn holding(&self, id: VolumeId) -> Result<berth::Holding, RouteError> {
        self.ask(self.custodian().get_holding(berth::GetVolumeRequest { volume: id.into() })).await
    }

    pub async fn release(&self, id: VolumeId, owner: &Owner) -> Result<berth::Handover, RouteError> {
        let mut handover = self.ask(self.custodian().release(order(id, owner))).await?;
        handover.ticket.get_or_insert_default().address = self.address.to_string();
        Ok(handover)
    }

    pub async fn adopt(&self, handover: berth::Handover) -> Result<(), RouteError> {
        self.change(self.custodian().adopt(handover)).await.map(drop)
    }

    pub async fn seal(&self, id: VolumeId, version: u64, to: &Owner) -> Result<(), RouteError> {
        self.change(self.custodian().seal(berth::Order { version, ..order(id, to) })).await.map(drop)
    }

    pub async fn confirm(&self, id: VolumeId, owner: &Owner) -> Result<(), RouteError> {
        self.change(self.custodian().confirm(order(id, owner))).await.map(drop)
    }

    pub async fn retire(&self, id: VolumeId, owner: &Owner, deleted: bool) -> Result<(), RouteError> {
        self.change(self.custodian().retire(berth::Order { deleted, ..order(id, owner) })).await.map(drop)
    }
}
