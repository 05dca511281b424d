//! Has a node make a volume whose source may lie on another.
//!
//! The controller remembers nothing: each repeated call asks the target what it still needs.

use super::{
    Cluster, Link, RouteError,
    protocol::{CreateCall, Created, Imported},
};
use crate::volume::{CreateRequest, VolumeId, VolumeName};

impl Cluster {
    pub(super) async fn create_on(
        &self,
        target: &Link,
        request: &CreateRequest,
        call: &CreateCall<'_>,
    ) -> Result<Created, RouteError> {
        let is_elsewhere = |source: &VolumeId| !self.route(*source).is_ok_and(|link| link.node == target.node);
        let Some(source) = request.source_id().filter(is_elsewhere) else { return target.create(call).await };
        let outcome = self.import(target, call, source, &request.name).await;
        // After a refusal for room another node may be tried, and that takes a new offer.
        if RouteError::is_final(&outcome)
            && let Ok(link) = self.route(source)
            && let Err(error) = link.withdraw(source, &request.name).await
        {
            tracing::warn!(%error, "a temporary snapshot stays until it counts as abandoned");
        }
        outcome
    }

    async fn import(
        &self,
        target: &Link,
        call: &CreateCall<'_>,
        source: VolumeId,
        name: &VolumeName,
    ) -> Result<Created, RouteError> {
        let (half_made, resuming) = match target.import(call, None).await? {
            // It no longer needs its source.
            Imported::Whole(created) => return Ok(created),
            Imported::NeedsTicket { half_made, resuming } => (half_made, resuming),
        };
        let ticket = self.route(source)?.offer(source, name, resuming, target).await;
        if let Some(half_made) = half_made.filter(|_| ticket.is_err() && RouteError::is_final(&ticket)) {
            target.delete(half_made).await?;
        }
        match target.import(call, Some(ticket?)).await? {
            Imported::Whole(created) => Ok(created),
            Imported::NeedsTicket { .. } => Err(RouteError::Busy),
        }
    }
}
