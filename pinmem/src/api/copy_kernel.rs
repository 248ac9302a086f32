//! The built-in kernel that copies many small pieces.

use std::ffi::c_void;
use std::ptr;

use cuda_sys::driver::{CUfunction, CUmodule};

use super::copy_tables::{Row, Tables};
use super::{Current, Direction, RawStream};
use crate::error::{ErrorKind, Result};
use crate::sync::{Mutex, lock};

const PTX: &str = concat!(include_str!("copy_kernel.ptx"), "\0");

const WARP: usize = 32;

/// The blocks and the warps in each that a launch gets. All were measured on an H200.
///
/// Two blocks fill a PCIe 5 link with long pieces, and each warp keeps 4 KiB in flight. Bytes beyond
/// what fills the link only wait in queues that the application's kernels share: with three times as
/// many warps, downloads made matrix products take over twice as long.
const FOR_LONG_UPLOADS: (usize, usize) = (2, 18);
const FOR_LONG_DOWNLOADS: (usize, usize) = (2, 10);
/// With pieces of 4 KiB at random places, two blocks reach under 60% of the link however many warps
/// they have. Short pieces thus cost the application's kernels more.
const FOR_SHORT_PIECES: (usize, usize) = (4, 24);

/// Work for the kernel.
pub(crate) struct Launch<'a> {
    pub direction: Direction,
    /// At least one, and no more than a table has.
    pub rows: &'a [Row],
    /// Whether most of the bytes are in pieces of 16 KiB or more that can be copied in vectors.
    pub long_pieces: bool,
}

/// A context's copy of the kernel, loaded on first use.
#[derive(Default)]
pub(super) struct CopyKernel {
    module: Mutex<Module>,
    tables: Tables,
}

#[derive(Clone, Copy, Default)]
enum Module {
    #[default]
    Unloaded,
    Loaded(CUmodule, CUfunction),
    /// The driver has no JIT compiler, say, or the GPU is too old for the kernel.
    Refused,
}

impl Current<'_> {
    /// Whether this GPU can run the kernel. The first call compiles it.
    pub fn has_copy_kernel(&self) -> Result<bool> {
        let mut module = lock(&self.context.copy_kernel.module);
        if let Module::Unloaded = *module {
            match self.load_copy_kernel() {
                Ok(loaded) => *module = loaded,
                Err(error) if error.kind() == ErrorKind::ContextLost => return Err(error),
                // There may be room next time.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                Err(_) => *module = Module::Refused,
            }
        }
        Ok(matches!(*module, Module::Loaded(..)))
    }

    fn load_copy_kernel(&self) -> Result<Module> {
        let (driver, name) = (self.context.driver, c"copy_pieces".as_ptr());
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both texts end in NUL, the out-pointers are valid, and the module is ours.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            call!(driver, cuModuleGetFunction(&mut function, module, name))
                .inspect_err(|_| drop(call!(driver, cuModuleUnload(module))))?;
        }
        Ok(Module::Loaded(module, function))
    }

    /// Copies the pieces of `launch`, in any order.
    ///
    /// # Safety
    /// [`has_copy_kernel`](Self::has_copy_kernel) has said yes. Each row is as for
    /// [`enqueue_copy`](Self::enqueue_copy), and kernels of this context can reach both its ends.
    pub unsafe fn enqueue_kernel_copies(
        &self,
        stream: &RawStream,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let tables = &self.context.copy_kernel.tables;
        // SAFETY: the caller's promise, and the table has the rows until the launch has ended.
        tables.with_rows(self, stream, launch.rows, |table| unsafe {
            self.launch(stream, launch, table)
        })
    }

    /// # Safety
    /// As for [`enqueue_kernel_copies`](Self::enqueue_kernel_copies). `table` is the device address
    /// of the rows.
    unsafe fn launch(&self, stream: &RawStream, launch: &Launch<'_>, table: u64) -> Result<()> {
        let Module::Loaded(_, kernel) = *lock(&self.context.copy_kernel.module) else {
            unreachable!("the caller has loaded the kernel");
        };
        let (rows, to_host) = (launch.rows, launch.direction == Direction::Download);
        let (blocks, warps) = match (launch.long_pieces, to_host) {
            (true, true) => FOR_LONG_DOWNLOADS,
            (true, false) => FOR_LONG_UPLOADS,
            (false, _) => FOR_SHORT_PIECES,
        };
        let (blocks, threads) = (
            blocks.min(rows.len().div_ceil(warps)) as u32,
            (warps * WARP) as u32,
        );
        let mut args = [table, rows.len() as u64, to_host.into()];
        let mut params = args
            .each_mut()
            .map(|arg| ptr::from_mut(arg).cast::<c_void>());
        let (params, extra, raw) = (params.as_mut_ptr(), ptr::null_mut(), stream.raw);
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.context.driver,
                cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, raw, params, extra)
            )
        }
    }

    /// Frees the kernel and its tables, as the context is dropped.
    ///
    /// # Safety
    /// No launch of the kernel will follow.
    pub(super) unsafe fn release_copy_kernel(&self) {
        let (driver, kernel) = (self.context.driver, &self.context.copy_kernel);
        if kernel.tables.release(self).is_ok()
            && let Module::Loaded(module, _) = *lock(&kernel.module)
        {
            // SAFETY: the module is ours, and every launch has ended.
            let _ = unsafe { call!(driver, cuModuleUnload(module)) };
        }
    }
}
