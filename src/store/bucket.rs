//! Reads and writes the format's objects, and trusts none that it has not checked.

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    CHUNK, Fault, Store,
    codec::Codec,
    format::{Index, Manifest, Part, Record, Reference, data_key, decode_index, from_json, sha256, to_json},
};
use crate::{
    linux::image::Buffer,
    volume::{Digest, VolumeKey},
};

/// A store whose format and passphrase have been checked.
#[derive(Clone)]
pub struct Bucket {
    pub store: Arc<Store>,
    pub codec: Codec,
}

/// A chunk or an index, in memory that can be written to a disk as it is, and used again.
#[derive(Default)]
pub struct Data {
    buffer: Buffer,
    pub length: u64,
}

impl Data {
    pub fn bytes(&mut self) -> &[u8] {
        self.buffer.first(self.length).unwrap_or_default()
    }
}

impl Bucket {
    pub async fn put(&self, key: String, plain: Vec<u8>) -> Result<(), Fault> {
        let codec = self.codec.clone();
        let (bytes, key) = tokio::task::spawn_blocking(move || (codec.encode(&key, &plain), key)).await?;
        self.store.objects.put(&key, bytes?).await
    }

    pub async fn put_json(&self, key: String, value: &impl Serialize) -> Result<(), Fault> {
        self.put(key, to_json(value)?).await
    }

    pub async fn get_json<T: DeserializeOwned + Send + 'static>(&self, key: String) -> Result<Option<T>, Fault> {
        let (Some(bytes), codec) = (self.store.objects.get(&key).await?, self.codec.clone()) else { return Ok(None) };
        tokio::task::spawn_blocking(move || from_json(&key, &codec.decode(&key, bytes)?).map(Some)).await?
    }

    /// Only ever the bytes that `reference` was made of.
    pub async fn get_data(
        &self,
        volume: VolumeKey,
        index: u64,
        reference: Reference,
        mut into: Data,
    ) -> Result<Data, Fault> {
        let (key, codec) = (data_key(volume, index, &reference.name()), self.codec.clone());
        let bytes = self.store.objects.get(&key).await?.ok_or_else(|| Fault::Missing(key.clone()))?;
        tokio::task::spawn_blocking(move || {
            into.length = codec.decode_into(&key, bytes, into.buffer.first(CHUNK).unwrap_or_default())? as u64;
            let is_right = sha256(into.bytes()) == reference.sha256;
            is_right.then_some(into).ok_or(Fault::Damaged { key, why: "it holds other data than was written" })
        })
        .await?
    }

    pub async fn get_index(&self, volume: VolumeKey, number: u64, reference: Reference) -> Result<Index, Fault> {
        Ok(decode_index(number, self.get_data(volume, number, reference, Data::default()).await?.bytes()))
    }

    pub async fn record(&self, volume: VolumeKey, name: Digest) -> Result<Option<Record>, Fault> {
        let key = Part::Record(name).key(volume);
        let found: Option<Record> = self.get_json(key.clone()).await?;
        match found.as_ref().map(|record| record.backup.id(&self.store.spec.name)) {
            Some(id) if (id.volume, id.name) != (volume, name) => Err(misplaced(key)),
            _ => Ok(found),
        }
    }

    /// `part` is a manifest or a progress.
    pub async fn manifest(&self, volume: VolumeKey, part: Part) -> Result<Option<Manifest>, Fault> {
        match self.get_json::<Keyed<Manifest>>(part.key(volume)).await? {
            Some(found) if found.key != part.key(volume) => Err(misplaced(part.key(volume))),
            found => Ok(found.map(|found| found.content)),
        }
    }

    pub async fn put_manifest(&self, part: Part, manifest: &Manifest) -> Result<(), Fault> {
        let key = part.key(manifest.backup.source.key());
        self.put_json(key.clone(), &Keyed { key, content: manifest }).await
    }
}

/// With no passphrase, only this tells one manifest from another.
#[derive(Serialize, Deserialize)]
struct Keyed<T> {
    key: String,
    content: T,
}

fn misplaced(key: String) -> Fault {
    Fault::Damaged { key, why: "it belongs to another backup" }
}
