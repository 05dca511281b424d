//! The objects of a store and their keys. Every later release must read them.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Fault,
    codec::{Codec, Keys, salt_of},
};
use crate::{
    linux::{self, Doing},
    volume::{
        AccessType, BackupGroupId, BackupId, Bytes, Digest, IdType, Location, Needs, Shape, StoreName, Version,
        VolumeId, VolumeKey, VolumeName,
    },
};

const FORMAT: u32 = 1;
pub const MARKER: &str = "store.json";
pub const VOLUMES: &str = "volumes";
pub const CHUNK: u64 = 1 << 20;
/// The chunks that one index lists.
pub const INDEXED: u64 = 1024;
const REFERENCE_LEN: usize = 48;

/// The one object that is neither compressed nor encrypted.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    format: u32,
    /// An empty object, sealed. It tells a wrong passphrase from damage, and gives the salt.
    passphrase_check: Option<String>,
}

impl Marker {
    pub fn new(keys: Option<Arc<Keys>>) -> Result<Self, Fault> {
        let check = |keys| Ok::<_, Fault>(STANDARD.encode(Codec(Some((keys, linux::random()?))).encode(MARKER, &[])?));
        Ok(Self { format: FORMAT, passphrase_check: keys.map(check).transpose()? })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let marker: Self = from_json(MARKER, bytes)?;
        if marker.format > FORMAT { Err(Fault::Newer(marker.format)) } else { Ok(marker) }
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>, Fault> {
        to_json(self)
    }

    /// With a passphrase, nothing is taken that it does not authenticate.
    pub fn codec(self, keys: Option<Arc<Keys>>) -> Result<Codec, Fault> {
        match (keys, self.passphrase_check) {
            (None, None) => Ok(Codec(None)),
            (None, Some(_)) => Err(Fault::NoPassphrase),
            (Some(_), None) => Err(Fault::NotEncrypted),
            (Some(keys), Some(check)) => {
                let check = STANDARD.decode(check).unwrap_or_default();
                let codec = Codec(Some((keys, salt_of(&check).ok_or(Fault::WrongPassphrase)?)));
                codec.decode(MARKER, check).map(|_| codec).map_err(|_| Fault::WrongPassphrase)
            }
        }
    }
}

/// All that is said of a backup. It names no store, since the next cluster may call this one otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub name: VolumeName,
    pub source: VolumeId,
    pub source_name: VolumeName,
    /// It tells the empty volume that took the id of a lost one from that one.
    pub source_created_unix_nanos: u64,
    pub claim: Option<String>,
    pub node: Location,
    pub kind: AccessType,
    pub size: Bytes,
    pub filesystem_size: Bytes,
    /// The least that a restore may ask for.
    pub restore_size: Bytes,
    #[serde(flatten)]
    pub needs: Needs,
    /// 0 until it is cut.
    pub created_unix_nanos: u64,
    pub is_scheduled: bool,
    pub group: Option<Membership>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub name: VolumeName,
    pub sources: Digest,
    pub members: usize,
}

impl Backup {
    pub fn id(&self, store: &StoreName) -> BackupId {
        let name = self.group_id(store).map_or_else(|| self.name.digest_as(IdType::Snapshot), |group| group.name);
        BackupId { store: store.clone(), volume: self.source.key(), name }
    }

    pub fn group_id(&self, store: &StoreName) -> Option<BackupGroupId> {
        let Membership { name, sources, .. } = self.group.as_ref()?;
        Some(BackupGroupId { store: store.clone(), sources: *sources, name: name.digest_as(IdType::Group) })
    }

    pub fn shape(&self) -> Shape {
        Shape { kind: self.kind, size: self.size, filesystem_size: self.filesystem_size, needs: self.needs }
    }
}

/// Written first and deleted first: a backup exists for as long as this does.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// Names its other objects. A later backup of the same name has another.
    #[serde(with = "as_text")]
    pub version: Version,
    /// The backup whose objects it may take over.
    pub parent: Option<Parent>,
    pub begun_unix_nanos: u64,
    pub backup: Backup,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Parent(#[serde(with = "as_text")] pub Version);

/// As the manifest, it lists all of a backup. As its progress, all below `done`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub backup: Backup,
    pub done: Bytes,
    /// By their number. One that would list only zeros is left out.
    pub indexes: BTreeMap<u64, Reference>,
}

