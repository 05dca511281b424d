//! Creates a volume so that its name is one volume in the whole cluster.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    Cluster, CopyState, Link, RouteError, VerdictKind, placement,
    protocol::{CreateCall, Created, NameTurn},
};
use crate::volume::{Bytes, CreateRequest, Digest, IdType, Location, VolumeName};

/// An arbiter that has frozen, and is not yet known to be down, costs one call this much.
const ARBITER_TIMEOUT: Duration = Duration::from_millis(300);
const ARBITER_REST: Duration = Duration::from_secs(5);
const ARBITERS_ASKED: usize = 3;
/// A node that went down this soon after another controller's attempt may not have reported it.
const REPORTING_TIME: Duration = Duration::from_secs(2);
/// By then a connected node has long reported whatever a lost call made.
const DOUBT_LIFE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Attempts {
    /// Creates that were sent and got no final answer. The retry must ask that node first.
    in_doubt: Mutex<HashMap<VolumeName, (Location, Instant)>>,
    incoming: Mutex<HashMap<Location, Bytes>>,
    /// When an arbiter last failed to answer.
    slow_arbiters: Mutex<HashMap<Location, Instant>>,
}

/// Counts a volume against its node while it is being created.
struct Incoming<'a>(&'a Attempts, Location, Bytes);

impl<'a> Incoming<'a> {
    fn add(attempts: &'a Attempts, sums: &mut HashMap<Location, Bytes>, node: &Location, size: Bytes) -> Self {
        let sum = sums.entry(node.clone()).or_default();
        *sum = sum.plus(size);
        Self(attempts, node.clone(), size)
    }
}

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        if let Some(sum) = self.0.incoming.lock().get_mut(&self.1) {
            *sum = sum.minus(self.2);
        }
    }
}

fn is_refusal_for_room<T>(result: &Result<T, RouteError>) -> bool {
    result.as_ref().is_err_and(|error| error.is(VerdictKind::NoRoom))
}

impl Cluster {
    /// `request` is `call`, parsed.
    pub async fn create(&self, request: &CreateRequest, call: &CreateCall<'_>) -> Result<Created, RouteError> {
        let name = &request.name;
        let _turn = self.names.acquire(name.digest()).await.ok_or(RouteError::Busy)?;
        if let Some(holder) = self.holder(request).await? {
            let result = self.attempt(request, call, &holder).await;
            // That answer means that the volume was deleted a moment ago.
            if !is_refusal_for_room(&result) {
                return result;
            }
        }

        let size = placement::expected_size(&self.directory(), request);
        let (plan, _incoming) = {
            let all_heard = self.has_heard_all();
            let mut sums = self.attempts.incoming.lock();
            let plan = placement::plan(&self.directory(), all_heard, request, &sums)?;
            let incoming = plan.nodes.first().map(|first| Incoming::add(&self.attempts, &mut sums, &first.node, size));
            (plan, incoming)
        };
        let mut first_refusal = None;
        for candidate in &plan.nodes {
            let (_hold, earlier) = self.hold_name(name, &candidate.node).await?;
            let found = self.made_by_another_controller(request, &candidate.node, earlier).await?;
            let result = self.attempt(request, call, found.as_ref().unwrap_or(candidate)).await;
            if !is_refusal_for_room(&result) {
                return result;
            }
            first_refusal = first_refusal.or(result.err());
        }
        Err(plan
            .out_of_reach
            .or(first_refusal)
            .or(plan.unfit)
            .unwrap_or_else(|| RouteError::NoNode(request.parameters.pool.clone())))
    }

    /// The node, out of reach, that was still making the volume. No caller has been given that one.
    pub fn cut_off_on(&self, name: &VolumeName) -> Option<Location> {
        let in_doubt = self.attempts.in_doubt.lock().get(name).map(|(node, _)| node.clone());
        let directory = self.directory();
        let node = match directory.named(IdType::Volume, name).and_then(|id| directory.volume(id)) {
            Some(volume) => matches!(volume.state, CopyState::Copying(_)).then(|| volume.holder.clone()),
            None => in_doubt,
        };
        node.filter(|node| directory.link(node).is_err())
    }

