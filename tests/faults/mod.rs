//! The fault tests, for either kind of pool.

pub mod model;
#[allow(dead_code, reason = "only the emulated machine can make writes alone fail")]
pub mod pool_faults;
pub mod steps;