/// A chunk or an index. Its name is never used again, so it is written once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Reference {
    /// The version of the backup that wrote it, and 8 random bytes.
    name: [u8; 16],
    pub sha256: [u8; 32],
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest(&SHA256, bytes).as_ref().try_into().unwrap_or_default()
}

impl Reference {
    pub fn new(writer: Version, sha256: [u8; 32]) -> Result<Self, Fault> {
        let name = u128::from(writer.0) << 64 | u128::from(u64::from_ne_bytes(linux::random()?));
        Ok(Self { name: name.to_be_bytes(), sha256 })
    }

    pub fn name(&self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.name))
    }

    fn to_bytes(self) -> Vec<u8> {
        [&self.name[..], &self.sha256].concat()
    }

    /// `None` for zeros.
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (name, sha256) = bytes.split_first_chunk().filter(|_| bytes.iter().any(|byte| *byte != 0))?;
        Some(Self { name: *name, sha256: sha256.try_into().ok()? })
    }
}

impl Serialize for Reference {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&STANDARD.encode(self.to_bytes()))
    }
}

impl<'de> Deserialize<'de> for Reference {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(from)?).unwrap_or_default();
        Self::from_bytes(&bytes).ok_or_else(|| serde::de::Error::custom("not a reference"))
    }
}

/// The chunks of one GiB, by their number in the volume. Those of zeros are left out.
pub type Index = BTreeMap<u64, Reference>;

pub fn encode_index(number: u64, index: &Index) -> Vec<u8> {
    let entry = |chunk| index.get(&chunk).map_or(vec![0; REFERENCE_LEN], |reference| reference.to_bytes());
    (number * INDEXED..(number + 1) * INDEXED).flat_map(entry).collect()
}

pub fn decode_index(number: u64, bytes: &[u8]) -> Index {
    let first = number.saturating_mul(INDEXED);
    let entries = (first..first.saturating_add(INDEXED)).zip(bytes.chunks(REFERENCE_LEN));
    entries.filter_map(|(chunk, entry)| Some((chunk, Reference::from_bytes(entry)?))).collect()
}

/// What lies in a volume's `backups`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Record(Digest),
    /// From just after the record until just after the manifest.
    Progress(Version),
    Manifest(Version),
    /// A check has found damage, so no backup may build on it.
    Spoiled(Version),
    /// A restore into the volume of that name is reading it.
    Lease(Version, Digest),
}

impl Part {
    pub fn key(self, volume: VolumeKey) -> String {
        format!("{}/{self}", backups_of(volume))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Record(name) => write!(f, "{name}.record"),
            Self::Progress(version) => write!(f, "{version}.progress"),
            Self::Manifest(version) => write!(f, "{version}.manifest"),
            Self::Spoiled(version) => write!(f, "{version}.spoiled"),
            Self::Lease(version, reader) => write!(f, "{version}.lease-{reader}"),
        }
    }
}

impl FromStr for Part {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let (first, kind) = name.split_once('.').ok_or(())?;
        let digest: Digest = first.parse().map_err(drop)?;
        let version = Version(digest.number());
        Ok(match kind {
            "record" => Self::Record(digest),
            "progress" => Self::Progress(version),
            "manifest" => Self::Manifest(version),
            "spoiled" => Self::Spoiled(version),
            _ => Self::Lease(version, kind.strip_prefix("lease-").ok_or(())?.parse().map_err(drop)?),
        })
    }
}

pub fn backups_of(volume: VolumeKey) -> String {
    format!("{VOLUMES}/{volume}/backups")
}

pub fn data_of(volume: VolumeKey) -> String {
    format!("{VOLUMES}/{volume}/data")
}

/// An index lies with its chunks, so that each GiB can be freed by itself.
pub fn data_key(volume: VolumeKey, index: u64, name: &str) -> String {
    format!("{}/{index}/{name}", data_of(volume))
}

/// Under it, an empty object for each volume that has a backup of this name.
pub fn name_key(name: Digest) -> String {
    format!("names/{name}")
}

pub fn name_marker(id: &BackupId) -> String {
    format!("{}/{}", name_key(id.name), id.volume)
}

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>, Fault> {
    Ok(serde_json::to_vec(value).doing(|| "encode an object".into())?)
}

pub fn from_json<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(bytes).map_err(|_| Fault::Damaged { key: key.into(), why: "it is malformed" })
}

mod as_text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::volume::Version;

    pub fn serialize<S: Serializer>(version: &Version, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(version)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Version, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}
