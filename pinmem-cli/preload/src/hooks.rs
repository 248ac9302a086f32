//! The functions that stand in front of the driver's, and `cuGetProcAddress`, which hands them out.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::{mem, ptr};

use pinmem::cuda_sys::driver::{
    CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUcontext, CUmemorytype,
    CUresult, CUstream,
};

use crate::copies::{
    self, Copy, End,
    End::{Any, Device},
};
use crate::session::Session;
use crate::{contexts, host_memory, link};

struct Hook {
    name: &'static str,
    /// The CUDA version for which `cuGetProcAddress` first gives the driver's function of this name.
    since: c_int,
    function: *const (),
    own: &'static AtomicPtr<c_void>,
}

// SAFETY: the pointer is to code, and is only handed on.
unsafe impl Sync for Hook {}

/// Exports each function under each of its names, and lists them in `HOOKS`. A body gets the own call
/// and the default stream of its name.
macro_rules! hooks {
    ($($($name:ident @ $since:literal),+ = $signature:tt |$own:ident, $default:pat_param| $body:expr;)*) => {
        static HOOKS: &[Hook] = &[$($(
            Hook { name: stringify!($name), since: $since, function: $name as *const (), own: &$name::OWN },
        )+)*];
        $($(hooks!(@one $name $signature |$own, $default| $body);)+)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) |$own:ident, $default:pat_param| $body:expr) => {
        mod $name {
            use std::{ffi::c_void, ptr, sync::atomic::AtomicPtr};
            pub static OWN: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
        }
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            let Some(own) = link::cached(&$name::OWN, stringify!($name)) else {
                return CUresult::CUDA_ERROR_NOT_FOUND;
            };
            let $default = const { default_stream(stringify!($name)) };
            // SAFETY: the driver's function of this name has this signature, and the program has
            // made to us the promises that it asks for.
            unsafe {
                let $own = mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> CUresult>(own.as_ptr());
                $body
            }
        }
    };
}

/// Describes a `CUDA_MEMCPY2D` or `CUDA_MEMCPY3D` of so many layers, which is only counted.
macro_rules! rows {
    ($rows:expr, $layers:expr) => {{
        let to = end($rows.dstMemoryType, $rows.dstHost, $rows.dstDevice);
        let from = end($rows.srcMemoryType, $rows.srcHost, $rows.srcDevice);
        (
            to,
            from,
            $rows
                .WidthInBytes
                .saturating_mul($rows.Height)
                .saturating_mul($layers),
        )
    }};
}

hooks! {
    cuGetProcAddress @ 11030 =
    (name: *const c_char, out: *mut *mut c_void, version: c_int, flags: u64)
    |own, _| hand_out(own(name, out, version, flags), name, out);

    cuGetProcAddress_v2 @ 12000 =
    (name: *const c_char, out: *mut *mut c_void, version: c_int, flags: u64, found: *mut c_void)
    |own, _| hand_out(own(name, out, version, flags, found), name, out);

    cuInit @ 2000 = (flags: u32) |own, _| { Session::get(); own(flags) };

    cuDevicePrimaryCtxRetain @ 7000 = (out: *mut CUcontext, gpu: c_int)
    |own, _| { Session::get().map(Session::join); own(out, gpu) };

    cuDevicePrimaryCtxRelease @ 7000, cuDevicePrimaryCtxRelease_v2 @ 11000,
    cuDevicePrimaryCtxReset @ 7000, cuDevicePrimaryCtxReset_v2 @ 11000 = (gpu: c_int)
    |own, _| contexts::release(|| own(gpu));

    cuCtxDestroy @ 2000, cuCtxDestroy_v2 @ 4000 = (context: CUcontext)
    |own, _| contexts::destroy(context, || own(context));

    // It does not tell whether it has destroyed the context, so the allocations stay.
    cuCtxDetach @ 2000 = (context: CUcontext) |own, _| { contexts::leave(context); own(context) };

    cuMemHostAlloc @ 2020 = (out: *mut *mut c_void, bytes: usize, flags: u32)
    |own, _| host_memory::allocate(out, bytes, flags, || own(out, bytes, flags));

    cuMemAllocHost_v2 @ 3020 = (out: *mut *mut c_void, bytes: usize)
    |own, _| host_memory::allocate(out, bytes, 0, || own(out, bytes));

    cuMemFreeHost @ 2000 = (start: *mut c_void) |own, _| host_memory::free(start, || own(start));

    cuMemHostRegister @ 4000, cuMemHostRegister_v2 @ 6050 = (start: *mut c_void, bytes: usize, flags: u32)
    |own, _| host_memory::register(start, bytes, || own(start, bytes, flags));

    cuMemHostUnregister @ 4000 = (start: *mut c_void)
    |own, _| host_memory::unregister(start, |start| own(start));

    cuMemHostGetFlags @ 2030 = (out: *mut u32, address: *mut c_void)
    |own, _| host_memory::get_flags(out, address, || own(out, address));

    cuMemcpy @ 4000, cuMemcpy_ptds @ 7000 = (to: u64, from: u64, bytes: usize)
    |own, default| copies::stage_or_count(
        blocking((Any(to), Any(from), bytes), default), |bytes| own(to, from, bytes));

    cuMemcpyHtoD_v2 @ 3020, cuMemcpyHtoD_v2_ptds @ 7000 = (to: u64, from: u64, bytes: usize)
    |own, default| copies::stage_or_count(
        blocking((Device(to), Any(from), bytes), default), |bytes| own(to, from, bytes));

    cuMemcpyDtoH_v2 @ 3020, cuMemcpyDtoH_v2_ptds @ 7000 = (to: u64, from: u64, bytes: usize)
    |own, default| copies::stage_or_count(
        blocking((Any(to), Device(from), bytes), default), |bytes| own(to, from, bytes));

    cuMemcpyAsync @ 4000, cuMemcpyAsync_ptsz @ 7000 =
    (to: u64, from: u64, bytes: usize, stream: CUstream)
    |own, default| copies::stage_or_count(
        queued((Any(to), Any(from), bytes), stream, default), |bytes| own(to, from, bytes, stream));

    cuMemcpyHtoDAsync_v2 @ 3020, cuMemcpyHtoDAsync_v2_ptsz @ 7000 =
    (to: u64, from: u64, bytes: usize, stream: CUstream)
    |own, default| copies::stage_or_count(
        queued((Device(to), Any(from), bytes), stream, default), |bytes| own(to, from, bytes, stream));

    cuMemcpyDtoHAsync_v2 @ 3020, cuMemcpyDtoHAsync_v2_ptsz @ 7000 =
    (to: u64, from: u64, bytes: usize, stream: CUstream)
    |own, default| copies::stage_or_count(
        queued((Any(to), Device(from), bytes), stream, default), |bytes| own(to, from, bytes, stream));

    cuMemcpy2D_v2 @ 3020, cuMemcpy2D_v2_ptds @ 7000,
    cuMemcpy2DUnaligned_v2 @ 3020, cuMemcpy2DUnaligned_v2_ptds @ 7000 = (rows: *const CUDA_MEMCPY2D)
    |own, default| copies::count(|| blocking(rows!(*rows, 1), default), || own(rows));

    cuMemcpy2DAsync_v2 @ 3020, cuMemcpy2DAsync_v2_ptsz @ 7000 =
    (rows: *const CUDA_MEMCPY2D, stream: CUstream)
    |own, default| copies::count(|| queued(rows!(*rows, 1), stream, default), || own(rows, stream));

    cuMemcpy3D_v2 @ 3020, cuMemcpy3D_v2_ptds @ 7000 = (rows: *const CUDA_MEMCPY3D)
    |own, default| copies::count(|| blocking(rows!(*rows, (*rows).Depth), default), || own(rows));

    cuMemcpy3DAsync_v2 @ 3020, cuMemcpy3DAsync_v2_ptsz @ 7000 =
    (rows: *const CUDA_MEMCPY3D, stream: CUstream)
    |own, default| copies::count(
        || queued(rows!(*rows, (*rows).Depth), stream, default), || own(rows, stream));
}

