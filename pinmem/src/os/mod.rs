//! What pinning needs from the operating system. Knows no CUDA.

#[cfg(feature = "pool")]
pub(crate) mod barrier;
mod cgroup;
#[cfg(feature = "staging")]
pub(crate) mod file_mapping;
#[cfg(feature = "staging")]
pub(crate) mod files;
pub(crate) mod fork;
pub(crate) mod limits;
pub(crate) mod mappings;
pub(crate) mod maps;
pub(crate) mod page_cache;
#[cfg_attr(not(target_os = "linux"), path = "pages_portable.rs")]
pub(crate) mod pages;
pub(crate) mod parallel;
pub(crate) mod pci;
#[cfg(target_os = "linux")]
pub(crate) mod residency;
pub(crate) mod sharing;
pub(crate) mod signals;
#[cfg(target_os = "linux")]
mod withheld;

/// Elsewhere memory is committed when it is allocated, so pinning it takes no more.
#[cfg(not(target_os = "linux"))]
pub(crate) mod residency {
    pub(crate) fn demand(_: &std::ops::Range<usize>) -> super::limits::Demand {
        Default::default()
    }
}
