//! Tells a forked child from the process that started CUDA, and notices forks that harm the parent.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::error::{Error, ErrorKind, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this kernel's `fork` makes pinned pages copy-on-write like any others. The parent's next
/// write then moves it to a new page, while the GPU goes on using the old one.
static FORK_MOVES_PINNED_PAGES: AtomicBool = AtomicBool::new(false);

/// How many such forks there have been.
static HARMFUL_FORKS: AtomicUsize = AtomicUsize::new(0);

/// Makes [`in_child`] true in every child forked from now on.
pub(crate) fn watch() -> Result<()> {
    #[cfg(target_os = "linux")]
    {
        static WATCHING: AtomicBool = AtomicBool::new(false);
        extern "C" fn before() {
            HARMFUL_FORKS.fetch_add(moves_pinned_pages().into(), Ordering::Relaxed);
            super::withheld::before_fork();
        }
        extern "C" fn parent() {
            super::withheld::in_parent();
        }
        extern "C" fn child() {
            FORKED.store(true, Ordering::Relaxed);
            super::withheld::in_child();
        }
        // Racing threads may each add the handlers, which does no harm.
        if !WATCHING.load(Ordering::Acquire) {
            let release = rustix::system::uname();
            let is_harmful = is_harmful_on(&release.release().to_string_lossy());
            FORK_MOVES_PINNED_PAGES.store(is_harmful, Ordering::Relaxed);
            // SAFETY: the child's handler neither allocates nor waits, as it must not after `fork`.
            let code = unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
            if code != 0 {
                let cause = std::io::Error::from_raw_os_error(code);
                return Err(Error::io("pthread_atfork", cause));
            }
            WATCHING.store(true, Ordering::Release);
        }
    }
    Ok(())
}

/// Linux copies pinned pages for the child from 5.9 on. gVisor states an older release, and nothing
/// tells whether it has the same fix, which dates from August 2026. WSL's GPU driver holds pages in
/// a way that Linux does not count as pinning.
#[cfg(target_os = "linux")]
fn is_harmful_on(release: &str) -> bool {
    let version = release
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    version.lt([5, 9]) || release.contains("microsoft")
}

/// Whether a fork on this system parts private memory that is registered from the GPU.
pub(crate) fn moves_pinned_pages() -> bool {
    FORK_MOVES_PINNED_PAGES.load(Ordering::Relaxed)
}

/// A number that rises with each such fork, from zero.
#[inline]
pub(crate) fn harmful_forks() -> usize {
    HARMFUL_FORKS.load(Ordering::Relaxed)
}

/// Whether this is a forked child. A lock that another thread held at the fork is never released in
/// the child, so ask before taking any.
#[inline]
pub(crate) fn in_child() -> bool {
    FORKED.load(Ordering::Relaxed)
}

#[inline]
pub(crate) fn refuse_in_child() -> Result<()> {
    if in_child() {
        return Err(Error::new(
            ErrorKind::Forked,
            "CUDA cannot be used in a child forked after it started; \
             fork before opening a device, or spawn a new process",
        ));
    }
    Ok(())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn old_kernels_gvisor_and_wsl_are_told_from_the_rest() {
        let harmful = [
            "4.4.0",
            "5.8.18-200.fc32",
            "6.6.87.2-microsoft-standard-WSL2",
        ];
        assert!(harmful.into_iter().all(super::is_harmful_on));
        assert!(
            !["5.9.0", "5.10-rc1", "6.1.0-28-amd64"]
                .into_iter()
                .any(super::is_harmful_on)
        );
    }
}
