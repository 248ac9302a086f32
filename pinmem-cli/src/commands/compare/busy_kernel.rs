//! A kernel that keeps the GPU busy for a set time.
#![allow(unsafe_code)]

use std::ptr;
use std::time::Duration;

use cuda_sys::Driver;
use cuda_sys::driver::{CUstream, CUstream_flags};

use super::blocked::{Blocked, CaseResult};
use super::gpu::note_release;
use crate::gpu::kernel::{Kernel, SPIN_PTX};
use crate::gpu::status::{Status, call};

/// Runs on a non-blocking stream, so a call that waits for it waits for the whole device and not
/// merely for the default stream.
pub(super) struct BusyKernel {
    driver: Driver,
    kernel: Kernel,
    stream: CUstream,
}

impl BusyKernel {
    pub fn new(driver: Driver) -> CaseResult<Self> {
        let kernel = Kernel::load(driver, SPIN_PTX, c"spin")
            .map_err(|error| Blocked::new(format!("{error:#}")))?;
        let mut stream = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        // SAFETY: `stream` is a valid place for the result.
        unsafe { call!(driver.cuStreamCreate(&mut stream, flags)) }?;
        let kernel = Self {
            driver,
            kernel,
            stream,
        };
        // A kernel's first launch is slow, so it is made here, where nothing is timed.
        kernel.start(Duration::ZERO)?;
        kernel.finish()?;
        Ok(kernel)
    }

    pub fn start(&self, length: Duration) -> CaseResult<()> {
        // SAFETY: the kernel takes one number and touches no memory.
        unsafe {
            self.kernel
                .launch(1, 1, self.stream, &[length.as_nanos() as u64])
        }?;
        // Windows holds a launch back until the stream is queried, so this queries it.
        self.is_running().map(drop)
    }

    pub fn is_running(&self) -> CaseResult<bool> {
        // SAFETY: the stream lives as long as `self`.
        match Status::from(unsafe { self.driver.cuStreamQuery(self.stream) }?) {
            Status::NOT_READY => Ok(true),
            status => status.or_blocked("cuStreamQuery").map(|()| false),
        }
    }

    pub fn finish(&self) -> CaseResult<()> {
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { call!(self.driver.cuStreamSynchronize(self.stream)) }?)
    }
}

impl Drop for BusyKernel {
    fn drop(&mut self) {
        // SAFETY: this value created the stream and is its only owner.
        unsafe {
            note_release(self.driver.cuStreamSynchronize(self.stream));
            note_release(self.driver.cuStreamDestroy_v2(self.stream));
        }
    }
}
