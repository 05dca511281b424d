//! Keeps several writes in flight, for a job that writes each place once. One at a time would leave the disk idle.

use std::{
    ops::Range,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;

use crate::linux::{
    Doing, SysError,
    image::{Buffer, Image, LARGEST_IO},
};

const THREADS: usize = 4;

/// Writes that one thread makes at once. Their bytes lie in the buffer, one after the other.
struct Batch {
    writes: Vec<Range<u64>>,
    length: usize,
    buffer: Buffer,
}

impl Batch {
    fn write(&mut self, image: &Image, verifies: bool) -> Written {
        let [bytes, spare] = self.buffer.first_and_spare(std::mem::take(&mut self.length)).at("write", &image.path)?;
        let ranges = std::mem::take(&mut self.writes);
        image.write_scattered(&ranges, bytes)?;
        Ok(!verifies || image.read_scattered(&ranges, spare)? == bytes)
    }
}

/// False if the disk does not return what was written.
pub type Written = Result<bool, SysError>;

pub struct Writers {
    /// `None` once they are to end.
    queue: Option<mpsc::Sender<Batch>>,
    ended: mpsc::Receiver<(Batch, Written)>,
    threads: Vec<JoinHandle<()>>,
    /// The last one is being filled.
    idle: Vec<Batch>,
    /// For good, since nobody can say which of the writes so far have been made.
    has_failed: bool,
}

/// `spare` is for bytes that direct I/O cannot take as they lie, and for reading them back.
pub fn write(image: &Image, offset: u64, bytes: &[u8], spare: &mut Buffer, verifies: bool) -> Written {
    image.write(offset, bytes, spare)?;
    Ok(!verifies || image.read(offset..offset + bytes.len() as u64, spare)? == bytes)
}

impl Writers {
    pub fn start(image: &Image, verifies: bool) -> Result<Self, SysError> {
        let ((queue, waiting), (done, ended)) = (mpsc::channel::<Batch>(), mpsc::channel());
        let batch = |_| Ok(Batch { writes: Vec::new(), length: 0, buffer: Buffer::contiguous()? });
        let (waiting, idle) =
            (Arc::new(Mutex::new(waiting)), (0..THREADS).map(batch).collect::<Result<_, SysError>>()?);
        let mut writers = Self { queue: Some(queue), ended, threads: Vec::new(), idle, has_failed: false };
        for _ in 0..THREADS {
            let image = Image { file: image.file.clone(), path: image.path.clone(), map: None };
            let (waiting, done) = (waiting.clone(), done.clone());
            let work = move || {
                for mut batch in std::iter::from_fn(|| waiting.lock().recv().ok()) {
                    let written = batch.write(&image, verifies);
                    let _ = done.send((batch, written));
                }
            };
            writers
                .threads
                .push(thread::Builder::new().name("write".into()).spawn(work).doing(|| "start a thread".into())?);
        }
        Ok(writers)
    }

    /// What it returns may be of an earlier write.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Written {
        if self.idle.last().is_some_and(|it| it.length + bytes.len() > LARGEST_IO) {
            self.hand_over();
        }
        let (true, Some(batch)) = (self.await_idle(1)?, self.idle.last_mut()) else { return Ok(false) };
        let filled = batch.buffer.first((batch.length + bytes.len()) as u64).doing(|| "queue a write".into());
        filled.inspect_err(|_| self.has_failed = true)?[batch.length..].copy_from_slice(bytes);
        batch.length += bytes.len();
        batch.writes.push(offset..offset + bytes.len() as u64);
        Ok(true)
    }

    /// Returns once all writes so far have been made.
    pub fn drain(&mut self) -> Written {
        self.hand_over();
        self.await_idle(THREADS)
    }

    fn hand_over(&mut self) {
        if let Some(batch) = self.idle.pop_if(|batch| !batch.writes.is_empty()) {
            self.has_failed |= self.queue.as_ref().is_none_or(|queue| queue.send(batch).is_err());
        }
    }

    fn await_idle(&mut self, count: usize) -> Written {
        while self.idle.len() < count && !self.has_failed {
            let Ok((batch, written)) = self.ended.recv() else { return Ok(false) };
            self.idle.push(batch);
            self.has_failed = !matches!(written, Ok(true));
            written?;
        }
        Ok(!self.has_failed)
    }
}

impl Drop for Writers {
    /// No write may outlive its job.
    fn drop(&mut self) {
        self.queue = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
