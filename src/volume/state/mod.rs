//! A volume's state, and every transition between two states. docs/architecture.md draws them.
//!
//! An order of the controller may come late or twice, so each checks the generation, and none erases what may be the volume.

mod standby;
mod stored;

use std::{fmt, num::ParseIntError, str::FromStr};

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use super::{Bytes, Digest, Failover, Generation, Location, Owner, Standby, Tombstone, Trash, VolumeId};

/// Two reads of one version give the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version(pub u64);

impl Version {
    /// That of a snapshot, and of the view that was cut for the copy with this id.
    pub fn of(id: VolumeId) -> Self {
        Self(Digest::of(id.to_string()).number())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Version {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Progress {
    /// Of what is copied. `None` until that is cut.
    pub version: Option<Version>,
    /// All below this offset is durable.
    pub done: Bytes,
    pub total: Bytes,
}

impl Progress {
    pub fn start(version: Option<Version>, total: Bytes) -> Self {
        Self { version, done: Bytes(0), total }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum State {
    /// A snapshot, clone or restore that is not whole yet.
    Copying(Progress),
    /// A snapshot whose view was lost after its time was given out.
    Failed(String),
    /// A round's snapshot that lacks these ranges, so that it can only be compared with.
    Trimmed(RangeSet<u64>),
    #[default]
    Ready,
    /// Ready, and unchanged since another node was offered this version.
    Offered(Version),
    /// It cannot change until the controller has said who owns it.
    Sealed { to: Owner, version: Option<Version> },
    /// Being copied here in a move. Its generation does not count yet.
    Arriving(Progress),
    /// All of that version is here or, with none, it takes a lost volume's place. Its generation does not count yet.
    Arrived(Option<Version>),
    /// The sweeper has ordered its end, so it is gone for all other calls.
    Condemned(Tombstone),
    /// With the state that counts until it is stored under the trash's key.
    Trashed(Box<Trash>, Box<State>),
    /// With the state that counts under any other id than a standby's.
    Standby(Box<Standby>, Box<State>),
}

impl State {
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Ready | Self::Offered(_))
    }

    /// Whether the changes since it can be listed.
    pub fn is_comparable(&self) -> bool {
        self.is_ready() || self.is_trimmed()
    }

    pub fn is_trimmed(&self) -> bool {
        matches!(self, Self::Trimmed(_))
    }

    pub fn is_changing_hands(&self) -> bool {
        matches!(self, Self::Sealed { .. } | Self::Arriving(_) | Self::Arrived(_))
    }

    pub fn is_condemned(&self) -> bool {
        matches!(self, Self::Condemned(_))
    }

    /// No moment has been fixed for its content yet.
    pub fn is_uncut(&self) -> bool {
        matches!(self, Self::Copying(Progress { version: None, .. }))
    }

    pub fn progress(&self) -> Option<Progress> {
        match self {
            Self::Copying(progress) | Self::Arriving(progress) => Some(*progress),
            _ => self.standby()?.content.progress(),
        }
    }

    pub fn standby(&self) -> Option<&Standby> {
        if let Self::Standby(standby, _) = self { Some(standby) } else { None }
    }

    pub fn trash(&self) -> Option<&Trash> {
        if let Self::Trashed(trash, _) = self { Some(trash) } else { None }
    }
}

/// Of a volume that is not pinned.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ownership {
    pub failover: Failover,
    pub generation: Generation,
    /// Where it was made.
    pub origin: Location,
}

/// The part of a record that only the transitions below can change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "stored::Status", into = "stored::Status")]
pub struct Status {
    state: State,
    ownership: Option<Ownership>,
}

/// Why an order of the controller does not fit the copy that it is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Misfit {
    /// It has been staged or changed since it was copied.
    Changed,
    /// It is of another generation than the order expects.
    Generation,
}

/// What becomes of a copy that is not the volume.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disposal {
    Erase,
    Trash,
}

