//! A volume's name, chosen by the caller, and its id, chosen by Berth.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::{Location, PoolName, Quoted};

const LONGEST_NAME: usize = 128;

/// The first 64 bits of a text's SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(u64);

impl Digest {
    pub fn of(text: impl AsRef<[u8]>) -> Self {
        let hash = Sha256::digest(text);
        Self(hash[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)))
    }

    pub fn number(self) -> u64 {
        self.0
    }

    fn short(self) -> u64 {
        self.0 >> 32
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Digest {
    type Err = NotAnId;

    fn from_str(text: &str) -> Result<Self, NotAnId> {
        hex(Some(text), 16).map(Self)
    }
}

impl TryFrom<String> for Digest {
    type Error = NotAnId;

    fn try_from(text: String) -> Result<Self, NotAnId> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

/// Exactly as Berth writes it.
fn hex(text: Option<&str>, digits: usize) -> Result<u64, NotAnId> {
    let text = text.filter(|text| text.len() == digits && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')));
    text.and_then(|text| u64::from_str_radix(text, 16).ok()).ok_or(NotAnId)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VolumeName(String);

#[derive(Debug, thiserror::Error)]
pub enum BadName {
    #[error("name is required")]
    Empty,
    #[error("name is {0} bytes long; at most {LONGEST_NAME} are allowed")]
    TooLong(usize),
    #[error("name {} holds a control character", Quoted(.0))]
    Control(String),
}

impl VolumeName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Shortened if need be.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        Self(format!("{}{suffix}", &self.0[..self.0.floor_char_boundary(LONGEST_NAME.saturating_sub(suffix.len()))]))
    }

    /// That of a snapshot which Berth takes of `volume` for its own ends.
    pub fn serving(purpose: &str, volume: VolumeId) -> Self {
        Self(format!("{purpose}-{}", Digest::of(volume.to_string())))
    }

    /// That of the member which this group has of `volume`.
    pub fn of_member(&self, volume: &Self) -> Self {
        let name = Self(format!("{}/{}", self.0, volume.0));
        if name.0.len() > LONGEST_NAME { name.with_suffix(&format!("-{}", name.digest())) } else { name }
    }

    pub fn digest(&self) -> Digest {
        self.digest_as(IdType::Volume)
    }

    /// A snapshot may have a volume's name, and must not share its lock.
    pub fn digest_as(&self, id_type: IdType) -> Digest {
        match id_type {
            IdType::Volume | IdType::Trash | IdType::Standby | IdType::Journal => Digest::of(&self.0),
            IdType::Snapshot => Digest::of(format!("snapshot\0{}", self.0)),
            IdType::Group => Digest::of(format!("group\0{}", self.0)),
        }
    }
}

impl FromStr for VolumeName {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        // CSI allows the three common whitespace controls.
        let banned = |c: char| c.is_control() && !matches!(c, '\t' | '\n' | '\r');
        match text.len() {
            0 => Err(BadName::Empty),
            length if length > LONGEST_NAME => Err(BadName::TooLong(length)),
            _ if text.contains(banned) => Err(BadName::Control(text.into())),
            _ => Ok(Self(text.into())),
        }
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Quoted(&self.0).fmt(f)
    }
}

/// Tells a pool from others of its name: one at another path, or one that it replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolTag(pub u32);

/// A snapshot is stored, routed and accounted as a volume is, and is never staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IdType {
    Volume,
    Snapshot,
    /// Either of them, deleted and still kept. It keeps its name's digest, and so its lock.
    Trash,
    /// Snapshots of one moment. It has no record but theirs.
    Group,
    /// A volume's copy on another node. Its id is the volume's but for the type, so they have one lock.
    Standby,
    /// The changes that a standby is about to get. The same holds for its id.
    Journal,
}

impl fmt::Display for IdType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Volume => "volume",
            Self::Snapshot => "snapshot",
            Self::Trash => "deleted volume",
            Self::Group => "group snapshot",
            Self::Standby => "standby",
            Self::Journal => "journal",
        })
    }
}

/// `v-NODE-POOL-NAME-SERIAL` in hexadecimal, with `s-` for a snapshot, `g-` for a group, `t-` for trash,
/// `r-` for a standby and `j-` for its journal. The serial is the pool's tag and 32 random bits.
///
/// The node's digest routes calls. The pool's tells "absent" from "on a disk that is missing".
/// The name's keeps a name taken even while its record is unreadable. Ids sort by name first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VolumeId {
    id_type: IdType,
    name: Digest,
    node: Digest,
    pool: u64,
    serial: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("not a Berth volume id")]
pub struct NotAnId;

impl VolumeId {
    pub fn new(
        id_type: IdType,
        node: &Location,
        pool: &PoolName,
        tag: PoolTag,
        name: &VolumeName,
        random: u32,
    ) -> Self {
        let pool = Digest::of(pool.as_str()).short();
        Self {
            id_type,
            name: name.digest_as(id_type),
            node: node.digest(),
            pool,
            serial: u64::from(tag.0) << 32 | u64::from(random),
        }
    }

