//! Tells the calling thread's observer how far memory in sections has been pinned or released.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem;
use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};

/// How much of one buffer or range is pinned. [`watch_pinning`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PinProgress {
    /// The bytes that are pinned now. They rise from 0 to `total`, and fall to 0 in a release.
    pub pinned: usize,
    /// The size of the buffer or range.
    pub total: usize,
    /// Whether it is being released, as it also is after a failure or a cancellation.
    pub releasing: bool,
}

type Observer<'a> = dyn FnMut(PinProgress) -> ControlFlow<()> + 'a;

thread_local! {
    /// The observer of the innermost `watch_pinning` on this thread, except while that one runs.
    static OBSERVER: Cell<Option<*mut Observer<'static>>> = const { Cell::new(None) };
}

/// Runs `work`, and calls `observer` as that pins or releases memory
/// [in sections](crate::AllocOptions::in_pieces): once before the first section is pinned, and then
/// after each section. It serves every way of doing so, be it an allocation, a registration, a pool's
/// `reserve` or a drop. Work on other threads, and memory that is not in sections, are not reported.
///
/// `Break` cancels the pinning. Its sections are then released, and its call gives
/// [`Cancelled`](crate::ErrorKind::Cancelled). A release runs to its end whatever the answer,
/// because memory that is partly pinned can be neither used nor freed.
///
/// The observer runs in the middle of that call. So a copy of a slice that is being released, or a
/// `lease` or `reserve` that would wait for the pool that it is told about, gives
/// [`InvalidInput`](crate::ErrorKind::InvalidInput), and that pool's `trim` frees nothing. Other
/// threads and tasks wait for the call instead, so the observer must not wait for one that uses
/// either. Two observers must therefore not lease from each other's pools.
///
/// ```
/// # cuda_sim::restart_on_simulator();
/// # let device = pinmem::Device::new(0)?;
/// use std::ops::ControlFlow::{Break, Continue};
/// use pinmem::{AllocOptions, ErrorKind, PinProgress, watch_pinning};
///
/// let pin = || AllocOptions::new().in_pieces(1 << 20).zeroed::<u8>(&device, 3 << 20);
/// let mut mebibytes = Vec::new();
/// let note = |progress: PinProgress| Continue(mebibytes.push(progress.pinned >> 20));
/// watch_pinning(note, || pin().map(drop))?;
/// assert_eq!(mebibytes, [0, 1, 2, 3, 2, 1, 0]);
///
/// let cancelled = watch_pinning(|_| Break(()), pin);
/// assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<(), pinmem::Error>(())
/// ```
///
/// # Panics
/// If `work` or the observer does. A panic of the observer counts as `Break` from then on, and
/// carries on from here once `work` has returned.
pub fn watch_pinning<R>(
    mut observer: impl FnMut(PinProgress) -> ControlFlow<()>,
    work: impl FnOnce() -> R,
) -> R {
    struct RestoreOnDrop(Option<*mut Observer<'static>>);
    impl Drop for RestoreOnDrop {
        fn drop(&mut self) {
            OBSERVER.set(self.0);
        }
    }

    // Unwinding out of a release would free memory that is still pinned, so a panic is held back.
    let mut panicked = None;
    let mut guarded = |progress| {
        if panicked.is_none() {
            match panic::catch_unwind(AssertUnwindSafe(|| observer(progress))) {
                Ok(answer) => return answer,
                Err(payload) => panicked = Some(payload),
            }
        }
        ControlFlow::Break(())
    };
    // SAFETY: only the lifetime changes. The guard below takes the pointer out of reach before
    // `guarded` goes, however `work` ends.
    let erased =
        unsafe { mem::transmute::<*mut Observer<'_>, *mut Observer<'static>>(&raw mut guarded) };
    let outer = RestoreOnDrop(OBSERVER.replace(Some(erased)));
    let result = work();
    drop(outer);
    panicked.map_or(result, |payload| panic::resume_unwind(payload))
}

/// Tells this thread's observer, if it has one, and gives its answer.
pub(super) fn report(progress: PinProgress) -> ControlFlow<()> {
    let Some(observer) = OBSERVER.take() else {
        return ControlFlow::Continue(());
    };
    // SAFETY: its `watch_pinning` is still running on this thread. The pointer has been taken out,
    // so an observer that pins memory itself is not entered twice.
    let answer = unsafe { (*observer)(progress) };
    OBSERVER.set(Some(observer));
    answer
}
