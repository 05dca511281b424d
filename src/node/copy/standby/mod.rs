//! Rounds, which bring a standby up to its volume. The owner cuts a snapshot, and the standby reads what has changed.

mod follow;
mod journal;
mod source;

pub use follow::Round;
pub use source::Held;
