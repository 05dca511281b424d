//! The Admin service, which the `berth` client uses.

mod local;
mod routed;
