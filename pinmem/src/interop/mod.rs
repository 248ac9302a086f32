//! Integrations with other crates, each behind a feature of its name.

#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "foreign")]
pub(crate) mod foreign;
#[cfg(feature = "memmap2")]
mod memmap2;
