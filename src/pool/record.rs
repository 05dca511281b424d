//! The envelope of everything Berth stores: a format version, a checksum, and JSON.

use std::{fs, path::Path};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::{
    linux::{Doing, SysError},
    volume::{Quoted, State, Volume},
};

/// Every release reads it, and drops the fields that it does not know.
const PLAIN: u32 = 1;
/// For a record that must not lose a field. A release that lacks one of its features leaves it alone.
const WITH_FEATURES: u32 = 2;

/// A block volume in a file, with other sectors than the first release would give it.
pub const SECTOR_SIZE: &str = "sectorSize";
/// A snapshot that is not whole, which the first release would call ready.
const UNFINISHED_SNAPSHOT: &str = "unfinishedSnapshot";
/// An earlier release would hand the ciphertext to the workload.
const ENCRYPTION: &str = "encryption";
/// An earlier release would restore its holes as data.
const TRIMMED_SNAPSHOT: &str = "trimmedSnapshot";
const FEATURES: [&str; 4] = [SECTOR_SIZE, UNFINISHED_SNAPSHOT, ENCRYPTION, TRIMMED_SNAPSHOT];

#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error(transparent)]
    Unreadable(#[from] SysError),
    #[error("it is malformed ({0})")]
    Malformed(#[from] serde_json::Error),
    #[error("it is missing or incomplete")]
    Incomplete,
    #[error("its checksum does not match")]
    Checksum,
    #[error("it has format {0}, from a newer Berth; upgrade this one")]
    Newer(u32),
    #[error("it requires the feature {}, from a newer Berth; upgrade this one", Quoted(.0))]
    NewerFeature(String),
    #[error("it belongs to another volume")]
    Misplaced,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
    #[serde(default)]
    requires: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    requires: Vec<&'a str>,
    /// Of those features, joined by commas, and then of `record` exactly as it stands in the file.
    sha256: String,
    #[serde(borrow)]
    record: &'a RawValue,
}

fn checksum(requires: &[&str], record: &RawValue) -> String {
    format!("{:x}", Sha256::new_with_prefix(requires.join(",")).chain_update(record.get()).finalize())
}

fn format_for(requires: &[impl Sized]) -> u32 {
    if requires.is_empty() { PLAIN } else { WITH_FEATURES }
}

pub fn encode(record: &impl Serialize) -> Result<Vec<u8>, SysError> {
    encode_requiring(record, Vec::new())
}

pub fn encode_volume(volume: &Volume, more: Option<&str>) -> Result<Vec<u8>, SysError> {
    let of_state = match volume.state() {
        State::Copying(_) | State::Failed(_) if volume.is_snapshot() => Some(UNFINISHED_SNAPSHOT),
        State::Trimmed(_) => Some(TRIMMED_SNAPSHOT),
        _ => None,
    };
    let features = [more, of_state, volume.is_encrypted().then_some(ENCRYPTION)];
    encode_requiring(volume, features.into_iter().flatten().collect())
}

fn encode_requiring(record: &impl Serialize, requires: Vec<&str>) -> Result<Vec<u8>, SysError> {
    let encoded = serde_json::value::to_raw_value(record).and_then(|record| {
        let (format, sha256) = (format_for(&requires), checksum(&requires, &record));
        serde_json::to_string(&Envelope { format, requires, sha256, record: &record })
    });
    encoded.map(|line| (line + "\n").into_bytes()).doing(|| "encode a record".into())
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Damage> {
    let Version { format, requires } = serde_json::from_slice(bytes)?;
    if format > format_for(&requires) {
        return Err(Damage::Newer(format));
    } else if let Some(unknown) = requires.iter().find(|feature| !FEATURES.contains(&feature.as_str())) {
        return Err(Damage::NewerFeature(unknown.clone()));
    }
    let envelope: Envelope = serde_json::from_slice(bytes)?;
    if format != format_for(&requires) || envelope.sha256 != checksum(&envelope.requires, envelope.record) {
        return Err(Damage::Checksum);
    }
    Ok(serde_json::from_str(envelope.record.get())?)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Damage> {
    decode(&fs::read(path).at("read", path)?)
}

pub fn read_if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Damage> {
    fs::read(path).if_present("read", path)?.map(|bytes| decode(&bytes)).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_bit_goes_unnoticed() {
        let record = ("name".to_owned(), 1_073_741_824u64);
        for requires in [vec![], vec![SECTOR_SIZE]] {
            let encoded = encode_requiring(&record, requires).unwrap();
            assert_eq!(decode::<(String, u64)>(&encoded).unwrap(), record);
            for bit in 0..encoded.len() * 8 {
                let mut damaged = encoded.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(decode::<(String, u64)>(&damaged).is_err(), "bit {bit}");
            }
        }
    }

    #[test]
    fn a_newer_format_is_named_as_such() {
        assert!(matches!(decode::<u64>(br#"{"format":3,"other":[]}"#), Err(Damage::Newer(3))));
        let later = encode_requiring(&1, vec![SECTOR_SIZE, "teleport"]).unwrap();
        assert!(matches!(decode::<u64>(&later), Err(Damage::NewerFeature(feature)) if feature == "teleport"));
    }
}
