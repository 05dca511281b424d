//! Health, stats and the doctor. Nothing here takes a volume's lock.

mod checkup;
mod doctor;
mod health;
mod inspect;
mod inventory;
mod traffic;

pub use checkup::{Checkup, Overdue, Reading};
pub use doctor::{Check, Level, examine_machine, examine_stores};
pub use health::PoolTrouble;
pub use inspect::{Detail, Fullness, PoolReport, PoolState, Summary, Usage};
pub use inventory::{Seen, Update};
pub use traffic::Traffic;
