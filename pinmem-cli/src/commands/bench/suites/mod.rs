//! The measurements themselves, with a file for each suite.

pub(super) mod batch;
pub(super) mod copy;
pub(super) mod latency;
pub(super) mod load;
mod managed;
pub(super) mod pin;
pub(super) mod pool;
pub(super) mod queued;
pub(super) mod stage;
pub(super) mod stall;
mod styles;
