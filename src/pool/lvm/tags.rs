//! Records as LVM tags, so that they travel with the volume group and change in one commit.
//!
//! A tag is `berth.record.N=TEXT`, where TEXT is the Nth piece of the record in base64.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    linux::SysError,
    pool::{Damage, record},
    volume::{Volume, VolumeId},
};

const PREFIX: &str = "berth.record.";
/// A tag has at most 1024 characters, and these make 1000.
const BYTES_PER_TAG: usize = 750;

/// On a logical volume that is no volume: half made, being wiped, or a view.
pub const SCRATCH: &str = "berth.scratch";
/// On the thin pool.
pub const THIN_POOL: &str = "berth.thin";
/// On a disk whose free space can no longer be vouched for.
pub const SEEN: &str = "berth.seen";
/// On a disk that is being emptied.
pub const REMOVING: &str = "berth.removing";

/// Starts the group's tag for a volume that has gone. `GENERATION:NODE` follows.
pub fn forwarding_prefix(id: VolumeId) -> String {
    format!("berth.moved.{id}=")
}

pub fn encode(record: &impl Serialize) -> Result<Vec<String>, SysError> {
    record::encode(record).map(cut_up)
}

pub fn encode_volume(volume: &Volume) -> Result<Vec<String>, SysError> {
    record::encode_volume(volume, None).map(cut_up)
}

fn cut_up(bytes: Vec<u8>) -> Vec<String> {
    let pieces = bytes.chunks(BYTES_PER_TAG).enumerate();
    pieces.map(|(index, piece)| format!("{PREFIX}{index}={}", BASE64_STANDARD.encode(piece))).collect()
}

pub fn decode<T: DeserializeOwned>(tags: &[String]) -> Result<Option<T>, Damage> {
    let mut bytes = Vec::new();
    for index in 0..tags.iter().filter(|tag| tag.starts_with(PREFIX)).count() {
        let piece = tags.iter().find_map(|tag| tag.strip_prefix(&format!("{PREFIX}{index}=")));
        BASE64_STANDARD.decode_vec(piece.ok_or(Damage::Incomplete)?, &mut bytes).map_err(|_| Damage::Incomplete)?;
    }
    (!bytes.is_empty()).then(|| record::decode(&bytes)).transpose()
}

/// The flags that turn Berth's tags among `old` into `new`, and all the tags afterwards.
pub fn replace(old: &[String], new: &[String]) -> (String, Vec<String>) {
    let (ours, others): (Vec<_>, Vec<_>) = old.iter().partition(|tag| tag.starts_with(PREFIX) || *tag == SCRATCH);
    let removed = ours.iter().filter(|tag| !new.contains(tag)).map(|tag| format!(" --deltag {tag}"));
    let added = new.iter().map(|tag| format!(" --addtag {tag}"));
    (added.chain(removed).collect(), others.into_iter().chain(new).cloned().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_record_survives_any_order_but_not_a_lost_piece() {
        let record = "long ".repeat(400);
        let mut tags = encode(&record).unwrap();
        assert!(tags.len() > 2 && tags.iter().all(|tag| tag.len() <= 1024));
        tags.reverse();
        tags.push("someone.elses".into());
        assert_eq!(decode(&tags).unwrap(), Some(record));
        for lost in 0..tags.len() - 1 {
            let mut rest = tags.clone();
            rest.remove(lost);
            assert!(decode::<String>(&rest).is_err());
        }
    }
}