    /// Every id that a name with this digest can have.
    pub fn range_of(id_type: IdType, name: Digest) -> RangeInclusive<Self> {
        let end = |n| Self { id_type, name, node: Digest(n), pool: n, serial: n };
        end(0)..=end(u64::MAX)
    }

    /// The ids of a page that begins at `start`, or at the very first.
    pub fn starting_at(id_type: IdType, start: Option<Self>) -> RangeInclusive<Self> {
        let (first, last) =
            (*Self::range_of(id_type, Digest(0)).start(), *Self::range_of(id_type, Digest(u64::MAX)).end());
        start.unwrap_or(first).clamp(first, last)..=last
    }

    /// `None` for text that Berth never issued for this sort.
    pub fn parse_as(id_type: IdType, text: &str) -> Option<Self> {
        text.parse().ok().filter(|id: &Self| id.id_type == id_type)
    }

    /// A volume can leave several old copies, so each gets a serial of its own.
    pub fn in_trash(self, tag: PoolTag, random: u32) -> Self {
        Self { id_type: IdType::Trash, serial: u64::from(tag.0) << 32 | u64::from(random), ..self }
    }

    /// Between a volume, its standby and that one's journal.
    pub fn as_type(self, id_type: IdType) -> Self {
        Self { id_type, ..self }
    }

    pub fn id_type(&self) -> IdType {
        self.id_type
    }

    pub fn name_digest(&self) -> Digest {
        self.name
    }

    pub fn key(&self) -> VolumeKey {
        VolumeKey { name: self.name, serial: self.serial }
    }

    pub fn node_digest(&self) -> Digest {
        self.node
    }

    pub fn has_tag(&self, tag: PoolTag) -> bool {
        self.serial >> 32 == u64::from(tag.0)
    }

    pub fn is_in(&self, pool: &str) -> bool {
        self.pool == Digest::of(pool).short()
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.id_type {
            IdType::Volume => 'v',
            IdType::Snapshot => 's',
            IdType::Trash => 't',
            IdType::Group => 'g',
            IdType::Standby => 'r',
            IdType::Journal => 'j',
        };
        write!(f, "{prefix}-{}-{:08x}-{}-{:016x}", self.node, self.pool, self.name, self.serial)
    }
}

impl FromStr for VolumeId {
    type Err = NotAnId;

    fn from_str(text: &str) -> Result<Self, NotAnId> {
        let (id_type, rest) = match text.split_once('-') {
            Some(("v", rest)) => (IdType::Volume, rest),
            Some(("s", rest)) => (IdType::Snapshot, rest),
            Some(("t", rest)) => (IdType::Trash, rest),
            Some(("g", rest)) => (IdType::Group, rest),
            Some(("r", rest)) => (IdType::Standby, rest),
            Some(("j", rest)) => (IdType::Journal, rest),
            _ => return Err(NotAnId),
        };
        let mut parts = rest.splitn(4, '-');
        let mut hex = |digits| hex(parts.next(), digits);
        Ok(Self { id_type, node: Digest(hex(16)?), pool: hex(8)?, name: Digest(hex(16)?), serial: hex(16)? })
    }
}

impl TryFrom<String> for VolumeId {
    type Error = NotAnId;

    fn try_from(text: String) -> Result<Self, NotAnId> {
        text.parse()
    }
}

impl From<VolumeId> for String {
    fn from(id: VolumeId) -> Self {
        id.to_string()
    }
}

/// The last two parts of a volume's id, under which a store keeps its backups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VolumeKey {
    name: Digest,
    serial: u64,
}

impl VolumeKey {
    /// Every id that it can be a part of, and others of that name.
    pub fn ids(&self) -> RangeInclusive<VolumeId> {
        VolumeId::range_of(IdType::Volume, self.name)
    }
}

impl fmt::Display for VolumeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:016x}", self.name, self.serial)
    }
}

impl FromStr for VolumeKey {
    type Err = NotAnId;

    fn from_str(text: &str) -> Result<Self, NotAnId> {
        Ok(Self { name: Digest(hex(text.get(..16), 16)?), serial: hex(text.get(16..), 16)? })
    }
}

/// What a page lists: up to `most`, in order of id.
#[derive(Clone, Copy)]
pub struct Selection {
    pub id_type: IdType,
    pub start: Option<VolumeId>,
    pub most: usize,
    /// Only what was made from this.
    pub source: Option<VolumeId>,
}

impl Selection {
    pub fn range(&self) -> RangeInclusive<VolumeId> {
        VolumeId::starting_at(self.id_type, self.start)
    }

    pub fn admits(&self, its_source: impl FnOnce() -> Option<VolumeId>) -> bool {
        self.source.is_none() || self.source == its_source()
    }
}