    /// Lets the name be made elsewhere. Should `node` return with it, that is a clash.
    pub fn abandon(&self, name: &VolumeName, node: &Location) {
        self.attempts.in_doubt.lock().retain(|other, (asked, _)| other != name || asked != node);
        let known = self.directory().named(IdType::Volume, name);
        known.into_iter().for_each(|id| self.write_off(id, node));
    }

    /// The node that has the name, by its inventory or after a call of ours that was lost.
    async fn holder(&self, request: &CreateRequest) -> Result<Option<Link>, RouteError> {
        let name = &request.name;
        let known = self.directory().named(IdType::Volume, name);
        if let Some(id) = known {
            return self.route(id).map(Some);
        }
        let Some((node, _)) = self.attempts.in_doubt.lock().get(name).cloned() else { return Ok(None) };
        let link = self.directory().link(&node)?;
        let found = link.has_name(name, &request.parameters.pool).await?;
        self.attempts.in_doubt.lock().remove(name);
        Ok(found.then_some(link))
    }

    async fn attempt(
        &self,
        request: &CreateRequest,
        call: &CreateCall<'_>,
        link: &Link,
    ) -> Result<Created, RouteError> {
        let name = &request.name;
        // Noted first, because this future is dropped if the caller hangs up.
        {
            let mut in_doubt = self.attempts.in_doubt.lock();
            in_doubt.retain(|_, (node, since)| since.elapsed() < DOUBT_LIFE || self.directory().link(node).is_err());
            in_doubt.insert(name.clone(), (link.node.clone(), Instant::now()));
        }
        let result = self.create_on(link, request, call).await;
        if RouteError::is_final(&result) {
            self.attempts.in_doubt.lock().remove(name);
        }
        result
    }

    /// Takes the name's turn at its arbiter, until it is dropped.
    ///
    /// With no arbiter in reach the create goes ahead, and a clash is reported afterwards.
    async fn hold_name(
        &self,
        name: &VolumeName,
        node: &Location,
    ) -> Result<(Option<NameTurn>, Vec<(Location, Duration)>), RouteError> {
        for arbiter in self.arbiters(name) {
            if let Ok(Ok(mut turn)) = timeout(ARBITER_TIMEOUT, arbiter.hold_name(name, node)).await
                && let Some(earlier) = turn.granted().await?
            {
                return Ok((Some(turn), earlier));
            }
            self.attempts.slow_arbiters.lock().insert(arbiter.node, Instant::now());
        }
        Ok((None, Vec::new()))
    }

    /// Rendezvous hashing: controllers that see the same nodes agree on the order.
    fn arbiters(&self, name: &VolumeName) -> Vec<Link> {
        let mut slow = self.attempts.slow_arbiters.lock();
        slow.retain(|_, since| since.elapsed() < ARBITER_REST);
        let directory = self.directory();
        let mut links: Vec<_> = directory
            .nodes()
            .filter(|(node, _)| !slow.contains_key(node))
            .filter_map(|(_, state)| state.link.as_ref())
            .collect();
        let digest = name.digest();
        links.sort_by_cached_key(|link| Digest::of(format!("{digest}{}", link.node)));
        links.into_iter().take(ARBITERS_ASKED).cloned().collect()
    }

    async fn made_by_another_controller(
        &self,
        request: &CreateRequest,
        candidate: &Location,
        earlier: Vec<(Location, Duration)>,
    ) -> Result<Option<Link>, RouteError> {
        // It may have been reported while this call waited for its turn.
        if let Some(holder) = self.holder(request).await? {
            return Ok(Some(holder));
        }
        for (node, age) in earlier.into_iter().filter(|(node, _)| node != candidate) {
            let link = self.directory().link(&node);
            match link {
                Ok(link) if link.has_name(&request.name, &request.parameters.pool).await? => return Ok(Some(link)),
                Err(down @ RouteError::Unreachable { .. }) if age < REPORTING_TIME => return Err(down),
                Ok(_) | Err(_) => {}
            }
        }
        Ok(None)
    }
}
