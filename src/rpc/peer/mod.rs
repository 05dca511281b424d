//! What agents and controllers serve to each other.

pub mod agent;
pub mod consent;
mod digests;
mod handover;
mod inventory;
pub mod transfer;
