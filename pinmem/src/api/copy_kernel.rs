//! The built-in kernel that copies many small pieces.

use std::ffi::c_void;
use std::ptr;

use cuda_sys::driver::{CUfunction, CUmodule};

use super::copy_tables::{Row, Tables};
use super::{Current, Direction, Piece, RawStream};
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
/// Between the bounce buffer and the pieces. The sooner that ends, the fewer of the application's
/// blocks it displaces, and small blocks fit into what those leave free.
const FOR_BOUNCES: (usize, usize) = (256, 2);

/// Work for the kernel.
pub(crate) struct Launch<'a> {
    pub direction: Direction,
    /// At least one, and no more than a table has.
    pub rows: &'a mut [Row],
    /// The same rows as they go through a bounce buffer, if they should.
    pub loads: Vec<Load>,
    /// Whether most of the bytes are in pieces of 16 KiB or more that can be copied in vectors.
    pub long_pieces: bool,
}

/// The next `rows` of a launch, whose bytes are those of `runs` in order.
#[derive(Default)]
pub(crate) struct Load {
    pub rows: usize,
    pub runs: Vec<Run>,
}

/// Pinned memory, and its place in the bounce buffer.
pub(crate) struct Run {
    pub host: u64,
    pub offset: usize,
    pub bytes: usize,
}

impl Launch<'_> {
    /// Points the host's end of each row at its place in the buffer at `bounce`.
    fn redirect(&mut self, bounce: u64) {
        let mut rows = self.rows.iter_mut();
        for run in self.loads.iter().flat_map(|load| &load.runs) {
            let mut done = 0;
            while done < run.bytes as u64
                && let Some([to, from, bytes]) = rows.next()
            {
                *self.direction.host_end(from, to) = bounce + run.offset as u64 + done;
                done += *bytes;
            }
        }
    }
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
        mut launch: Launch<'_>,
    ) -> Result<()> {
        let (tables, direction) = (&self.context.copy_kernel.tables, launch.direction);
        let (count, to_host) = (launch.rows.len(), direction == Direction::Download);
        let shape = match (launch.long_pieces, to_host) {
            (true, true) => FOR_LONG_DOWNLOADS,
            (true, false) => FOR_LONG_UPLOADS,
            (false, _) => FOR_SHORT_PIECES,
        };
        if let Some(kept) = self.graph_tables {
            let rows = kept.keep(self, stream, launch.rows)?;
            // SAFETY: the caller's promise, and the graph has the rows for as long as it can run.
            return unsafe { self.launch(stream, shape, rows, count, to_host) };
        }
        tables.with_table(self, stream, count, |table| {
            let bounce = match launch.loads.is_empty() {
                true => None,
                false => tables.bounce_for(self, table)?,
            };
            bounce.inspect(|&bounce| launch.redirect(bounce));
            let rows = table.append(self, stream, launch.rows)?;
            // SAFETY: the caller's promise. The table has the rows, and the bounce buffer is this
            // stream's, until the work has ended.
            unsafe {
                match bounce {
                    Some(bounce) => self.bounce(stream, &launch, rows, bounce),
                    None => self.launch(stream, shape, rows, count, to_host),
                }
            }
        })
    }

    /// Moves each load across the link by the copy engines, and within the GPU by the kernel.
    ///
    /// # Safety
    /// As for [`enqueue_kernel_copies`](Self::enqueue_kernel_copies). `rows` is the device address
    /// of the launch's rows, which have been redirected to the buffer at `bounce`.
    unsafe fn bounce(
        &self,
        stream: &RawStream,
        launch: &Launch<'_>,
        mut rows: u64,
        bounce: u64,
    ) -> Result<()> {
        let direction = launch.direction;
        for load in &launch.loads {
            let piece = |&Run {
                             host,
                             offset,
                             bytes,
                         }: &Run| {
                let device = bounce + offset as u64;
                let (from, to) = (
                    direction.host_end(host, device),
                    direction.host_end(device, host),
                );
                Piece { to, from, bytes }
            };
            let runs = Vec::from_iter(load.runs.iter().map(piece));
            // SAFETY: the caller's promise. The stream ends one load before it starts the next.
            unsafe {
                let across = || self.enqueue_engine_copies(stream, direction, &runs);
                let within = || self.launch(stream, FOR_BOUNCES, rows, load.rows, false);
                match direction {
                    Direction::Download => within().and_then(|()| across()),
                    _ => across().and_then(|()| within()),
                }
            }?;
            rows += (load.rows * size_of::<Row>()) as u64;
        }
        Ok(())
    }

    /// Runs the kernel on `count` rows at the device address `rows`, with at most so many blocks of
    /// so many warps.
    ///
    /// # Safety
    /// As for [`enqueue_kernel_copies`](Self::enqueue_kernel_copies).
    unsafe fn launch(
        &self,
        stream: &RawStream,
        (blocks, warps): (usize, usize),
        rows: u64,
        count: usize,
        to_host: bool,
    ) -> Result<()> {
        let Module::Loaded(_, kernel) = *lock(&self.context.copy_kernel.module) else {
            unreachable!("the caller has loaded the kernel");
        };
        let (blocks, threads) = (
            blocks.min(count.div_ceil(warps)) as u32,
            (warps * WARP) as u32,
        );
        let mut args = [rows, count as u64, to_host.into()];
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
