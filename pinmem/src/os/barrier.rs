//! A memory fence on every thread of the process, paid for by the one that asks. Only Linux has it.

#[cfg(target_os = "linux")]
use rustix::thread::{MembarrierCommand, membarrier};

/// Whether [`all_threads`] works here. A process must register for it, which this does, and the
/// first time that can take some milliseconds.
pub(crate) fn available() -> bool {
    #[cfg(target_os = "linux")]
    return membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
    #[cfg(not(target_os = "linux"))]
    false
}

/// Acts as if each other thread ran a full fence during the call. Says whether it did.
pub(crate) fn all_threads() -> bool {
    #[cfg(target_os = "linux")]
    return membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    #[cfg(not(target_os = "linux"))]
    false
}
