//! Raw CUDA calls that several commands share. Only child processes make them.

pub(crate) mod kernel;
pub(crate) mod query;
pub(crate) mod status;
