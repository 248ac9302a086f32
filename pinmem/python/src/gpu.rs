//! What the process keeps for each GPU between calls, and running staged work so that Ctrl-C ends it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{mem, process, ptr, thread};

use pinmem::cuda_sys::Driver;
use pinmem::{Device, Stager, StagerOptions, Stream};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::array::{Array, gpu_of};
use crate::errors::Result;
use crate::interpreter;

/// How often a long call looks for signals and reports its progress.
const TICK: Duration = Duration::from_millis(50);

/// The process that first used CUDA through this module.
static OWNER: OnceLock<u32> = OnceLock::new();
static GPUS: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());

/// Whether this is a forked child. Threads that it lacks may hold our locks, so it must take none.
pub fn in_child() -> bool {
    OWNER.get().is_some_and(|&owner| owner != process::id())
}

pub fn refuse_in_child() -> Result<()> {
    let problem = "a forked child cannot use CUDA. It can read and write arrays that its parent \
        pinned; for anything more, start workers with the `spawn` method";
    match in_child() {
        true => Err(PyOSError::new_err(problem).into()),
        false => Ok(()),
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stream's handle, and its GPU if the Python half knows that.
pub type StreamArg = (usize, Option<usize>);

pub struct Gpu {
    pub device: Device,
    /// By their handles. A `Stream` keeps its batches' tables in order, so one serves every call.
    streams: Mutex<BTreeMap<usize, Stream>>,
    /// As many as have been in use at once.
    idle: Mutex<Vec<WatchedStager>>,
}

struct WatchedStager {
    stager: Stager,
    cancelled: Arc<AtomicBool>,
    /// The bytes that have arrived and have not been reported.
    arrived: Arc<AtomicUsize>,
    /// The bytes that the transfer under way had moved when it last counted.
    before: Arc<AtomicUsize>,
}

impl Gpu {
    /// The GPU with that index, or else the one that is current on this thread, or else the first.
    /// Opening it can take a second, so call this without the GIL.
    pub fn open(index: Option<usize>) -> Result<Arc<Self>> {
        refuse_in_child()?;
        let index = index.or_else(current_index).unwrap_or(0);
        OWNER.get_or_init(process::id);
        match lock(&GPUS).entry(index) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => Ok(Arc::clone(place.insert(Arc::new(Self {
                device: Device::new(index)?,
                streams: Mutex::default(),
                idle: Mutex::default(),
            })))),
        }
    }

    /// The GPU for work on `arrays`, and the stream.
    ///
    /// # Safety
    /// `handle` is a stream that lives for as long as the result is used.
    pub unsafe fn for_work(
        arrays: &[Array],
        (handle, index): StreamArg,
    ) -> Result<(Arc<Self>, Stream)> {
        let gpu = Self::open(gpu_of(arrays)?.or(index))?;
        // A handle can come to stand for another GPU's stream, so it is checked each time.
        // SAFETY: the caller's promise. What is kept is used again only under the same promise, and
        // dropping it makes no use of the handle.
        let adopted =
            unsafe { Stream::adopt(&gpu.device, ptr::with_exposed_provenance_mut(handle)) }?;
        let stream = lock(&gpu.streams).entry(handle).or_insert(adopted).clone();
        Ok((gpu, stream))
    }

    /// Runs `work` on another thread. This one, which does not hold the GIL, runs Python's signal
    /// handlers and `progress` meanwhile. If either raises, the work is cancelled and waited for.
    pub fn staged(
        &self,
        progress: Option<&Py<PyAny>>,
        work: impl FnOnce(&mut Stager) -> Result<()> + Send,
    ) -> Result<()> {
        let idle = lock(&self.idle).pop();
        let mut watched = idle.map_or_else(|| WatchedStager::new(&self.device), Ok)?;
        let WatchedStager {
            stager,
            cancelled,
            arrived,
            ..
        } = &mut watched;
        cancelled.store(false, Relaxed);
        arrived.store(0, Relaxed);
        let report = |py: Python<'_>| match (progress, arrived.swap(0, Relaxed)) {
            (Some(progress), bytes @ 1..) => progress.call1(py, (bytes,)).map(drop),
            _ => Ok(()),
        };
        let outcome = thread::scope(|threads| {
            let (sender, ended) = mpsc::channel();
            let run = move || drop(sender.send(work(stager)));
            (thread::Builder::new().spawn_scoped(threads, run)).map_err(PyErr::from)?;
            loop {
                match ended.recv_timeout(TICK) {
                    Ok(outcome) => {
                        return outcome
                            .and_then(|()| Ok(interpreter::run(report).unwrap_or(Ok(()))?));
                    }
                    // The thread has panicked, which the scope passes on.
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    Err(RecvTimeoutError::Timeout) => {
                        interpreter::run(|py| py.check_signals().and_then(|()| report(py)))
                            .unwrap_or(Ok(()))
                            .inspect_err(|_| cancelled.store(true, Relaxed))?
                    }
                }
            }
        });
        // A transfer that ended early has left the count of its bytes behind.
        watched.before.store(0, Relaxed);
        lock(&self.idle).push(watched);
        outcome
    }
}

impl WatchedStager {
    fn new(device: &Device) -> Result<Self> {
        let (cancelled, arrived, before): (_, Arc<AtomicUsize>, Arc<AtomicUsize>) =
            Default::default();
        let (sum, last) = (arrived.clone(), before.clone());
        let options = StagerOptions::new().cancel_on(Arc::clone(&cancelled));
        // A save of many shards is several transfers, each of which counts from zero.
        let options = options.on_progress(move |it| {
            let before = last.swap(if it.done < it.total { it.done } else { 0 }, Relaxed);
            sum.fetch_add(it.done - before, Relaxed);
        });
        Ok(Self {
            stager: options.build(device)?,
            cancelled,
            arrived,
            before,
        })
    }
}

fn current_index() -> Option<usize> {
    let mut ordinal = 0;
    // SAFETY: the out-pointer is valid.
    unsafe { Driver::load().ok()?.cuCtxGetDevice(&mut ordinal) }
        .ok()?
        .result()
        .ok()?;
    Some(ordinal as usize)
}

/// Whether the process has started CUDA, as far as this module and this thread can tell.
#[pyfunction]
pub fn has_context(py: Python<'_>) -> bool {
    !in_child() && py.detach(|| !lock(&GPUS).is_empty() || current_index().is_some())
}

/// Frees the rings and threads of the stagers that are not in use.
#[pyfunction]
pub fn free_stagers(py: Python<'_>) {
    py.detach(|| {
        let gpus = (!in_child()).then(|| lock(&GPUS).clone());
        for gpu in gpus.iter().flat_map(BTreeMap::values) {
            let idle = mem::take(&mut *lock(&gpu.idle));
            drop(idle);
        }
    });
}
