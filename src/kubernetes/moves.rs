//! Brings a volume to a node, with its data.

use std::time::{Duration, Instant};

use super::{Kubernetes, OwnershipError, custody::Standing, events::Tone, objects::Pv};
use crate::{
    cluster::{Link, VerdictKind, VolumeReport},
    volume::{Generation, Location, Owner, VolumeId},
};

/// kubelet backs off after each refusal, so a stage waits for as long as it safely can.
const STAGE_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(300);
const PROGRESS_PAUSE: Duration = Duration::from_secs(30);

fn is_passing(error: &OwnershipError) -> bool {
    match error {
        OwnershipError::Route(error) => error.is(VerdictKind::Busy),
        other => matches!(other, OwnershipError::Contended),
    }
}

impl Kubernetes {
    /// The generation that `node` may stage. `None` if the volume is not one that moves.
    pub async fn consent(&self, id: VolumeId, node: &Location) -> Result<Option<Generation>, OwnershipError> {
        if !self.is_known_to_move(id) && !self.deed(id).await?.is_some_and(|pv| self.is_unpinned(&pv)) {
            return Ok(None);
        }
        let title = self.bring(id, node, STAGE_PATIENCE).await?;
        self.guard_before_use(id, node).await;
        Ok(Some(title.generation))
    }

    pub async fn move_unused(&self, id: VolumeId, node: &Location) -> Result<(), OwnershipError> {
        if !self.is_known_to_move(id) {
            return Err(OwnershipError::Pinned);
        }
        let pv = self.deed(id).await?.ok_or(OwnershipError::NoPersistentVolume)?;
        if let Some(pod) = self.users_of(&pv).first() {
            return Err(OwnershipError::UsedBy(format!("{}/{}", pod.namespace, pod.name)));
        }
        if !self.can_keep(&pv, node).await? {
            return Err(OwnershipError::Draining(node.clone()));
        }
        // Only a pod's need is reason enough to give data up.
        self.settle(id).await?.reached()?;
        self.bring(id, node, Duration::ZERO).await.map(drop)
    }

    pub(super) async fn bring(
        &self,
        id: VolumeId,
        node: &Location,
        patience: Duration,
    ) -> Result<Owner, OwnershipError> {
        let start = Instant::now();
        loop {
            let standing = self.settle(id).await?;
            if standing.title.node == *node && standing.owner.is_ok() {
                return Ok(standing.title);
            }
            let target = self.cluster.directory().link(node)?;
            let advanced = match &standing.owner {
                Ok((owner, copy)) => self.advance_move(id, &standing, owner, copy, &target).await,
                Err(_) => self.fail_over(id, standing, &target).await,
            };
            match advanced {
                Err(error) if is_passing(&error) && start.elapsed() < patience => tokio::time::sleep(RETRY_PAUSE).await,
                other => other?,
            }
        }
    }

    async fn advance_move(
        &self,
        id: VolumeId,
        standing: &Standing,
        owner: &Link,
        copy: &VolumeReport,
        target: &Link,
    ) -> Result<(), OwnershipError> {
        let Standing { pv, title, .. } = standing;
        let there = target
            .holding(id)
            .await?
            .copy()
            .cloned()
            .filter(|there| there.is_incoming() && there.generation > title.generation);
        if let Some(arrived) = there.as_ref().filter(|there| there.has_arrived()) {
            return self.conclude_move(id, standing, owner, copy, (&target.node, arrived)).await;
        }
        self.cluster.directory().expect_fit(&target.node, &copy.pool, copy.needs)?;
        let handover = owner.release(id, title).await?;
        if self.is_news(format!("moving {id} {}", title.generation), PROGRESS_PAUSE) {
            let progress = there
                .and_then(|there| there.progress())
                .map_or(0, |it| it.done.0.saturating_mul(100) / it.total.0.max(1));
            let message =
                format!("Moving the volume {} from {} to {}: {progress}% done", pv.name, title.node, target.node);
            self.tell(pv.claim.as_ref(), Tone::Normal, "VolumeMoving", message).await;
        }
        Ok(target.adopt(handover).await?)
    }

    /// Gives the volume to the node with a whole copy, or outnumbers that copy if it is out of date.
    pub(super) async fn conclude_move(
        &self,
        id: VolumeId,
        Standing { pv, title, .. }: &Standing,
        owner: &Link,
        copy: &VolumeReport,
        (node, arrived): (&Location, &VolumeReport),
    ) -> Result<(), OwnershipError> {
        let version = |volume: &VolumeReport| volume.version;
        let next = Owner { node: node.clone(), generation: arrived.generation };
        let is_current = version(arrived) == version(copy) && next.generation == title.generation.next();
        if is_current {
            // Guarded before its cordon is read, so that any drain which that read misses will wait.
            self.guard_before_use(id, node).await;
        }
        let is_safe = self.can_keep(pv, node).await?;
        match version(arrived).filter(|_| is_current && is_safe) {
            // Whoever settles the volume next finds the seal, and swaps the owner.
            Some(version) => match owner.seal(id, version, &next).await {
                Err(error) if error.is(VerdictKind::WrongState) => Err(OwnershipError::Contended),
                other => Ok(other?),
            },
            None => {
                let kept = Owner { node: title.node.clone(), generation: next.generation.next() };
                self.entitle(pv, &kept).await?;
                self.retire_others(id, &kept, false).await;
                if is_safe { Ok(()) } else { Err(OwnershipError::Draining(node.clone())) }
            }
        }
    }

    /// A node that is being drained may be gone in a moment, so it gets a volume only for a pod that stays there.
    async fn can_keep(&self, pv: &Pv, node: &Location) -> Result<bool, OwnershipError> {
        let name = self.cached_host(node).map_or_else(|| node.to_string(), |host| host.name.clone());
        let is_wanted = self.users_of(pv).iter().any(|pod| pod.node.as_ref() == Some(&name) && !pod.is_terminating);
        Ok(self.read_host(&name).await?.is_some_and(|host| is_wanted || !host.is_draining()))
    }
}
