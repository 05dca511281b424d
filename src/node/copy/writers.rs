//! Keeps several writes in flight, for a job that writes each place once. One at a time would leave the disk idle.

use std::{
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;

use crate::linux::{
    Doing, SysError,
    image::{Buffer, Image},
};

const THREADS: usize = 4;

struct Write {
    offset: u64,
    length: u64,
    buffer: Buffer,
}

/// False if the disk does not return what was written.
pub type Written = Result<bool, SysError>;

pub struct Writers {
    /// `None` once they are to end.
    queue: Option<mpsc::Sender<Write>>,
    ended: mpsc::Receiver<(Buffer, Written)>,
    threads: Vec<JoinHandle<()>>,
    idle: Vec<Buffer>,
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
        let ((queue, waiting), (done, ended)) = (mpsc::channel::<Write>(), mpsc::channel());
        let (waiting, idle) = (Arc::new(Mutex::new(waiting)), (0..THREADS).map(|_| Buffer::default()).collect());
        let mut writers = Self { queue: Some(queue), ended, threads: Vec::new(), idle, has_failed: false };
        for _ in 0..THREADS {
            let image = Image { file: image.file.clone(), path: image.path.clone(), map: None };
            let (waiting, done, mut spare) = (waiting.clone(), done.clone(), Buffer::default());
            let work = move || {
                for Write { offset, length, mut buffer } in std::iter::from_fn(|| waiting.lock().recv().ok()) {
                    let bytes = buffer.first(length).at("write", &image.path);
                    let written = bytes.and_then(|bytes| write(&image, offset, bytes, &mut spare, verifies));
                    let _ = done.send((buffer, written));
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
        if !self.await_idle(1)? {
            return Ok(false);
        }
        let (mut buffer, length) = (self.idle.pop().unwrap_or_default(), bytes.len() as u64);
        self.has_failed = true;
        buffer.first(length).doing(|| "queue a write".into())?.copy_from_slice(bytes);
        self.has_failed = self.queue.as_ref().is_none_or(|queue| queue.send(Write { offset, length, buffer }).is_err());
        Ok(!self.has_failed)
    }

    /// Returns once all writes so far have been made.
    pub fn drain(&mut self) -> Written {
        self.await_idle(THREADS)
    }

    fn await_idle(&mut self, count: usize) -> Written {
        while self.idle.len() < count && !self.has_failed {
            let Ok((buffer, written)) = self.ended.recv() else { return Ok(false) };
            self.idle.push(buffer);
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
