//! All of a round's changes, made durable before the first is applied, so that a standby is never between two points.
//!
//! It is a row of batches. Each is one sector that lists ranges, and then their data. docs/format.md has the bytes.

use std::{ops::Range, sync::Arc};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    linux::image::{Buffer, Image, LARGEST_IO, SECTOR},
    node::{
        Job, Node, NodeError, OpenPool,
        copy::{Piece, Sink, Target, View, target::VolumeTarget},
    },
    volume::{AccessType, Bytes, IdType, Progress, Settings, Status, Version, Volume, largest_journal},
};

const WORD: usize = size_of::<u64>();
/// A range's start, its end, and 1 if it has data or 0 if it has become zeros.
type Entry = [u64; 3];
/// They follow the checksum.
const MOST_ENTRIES: usize = (SECTOR - WORD) / size_of::<Entry>();

/// The record of the journal that takes `standby` to `version`. It is thin, and books what it holds as it grows.
pub fn record(standby: &Volume, version: Version, step: Bytes) -> Volume {
    let size = largest_journal(standby.size).round_up(step);
    let status = Status::default().copying(Progress::start(Some(version), size));
    let (id, kind, settings) = (standby.id.as_type(IdType::Journal), AccessType::Block, Settings::default());
    Volume { id, kind, size, settings, status, ..standby.clone() }.holding(Bytes(0))
}

/// It covers the batch's place and version, so that no other batch passes for it.
fn checksum(version: Version, position: u64, list: &[u8], data: &[u8]) -> [u8; WORD] {
    xxh3_64_with_seed(data, xxh3_64(list) ^ version.0 ^ position).to_le_bytes()
}

pub struct Writer<'a> {
    node: &'a Arc<Node>,
    job: &'a Job,
    journal: &'a Volume,
    version: Version,
    /// Made for the first batch, since an idle volume has none.
    target: Option<VolumeTarget<'a>>,
    length: u64,
    entries: Vec<Entry>,
    data: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub fn new(node: &'a Arc<Node>, job: &'a Job, journal: &'a Volume, version: Version) -> Self {
        Self { node, job, journal, version, target: None, length: 0, entries: Vec::new(), data: Vec::new() }
    }

    fn create(&self) -> Result<VolumeTarget<'a>, NodeError> {
        let (lock, pool) = (self.job.lock(self.node, self.journal.id)?, self.node.pools.pool_of(self.journal.id)?);
        lock.delete(self.journal.id)?;
        lock.create(&pool, self.journal.clone(), pool.book_new(self.journal)?, None, None)?;
        let mut target = VolumeTarget::open(self.node, self.job, self.journal)?;
        target.verifies = true;
        Ok(target)
    }

    fn add(&mut self, range: Range<u64>, bytes: &[u8]) -> Result<(), NodeError> {
        if self.entries.len() == MOST_ENTRIES || self.data.len() + bytes.len() > LARGEST_IO {
            self.write_batch()?;
        }
        self.entries.extend((!range.is_empty()).then_some([range.start, range.end, (!bytes.is_empty()).into()]));
        self.data.extend(bytes);
        Ok(())
    }

    fn write_batch(&mut self) -> Result<(), NodeError> {
        if self.entries.is_empty() {
            return Ok(());
        }
        let mut list: Vec<_> = self.entries.drain(..).flatten().flat_map(u64::to_le_bytes).collect();
        list.resize(SECTOR - WORD, 0);
        let header = [&checksum(self.version, self.length, &list, &self.data), &list[..]].concat();
        let target = self.target.take().map_or_else(|| self.create(), Ok)?;
        let target = self.target.insert(target);
        for bytes in [&header, &self.data] {
            target.write(self.length, bytes)?;
            self.length += bytes.len() as u64;
        }
        self.data.clear();
        Ok(())
    }

    /// Makes it durable. False if there was no change to hold.
    pub fn finish(mut self) -> Result<bool, NodeError> {
        self.write_batch()?;
        self.target.map_or(Ok(false), |mut target| target.checkpoint(self.length).map(|()| true))
    }
}

impl Target for Writer<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), NodeError> {
        self.add(offset..offset + bytes.len() as u64, bytes)
    }

    fn zero(&mut self, range: Range<u64>) -> Result<(), NodeError> {
        self.add(range, &[])
    }

    /// Half a journal is worth nothing, so a round that is cut off starts again.
    fn checkpoint(&mut self, _: u64) -> Result<(), NodeError> {
        Ok(())
    }
}

pub struct Reader {
    image: Image,
    version: Version,
    length: u64,
}

fn damaged() -> NodeError {
    NodeError::CannotCopy(
        "the standby's journal is missing or damaged, so it has no whole point until the next round".into(),
    )
}

impl Reader {
    pub fn open(pool: &OpenPool, standby: &Volume, version: Version) -> Result<Self, NodeError> {
        pool.expect_no_fault()?;
        let id = standby.id.as_type(IdType::Journal);
        let journal = pool.entry(id).and_then(|entry| entry.sound().ok());
        let journal = journal.filter(|it| pool.intact_allocation(it).is_ok()).ok_or_else(damaged)?;
        let written = journal.state().progress().filter(|it| it.version == Some(version)).ok_or_else(damaged)?;
        Ok(Self { image: pool.views().open(id, false)?, version, length: written.done.0 })
    }
}

impl View for Reader {
    fn read(&mut self, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        let (mut for_header, mut for_data, mut position) = (Buffer::default(), Buffer::default(), 0);
        while position < self.length {
            let start = position + SECTOR as u64;
            let (sum, list) = self.image.read(position..start, &mut for_header)?.split_at(WORD);
            let words: Vec<_> = list.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
            let entries: &[Entry] = words.as_chunks().0;
            let size_of = |[start, end, has_data]: &Entry| if *has_data > 0 { end.saturating_sub(*start) } else { 0 };
            let size = entries.iter().map(size_of).fold(0, u64::saturating_add);
            if size > (LARGEST_IO as u64).min(self.length.saturating_sub(start)) {
                return Err(damaged());
            }
            let mut data = self.image.read(start..start + size, &mut for_data)?;
            if sum != checksum(self.version, position, list, data) {
                return Err(damaged());
            }
            for entry @ [start, end, _] in entries {
                let bytes = usize::try_from(size_of(entry)).ok().and_then(|size| data.split_off(..size));
                match bytes.ok_or_else(damaged)? {
                    // Applied before the last checkpoint, which lies between two ranges.
                    _ if *end <= range.start => {}
                    [] => sink(Piece::Zeros(*start..*end))?,
                    bytes => sink(Piece::Data(*start, bytes))?,
                }
            }
            position = start + size;
        }
        Ok(())
    }
}