impl Status {
    pub fn new(failover: Failover, origin: Location) -> Self {
        let ownership = Ownership { failover, generation: Generation::FIRST, origin };
        Self { state: State::Ready, ownership: (failover != Failover::Pinned).then_some(ownership) }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn ownership(&self) -> Option<&Ownership> {
        self.ownership.as_ref()
    }

    /// 0 for a pinned volume.
    pub fn generation(&self) -> Generation {
        self.ownership().map(|ownership| ownership.generation).unwrap_or_default()
    }

    fn to(&self, state: State) -> Self {
        Self { state, ownership: self.ownership.clone() }
    }

    fn to_generation(&self, generation: Generation, state: State) -> Self {
        Self { state, ownership: self.ownership.clone().map(|ownership| Ownership { generation, ..ownership }) }
    }

    /// `consent` is the generation that the controller has just said is this node's.
    pub fn allows_stage(&self, consent: Option<Generation>) -> bool {
        self.state.is_ready() && (self.ownership.is_none() || consent == Some(self.generation()))
    }

    pub fn copying(&self, progress: Progress) -> Self {
        match &self.state {
            State::Arriving(_) => self.to(State::Arriving(progress)),
            State::Standby(standby, _) => self.holding(standby.content.at(progress)),
            _ => self.to(State::Copying(progress)),
        }
    }

    pub fn copied(&self) -> Self {
        self.to(if let State::Arriving(progress) = self.state {
            State::Arrived(progress.version)
        } else {
            State::Ready
        })
    }

    pub fn failed(&self, why: String) -> Self {
        self.to(State::Failed(why))
    }

    pub fn trimmed(&self, ranges: RangeSet<u64>) -> Self {
        self.to(State::Trimmed(ranges))
    }

    pub fn offered(&self, version: Version) -> Self {
        if self.state.is_ready() { self.to(State::Offered(version)) } else { self.clone() }
    }

    /// Before any change of the data or the record, since the other node has a copy of both.
    pub fn withdrawn(&self) -> Self {
        if self.state.is_ready() { self.to(State::Ready) } else { self.clone() }
    }

    /// Whether it may be offered for a move, to a controller that takes it for this generation.
    pub fn allows_release(&self, generation: Generation) -> bool {
        self.state.is_ready() && self.ownership.is_some() && self.generation() == generation
    }

    /// That of the copy which another node makes of a released volume.
    pub fn arriving(&self, version: Version, total: Bytes) -> Self {
        self.to_generation(self.generation().next(), State::Arriving(Progress::start(Some(version), total)))
    }

    /// That of an empty volume which takes the place of a lost one.
    pub fn replacing(&self, generation: Generation) -> Self {
        self.to_generation(generation, State::Arrived(None))
    }

    /// The controller has judged by an owner two generations back, so anything newer is news to it. So is the whole copy
    /// of a move, which it would have retired first.
    pub fn allows_replacement(&self, generation: Generation) -> bool {
        matches!(self.state, State::Arriving(_) | State::Arrived(None)) || self.generation().next().next() < generation
    }

    /// What becomes of this copy when `version` arrives as `generation`. `None` if it is that very copy.
    pub fn make_way(&self, generation: Generation, version: Option<Version>) -> Result<Option<Disposal>, Misfit> {
        let is_unfinished = self.state.progress().is_some();
        match self.state {
            State::Arriving(Progress { version: its, .. }) | State::Arrived(its)
                if its == version && self.generation() == generation =>
            {
                Ok(None)
            }
            _ if self.ownership.is_none() || self.generation() > generation => Err(Misfit::Generation),
            _ if is_unfinished => Ok(Some(Disposal::Erase)),
            // A whole copy of this generation may have been given the volume a moment ago.
            _ if self.generation() == generation => Err(Misfit::Generation),
            _ => Ok(Some(Disposal::Trash)),
        }
    }

    /// Keeps the volume as `to` has copied it, until it is confirmed or retired.
    pub fn sealed(&self, version: Version, to: Owner) -> Result<Self, Misfit> {
        let is_next = self.ownership.is_some() && self.generation().next() == to.generation;
        let sealed = State::Sealed { to, version: Some(version) };
        let is_unchanged = self.state == State::Offered(version) || self.state == sealed;
        if is_next && is_unchanged { Ok(self.to(sealed)) } else { Err(Misfit::Changed) }
    }

    /// The volume is this node's, as `generation`.
    pub fn confirmed(&self, generation: Generation) -> Result<Self, Misfit> {
        let fits = match &self.state {
            State::Ready | State::Offered(_) if self.generation() == generation => return Ok(self.clone()),
            State::Ready | State::Offered(_) => self.ownership.is_some() && self.generation() < generation,
            State::Arrived(_) => self.generation() == generation,
            State::Sealed { to, .. } => to.generation < generation,
            State::Copying(_)
            | State::Failed(_)
            | State::Trimmed(_)
            | State::Arriving(_)
            | State::Condemned(_)
            | State::Trashed(..)
            | State::Standby(..) => false,
        };
        if fits { Ok(self.to_generation(generation, State::Ready)) } else { Err(Misfit::Generation) }
    }

    /// The volume is another node's, as `generation`, or with `is_deleted` it is no more.
    pub fn retirement(&self, generation: Generation, is_deleted: bool) -> Result<Disposal, Misfit> {
        let is_passed_over = self.generation() <= generation || is_deleted;
        match self.state {
            State::Arriving(_) | State::Arrived(None) if is_passed_over => Ok(Disposal::Erase),
            // It never was the volume, but it may be all that is left of a lost node's data.
            State::Arrived(Some(_)) if is_passed_over => Ok(Disposal::Trash),
            _ if self.ownership.is_some() && self.generation() < generation => Ok(Disposal::Trash),
            _ => Err(Misfit::Generation),
        }
    }

    /// Comes before the trash, so that a copy that is still mounted is never staged or published again.
    pub fn superseded(&self, to: Owner) -> Self {
        if self.state.is_ready() { self.to(State::Sealed { to, version: None }) } else { self.clone() }
    }

    pub fn condemned(&self, tombstone: Tombstone) -> Self {
        self.to(State::Condemned(tombstone))
    }

    pub fn trashed(&self, trash: Trash) -> Self {
        match &self.state {
            State::Standby(standby, _) => self
                .of_standby(Standby::clone(standby))
                .out_of_standby()
                .trashed(trash)
                .standing_by(Standby::clone(standby)),
            before => self.to(State::Trashed(trash.into(), before.clone().into())),
        }
    }

    /// What counts under any other name than the trash's key.
    pub fn out_of_trash(&self) -> Self {
        if let State::Trashed(_, before) = &self.state { self.to(State::clone(before)) } else { self.clone() }
    }

    pub fn undeleted(&self) -> Self {
        self.to(State::Ready)
    }
}
