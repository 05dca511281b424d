//! CSI's services.

mod controller;
pub mod health;
pub mod identity;
mod node;
pub mod routed;
