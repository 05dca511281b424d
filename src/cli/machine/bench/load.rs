//! Direct I/O at full speed, for a while.

use std::{
    ops::Range,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    cli::Outcome,
    linux::{
        self, SysError,
        image::{self, Buffer, Image, LARGEST_IO},
    },
};

#[derive(Clone, Copy)]
pub struct Load {
    pub name: &'static str,
    pub writes: bool,
    pub is_flushed: bool,
    pub length: usize,
    pub threads: u64,
}

/// The part of a device or file that a load may touch.
#[derive(Clone)]
pub struct Area {
    pub image: Arc<Image>,
    pub range: Range<u64>,
    /// Ends the I/O early. Dropping its future would not, and the device would stay open.
    pub interrupt: CancellationToken,
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// A disk that compresses gains nothing from it.
fn noise(length: usize) -> Result<Vec<u8>, SysError> {
    let seed = u64::from_ne_bytes(linux::random()?);
    Ok((0u64..).flat_map(|word| xxh3_64_with_seed(&word.to_ne_bytes(), seed).to_ne_bytes()).take(length).collect())
}

impl Area {
    /// Returns the part that it has filled in that time, or until the interrupt.
    pub async fn fill(self, longest: Duration) -> Outcome<Self> {
        let fill = move || {
            let (start, data, mut buffer, mut end) = (Instant::now(), noise(LARGEST_IO)?, Buffer::default(), 0);
            for step in image::steps(self.range.clone()) {
                self.image.write(step.start, &data, &mut buffer)?;
                end = step.end;
                if start.elapsed() > longest || self.interrupt.is_cancelled() {
                    break;
                }
            }
            self.image.flush().map(|()| Self { range: self.range.start..end, ..self })
        };
        Ok(tokio::task::spawn_blocking(fill).await??)
    }

    /// In requests per second.
    pub async fn rate(&self, load: Load, time: Duration) -> Outcome<f64> {
        let area = self.clone();
        let run = move || {
            let start = Instant::now();
            let counts = thread::scope(|scope| {
                let threads: Vec<_> =
                    (0..load.threads).map(|_| scope.spawn(|| area.work(load, start + time))).collect();
                threads.into_iter().filter_map(|thread| thread.join().ok()).sum::<Result<u64, _>>()
            });
            counts.map(|count| count as f64 / start.elapsed().as_secs_f64())
        };
        let rate = tokio::task::spawn_blocking(run).await??;
        if self.interrupt.is_cancelled() { Err(Interrupted.into()) } else { Ok(rate) }
    }

    fn work(&self, load: Load, end: Instant) -> Result<u64, SysError> {
        let (data, length, seed) = (noise(load.length)?, load.length as u64, u64::from_ne_bytes(linux::random()?));
        let (places, mut buffer, mut count) =
            (((self.range.end - self.range.start) / length).max(1), Buffer::default(), 0u64);
        while count == 0 || (Instant::now() < end && !self.interrupt.is_cancelled()) {
            let offset = self.range.start + xxh3_64_with_seed(&count.to_ne_bytes(), seed) % places * length;
            if load.writes {
                self.image.write(offset, &data, &mut buffer)?;
            } else {
                self.image.read(offset..offset + length, &mut buffer)?;
            }
            if load.is_flushed {
                self.image.flush_data()?;
            }
            count += 1;
        }
        Ok(count)
    }
}
