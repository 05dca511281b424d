//! Gives a copy of a btrfs an id of its own. The kernel would take it for a part of its source.
//!
//! Only the superblocks change, as with `btrfstune -m`. That program commits a transaction, which
//! would cut off the log of a copy that has not been mounted since it was in use.

use std::path::Path;

use blake2::{Blake2b, digest::consts::U32};
use nix::errno::Errno;
use sha2::{Digest, Sha256};

use crate::{
    linux::{
        Doing, SysError,
        image::{Buffer, Image},
    },
    volume::{Bytes, VolumeId},
};

pub const SUPERBLOCKS: [u64; 3] = [64 << 10, 64 << 20, 256 << 30];
const LENGTH: u64 = 4096;
const ID: usize = 0x20;
const MAGIC: usize = 0x40;
const CHECKSUM_KIND: usize = 0xc4;
/// The id that the filesystem's blocks carry, when the flag below is set.
const METADATA_ID: usize = 0x23b;
const METADATA_ID_FLAG: (usize, u8) = (0xbd, 1 << 2);

fn checksum(block: &[u8]) -> Option<Vec<u8>> {
    let covered = &block[ID..];
    match block[CHECKSUM_KIND] {
        0 => Some(crc32c::crc32c(covered).to_le_bytes().into()),
        1 => Some(xxhash_rust::xxh64::xxh64(covered, 0).to_le_bytes().into()),
        2 => Some(Sha256::digest(covered).to_vec()),
        3 => Some(Blake2b::<U32>::digest(covered).to_vec()),
        _ => None,
    }
}

/// The id follows from the volume's, so this can be repeated.
pub fn renew(path: &Path, size: Bytes, volume: VolumeId) -> Result<(), SysError> {
    let (image, mut buffer) = (Image::open(path, true)?, Buffer::default());
    for offset in SUPERBLOCKS.into_iter().filter(|offset| offset + LENGTH <= size.0) {
        let mut block = image.read(offset..offset + LENGTH, &mut buffer)?.to_vec();
        if !block[MAGIC..].starts_with(b"_BHRfS_M") || !checksum(&block).is_some_and(|sum| block.starts_with(&sum)) {
            // The kernel mounts by the first alone.
            if offset == SUPERBLOCKS[0] {
                return Err(Errno::EUCLEAN).at("read the btrfs superblock of", path);
            }
            continue;
        }
        let id = &Sha256::digest(volume.to_string())[..16];
        if block[ID..].starts_with(id) {
            continue;
        }
        let (flags, bit) = METADATA_ID_FLAG;
        if block[flags] & bit == 0 {
            block[flags] |= bit;
            block.copy_within(ID..ID + 16, METADATA_ID);
        }
        block[ID..ID + 16].copy_from_slice(id);
        let sum = checksum(&block).unwrap_or_default();
        block[..sum.len()].copy_from_slice(&sum);
        image.write(offset, &block, &mut buffer)?;
    }
    image.flush()
}
