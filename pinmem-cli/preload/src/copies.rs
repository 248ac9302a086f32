//! Counts the program's copies, and stages the large ones of pageable memory.

use std::time::{Duration, Instant};
use std::{ptr, slice};

use pinmem::cuda_sys::Driver;
use pinmem::cuda_sys::driver::{
    CUmemorytype, CUpointer_attribute as Attribute, CUresult, CUstream, CUstreamCaptureStatus,
};
use pinmem::{ForeignDevice, MemoryKind, StagingPlan};
use rustix::mm::{MsyncFlags, msync};

use crate::contexts::Context;
use crate::ledger::{Direction, Kind, LARGE_COPY};
use crate::session::{Session, as_guest, ok};

/// One thread does just what the driver does, and gains only on uploads longer than this. Its
/// downloads ran at 0.8 to 1.0 times the driver's speed on H100 and H200 hosts.
const LARGE_UPLOAD_ON_ONE_THREAD: usize = 4 << 20;

/// A shorter download, staged again and again, was no faster than the driver's on an H100 host.
const LARGE_DOWNLOAD: usize = 2 << 20;

/// An address, and what the function takes it for.
#[derive(Clone, Copy)]
pub(crate) enum End {
    Device(u64),
    /// Host memory, or memory whose kind the driver is to infer.
    Any(u64),
}

/// A call of the program's.
#[derive(Clone, Copy)]
pub(crate) struct Copy {
    pub to: End,
    pub from: End,
    pub bytes: usize,
    /// Never null, which means different streams to different functions.
    pub stream: CUstream,
    pub is_async: bool,
}

/// A copy between the host and a GPU.
struct Route {
    direction: Direction,
    is_pinned: bool,
    host: u64,
    device: u64,
}

