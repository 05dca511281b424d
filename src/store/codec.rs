//! An object's bytes: a zstd frame, which with a passphrase is sealed by AES-256-GCM under a key from scrypt.

use std::{path::Path, sync::Arc};

use parking_lot::Mutex;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use super::{Fault, credentials::read_text, objects::LARGEST_OBJECT};
use crate::linux::{self, Doing};

const LEVEL: i32 = 1;
const SALT_LEN: usize = 16;
const HEADER: usize = SALT_LEN + NONCE_LEN;
/// A store has one salt, or a few if several nodes began it at once. Any other is damage.
const SALTS_KEPT: usize = 8;

pub type Salt = [u8; SALT_LEN];

pub struct Keys {
    passphrase: String,
    derived: Mutex<Vec<(Salt, Arc<LessSafeKey>)>>,
}

impl Keys {
    pub fn read(path: &Path) -> Result<Self, Fault> {
        match read_text(path)? {
            empty if empty.is_empty() => Err(Fault::File { path: path.into(), why: "it is empty".into() }),
            passphrase => Ok(Self { passphrase, derived: Mutex::default() }),
        }
    }

    /// One at a time, since each takes 32 MiB.
    fn key(&self, salt: Salt) -> Option<Arc<LessSafeKey>> {
        let mut derived = self.derived.lock();
        let key = match derived.iter().position(|(its, _)| *its == salt) {
            Some(index) => derived.remove(index).1,
            None => {
                let mut bytes = [0; 32];
                scrypt::scrypt(self.passphrase.as_bytes(), &salt, &scrypt::Params::new(15, 8, 3).ok()?, &mut bytes)
                    .ok()?;
                LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).ok()?).into()
            }
        };
        derived.truncate(SALTS_KEPT - 1);
        derived.insert(0, (salt, key.clone()));
        Some(key)
    }
}

/// With the salt for what it writes. Its methods block.
#[derive(Clone)]
pub struct Codec(pub Option<(Arc<Keys>, Salt)>);

impl Codec {
    /// The key is authenticated too, so that no object passes for another.
    pub fn encode(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, Fault> {
        let start = if self.0.is_some() { HEADER } else { 0 };
        let mut bytes =
            Vec::with_capacity(start + zstd::zstd_safe::compress_bound(plain.len()) + AES_256_GCM.tag_len());
        bytes.resize(start, 0);
        let mut compress = || {
            let (mut compressor, mut rest) = (zstd::bulk::Compressor::new(LEVEL)?, std::io::Cursor::new(&mut bytes));
            compressor.include_checksum(true)?;
            rest.set_position(start as u64);
            compressor.compress_to_buffer(plain, &mut rest)
        };
        compress().doing(|| "compress an object".into())?;
        let Some((keys, salt)) = &self.0 else { return Ok(bytes) };
        let (nonce, (header, frame)) = (linux::random::<NONCE_LEN>()?, bytes.split_at_mut(HEADER));
        header.copy_from_slice(&[&salt[..], &nonce].concat());
        let seal = |cipher: Arc<LessSafeKey>| {
            cipher.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::from(key), frame).ok()
        };
        let tag = keys.key(*salt).and_then(seal).ok_or(Fault::Unavailable("an object cannot be encrypted".into()))?;
        bytes.extend(tag.as_ref());
        Ok(bytes)
    }

    pub fn decode(&self, key: &str, mut bytes: Vec<u8>) -> Result<Vec<u8>, Fault> {
        let frame = self.frame(key, &mut bytes)?;
        let size = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten();
        let size = size.filter(|size| *size <= LARGEST_OBJECT).and_then(|size| usize::try_from(size).ok());
        size.and_then(|size| zstd::bulk::decompress(frame, size).ok()).ok_or_else(|| garbled(key))
    }

    /// Returns how much of `plain` it has filled.
    pub fn decode_into(&self, key: &str, mut bytes: Vec<u8>, plain: &mut [u8]) -> Result<usize, Fault> {
        zstd::bulk::decompress_to_buffer(self.frame(key, &mut bytes)?, plain).map_err(|_| garbled(key))
    }

    fn frame<'a>(&self, key: &str, bytes: &'a mut [u8]) -> Result<&'a [u8], Fault> {
        let Some((keys, _)) = &self.0 else { return Ok(bytes) };
        open(keys, key, bytes).ok_or_else(|| Fault::Damaged { key: key.into(), why: "it fails authentication" })
    }
}

fn garbled(key: &str) -> Fault {
    Fault::Damaged { key: key.into(), why: "its checksum does not match" }
}

pub fn salt_of(sealed: &[u8]) -> Option<Salt> {
    sealed.first_chunk().copied()
}

fn open<'a>(keys: &Keys, key: &str, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
    let (header, body) = sealed.split_at_mut_checked(HEADER)?;
    let nonce = Nonce::try_assume_unique_for_key(&header[SALT_LEN..]).ok()?;
    Some(keys.key(salt_of(header)?)?.open_in_place(nonce, Aad::from(key), body).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_changed_bit_and_no_other_key_gives_other_bytes() {
        let keys = Arc::new(Keys { passphrase: "secret".into(), derived: Mutex::default() });
        let (plain, sealing) = (b"the same words, the same words, the same words", Codec(Some((keys, [7; SALT_LEN]))));
        for (codec, start) in [(Codec(None), 0), (sealing.clone(), SALT_LEN)] {
            let encoded = codec.encode("a", plain).unwrap();
            assert_eq!(codec.decode("a", encoded.clone()).unwrap(), plain);
            for bit in start * 8..encoded.len() * 8 {
                let mut changed = encoded.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                // A zstd frame has bits that mean nothing.
                assert!(codec.decode("a", changed).ok().is_none_or(|bytes| start == 0 && bytes == plain), "bit {bit}");
            }
            assert!((0..encoded.len()).all(|length| codec.decode("a", encoded[..length].into()).is_err()));
        }
        assert!(sealing.decode("b", sealing.encode("a", plain).unwrap()).is_err());
    }
}
