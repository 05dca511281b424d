//! The calls that evacuate a pinned volume or a snapshot, and those about a volume's claim and fullness.

use super::{AdminClient, Handover, Link, RouteError, VolumeReport, berth, order};
use crate::{
    cluster::reports::Fullness,
    volume::{Bytes, Generation, Location, Owner, Version, VolumeId},
};

fn pinned_order(id: VolumeId, to: &Location) -> berth::Order {
    order(id, &Owner { node: to.clone(), generation: Generation::default() })
}

impl Link {
    pub async fn offer_pinned(&self, id: VolumeId, reader: &Self) -> Result<(Handover, Version), RouteError> {
        let order = berth::Order { reader: reader.party(self), ..pinned_order(id, &reader.node) };
        let handover = self.ask(self.handovers().offer_pinned(order)).await?;
        let version = Version(handover.ticket.as_ref().map_or(0, |ticket| ticket.version));
        Ok((self.addressed(handover, reader), version))
    }

    pub async fn import_pinned(&self, handover: Handover) -> Result<VolumeReport, RouteError> {
        let copy = self.change(self.handovers().import_pinned(handover.0)).await?;
        VolumeReport::read(&self.node, copy).ok_or(RouteError::Busy)
    }

    pub async fn retire_pinned(&self, id: VolumeId, version: Version, to: &Location) -> Result<(), RouteError> {
        let order = berth::Order { version: version.0, ..pinned_order(id, to) };
        self.change(self.handovers().retire_pinned(order)).await.map(drop)
    }

    pub async fn note_claim(&self, id: VolumeId, claim: String, objects: Option<Box<str>>) -> Result<(), RouteError> {
        let request = berth::NoteClaimRequest { volume: id.into(), claim, objects: objects.unwrap_or_default().into() };
        self.change(AdminClient::new(self.channel()).note_claim(request)).await.map(drop)
    }

    /// Of the mounted filesystems that have their volume's size.
    pub async fn fullness(&self) -> Result<Vec<Fullness>, RouteError> {
        let list = self.ask(AdminClient::new(self.channel()).list_usage(berth::ListUsageRequest::default())).await?;
        let read = |it: berth::usage_list::Entry| {
            let used_percent = it.used_percent?.try_into().ok()?;
            Some(Fullness { id: it.id.parse().ok()?, size: Bytes(it.size_bytes), used_percent })
        };
        Ok(list.entries.into_iter().filter_map(read).collect())
    }
}
