//! A digest of each block of a copy, which tells what has changed where no shared blocks do.
//!
//! They lie in a sparse file, at their block's number. That of a block of zeros is 0.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use xxhash_rust::xxh3::xxh3_128;

use super::{Piece, Sink, View};
use crate::{
    linux::{
        Doing, SysError, durable,
        image::{self, Buffer, GRAIN, Image, LARGEST_IO},
    },
    node::NodeError,
};

pub const STEP: u64 = LARGEST_IO as u64;
const DIGEST: usize = size_of::<u128>();
const SCALE: u64 = (GRAIN / DIGEST) as u64;

pub type BlockDigest = [u8; DIGEST];
/// Those of the blocks in one step.
pub type Step = [BlockDigest; LARGEST_IO / GRAIN];

pub fn of(bytes: &[u8]) -> Step {
    let mut step = Step::default();
    fill(&mut step, bytes);
    step
}

/// `digests` start as 0, and divide one step among them.
pub fn fill(digests: &mut [BlockDigest], bytes: &[u8]) {
    let blocks = bytes.chunks(LARGEST_IO / digests.len());
    for (digest, block) in digests.iter_mut().zip(blocks).filter(|(_, block)| !image::is_zeros(block)) {
        *digest = (xxh3_128(block) | 1).to_le_bytes();
    }
}

pub struct Digests {
    file: File,
    path: PathBuf,
}

impl Digests {
    /// Those of zeros. They count for nothing until they are kept.
    pub fn draft(path: &Path, size: u64) -> Result<Self, SysError> {
        let file = durable::private_file(&durable::draft_of(path))?;
        file.set_len(size.next_multiple_of(STEP) / SCALE).at("extend", path)?;
        Ok(Self { file, path: path.into() })
    }

    pub fn keep(self) -> Result<(), SysError> {
        self.file.sync_all().and_then(|()| fs::rename(durable::draft_of(&self.path), &self.path)).at("keep", &self.path)
    }

    pub fn open(path: &Path) -> Result<Option<Self>, SysError> {
        Ok(File::open(path).if_present("open", path)?.map(|file| Self { file, path: path.into() }))
    }

    pub fn get(&self, offset: u64) -> Result<Step, SysError> {
        let mut step = Step::default();
        self.file.read_exact_at(step.as_flattened_mut(), offset / SCALE).at("read", &self.path).map(|()| step)
    }

    fn set(&self, offset: u64, step: &Step) -> Result<(), SysError> {
        self.file.write_all_at(step.as_flattened(), offset / SCALE).at("write", &self.path)
    }

    /// The first part of `range` where some digest may not be 0.
    fn next_set(&self, range: Range<u64>) -> Result<Option<Range<u64>>, SysError> {
        let found = image::seek_data(&self.file, &(range.start / SCALE..range.end / SCALE)).at("search", &self.path)?;
        Ok(found.map(|found| found.start * SCALE..(found.end * SCALE).min(range.end)).filter(|found| !found.is_empty()))
    }
}

impl Drop for Digests {
    fn drop(&mut self) {
        let _ = fs::remove_file(durable::draft_of(&self.path));
    }
}

/// Walks through runs of data, and looks for each only once.
pub struct Cursor(Option<Range<u64>>);

impl Cursor {
    pub const START: Self = Self(Some(0..0));

    /// The first step from `position` on that holds data.
    pub fn next_step(
        &mut self,
        position: u64,
        find: impl FnOnce() -> Result<Option<Range<u64>>, SysError>,
    ) -> Result<Option<u64>, SysError> {
        if self.0.as_ref().is_some_and(|run| run.end <= position) {
            self.0 = find()?;
        }
        Ok(self.0.as_ref().map(|run| (run.start / STEP * STEP).max(position)))
    }
}

