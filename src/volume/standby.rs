//! What a node records of its copy of a volume that another node has.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Bytes, Generation, Owner, Progress, Version};

pub const SHORTEST_STANDBY_INTERVAL: Duration = Duration::from_secs(10);

/// That of a round in which all of a volume has changed. Its lists take under a thirtieth.
pub fn largest_journal(volume: Bytes) -> Bytes {
    volume.plus(Bytes(volume.0 / 30)).plus(Bytes::mebi(1))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Standby {
    /// Whose data it has.
    pub owner: Owner,
    /// A failover makes a younger volume under the same id, whose data this is not.
    pub volume_created_unix_nanos: u64,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    Whole(Point),
    /// Its journal has all that it lacks of this point.
    Applying(Point, Progress),
    /// It is written in place, and is of no use until that ends. The rest is still as in the base.
    Partial(Progress, Base),
}

/// The volume's data as of one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Point {
    pub version: Version,
    /// All that was durable before this is there.
    pub unix_nanos: u64,
    /// How long the round took that brought it.
    pub round_millis: u32,
}

/// What a copy holds before a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Base {
    Zeros,
    Version(Version),
    Unknown,
}

impl Content {
    /// Before its first round.
    pub fn untouched(base: Base) -> Self {
        Self::Partial(Progress::start(None, Bytes(0)), base)
    }

    pub fn point(&self) -> Option<Point> {
        if let Self::Whole(point) | Self::Applying(point, _) = self { Some(*point) } else { None }
    }

    pub fn progress(&self) -> Option<Progress> {
        if let Self::Applying(_, progress) | Self::Partial(progress, _) = self { Some(*progress) } else { None }
    }

    pub(super) fn at(self, progress: Progress) -> Self {
        match self {
            Self::Whole(_) => self,
            Self::Applying(point, _) => Self::Applying(point, progress),
            Self::Partial(_, base) => Self::Partial(progress, base),
        }
    }

    /// Where a round to `version` starts, and what lies from there on.
    pub fn start_for(&self, version: Version) -> (Bytes, Base) {
        match *self {
            Self::Whole(point) => (Bytes(0), Base::Version(point.version)),
            Self::Partial(progress, base) if progress.version.is_none_or(|it| it == version) => (progress.done, base),
            // Where a block has been freed again, no list of changes names what the other round wrote.
            Self::Partial(..) | Self::Applying(..) => (Bytes(0), Base::Unknown),
        }
    }
}

impl Standby {
    /// An order that was judged by an earlier owner than its own has come late.
    pub fn obeys(&self, owner: Generation) -> bool {
        self.owner.generation <= owner
    }

    /// A failover counts two generations on from the lost owner's.
    pub fn allows_promotion(&self, generation: Generation) -> bool {
        self.owner.generation.next().next() <= generation
    }
}
