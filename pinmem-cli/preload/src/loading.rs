//! Does at load all that needs the loader's lock, so that no hook ever takes it.
//!
//! `dlopen` holds that lock while a library's constructors run. Those may call CUDA and wait for our
//! threads, or wait for a thread of their own that calls CUDA, and either wait would never end.
//! `build.rs` tells the linker of both functions here.

use std::ffi::{c_int, c_void};
use std::{panic, thread};

use crate::hooks;
use crate::session::{Session, as_guest};

/// The library's initialiser. The driver's has run before it.
#[unsafe(no_mangle)]
extern "C" fn pinmem_at_load() {
    as_guest(|| {
        // This library has its own copy of Rust's runtime, so the program's panics still print.
        panic::set_hook(Box::new(|_| ()));
        hooks::look_up_own_calls();
        // Rust looks up a function when it first starts a thread. No stack can be this large, so the
        // attempt starts none, which leaves the process free to fork or to enter a namespace.
        let _ = thread::Builder::new().stack_size(1 << 62).spawn(|| ());
        Session::open()
    });
}

/// Stands in, for this library alone, for glibc's way to register the destructor of a thread-local,
/// which takes the lock. Each thread that Rust starts has such a variable. None that the hooks lead to
/// ever holds anything, so they need no destructors.
#[unsafe(no_mangle)]
extern "C" fn __wrap___cxa_thread_atexit_impl(
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    0
}
