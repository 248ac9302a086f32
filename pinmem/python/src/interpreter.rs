//! Running Python code from inside our calls and drops, which the interpreter makes awkward twice.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::ffi;
use pyo3::prelude::*;

/// How long the exit waits for a callback that is running. The figure is a choice.
const PATIENCE: Duration = Duration::from_secs(5);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Runs `code` with the GIL, unless Python is exiting.
///
/// Python ends a daemon thread at exit by unwinding it from wherever it runs Python code, and crashes if
/// that is through us. So the exit waits for such code, and no more is started.
pub fn run<R>(code: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    RUNNING.fetch_add(1, SeqCst);
    let result = (!IS_EXITING.load(SeqCst)).then(|| Python::try_attach(code));
    RUNNING.fetch_sub(1, SeqCst);
    result.flatten()
}

/// For `atexit`.
#[pyfunction]
pub fn before_exit(py: Python<'_>) {
    IS_EXITING.store(true, SeqCst);
    let start = Instant::now();
    // A forked child has the count of threads that it lacks.
    while RUNNING.load(SeqCst) > 0 && start.elapsed() < PATIENCE && !crate::gpu::in_child() {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
    }
}

/// Runs `code`, which does not fail by itself, in a drop, which cannot raise.
///
/// A signal's handler runs in whatever Python code comes next. What it raises, such as
/// `KeyboardInterrupt`, is raised again once the drop is over.
pub fn run_in_drop<R>(code: impl Fn(Python<'_>) -> PyResult<R>) -> Option<R> {
    extern "C" fn raise(boxed: *mut c_void) -> c_int {
        // SAFETY: it is the box from below, and Python calls this once, with the GIL.
        unsafe { Box::from_raw(boxed.cast::<PyErr>()).restore(Python::assume_attached()) };
        -1
    }
    run(|py| {
        // An object can be dropped while an exception is on its way.
        let under_way = PyErr::take(py);
        let result = code(py).or_else(|interruption| {
            let result = code(py)?;
            // SAFETY: `raise` takes such a box.
            unsafe {
                ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(interruption)).cast())
            };
            PyResult::Ok(result)
        });
        if let Some(error) = under_way {
            error.restore(py);
        }
        result.ok()
    })?
}