/// Gives `sink` the blocks of one step whose digests differ. `bytes` are those of `now`.
pub fn give_changes(
    step: Range<u64>,
    before: &[BlockDigest],
    now: &[BlockDigest],
    bytes: &[u8],
    sink: Sink,
) -> Result<(), NodeError> {
    let changes: Vec<_> =
        std::iter::zip(before, now).map(|(before, now)| (before != now).then_some(*now != [0; DIGEST])).collect();
    let mut at = 0;
    for run in changes.chunk_by(PartialEq::eq) {
        let (start, end) = (step.start + at as u64, at + run.len() * (LARGEST_IO / now.len()));
        match run[0] {
            Some(true) => sink(Piece::Data(start, &bytes[at..end.min(bytes.len())]))?,
            Some(false) if start < step.end => sink(Piece::Zeros(start..step.end.min(step.start + end as u64)))?,
            _ => {}
        }
        at = end;
    }
    Ok(())
}

/// Tells `each` the offset and the digests of every step that may hold data, for as long as it returns true.
pub fn each_step(image: &Image, range: Range<u64>, mut each: impl FnMut(u64, Step) -> bool) -> Result<(), SysError> {
    let (mut buffer, mut position, mut data) = (Buffer::default(), range.start, Cursor::START);
    while let Some(offset) = data.next_step(position, || image.next_data(position..range.end))? {
        position = range.end.min(offset + STEP);
        if !each(offset, of(image.read(offset..position, &mut buffer)?)) {
            break;
        }
    }
    Ok(())
}

/// Gives what `each_step` has found on another node, and then `None`.
pub type NextStep<'a> = Box<dyn FnMut() -> Result<Option<(u64, Step)>, NodeError> + Send + 'a>;

/// Gives `sink` the blocks of `image` that differ from those of another node.
pub fn give_differences(image: &Image, next: &mut NextStep, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
    let (mut buffer, mut position, mut data, mut theirs) = (Buffer::default(), range.start, Cursor::START, next()?);
    loop {
        let has_data = data.next_step(position, || image.next_data(position..range.end))?;
        let Some(offset) = has_data.into_iter().chain(theirs.map(|(offset, _)| offset)).min() else { return Ok(()) };
        if offset < position || offset >= range.end || !offset.is_multiple_of(STEP) {
            return Err(NodeError::Transfer(format!("the digests at offset {offset} are out of place")));
        }
        position = range.end.min(offset + STEP);
        let bytes = if has_data == Some(offset) { image.read(offset..position, &mut buffer)? } else { &[] };
        let before = theirs.filter(|(its, _)| *its == offset).map(|(_, digests)| digests);
        give_changes(offset..position, &before.unwrap_or_default(), &of(bytes), bytes, sink)?;
        if before.is_some() {
            theirs = next()?;
        }
        sink(Piece::Data(position, &[]))?;
    }
}

/// The blocks of an image that differ from `digests`, which are then those of the image.
pub struct ChangedBlocks<'a> {
    pub image: &'a Image,
    pub digests: &'a Digests,
    /// Is told how long each step's reading took, and may end it.
    pub watch: &'a mut (dyn FnMut(Duration) -> Result<(), NodeError> + Send),
}

impl View for ChangedBlocks<'_> {
    fn read(&mut self, range: Range<u64>, sink: Sink) -> Result<(), NodeError> {
        let (mut buffer, mut position, mut data, mut known) =
            (Buffer::default(), range.start, Cursor::START, Cursor::START);
        loop {
            let start = Instant::now();
            let has_data = data.next_step(position, || self.image.next_data(position..range.end))?;
            let had_data = known.next_step(position, || self.digests.next_set(position..range.end))?;
            let Some(offset) = has_data.into_iter().chain(had_data).min() else { return Ok(()) };
            position = range.end.min(offset + STEP);
            let bytes = if has_data == Some(offset) { self.image.read(offset..position, &mut buffer)? } else { &[] };
            let (before, now) = (self.digests.get(offset)?, of(bytes));
            (self.watch)(start.elapsed())?;

            give_changes(offset..position, &before, &now, bytes, sink)?;
            if before != now {
                self.digests.set(offset, &now)?;
            }
            sink(Piece::Data(position, &[]))?;
        }
    }
}
