//! The locks and atomics that the crate runs on. The model checks swap in shuttle's, so that they
//! explore the code that ships.

use std::sync::PoisonError;

#[cfg(all(test, pinmem_shuttle, feature = "pool"))]
pub(crate) use shuttle::thread_local;
#[cfg(all(test, pinmem_shuttle))]
pub(crate) use shuttle::{sync::*, thread::ThreadId, thread::current as current_thread};
#[cfg(not(all(test, pinmem_shuttle)))]
pub(crate) use std::{sync::*, thread::ThreadId, thread::current as current_thread};
#[cfg(all(not(all(test, pinmem_shuttle)), feature = "pool"))]
pub(crate) use std::{thread::sleep, thread_local};

/// What starts and joins threads.
#[cfg(feature = "pool")]
pub(crate) mod thread {
    #[cfg(all(test, pinmem_shuttle))]
    pub(crate) use shuttle::thread::*;
    #[cfg(not(all(test, pinmem_shuttle)))]
    pub(crate) use std::thread::*;
}

/// shuttle has no clock, and may run a sleeping thread for ever unless that thread yields.
#[cfg(all(test, pinmem_shuttle, feature = "pool"))]
pub(crate) fn sleep(_: std::time::Duration) {
    shuttle::thread::yield_now();
}

/// Locks a mutex, poisoned or not. No panic can leave the data under this crate's locks half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
