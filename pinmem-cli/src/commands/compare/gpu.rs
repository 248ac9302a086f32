//! What cases need beside the calls under comparison: contexts and device memory.
//!
//! These use the driver API in every column, so that only the call in question varies.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_sys::driver::{CUcontext, CUctx_flags, CUdevice_attribute, CUdeviceptr, CUresult};
use cuda_sys::{Driver, MissingSymbol};

use super::blocked::CaseResult;
use crate::gpu::query::{self, Handle};
use crate::gpu::status::{Status, call};

/// Set when a context, a stream or device memory could not be released. A later case might see the
/// leftover, so the process must then run no more.
static LEAKED: AtomicBool = AtomicBool::new(false);

pub(super) fn note_release(result: Result<CUresult, MissingSymbol>) {
    if !matches!(result, Ok(CUresult::CUDA_SUCCESS)) {
        LEAKED.store(true, Ordering::Relaxed);
    }
}

pub(super) fn has_leaked() -> bool {
    LEAKED.load(Ordering::Relaxed)
}

#[derive(Debug)]
pub(super) struct Gpu {
    pub driver: Driver,
    pub index: i32,
    /// The address of the primary context, which is held until the process ends.
    primary: Option<usize>,
}

impl Gpu {
    /// Makes no CUDA call.
    pub fn new(driver: Driver, index: i32) -> Self {
        Self {
            driver,
            index,
            primary: None,
        }
    }

    pub fn enter_primary(&mut self) -> CaseResult<()> {
        let driver = self.driver;
        let mut context: CUcontext = ptr::with_exposed_provenance_mut(self.primary.unwrap_or(0));
        if context.is_null() {
            query::init(driver)?;
            let device = Handle::new(driver, self.index)?;
            let uva =
                device.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)?;
            context = device.retain_primary(uva != 0)?;
            self.primary = Some(context.expose_provenance());
        }
        // SAFETY: the context was retained and is never released.
        Ok(unsafe { call!(self.driver.cuCtxSetCurrent(context)) }?)
    }

    /// Whether the calling thread has a current context.
    pub fn has_context(&self) -> CaseResult<bool> {
        let mut context = ptr::null_mut();
        // SAFETY: `context` is a valid place for the result.
        unsafe { call!(self.driver.cuCtxGetCurrent(&mut context)) }?;
        Ok(!context.is_null())
    }

    /// Creates a context and makes it current. It may map host memory, as a primary one may.
    pub fn new_context(&self) -> CaseResult<Context> {
        let (driver, mut raw) = (self.driver, ptr::null_mut());
        let device = Handle::new(driver, self.index)?.raw;
        let flags = CUctx_flags::CU_CTX_MAP_HOST.0;
        // SAFETY: `raw` is a valid place for the result.
        unsafe { call!(driver.cuCtxCreate_v2(&mut raw, flags, device)) }?;
        Ok(Context { driver, raw })
    }

    pub fn free_memory(&self) -> CaseResult<usize> {
        Ok(query::free_memory(self.driver)?)
    }

    pub fn device_memory(&self, bytes: usize) -> CaseResult<DeviceMemory> {
        let mut address = 0;
        // SAFETY: `address` is a valid place for the result.
        unsafe { call!(self.driver.cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(DeviceMemory {
            driver: self.driver,
            address,
            bytes,
        })
    }
}

/// A context that is destroyed on drop.
#[derive(Debug)]
pub(super) struct Context {
    driver: Driver,
    raw: CUcontext,
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this value created the context and is its only owner.
        note_release(unsafe { self.driver.cuCtxDestroy_v2(self.raw) });
    }
}

/// Device memory to copy into.
#[derive(Debug)]
pub(super) struct DeviceMemory {
    driver: Driver,
    address: CUdeviceptr,
    bytes: usize,
}

impl DeviceMemory {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Copies, and waits until the copy has ended.
    ///
    /// # Safety
    /// `source` must be readable for [`Self::bytes`] bytes.
    pub unsafe fn fill_from(&self, source: *const c_void) -> CaseResult<Status> {
        // SAFETY: the caller vouches for the source, and the target is ours and as long.
        let status = unsafe {
            self.driver
                .cuMemcpyHtoD_v2(self.address, source, self.bytes)
        }?;
        // SAFETY: takes no arguments.
        unsafe { call!(self.driver.cuCtxSynchronize()) }?;
        Ok(status.into())
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: this value owns the allocation, and no copy outlives `fill_from`.
        note_release(unsafe { self.driver.cuMemFree_v2(self.address) });
    }
}
