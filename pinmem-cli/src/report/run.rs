//! What `run` counted, over all the program's processes.

use serde::Serialize;

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub observed_only: bool,
    /// Why no driver was found, in which case the program ran with nothing in front of it.
    pub no_driver: Option<String>,
    /// Those that called CUDA.
    pub processes: u32,
    /// Allocated or registered.
    pub pinned_bytes: u64,
    pub pinned_copy_bytes: u64,
    pub pageable_copy_bytes: u64,
    /// The part of the last that went through a stager.
    pub staged_bytes: u64,
    pub pinning: Calls,
    /// The part of `pinning` that took the tuned path.
    pub tuned: Calls,
    pub releasing: Releases,
    pub upload: Copies,
    pub download: Copies,
    /// The pageable copies that were too small to stage.
    pub small: Calls,
    /// The pageable copies that were asked for as asynchronous.
    pub blocked: Calls,
    pub advice: Option<Advice>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Calls {
    pub calls: u64,
    pub bytes: u64,
    /// Spent in the calls, summed over the threads.
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Releases {
    pub calls: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Copies {
    pub pinned_bytes: u64,
    pub pageable: Calls,
    /// A part of `pageable`.
    pub staged: Calls,
}

/// The change that bears on the calls in which the program spent the most time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Advice {
    ReusePinned,
    JoinSmallCopies,
    PinSources,
    PinDestinations,
}
