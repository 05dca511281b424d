//! Orders a volume's rounds when they are due.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    RETRY_PAUSE, Standbys,
    pace::{Failure, Pace},
};
use crate::{
    cluster::{Link, VerdictKind},
    kubernetes::{OwnershipError, admission::Plan},
    volume::{Location, Owner, VolumeId},
};

/// A pod can stay terminating for long after its unstage.
const PAUSE_AFTER_LAST_ROUND: Duration = Duration::from_secs(30);

impl Standbys {
    /// Starts the round that is due, and returns why the volume is abnormal.
    pub(super) fn keep_pace(self: &Arc<Self>, plan: &Plan) -> Option<String> {
        let (id, standby, has_heard_all) = (plan.copy.id, self.copy_for(plan), self.cluster.has_heard_all());
        let newest = self.cluster.directory().newest_standby(&plan.copy).cloned();
        // A node that has not been heard yet may have the standby.
        let is_in_the_dark =
            newest.is_none() && !plan.is_move() && !has_heard_all && self.placer.owners.losses.is_starting();
        let node = plan.node().filter(|node| !is_in_the_dark && self.obstacle(plan, node).is_none());

        let mut paces = self.memory.paces.lock();
        let pace = paces.entry(id).or_insert_with(|| Pace::new(plan.node().cloned()));
        pace.observe(plan, standby.as_ref());
        if let Some(node) = node.filter(|_| pace.is_stopping && pace.is_caught_up) {
            let (standbys, node) = (self.clone(), node.clone());
            self.memory.last_rounds.start(
                id,
                PAUSE_AFTER_LAST_ROUND,
                async move { standbys.last_round(id, &node).await },
            );
        }
        if let Some(node) = node.filter(|_| pace.is_due(plan, standby.as_ref(), self.longest_hold)) {
            let (standbys, node, known) = (self.clone(), node.clone(), standby.and_then(|it| it.point_unix_nanos));
            self.memory.rounds.start(id, Duration::ZERO, async move { standbys.make_round(id, node, known).await });
        }
        let trouble = pace.trouble(plan, newest.as_ref()).filter(|_| !is_in_the_dark)?;
        let obstacle = plan.node().filter(|_| pace.failure.is_none()).and_then(|node| self.obstacle(plan, node));
        Some(obstacle.map_or_else(|| trouble.clone(), |obstacle| format!("{trouble}: {obstacle}")))
    }

    /// Why no round to `node` can begin.
    pub(super) fn obstacle(&self, plan: &Plan, node: &Location) -> Option<String> {
        let directory = self.cluster.directory();
        if directory.has_old_copy(&plan.copy, node) {
            return Some(format!("{node} has not set its old copy aside yet"));
        }
        [&plan.copy.holder, node].into_iter().find_map(|node| match directory.link(node) {
            Err(error) => Some(error.to_string()),
            Ok(_) => (!directory.makes_rounds(node)).then(|| format!("the agent on {node} is too old for that")),
        })
    }

    /// To the owner and to `node`, unless that is the owner by now.
    ///
    /// Asked afresh each time, so that nothing is sent from a node that has lost the volume.
    async fn links(&self, id: VolumeId, node: &Location) -> Result<Option<(Owner, [Link; 2])>, OwnershipError> {
        let settled = self.ownership.settle(id).await?;
        let (owner, links) = (settled.owner.clone(), [settled.reached()?, self.cluster.directory().link(node)?]);
        Ok((owner.node != *node).then_some((owner, links)))
    }

    /// Begins at the unstage, while Kubernetes is still making the next pod. Its stage joins this, or does without.
    async fn last_round(&self, id: VolumeId, node: &Location) -> Result<(), OwnershipError> {
        while self.memory.paces.lock().get(&id).is_some_and(|it| it.is_stopping && it.node.as_ref() == Some(node)) {
            let Some((owner, [source, target])) = self.links(id, node).await? else { break };
            let step = async {
                let handover = source.offer_last_round(id, &owner, &target).await?;
                target.follow(handover, self.standby_on(id, node).and_then(|it| it.version)).await
            };
            match step.await {
                Err(error) if error.is(VerdictKind::Busy) => tokio::time::sleep(RETRY_PAUSE / 10).await,
                other => return Ok(other.map(drop)?),
            }
        }
        Ok(())
    }

    /// `known` is the time of the point that made it due.
    async fn make_round(&self, id: VolumeId, node: Location, known: Option<u64>) -> Result<(), OwnershipError> {
        let start = Instant::now();
        let outcome = self.round(id, &node, known).await;
        let failure = outcome.as_ref().err().map(|error| {
            let is = |kind| matches!(error, OwnershipError::Route(error) if error.is(kind));
            Failure { why: error.to_string(), is_refusal: is(VerdictKind::WrongState) || is(VerdictKind::NoRoom) }
        });
        let mut paces = self.memory.paces.lock();
        let pace = paces.get_mut(&id).filter(|pace| pace.node.as_ref() == Some(&node));
        pace.into_iter().for_each(|pace| pace.note_round(start.elapsed(), failure.clone()));
        outcome
    }

    async fn round(&self, id: VolumeId, node: &Location, known: Option<u64>) -> Result<(), OwnershipError> {
        while self.memory.paces.lock().get(&id).is_some_and(|pace| pace.node.as_ref() == Some(node)) {
            let Some((owner, [source, target])) = self.links(id, node).await? else { break };
            let born = self.cluster.directory().volume(id).map(|copy| copy.created_unix_nanos);
            let any = self.standby_on(id, node);
            let held = any.as_ref().filter(|it| Some(it.created_unix_nanos) == born);
            // The next snapshot must not be cut while this round's journal is applied.
            if let Some(applying) = held.filter(|it| it.point_unix_nanos.is_some() && !it.is_whole()) {
                if !applying.problems.message.is_empty() {
                    return Err(OwnershipError::RoundStopped(applying.problems.message.clone()));
                }
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            }
            let base = any.as_ref().and_then(|it| it.version.filter(|_| it.point_unix_nanos.is_some()));
            let step = async {
                match held.filter(|it| it.is_whole() && it.point_unix_nanos != known) {
                    Some(done_meanwhile) => Ok(done_meanwhile.version),
                    None => target.follow(source.cut_round(id, &owner, held, &target).await?, base).await.map(Some),
                }
            };
            match step.await {
                Err(error) if error.is(VerdictKind::Busy) => tokio::time::sleep(RETRY_PAUSE).await,
                // The pod may stop now. Freeing a snapshot of many extents would slow that for seconds, so the next cut
                // does it. And the pod would wait for whatever a trimmed base makes the last round read.
                Ok(Some(_)) if self.memory.paces.lock().get(&id).is_some_and(Pace::precedes_move) => break,
                point => return Ok(source.end_round(id, point?).await?),
            }
        }
        Ok(())
    }
}
