//! The calls under comparison, each spelled once for the driver and once for the runtime.
//!
//! Cases pass null, freed and foreign addresses on purpose, so host memory is named by a plain
//! address. That is sound because none of these calls reads or writes through it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use cuda_sys::{Driver, Runtime};

use super::blocked::CaseResult;
use crate::gpu::status::Status;

// Flag values are the same in both APIs.
pub(super) const PORTABLE: u32 = 1;
pub(super) const MAPPED: u32 = 2;
pub(super) const WRITE_COMBINED: u32 = 4;
pub(super) const READ_ONLY: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub(super) enum Api {
    Driver(Driver),
    Runtime(Runtime),
}

/// Which allocation function to call.
#[derive(Clone, Copy, Debug)]
pub(super) enum AllocCall {
    /// `cuMemAllocHost` or `cudaMallocHost`.
    Plain,
    /// `cuMemHostAlloc` or `cudaHostAlloc`.
    Flags(u32),
}

pub(super) fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

impl Api {
    pub fn alloc(self, bytes: usize, call: AllocCall) -> CaseResult<(Status, usize)> {
        let mut out = ptr::null_mut();
        // SAFETY: `out` is a valid place for the result; every size and flag may be asked for.
        let status = unsafe {
            match (self, call) {
                (Self::Driver(d), AllocCall::Plain) => d.cuMemAllocHost_v2(&mut out, bytes)?.into(),
                (Self::Driver(d), AllocCall::Flags(f)) => {
                    d.cuMemHostAlloc(&mut out, bytes, f)?.into()
                }
                (Self::Runtime(r), AllocCall::Plain) => r.cudaMallocHost(&mut out, bytes)?.into(),
                (Self::Runtime(r), AllocCall::Flags(f)) => {
                    r.cudaHostAlloc(&mut out, bytes, f)?.into()
                }
            }
        };
        Ok((status, out.expose_provenance()))
    }

    pub fn free(self, address: usize) -> CaseResult<Status> {
        // SAFETY: CUDA looks the address up and frees only its own allocations, to which this
        // module's users hold addresses and never references.
        Ok(unsafe {
            match self {
                Self::Driver(d) => d.cuMemFreeHost(pointer(address))?.into(),
                Self::Runtime(r) => r.cudaFreeHost(pointer(address))?.into(),
            }
        })
    }

    pub fn register(self, address: usize, bytes: usize, flags: u32) -> CaseResult<Status> {
        // SAFETY: registering locks pages in place and leaves their contents alone.
        Ok(unsafe {
            match self {
                Self::Driver(d) => d
                    .cuMemHostRegister_v2(pointer(address), bytes, flags)?
                    .into(),
                Self::Runtime(r) => r.cudaHostRegister(pointer(address), bytes, flags)?.into(),
            }
        })
    }

    pub fn unregister(self, address: usize) -> CaseResult<Status> {
        // SAFETY: CUDA looks the address up; the memory stays mapped.
        Ok(unsafe {
            match self {
                Self::Driver(d) => d.cuMemHostUnregister(pointer(address))?.into(),
                Self::Runtime(r) => r.cudaHostUnregister(pointer(address))?.into(),
            }
        })
    }

    pub fn flags(self, address: usize) -> CaseResult<(Status, u32)> {
        let mut flags = 0;
        // SAFETY: `flags` is a valid place for the result; the address is only looked up.
        let status = unsafe {
            match self {
                Self::Driver(d) => d.cuMemHostGetFlags(&mut flags, pointer(address))?.into(),
                Self::Runtime(r) => r.cudaHostGetFlags(&mut flags, pointer(address))?.into(),
            }
        };
        Ok((status, flags))
    }

    pub fn device_pointer(self, address: usize) -> CaseResult<(Status, u64)> {
        let (host, mut number, mut out) = (pointer(address), 0, ptr::null_mut());
        // SAFETY: both results have a valid place; the address is only looked up.
        Ok(unsafe {
            match self {
                Self::Driver(d) => (
                    d.cuMemHostGetDevicePointer_v2(&mut number, host, 0)?.into(),
                    number,
                ),
                Self::Runtime(r) => (
                    r.cudaHostGetDevicePointer(&mut out, host, 0)?.into(),
                    out.addr() as u64,
                ),
            }
        })
    }

    /// Reads and clears the thread's last error. The driver API has no such call.
    pub fn take_last_error(self) -> CaseResult<Option<Status>> {
        match self {
            Self::Driver(_) => Ok(None),
            // SAFETY: takes no arguments.
            Self::Runtime(r) => Ok(Some(unsafe { r.cudaGetLastError() }?.into())),
        }
    }

    /// On a thread with no context the runtime uses GPU 0, so any other GPU must be selected first.
    /// Selecting may itself set the runtime up, which some cases observe, so GPU 0 is not selected.
    pub fn select_device(self, device: i32) -> CaseResult<()> {
        match self {
            Self::Runtime(r) if device != 0 => {
                // SAFETY: takes a plain number.
                Status::from(unsafe { r.cudaSetDevice(device) }?).or_blocked("cudaSetDevice")
            }
            _ => Ok(()),
        }
    }

    /// Makes the runtime set itself up now, so that no later case pays for it.
    pub fn warm_up(self, device: i32) -> CaseResult<()> {
        if let Self::Runtime(r) = self {
            // SAFETY: takes a plain number.
            Status::from(unsafe { r.cudaSetDevice(device) }?).or_blocked("cudaSetDevice")?;
            // SAFETY: freeing null is defined to do nothing but start the runtime.
            Status::from(unsafe { r.cudaFree(ptr::null_mut()) }?).or_blocked("cudaFree(0)")?;
        }
        Ok(())
    }
}
