//! Small PTX kernels, compiled by the driver as they are loaded.
//!
//! Each declares PTX 6.0 and `sm_50`, which every driver from CUDA 11 on accepts.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::{self, null_mut};

use cuda_sys::Driver;
use cuda_sys::driver::{CUfunction, CUjit_option, CUstream};

use super::status::{CallError, call};

pub(crate) const COPY_PTX: &str = include_str!("copy.ptx");
pub(crate) const SPIN_PTX: &str = include_str!("spin.ptx");
pub(crate) const TOUCH_PTX: &str = include_str!("touch.ptx");

/// A kernel, which stays loaded for as long as its context lives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    driver: Driver,
    function: CUfunction,
}

impl Kernel {
    /// Loads the entry `name` into the current context.
    pub fn load(driver: Driver, ptx: &str, name: &CStr) -> anyhow::Result<Self> {
        let ptx = CString::new(ptx)?;
        let mut log = [0u8; 1024];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values: [*mut c_void; 2] = [
            log.as_mut_ptr().cast(),
            ptr::without_provenance_mut(log.len()),
        ];
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the source ends in a NUL, both arrays have the two entries stated, and the log
        // is as long as its entry says.
        let loaded = unsafe {
            call!(driver.cuModuleLoadDataEx(
                &mut module,
                ptx.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            ))
        };
        if let Err(error) = loaded {
            let log = CStr::from_bytes_until_nul(&log)
                .unwrap_or_default()
                .to_string_lossy();
            return Err(match log.trim() {
                "" => error.into(),
                log => anyhow::Error::new(error).context(log.replace('\n', " ")),
            });
        }
        // SAFETY: the module was just loaded, and the name ends in a NUL.
        unsafe { call!(driver.cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
        Ok(Self { driver, function })
    }

    /// Starts the kernel, and does not wait for it.
    ///
    /// # Safety
    ///
    /// The kernel's context is current and owns `stream`. The kernel takes exactly `arguments`,
    /// each as a `.u64`, and the memory that it touches stays valid and unshared until it ends.
    pub unsafe fn launch(
        &self,
        blocks: u32,
        threads: u32,
        stream: CUstream,
        arguments: &[u64],
    ) -> Result<(), CallError> {
        let Self { driver, function } = *self;
        let mut pointers: Vec<*mut c_void> = arguments
            .iter()
            .map(|a| ptr::from_ref(a).cast_mut().cast())
            .collect();
        let (arguments, extra) = (pointers.as_mut_ptr(), null_mut());
        // SAFETY: the driver copies the arguments before it returns; the rest is the caller's.
        unsafe {
            call!(driver.cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra
            ))
        }
    }
}
