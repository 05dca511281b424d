//! Keeps a pod's new claims from landing on a node that has room for only some of them.
//!
//! The scheduler holds each claim against a node's room by itself. So admission keeps the pod off such nodes, and
//! the first CreateVolume sets the room aside for all of them, or is refused.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Placer,
    room::{Lack, Load},
};
use crate::{
    kubernetes::{
        OwnershipError,
        caches::{Claim, Host, Workload},
        events::{Events, Pauses},
    },
    volume::{CreateRequest, Location, Segment, VolumeName},
};

/// Keeps the patch small in a large cluster. A create on one of the others is refused.
const MOST_EXCLUDED: usize = 256;
/// The provisioner asks for a pod's claims within moments of each other.
const BOOKING_LIFE: Duration = Duration::from_secs(30);
const REFUSAL_LIFE: Duration = Duration::from_secs(60);

struct Booking {
    node: Location,
    load: Load,
    since: Instant,
}

pub struct NewClaims {
    pub(super) placer: Arc<Placer>,
    pub(super) events: Arc<Events>,
    bookings: Mutex<HashMap<VolumeName, Booking>>,
    /// By the pod's key.
    pub(super) refused: Pauses,
}

impl Placer {
    /// The nodes where some of the pod's new claims fit and not all. None, unless another node would do.
    pub(super) async fn too_small_for(&self, pod: &Workload, claims: &[(String, Arc<Claim>)]) -> Vec<String> {
        if claims.iter().filter(|(_, claim)| claim.request.is_some()).count() < 2 {
            return Vec::new();
        }
        let new = self.new_claims(&pod.namespace, claims).await.unwrap_or_default();
        let loads: Vec<_> = new.into_iter().map(|claim| claim.load).collect();
        let hosts = self.caches.hosts.filter(|host| loads.len() > 1 && pod.wishes.allow(host, None));
        let (roomy, others): (Vec<_>, Vec<_>) =
            hosts.iter().partition(|it| self.room_after(&it.location, &loads).is_ok());
        let fits_each = |host: &Host| loads.chunks(1).all(|load| self.room_after(&host.location, load).is_ok());
        let others = others.into_iter().filter(|host| !roomy.is_empty() && fits_each(host));
        let mut nodes: Vec<_> = others.map(|host| host.location.to_string()).collect();
        nodes.sort();
        nodes.truncate(MOST_EXCLUDED);
        nodes
    }
}

impl NewClaims {
    pub fn new(placer: Arc<Placer>, events: Arc<Events>) -> Self {
        Self { placer, events, bookings: Default::default(), refused: Default::default() }
    }

    /// For a volume that is not there yet. What the API server cannot tell holds no create up.
    pub async fn admit(&self, request: &CreateRequest) -> Result<(), OwnershipError> {
        let (Some(key), placer) = (&request.claim, &self.placer) else { return Ok(()) };
        if let Some(pv) = placer.caches.volumes.by_alias(key).iter().find(|pv| pv.has_pending_claim) {
            return Err(OwnershipError::ClaimIsPending(pv.name.clone()));
        }
        let pod = placer.caches.pods.by_alias(key).into_iter().find(|pod| pod.node.is_none());
        let ([Segment::Node(node)], Some(pod)) = (&request.topology.requisite[..], pod) else { return Ok(()) };
        if pod.claims.len() < 2 && self.booked_on(node, &[]).is_empty() {
            return Ok(());
        }
        let new = async { placer.new_claims(&pod.namespace, &placer.claims_of(&pod).await?).await };
        let new = new.await.unwrap_or_default();
        let mut bookings = self.bookings.lock();
        if new.iter().all(|claim| claim.key != *key) || bookings.get(&request.name).is_some_and(|it| it.node == *node) {
            return Ok(());
        }
        let names: Vec<_> = new.iter().map(|claim| &claim.name).collect();
        let mut loads = self.others(&mut bookings, node, &names);
        loads.extend(new.iter().map(|claim| claim.load.clone()));
        match placer.room_after(node, &loads) {
            Err(lack @ Lack::Room(..)) if loads.len() > 1 => {
                self.refused.begin(pod.key(), REFUSAL_LIFE);
                Err(OwnershipError::NoRoomForPod { pod: pod.key(), why: placer.explain(node, lack) })
            }
            // The node has the last word.
            Err(_) => Ok(()),
            Ok(_) => {
                let booking = |load| Booking { node: node.clone(), load, since: Instant::now() };
                bookings.extend(new.into_iter().map(|claim| (claim.name, booking(claim.load))));
                Ok(())
            }
        }
    }

    /// What is set aside there for volumes that are not made yet, apart from `names`.
    pub(super) fn booked_on(&self, node: &Location, names: &[&VolumeName]) -> Vec<Load> {
        self.others(&mut self.bookings.lock(), node, names)
    }

    fn others(&self, bookings: &mut HashMap<VolumeName, Booking>, node: &Location, names: &[&VolumeName]) -> Vec<Load> {
        bookings.retain(|name, booking| booking.since.elapsed() < BOOKING_LIFE && !self.placer.is_made(name));
        let mut sums = Vec::new();
        let there = bookings.iter().filter(|(name, booking)| booking.node == *node && !names.contains(name));
        there.for_each(|(_, booking)| booking.load.add_to(node, &mut sums));
        sums
    }
}
