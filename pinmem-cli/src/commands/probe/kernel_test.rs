//! Has a kernel read and write pinned pages. Runs in a child, with a context current.

#![allow(unsafe_code)]

use std::{cell::Cell, ffi::c_void, ptr::null_mut};

use anyhow::ensure;
use cuda_sys::Driver;
use cuda_sys::driver::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTREGISTER_DEVICEMAP};

use crate::gpu::kernel::{Kernel, TOUCH_PTX};
use crate::gpu::status::{CallError, call};
use crate::report::probe::Test;

const BYTES: usize = 4096;
/// The kernel reads this many words, and writes as many after them.
const WORDS: usize = BYTES / 16;
/// The largest page size of a supported platform.
const ALIGN: usize = 64 << 10;

/// At least [`BYTES`] of pinned memory, aligned for `u64`.
pub(super) struct Page(*mut c_void);

pub(super) struct KernelTests {
    driver: Driver,
    can_map: bool,
    /// The kernel, or why it cannot run.
    kernel: Result<Kernel, String>,
    runs: Cell<u64>,
}

impl KernelTests {
    pub fn new(driver: Driver, can_map: bool) -> Self {
        let kernel = if can_map {
            Kernel::load(driver, TOUCH_PTX, c"touch").map_err(|error| format!("{error:#}"))
        } else {
            Err("this GPU cannot map host memory".into())
        };
        Self {
            driver,
            can_map,
            kernel,
            runs: Cell::new(0),
        }
    }

    pub fn allocate(&self) -> Result<Page, CallError> {
        let flags = u32::from(self.can_map) * CU_MEMHOSTALLOC_DEVICEMAP;
        let mut host = null_mut();
        // SAFETY: `host` outlives the call.
        unsafe { call!(self.driver.cuMemHostAlloc(&mut host, BYTES, flags)) }?;
        Ok(Page(host))
    }

    pub fn free(self, page: Page) {
        // SAFETY: the page came from `allocate` and is not used again. A failure leaks it.
        let _ = unsafe { call!(self.driver.cuMemFreeHost(page.0)) };
    }

    pub fn mapped(&self, page: &Page) -> Test {
        match self.device_address(page) {
            Ok(address) => self.touch(page, address),
            Err(error) => Test::Failed(error.to_string()),
        }
    }

    pub fn unified(&self, page: &Page) -> Test {
        let host = page.0 as u64;
        match self.device_address(page) {
            // If the two addresses differ, a kernel that used the host's would fault and end the
            // context, so it is not run.
            Ok(device) if device != host => {
                Test::Failed(format!("host address {host:#x} is {device:#x} on the GPU"))
            }
            _ => self.touch(page, host),
        }
    }

    pub fn registered(&self) -> Test {
        // A failed test may leave the memory registered, so it is never freed.
        let memory = vec![0u8; 2 * ALIGN].leak().as_mut_ptr();
        let page = Page(memory.wrapping_add(memory.align_offset(ALIGN)).cast());
        let flags = u32::from(self.can_map) * CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range lies inside `memory`, which is this function's alone.
        let pinned = unsafe { call!(self.driver.cuMemHostRegister_v2(page.0, ALIGN, flags)) };
        if let Err(error) = pinned {
            return Test::Failed(error.to_string());
        }
        let test = if self.can_map {
            self.mapped(&page)
        } else {
            self.touch(&page, 0)
        };
        // SAFETY: the range was registered above, and stays allocated.
        match unsafe { call!(self.driver.cuMemHostUnregister(page.0)) } {
            Err(error) if test == Test::Passed => Test::Failed(error.to_string()),
            _ => test,
        }
    }

    fn device_address(&self, page: &Page) -> Result<u64, CallError> {
        let (driver, mut address) = (self.driver, 0);
        // SAFETY: `address` outlives the call.
        unsafe { call!(driver.cuMemHostGetDevicePointer_v2(&mut address, page.0, 0)) }?;
        Ok(address)
    }

    fn touch(&self, page: &Page, address: u64) -> Test {
        self.runs.set(self.runs.get() + 1);
        match &self.kernel {
            Ok(kernel) => match self.run(kernel, page, address) {
                Ok(()) => Test::Passed,
                Err(error) => Test::Failed(error.to_string()),
            },
            Err(why) => Test::NotRun(why.clone()),
        }
    }

    /// Two tests use the same page, and a kernel that did nothing must not pass on the results of
    /// an earlier one. So each run has its own numbers.
    fn run(&self, kernel: &Kernel, page: &Page, address: u64) -> anyhow::Result<()> {
        ensure!(!page.0.is_null(), "the driver pinned a page at address 0");
        let words = page.0.cast::<u64>();
        let input =
            |i: usize| (self.runs.get() << 32 | i as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let addend = input(WORDS);
        // SAFETY: the page holds twice `WORDS` words, which is all that one block of `WORDS`
        // threads touches. The host reads them only once the kernel has ended.
        let wrong = unsafe {
            for i in 0..WORDS {
                words.add(i).write_volatile(input(i));
                words.add(WORDS + i).write_volatile(0);
            }
            kernel.launch(1, WORDS as u32, null_mut(), &[address, addend])?;
            call!(self.driver.cuCtxSynchronize())?;
            (0..WORDS)
                .filter(|&i| words.add(WORDS + i).read_volatile() != input(i).wrapping_add(addend))
                .count()
        };
        ensure!(
            wrong == 0,
            "the kernel ran, but {wrong} of {WORDS} words came back wrong"
        );
        Ok(())
    }
}
