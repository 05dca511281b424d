//! `berth volume move`, for a volume that pods use. The wish lies on the PersistentVolume, where all controllers see it.

use std::time::Duration;

use super::{RETRY_PAUSE, Standbys, status::Readiness};
use crate::{
    kubernetes::{OwnershipError, caches::Pv},
    volume::{Location, VolumeId},
};

/// So that a short copy takes one call.
const WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Prepared {
    /// Those that must stop before it can move.
    pub pods: Vec<String>,
    pub one_pass_because: Option<String>,
}

impl Standbys {
    /// With its owner as `node`, it calls a move off.
    pub async fn prepare_move(&self, id: VolumeId, node: &Location) -> Result<Prepared, OwnershipError> {
        let owners = &self.placer.owners;
        if !owners.is_known_to_move(id) {
            return Err(OwnershipError::Pinned);
        }
        let settled = self.ownership.settle(id).await?;
        let (pv, is_there) = (settled.pv.clone(), settled.owner.node == *node);
        let pods = self.caches.users_of(&pv);
        let beside: Vec<_> = pods.iter().flat_map(|pod| self.caches.volumes_of(pod)).collect();
        let forget_others = async || {
            for other in beside.iter().filter(|other| other.move_to.as_ref().is_some_and(|to| is_there || to != node)) {
                owners.ask_for_move(other, None).await?;
            }
            Ok::<_, OwnershipError>(())
        };
        if is_there || pods.is_empty() {
            if pv.move_to.is_some() {
                owners.ask_for_move(&pv, None).await?;
            }
            return forget_others().await.map(|()| Prepared::default());
        }
        settled.reached()?;
        let asking = Pv { move_to: Some(node.clone()), passed_over: None, ..pv.clone() };
        let readiness = || match self.placer.plan(&asking) {
            None => Err(OwnershipError::Contended),
            Some(plan) => match &plan.move_to {
                Some(Ok(chosen)) if chosen == node => Ok(self.readiness(&plan)),
                Some(Err(why)) => Err(OwnershipError::CannotMove(why.clone())),
                Some(Ok(_)) => {
                    Err(OwnershipError::CannotMove("that node lacks the room, or would not take its pod".into()))
                }
                None => Err(OwnershipError::UsedBy(pods.iter().map(|pod| pod.key()).collect::<Vec<_>>().join(", "))),
            },
        };
        readiness()?;
        if pv.move_to != asking.move_to {
            forget_others().await?;
            owners.ask_for_move(&pv, Some(node)).await?;
        }
        let (pods, start) = (pods.iter().map(|pod| pod.key()).collect(), std::time::Instant::now());
        loop {
            match readiness()? {
                Readiness::Ready => return Ok(Prepared { pods, one_pass_because: None }),
                Readiness::OnePass(why) => return Ok(Prepared { pods, one_pass_because: Some(why) }),
                Readiness::NoRoom(why) => return Err(OwnershipError::CannotMove(why)),
                Readiness::Copying(..) if start.elapsed() > WAIT => return Err(OwnershipError::Contended),
                Readiness::Copying(..) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }
}