pub(crate) fn look_up_own_calls() {
    for hook in HOOKS {
        link::cached(hook.own, hook.name);
    }
}

/// What the function of this name means by no stream, or by a null one.
const fn default_stream(name: &str) -> CUstream {
    match name.as_bytes() {
        [.., b'_', b'p', b't', _, _] => CU_STREAM_PER_THREAD,
        _ => CU_STREAM_LEGACY,
    }
}

fn blocking((to, from, bytes): (End, End, usize), stream: CUstream) -> Copy {
    let is_async = false;
    Copy {
        to,
        from,
        bytes,
        stream,
        is_async,
    }
}

fn queued(ends: (End, End, usize), stream: CUstream, default: CUstream) -> Copy {
    let copy = blocking(ends, if stream.is_null() { default } else { stream });
    Copy {
        is_async: true,
        ..copy
    }
}

fn end(kind: CUmemorytype, host: *const c_void, device: u64) -> End {
    match kind {
        CUmemorytype::CU_MEMORYTYPE_HOST => Any(host.addr() as u64),
        CUmemorytype::CU_MEMORYTYPE_UNIFIED => Any(device),
        _ => Device(device),
    }
}

/// Replaces the function that the driver has just given for `name` by its hook, if it has one.
///
/// One name stands for several functions, by version and default stream, and a later driver may add
/// one with other arguments. So a hook is taken only if the driver gives the same function when it is
/// asked for exactly the hook's.
///
/// # Safety
/// The arguments are those of a call of `cuGetProcAddress` that ended with `status`.
unsafe fn hand_out(status: CUresult, name: *const c_char, out: *mut *mut c_void) -> CUresult {
    type Ask = unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64) -> CUresult;
    const LEGACY_STREAM: u64 = 1;
    const PER_THREAD_STREAM: u64 = 2;
    let (CUresult::CUDA_SUCCESS, Some(ask)) = (
        status,
        link::cached(&cuGetProcAddress::OWN, "cuGetProcAddress"),
    ) else {
        return status;
    };
    // SAFETY: the call has accepted `name` and `out`, and `Ask` is its signature.
    unsafe {
        let (ask, plain) = (
            mem::transmute::<*mut c_void, Ask>(ask.as_ptr()),
            CStr::from_ptr(name),
        );
        let is_found = |hook: &&Hook| {
            let is_legacy = default_stream(hook.name) == CU_STREAM_LEGACY;
            let (flags, mut exact) = (
                if is_legacy {
                    LEGACY_STREAM
                } else {
                    PER_THREAD_STREAM
                },
                ptr::null_mut(),
            );
            hook.name.split('_').next().map(str::as_bytes) == Some(plain.to_bytes())
                && ask(name, &mut exact, hook.since, flags) == CUresult::CUDA_SUCCESS
                && !exact.is_null()
                && exact == *out
        };
        if let Some(hook) = HOOKS.iter().find(is_found) {
            *out = hook.function.cast_mut().cast();
        }
    }
    status
}
