//! CSI's services.

mod controller;
pub mod group;
pub mod health;
pub mod identity;
mod metadata;
mod node;
pub mod routed;