/// Does a copy of one range. `own` makes the own call for so many bytes from its start.
///
/// # Safety
/// `copy` describes the call that `own` makes, and the program may make that call.
#[inline]
pub(crate) unsafe fn stage_or_count(copy: Copy, own: impl Fn(usize) -> CUresult) -> CUresult {
    if copy.bytes >= LARGE_COPY
        && let Some(session) = Session::get()
    {
        let began = Instant::now();
        // SAFETY: the caller's promise.
        if let Some(direction) = unsafe { stage(session, copy, &own) } {
            let time = began.elapsed();
            count_pageable(session, copy, direction, time);
            session.count(Kind::Staged(direction), copy.bytes, time);
            return CUresult::CUDA_SUCCESS;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { count(|| copy, || own(copy.bytes)) }
}

/// Makes the own call, and counts it. The driver is asked about its memory afterwards, while the GPU
/// is at work.
///
/// # Safety
/// If `own` succeeds, `describe` gives a valid stream.
#[inline]
pub(crate) unsafe fn count(
    describe: impl FnOnce() -> Copy,
    own: impl FnOnce() -> CUresult,
) -> CUresult {
    let began = Instant::now();
    let status = own();
    if let (CUresult::CUDA_SUCCESS, Some(session)) = (status, Session::get())
        && let copy @ Copy { bytes: 1.., .. } = describe()
        && let Some(route) = route(session.driver, copy)
        // SAFETY: the caller's promise.
        && (!copy.is_async || unsafe { runs_now(session.driver, copy.stream) }.is_some())
    {
        match route.is_pinned {
            true => session.count(
                Kind::PinnedCopy(route.direction),
                copy.bytes,
                Duration::ZERO,
            ),
            false => count_pageable(session, copy, route.direction, began.elapsed()),
        }
    }
    status
}

fn count_pageable(session: &Session, copy: Copy, direction: Direction, time: Duration) {
    session.count(Kind::PageableCopy(direction), copy.bytes, time);
    if copy.bytes < LARGE_COPY {
        session.count(Kind::Small, copy.bytes, time);
    }
    if copy.is_async {
        session.count(Kind::Blocked, copy.bytes, time);
    }
}

/// Moves the whole copy through a lane, or gives `None`. The own call then does all of it again, so
/// it does not matter how far this came.
///
/// # Safety
/// As for [`stage_or_count`].
unsafe fn stage(
    session: &Session,
    copy: Copy,
    own: impl Fn(usize) -> CUresult,
) -> Option<Direction> {
    let (driver, bytes) = (session.driver, copy.bytes);
    let route = route(driver, copy).filter(|route| !route.is_pinned)?;
    let context = as_guest(|| Context::current(session))?;
    let threads = session.threads();
    let gains = match route.direction {
        Direction::Upload => threads > 1 || bytes > LARGE_UPLOAD_ON_ONE_THREAD,
        Direction::Download => threads > 1 && bytes >= LARGE_DOWNLOAD,
    };
    gains.then_some(())?;
    is_whole(driver, &route, bytes)?;
    // SAFETY: the program vouches for the stream.
    unsafe { runs_now(driver, copy.stream) }?;

    // The driver's copy of one byte is checked and ordered just as the program's would be, on any
    // kind of stream. Once that has arrived, so has all that the copy must follow. The rest ends
    // before we return, as a pageable copy may, so later work follows it.
    (own(1) == CUresult::CUDA_SUCCESS).then_some(())?;
    // SAFETY: the program vouches for the stream.
    let wait = || unsafe { driver.cuStreamSynchronize(copy.stream) };
    // Entering the context keeps the wait from ruining another thread's capture.
    ok(context.device.with_context(wait).ok()?)?;

    // A copy that runs into a guard page must fault on the program's thread, as the driver's does.
    let last = ptr::with_exposed_provenance_mut::<u8>(route.host as usize + bytes - 1);
    // SAFETY: the program has given this byte to the call, to be read or to be written.
    unsafe {
        match route.direction {
            Direction::Upload => _ = last.read_volatile(),
            Direction::Download => last.write_volatile(0),
        }
    }

    as_guest(|| {
        let (host, mut plan) = (
            ptr::with_exposed_provenance_mut(route.host as usize),
            StagingPlan::new(),
        );
        // SAFETY: both ranges are whole, and the program has given them to this call.
        unsafe {
            let gpu =
                ForeignDevice::<u8, ()>::new(&context.device, route.device, bytes, ()).ok()?;
            match route.direction {
                Direction::Upload => plan.upload(slice::from_raw_parts(host, bytes), gpu),
                Direction::Download => plan.download(gpu, slice::from_raw_parts_mut(host, bytes)),
            };
        }
        context.lanes.run(&context.device, threads, plan)
    })?;
    Some(route.direction)
}

#[inline]
fn route(driver: Driver, copy: Copy) -> Option<Route> {
    use MemoryKind::{Device, Pageable, Pinned};
    let locate = |end| match end {
        End::Device(address) => Some((Device, address)),
        End::Any(address) => Some((kind_at(driver, address)?, address)),
    };
    let (direction, (kind, host), device) = match (locate(copy.to)?, locate(copy.from)?) {
        ((Device, to), from @ (Pageable | Pinned, _)) => (Direction::Upload, from, to),
        (to @ (Pageable | Pinned, _), (Device, from)) => (Direction::Download, to, from),
        _ => return None,
    };
    let is_pinned = kind == Pinned;
    Some(Route {
        direction,
        is_pinned,
        host,
        device,
    })
}

/// Checks that the host's range is mapped and pageable, and that the device's lies in one allocation.
/// The driver refuses a copy that runs past an allocation, but might take each of our pieces.
fn is_whole(driver: Driver, route: &Route, bytes: usize) -> Option<()> {
    let (host_end, device_end) = (
        route.host.checked_add(bytes as u64)?,
        route.device.checked_add(bytes as u64)?,
    );
    let range = [
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let [start, size] = attributes(driver, range, route.device)?;
    let fits = device_end <= start.saturating_add(size)
        && kind_at(driver, route.device)? == MemoryKind::Device
        && kind_at(driver, host_end - 1)? == MemoryKind::Pageable;
    fits.then_some(())?;
    let page = route.host as usize / rustix::param::page_size() * rustix::param::page_size();
    // SAFETY: with this flag Linux does nothing but look for holes in the range.
    unsafe {
        msync(
            ptr::without_provenance_mut(page),
            host_end as usize - page,
            MsyncFlags::ASYNC,
        )
    }
    .ok()
}

#[inline]
fn kind_at(driver: Driver, address: u64) -> Option<MemoryKind> {
    let wanted = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
    ];
    Some(match attributes(driver, wanted, address)? {
        [0, _] => MemoryKind::Pageable,
        [_, managed] if managed != 0 => MemoryKind::Managed,
        [kind, _] if kind == u64::from(CUmemorytype::CU_MEMORYTYPE_HOST.0) => MemoryKind::Pinned,
        _ => MemoryKind::Device,
    })
}

/// Reads attributes of up to eight bytes, which CUDA's little-endian hosts leave at their value. They
/// are zero for an address that CUDA does not know.
#[inline]
fn attributes(driver: Driver, mut wanted: [Attribute; 2], address: u64) -> Option<[u64; 2]> {
    let mut values = [0u64; 2];
    let mut places = values.each_mut().map(|value| ptr::from_mut(value).cast());
    // SAFETY: each place has room for its attribute, and the address is only looked up.
    ok(unsafe {
        driver.cuPointerGetAttributes(2, wanted.as_mut_ptr(), places.as_mut_ptr(), address)
    })?;
    Some(values)
}

/// Checks that work on `stream` is run, and not captured into a graph.
///
/// # Safety
/// `stream` is valid.
#[inline]
unsafe fn runs_now(driver: Driver, stream: CUstream) -> Option<()> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise, and the out-pointer is valid.
    ok(unsafe { driver.cuStreamIsCapturing(stream, &mut status) })?;
    (status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(())
}
