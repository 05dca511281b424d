//! A state as records spell it, which is as the first release did.

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use super::{Failover, Generation, Location, Owner, Ownership, Progress, Standby, State, Tombstone, Trash, Version};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    #[serde(skip_serializing_if = "Option::is_none")]
    filling: Option<Progress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trimmed: Option<RangeSet<u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lent: Option<Version>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custody: Option<Custody>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tombstone: Option<Tombstone>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trash: Option<Box<Trash>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    standby: Option<Box<Standby>>,
}

#[derive(Serialize, Deserialize)]
struct Custody {
    failover: Failover,
    generation: Generation,
    phase: Phase,
    origin: Location,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Phase {
    Owned,
    Arriving(Option<Version>),
    Leaving(Owner),
}

impl From<Status> for super::Status {
    fn from(Status { filling, failure, trimmed, lent, custody, tombstone, trash, standby }: Status) -> Self {
        let phase = custody.as_ref().map_or(Phase::Owned, |custody| custody.phase.clone());
        let state = match (tombstone, failure, filling, phase) {
            (Some(tombstone), ..) => State::Condemned(tombstone),
            (_, Some(why), ..) => State::Failed(why),
            (.., Some(progress), Phase::Arriving(_)) => State::Arriving(progress),
            (.., Some(progress), _) => State::Copying(progress),
            (.., Phase::Arriving(version)) => State::Arrived(version),
            (.., Phase::Leaving(to)) => State::Sealed { to, version: lent },
            (.., Phase::Owned) => trimmed.map(State::Trimmed).or(lent.map(State::Offered)).unwrap_or_default(),
        };
        let state = trash.into_iter().fold(state, |before, trash| State::Trashed(trash, before.into()));
        Self {
            state: standby.into_iter().fold(state, |other, standby| State::Standby(standby, other.into())),
            ownership: custody.map(|Custody { failover, generation, origin, .. }| Ownership {
                failover,
                generation,
                origin,
            }),
        }
    }
}

impl From<super::Status> for Status {
    fn from(super::Status { state, ownership }: super::Status) -> Self {
        let (mut stored, mut phase) = (Self::default(), Phase::Owned);
        match state {
            State::Copying(progress) => stored.filling = Some(progress),
            State::Failed(why) => stored.failure = Some(why),
            State::Trimmed(ranges) => stored.trimmed = Some(ranges),
            State::Ready => {}
            State::Offered(version) => stored.lent = Some(version),
            State::Sealed { to, version } => (phase, stored.lent) = (Phase::Leaving(to), version),
            State::Arriving(progress) => (phase, stored.filling) = (Phase::Arriving(progress.version), Some(progress)),
            State::Arrived(version) => phase = Phase::Arriving(version),
            State::Condemned(tombstone) => stored.tombstone = Some(tombstone),
            State::Trashed(trash, before) => {
                return Self { trash: Some(trash), ..super::Status { state: *before, ownership }.into() };
            }
            State::Standby(standby, other) => {
                return Self { standby: Some(standby), ..super::Status { state: *other, ownership }.into() };
            }
        }
        let custody = |Ownership { failover, generation, origin }| Custody { failover, generation, phase, origin };
        Self { custody: ownership.map(custody), ..stored }
    }
}
