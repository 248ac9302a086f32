//! Large allocations from the tuned path, made to look like the driver's own.
//!
//! The pages are registered and unregistered by plain calls, in the state that the program has given
//! its thread. So whatever would refuse its call, such as a graph capture, refuses ours.

use std::ffi::c_void;
use std::ops::Range;
use std::time::Instant;

use pinmem::cuda_sys::driver::CUresult;
use pinmem::{AllocFlags, AllocOptions, RegisterFlags};

use crate::contexts::{ALLOCATIONS, Allocation, Context};
use crate::ledger::Kind;
use crate::session::{Session, as_guest, lock, ok};

const SUCCESS: CUresult = CUresult::CUDA_SUCCESS;
/// The driver's answer to each misuse of an allocation.
const INVALID_VALUE: CUresult = CUresult::CUDA_ERROR_INVALID_VALUE;

/// The smallest size at which shared pages were measured to pin faster than the driver's, on an H100.
const LARGE_ALLOCATION: usize = 4 << 20;

/// As many as the tuned path faults on by default.
const MOST_THREADS: usize = 32;

/// Runs a call that pins or releases memory, and counts it.
fn counted(kind: Kind, bytes: usize, call: impl FnOnce() -> CUresult) -> CUresult {
    let began = Instant::now();
    let status = call();
    if let (SUCCESS, Some(session)) = (status, Session::get()) {
        session.count(kind, bytes, began.elapsed());
    }
    status
}

/// # Safety
/// `out` is null or valid for a write.
pub(crate) unsafe fn allocate(
    out: *mut *mut c_void,
    bytes: usize,
    flags: u32,
    own: impl FnOnce() -> CUresult,
) -> CUresult {
    // Write-combined memory, and flags that we do not know, are the driver's business.
    let is_ours = bytes >= LARGE_ALLOCATION && flags & !AllocFlags::default().bits() == 0;
    let session = Session::get().filter(|_| is_ours && !out.is_null());
    counted(Kind::Pinned, bytes, || {
        match session.and_then(|session| as_guest(|| tuned(session, bytes, flags))) {
            // SAFETY: the caller's promise.
            Some(start) => unsafe { out.write(start) },
            None => return own(),
        }
        SUCCESS
    })
}

fn tuned(session: &Session, bytes: usize, flags: u32) -> Option<*mut c_void> {
    let (began, context) = (Instant::now(), Context::current(session)?);
    // Kernels use the driver's allocations at their host address, and so must they ours.
    let can = context.device.capabilities();
    (can.unified_addressing && can.host_pointer_for_registered).then_some(())?;
    // The driver's allocations are shared with forked children, and are in core dumps.
    let options = AllocOptions::new().shared(true).in_core_dumps(true);
    let options = options.threads(session.threads().min(MOST_THREADS));
    let mut pages = options.unpinned(&context.device, bytes).ok()?;
    let start = pages.as_mut_ptr().cast::<c_void>();
    // They are also mapped for every GPU, whatever their flags. A registration must ask for that.
    let everywhere = RegisterFlags::default().bits();
    // SAFETY: the pages stay mapped until they are unregistered, or their context has ended.
    ok(unsafe {
        session
            .driver
            .cuMemHostRegister_v2(start, bytes, everywhere)
    })?;
    let context = context.device.as_raw().addr();
    let allocation = Allocation {
        pages,
        flags,
        context,
    };
    lock(&ALLOCATIONS).insert(start.addr(), allocation);
    session.count(Kind::Tuned, bytes, began.elapsed());
    Some(start)
}

/// # Safety
/// The program has finished with the memory, if it is an allocation.
pub(crate) unsafe fn free(start: *mut c_void, own: impl FnOnce() -> CUresult) -> CUresult {
    let Some(session) = Session::get().filter(|_| !start.is_null()) else {
        return own();
    };
    let ours = lock(&ALLOCATIONS).remove(&start.addr());
    counted(Kind::Released, 0, || match ours {
        // SAFETY: the caller's promise.
        Some(allocation) => unsafe { free_ours(session, start, allocation, own) },
        None => own(),
    })
}

/// # Safety
/// As for [`free`].
unsafe fn free_ours(
    session: &Session,
    start: *mut c_void,
    allocation: Allocation,
    own: impl FnOnce() -> CUresult,
) -> CUresult {
    // SAFETY: the caller's promise.
    let unregister =
        || unsafe { session.driver.cuMemHostUnregister(start) }.unwrap_or(INVALID_VALUE);
    let status = match unregister() {
        status @ (SUCCESS | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) => status,
        // Its context has ended unseen, and would have taken the driver's allocation along.
        CUresult::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED => return own(),
        // Freeing needs no current context, and unregistering may.
        status => Context::known(allocation.context)
            .and_then(|context| context.device.with_context(unregister).ok())
            .unwrap_or(status),
    };
    if status != SUCCESS {
        lock(&ALLOCATIONS).insert(start.addr(), allocation);
    }
    status
}

/// The flags of an allocation of ours that overlaps `range`.
fn flags_of_ours(range: Range<usize>) -> Option<u32> {
    Session::get()?;
    let allocations = lock(&ALLOCATIONS);
    let (start, allocation) = allocations.range(..range.end).next_back()?;
    (start + allocation.pages.len() > range.start).then_some(allocation.flags)
}

fn from(start: *mut c_void, bytes: usize) -> Range<usize> {
    start.addr()..start.addr().saturating_add(bytes)
}

pub(crate) fn register(
    start: *mut c_void,
    bytes: usize,
    own: impl FnOnce() -> CUresult,
) -> CUresult {
    match counted(Kind::Pinned, bytes, own) {
        CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
            if flags_of_ours(from(start, bytes)).is_some() =>
        {
            INVALID_VALUE
        }
        status => status,
    }
}

/// The driver refuses to unregister an allocation as it does the inside of a registration. So for one
/// of ours, `own` gets its second byte.
pub(crate) fn unregister(
    start: *mut c_void,
    own: impl FnOnce(*mut c_void) -> CUresult,
) -> CUresult {
    let is_ours = Session::get().is_some() && lock(&ALLOCATIONS).contains_key(&start.addr());
    counted(Kind::Released, 0, || {
        own(start.wrapping_byte_add(is_ours.into()))
    })
}

/// Ours are all registered as portable, and say so only if the program asked for it.
///
/// # Safety
/// `own` writes to `out` if it succeeds.
pub(crate) unsafe fn get_flags(
    out: *mut u32,
    address: *mut c_void,
    own: impl FnOnce() -> CUresult,
) -> CUresult {
    let status = own();
    if let (SUCCESS, Some(asked)) = (status, flags_of_ours(from(address, 1))) {
        // SAFETY: the caller's promise.
        unsafe { *out &= asked | !AllocFlags::PORTABLE.bits() };
    }
    status
}
