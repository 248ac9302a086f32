//! Plain CUDA calls: the baselines, and what pinmem does not wrap.
//!
//! Each needs the device's context to be current.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull, null_mut};

use anyhow::{Context, Result, anyhow};
use cuda_sys::driver::{
    CUmemAllocationType, CUmemAttach_flags, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps,
    CUmemoryPool,
};
use cuda_sys::{Driver, Runtime};
use pinmem::Stream;

use crate::gpu::status::{CallError, call};

/// The runtime, if there is one that works with this driver.
pub(crate) fn runtime() -> Result<Runtime> {
    let runtime = Runtime::load().map_err(|error| match error.attempts() {
        [named] => anyhow!("{}: {}", named.path().display(), named.outcome()),
        _ => anyhow!("no CUDA runtime was found; --runtime-lib names one"),
    })?;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(runtime.cudaGetDeviceCount(&mut 0)) }
        .with_context(|| format!("runtime {} does not work here", runtime.version()))?;
    Ok(runtime)
}

/// A call that allocates memory which the host can use.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Allocator {
    /// `cuMemHostAlloc`, with its flags.
    Driver(Driver, u32),
    Runtime(Runtime),
    Managed(Driver),
}

/// Memory straight from CUDA. It may be uninitialised, so it gives no slice yet.
#[derive(Debug)]
pub(crate) struct Allocation {
    start: NonNull<u8>,
    len: usize,
    allocator: Allocator,
}

impl Allocation {
    pub fn new(allocator: Allocator, len: usize) -> Result<Self> {
        let mut start = null_mut::<c_void>();
        // SAFETY: each call writes one address to a live variable.
        unsafe {
            match allocator {
                Allocator::Driver(driver, flags) => {
                    call!(driver.cuMemHostAlloc(&mut start, len, flags))?;
                }
                Allocator::Runtime(runtime) => call!(runtime.cudaHostAlloc(&mut start, len, 0))?,
                Allocator::Managed(driver) => {
                    let (mut address, global) = (0, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0);
                    call!(driver.cuMemAllocManaged(&mut address, len, global))?;
                    start = ptr::with_exposed_provenance_mut(address as usize);
                }
            }
        }
        let start = NonNull::new(start.cast()).context("CUDA allocated a null pointer")?;
        Ok(Self {
            start,
            len,
            allocator,
        })
    }

    /// The last `len` bytes, zeroed.
    pub fn tail(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= self.len);
        // SAFETY: the range lies in the allocation, is borrowed exclusively, and is written first.
        unsafe {
            let start = self.start.add(self.len - len).as_ptr();
            start.write_bytes(0, len);
            std::slice::from_raw_parts_mut(start, len)
        }
    }

    pub fn zeroed(mut self) -> Zeroed {
        self.tail(self.len);
        Zeroed(self)
    }

    /// Like dropping it, but reports a failure.
    pub fn free(self) -> Result<(), CallError> {
        // SAFETY: the allocation is not dropped, so this is its only release.
        unsafe { std::mem::ManuallyDrop::new(self).release() }
    }

    /// # Safety
    /// The memory is not used or released again.
    unsafe fn release(&mut self) -> Result<(), CallError> {
        let start = self.start.as_ptr().cast::<c_void>();
        // SAFETY: each call matches the one that allocated.
        unsafe {
            match self.allocator {
                Allocator::Driver(driver, _) => call!(driver.cuMemFreeHost(start)),
                Allocator::Runtime(runtime) => call!(runtime.cudaFreeHost(start)),
                Allocator::Managed(driver) => call!(driver.cuMemFree_v2(start as u64)),
            }
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's end.
        let _ = unsafe { self.release() };
    }
}

/// An [`Allocation`] whose bytes have all been written.
#[derive(Debug)]
pub(crate) struct Zeroed(Allocation);

impl Deref for Zeroed {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the allocation is live and initialised.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Zeroed {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is live, initialised and borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

/// CUDA's stream-ordered pool, placed in host memory.
#[derive(Debug)]
pub(crate) struct HostPool {
    driver: Driver,
    raw: CUmemoryPool,
}

// SAFETY: the driver's calls on a pool are thread-safe.
unsafe impl Sync for HostPool {}

impl HostPool {
    /// A pool that keeps all that it has pinned, and has served `bytes` once.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        let node = stream.device().numa_node().unwrap_or(0) as i32;
        let (numa, any) = (
            CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA,
            CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST,
        );
        Self::at(stream, bytes, numa, node).or_else(|_| Self::at(stream, bytes, any, 0))
    }

    fn at(stream: &Stream, bytes: usize, place: CUmemLocationType, id: i32) -> Result<Self> {
        let driver = stream.device().driver();
        let mut properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            ..Default::default()
        };
        properties.location.type_ = place;
        properties.location.__bindgen_anon_1.id = id;
        let mut raw = null_mut();
        // SAFETY: both pointers are to live values.
        unsafe { call!(driver.cuMemPoolCreate(&mut raw, &properties)) }?;
        let pool = Self { driver, raw };
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut all = u64::MAX;
        // SAFETY: the pool is live, and this attribute is a 64-bit integer.
        unsafe { call!(driver.cuMemPoolSetAttribute(raw, threshold, (&raw mut all).cast())) }?;
        pool.cycle(stream, bytes)?;
        stream.synchronize()?;
        Ok(pool)
    }

    /// Allocates and frees.
    pub fn cycle(&self, stream: &Stream, bytes: usize) -> Result<(), CallError> {
        let (driver, stream, mut address) = (self.driver, stream.as_raw(), 0);
        // SAFETY: the pool and the stream are live, and the block is freed once and never used.
        unsafe {
            call!(driver.cuMemAllocFromPoolAsync(&mut address, bytes, self.raw, stream))?;
            call!(driver.cuMemFreeAsync(std::hint::black_box(address), stream))
        }
    }
}

impl Drop for HostPool {
    fn drop(&mut self) {
        let driver = self.driver;
        // SAFETY: the pool is ours, and the driver waits for frees that are still queued.
        let _ = unsafe { call!(driver.cuMemPoolDestroy(self.raw)) };
    }
}
