//! This process's part in a run, and the rules for working inside someone else's program.

use std::ffi::c_int;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use pinmem::cuda_sys::driver::CUresult;
use pinmem::cuda_sys::{Driver, MissingSymbol};
use rustix::thread::sched_getaffinity;

use crate::ledger::{self, Kind, Ledger};
use crate::link;

static SESSION: OnceLock<Session> = OnceLock::new();

/// Set by the first hook. A child that is forked before that can still use CUDA.
static STARTED: AtomicBool = AtomicBool::new(false);

/// Set in a child that was forked later. It cannot use CUDA, and a lock of ours may be held there for good.
static FORKED: AtomicBool = AtomicBool::new(false);

pub(crate) struct Session {
    /// The real driver, so its calls do not come back to the hooks.
    pub driver: Driver,
    pub ledger: Ledger,
    row: OnceLock<usize>,
}

impl Session {
    /// `None` if hooks are to do nothing but make their own calls: in a forked child, and in a
    /// process that loaded the driver by its own path before it loaded us.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        let session = SESSION.get().filter(|_| !FORKED.load(Relaxed))?;
        if !STARTED.load(Relaxed) && !STARTED.swap(true, Relaxed) {
            session.ledger.count_process();
        }
        Some(session)
    }

    pub fn open() -> Option<()> {
        extern "C" fn in_child() {
            FORKED.store(STARTED.load(Relaxed), Relaxed);
        }
        let path = link::driver_path()?;
        let mut options = File::options();
        let file = (options.read(true).write(true)).open(path.with_file_name(ledger::FILE_NAME));
        let ledger = Ledger::open(&file.ok()?).ok()?;
        // SAFETY: the file is the driver, which is loaded already. The handler only loads and stores.
        let driver = unsafe {
            (libc::pthread_atfork(None, None, Some(in_child)) == 0).then_some(())?;
            Driver::load_from(path).ok()?
        };
        driver.look_up_all();
        let row = OnceLock::new();
        SESSION
            .set(Self {
                driver,
                ledger,
                row,
            })
            .ok()
    }

    /// Makes this process a rank: one of those that share the cores. A launcher that only asks about
    /// the GPUs is none.
    #[inline]
    pub fn join(&self) -> usize {
        *self.row.get_or_init(|| self.ledger.join())
    }

    #[inline]
    pub fn count(&self, kind: Kind, bytes: usize, time: Duration) {
        self.ledger.add(self.join(), kind, bytes, time);
    }

    /// How many threads this process may use now. New threads get the caller's affinity, so that
    /// bounds it too.
    pub fn threads(&self) -> usize {
        self.join();
        let allowed = sched_getaffinity(None).map_or(usize::MAX, |cores| cores.count() as usize);
        self.ledger.cores_per_rank().min(allowed).max(1)
    }
}

/// Runs work of ours on one of the program's threads, and gives `None` if it panics. It leaves `errno`
/// as it was, and puts off a cancellation of the thread, for which Rust cannot unwind.
pub(crate) fn as_guest<R>(work: impl FnOnce() -> Option<R>) -> Option<R> {
    const CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, earlier: *mut c_int) -> c_int;
    }
    // SAFETY: the calls change only this thread's state, and then restore it.
    unsafe {
        let (errno, mut cancel) = (*libc::__errno_location(), 0);
        pthread_setcancelstate(CANCEL_DISABLE, &mut cancel);
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        pthread_setcancelstate(cancel, &mut 0);
        *libc::__errno_location() = errno;
        outcome.ok().flatten()
    }
}

/// `Some` if a call of ours succeeded. Why one failed does not matter, since the own call comes next.
#[inline]
pub(crate) fn ok(status: Result<CUresult, MissingSymbol>) -> Option<()> {
    (status.ok()? == CUresult::CUDA_SUCCESS).then_some(())
}

/// A panic under one of our locks leaves only a list that is whole, so it is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
