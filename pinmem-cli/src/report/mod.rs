//! Results as plain data. Field names are the JSON interface.

pub(crate) mod bandwidth_test;
pub(crate) mod bench;
pub(crate) mod check;
pub(crate) mod compare;
pub(crate) mod id;
pub(crate) mod opencl;
pub(crate) mod probe;
pub(crate) mod progress;
#[cfg(target_os = "linux")]
pub(crate) mod run;
pub(crate) mod statistics;
