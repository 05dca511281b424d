//! Rounds, which bring a standby up to its volume. The owner cuts a snapshot, and the standby reads what has changed.

mod defragment;
mod follow;
mod hot;
mod journal;
mod last_round;
mod source;

pub use follow::Round;
pub use hot::{HotSteps, Survey};
pub use source::{Held, served_by};
