//! Memory that a forked child does not get, and what happens when it reaches for it.
//!
//! `fork` copies pinned pages at once, which takes seconds, so our own mappings are left out of it.
//! The child's next mapping could fill such a hole under a live slice, which would then read a
//! stranger's bytes. So the child first fills each hole with a mapping that allows no access.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::mm::{self, MapFlags, ProtFlags};

/// The start and the length of each mapping.
type Ranges = BTreeMap<usize, usize>;

static RANGES: Mutex<Ranges> = Mutex::new(BTreeMap::new());

/// What handled `SIGSEGV` before a child put [`explain_fault`] in its place.
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

thread_local! {
    /// The forking thread holds the lock across the fork, so that the child finds the list whole.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Ranges>>>> = const { Cell::new(None) };
}

fn ranges() -> MutexGuard<'static, Ranges> {
    RANGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lists a mapping that has `MADV_DONTFORK`.
pub(super) fn add(start: usize, len: usize) {
    ranges().insert(start, len);
}

pub(super) fn remove(start: usize) {
    ranges().remove(&start);
}

/// This and the two after it may each be called several times for one fork.
pub(super) fn before_fork() {
    HELD.set(HELD.take().or_else(|| Some(ManuallyDrop::new(ranges()))));
}

pub(super) fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Makes only system calls, as a child of a process with threads must.
pub(super) fn in_child() {
    let Some(ranges) = HELD.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    for (&start, &len) in ranges.iter() {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        let start = ptr::without_provenance_mut(start);
        // SAFETY: with these flags the call replaces no mapping.
        let _ = unsafe { mm::mmap_anonymous(start, len, ProtFlags::empty(), flags) };
    }
    // A grandchild has inherited the handler.
    if !ranges.is_empty() {
        // SAFETY: zeros are a valid `sigaction`, and the handler has the type that the flag names.
        EARLIER_HANDLER.get_or_init(|| unsafe {
            let (mut ours, mut earlier): (libc::sigaction, _) = mem::zeroed();
            ours.sa_sigaction = explain_fault as *const () as usize;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGSEGV, &ours, &mut earlier);
            earlier
        });
    }
}

/// Names the cause if the fault is in a withheld range, and leaves the rest to the earlier handler:
/// on return the access faults again.
extern "C" fn explain_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    const CAUSE: &str = "pinmem: a forked child touched pinned memory that stays with its parent; \
        copy the data to a Vec before the fork, or allocate it with AllocOptions::shared\n";
    let is_withheld = |address: usize| {
        let ranges = RANGES.try_lock().ok()?;
        let (start, len) = ranges.range(..=address).next_back()?;
        Some(address - start < *len)
    };
    // SAFETY: the kernel passes a valid `info`, and a signal handler may make these calls.
    unsafe {
        let earlier = EARLIER_HANDLER.get().copied().unwrap_or(mem::zeroed());
        libc::sigaction(signal, &earlier, ptr::null_mut());
        if (*info).si_code <= 0 {
            // A process sent it, so it would not come again by itself.
            libc::raise(signal);
        } else if is_withheld((*info).si_addr().addr()) == Some(true) {
            libc::write(libc::STDERR_FILENO, CAUSE.as_ptr().cast(), CAUSE.len());
        }
    }
}
