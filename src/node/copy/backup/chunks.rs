//! An image as a view of whole chunks, and an upload as their target.

use std::ops::Range;

use crate::{
    linux::{
        BlockMap,
        image::{Buffer, Image},
    },
    node::{
        Node, NodeError, Piece, Sink, Target, View,
        copy::digests::{Cursor, STEP},
    },
    store::{CHUNK, Upload},
    volume::{BackupId, Bytes, VolumeId},
};

const _: () = assert!(STEP == CHUNK);

pub struct Chunks<'a> {
    pub image: &'a Image,
    /// Only the chunks that these touch are read. `None` is all.
    pub changed: Option<&'a BlockMap>,
}

impl View for Chunks<'_> {
    fn read(&mut self, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        let (all, mut buffer, mut mapped) = (BlockMap::all(range.end), Buffer::default(), Vec::new());
        let (mut position, mut data) = (range.start, Cursor::START);
        for part in self.changed.unwrap_or(&all).within(range.clone()) {
            let end = part.end.next_multiple_of(CHUNK).min(range.end);
            position = position.max(part.start / CHUNK * CHUNK);
            while position < end {
                let next = data.next_step(position, || self.image.next_data(position..range.end))?;
                let next = next.unwrap_or(end).min(end);
                if position < next {
                    sink(Piece::Zeros(std::mem::replace(&mut position, next)..next))?;
                    continue;
                }
                let chunk = position..end.min(position + CHUNK);
                let mut bytes = self.image.read(chunk.clone(), &mut buffer)?;
                // What a filesystem has freed is stored as zeros.
                if let Some(map) = self.image.map.as_ref().filter(|map| map.first_in(&chunk) != Some(chunk.clone())) {
                    mapped.clear();
                    for used in map.within(chunk.clone()) {
                        let [start, end] = [used.start, used.end].map(|at| usize::try_from(at - position).unwrap_or(0));
                        mapped.resize(start, 0);
                        mapped.extend(&bytes[start..end]);
                    }
                    mapped.resize(bytes.len(), 0);
                    bytes = &mapped;
                }
                sink(Piece::Data(position, bytes))?;
                position = chunk.end;
            }
        }
        Ok(())
    }
}

pub struct StoreTarget<'a> {
    pub node: &'a Node,
    pub id: BackupId,
    pub source: VolumeId,
    pub upload: Box<Upload>,
}

impl Target for StoreTarget<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), NodeError> {
        Ok(self.upload.write(offset, bytes.to_vec())?)
    }

    fn zero(&mut self, range: Range<u64>) -> Result<(), NodeError> {
        Ok(self.upload.zero(range)?)
    }

    fn checkpoint(&mut self, done: u64) -> Result<(), NodeError> {
        let before = self.upload.done();
        self.upload.checkpoint(done)?;
        if self.upload.done() != before {
            self.node.note_progress(&self.id, self.source, Bytes(done));
        }
        Ok(())
    }
}
