//! Tells a forked child from the process that started CUDA.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, ErrorKind, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Makes [`in_child`] true in every child forked from now on.
pub(crate) fn watch() -> Result<()> {
    #[cfg(target_os = "linux")]
    {
        static WATCHING: AtomicBool = AtomicBool::new(false);
        extern "C" fn mark_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // Racing threads may each add the handler, which does no harm.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only stores to an atomic, which is allowed after `fork`.
            let code = unsafe { libc::pthread_atfork(None, None, Some(mark_child)) };
            if code != 0 {
                let cause = std::io::Error::from_raw_os_error(code);
                return Err(Error::io("pthread_atfork", cause));
            }
            WATCHING.store(true, Ordering::Release);
        }
    }
    Ok(())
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
