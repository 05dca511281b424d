//! Lets other threads see that work on a disk is overdue, which the thread that hangs cannot say.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Deadline(Mutex<Option<Instant>>);

impl Deadline {
    /// For one thread at a time.
    pub fn run<T>(&self, within: Duration, work: impl FnOnce() -> T) -> T {
        *self.0.lock() = Some(Instant::now() + within);
        let outcome = work();
        *self.0.lock() = None;
        outcome
    }

    pub fn has_passed(&self) -> bool {
        self.0.lock().is_some_and(|end| end < Instant::now())
    }
}
