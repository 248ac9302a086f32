//! The built-in kernel that copies many small pieces, and the tables that tell it which.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::ptr::{self, NonNull};

use cuda_sys::driver::{CUevent, CUevent_flags, CUfunction, CUmodule};

use super::queue::ready;
use super::{Current, Direction, RawStream};
use crate::error::{Error, ErrorKind, Result};
use crate::flags::{AllocFlags, Api};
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

/// Tables have a power of two of rows, and at least this many, so that a few sizes serve all batches.
const SMALLEST_TABLE: usize = 2048;

/// How many used tables are asked after before a new one is allocated. They come free in order
/// unless a stream stalls, and each question costs about a microsecond.
const TABLES_TO_ASK: usize = 4;

/// A piece for the kernel: its destination and source as device addresses, and its size in bytes.
pub(crate) type Row = [u64; 3];

/// Work for the kernel.
pub(crate) struct Launch<'a> {
    pub direction: Direction,
    /// At least one.
    pub rows: &'a [Row],
    /// Whether most of the bytes are in pieces of 16 KiB or more that can be copied in vectors.
    pub long_pieces: bool,
}

/// A context's copy of the kernel, loaded on first use.
#[derive(Default)]
pub(super) struct CopyKernel {
    module: Mutex<Module>,
    /// Oldest first. Freeing memory waits for the whole GPU, so they stay until the context goes.
    tables: Mutex<VecDeque<Table>>,
}

#[derive(Clone, Copy, Default)]
enum Module {
    #[default]
    Unloaded,
    Loaded(CUmodule, CUfunction),
    /// The driver has no JIT compiler, say, or the GPU is too old for the kernel.
    Refused,
}

/// Room for rows. The host writes them to pinned memory, from which they are copied to the GPU,
/// since a kernel that read them across the link would wait for each. Parts not yet made are null.
struct Table {
    rows: usize,
    host: Option<NonNull<u8>>,
    device: u64,
    /// The end of the last launch that used it.
    released: CUevent,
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
        let mut table = self.free_table(launch.rows.len())?;
        let enqueued = self.complete(&mut table).and_then(|host| {
            // SAFETY: the caller's promise, and no earlier launch uses the table any more.
            unsafe { self.launch(stream, launch, host, &table) }
                // With no event to say when the table is free again, that must be now.
                .inspect_err(|_| stream.wait_or_abort())
        });
        lock(&self.context.copy_kernel.tables).push_back(table);
        enqueued
    }

    /// A table of at least `rows` that no launch is using.
    fn free_table(&self, rows: usize) -> Result<Table> {
        let mut tables = lock(&self.context.copy_kernel.tables);
        let fitting = tables.iter().filter(|table| table.rows >= rows).count();
        for _ in 0..fitting.min(TABLES_TO_ASK) {
            let index = tables.iter().position(|table| table.rows >= rows);
            let Some(table) = index.and_then(|index| tables.remove(index)) else {
                break;
            };
            match self.is_released(&table) {
                Ok(true) => return Ok(table),
                busy => {
                    tables.push_back(table);
                    busy?;
                }
            }
        }
        Ok(Table {
            rows: rows.next_power_of_two().max(SMALLEST_TABLE),
            host: None,
            device: 0,
            released: ptr::null_mut(),
        })
    }

    fn is_released(&self, table: &Table) -> Result<bool> {
        if table.released.is_null() {
            return Ok(true);
        }
        // SAFETY: the event is ours, and its context is current.
        let status = unsafe { self.context.driver.cuEventQuery(table.released) };
        ready(self.context, "cuEventQuery", status)
    }

    /// Makes whichever parts of `table` it lacks, and gives its pinned memory.
    fn complete(&self, table: &mut Table) -> Result<NonNull<u8>> {
        let bytes = table.rows * size_of::<Row>();
        if table.released.is_null() {
            let (mut event, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING.0);
            // SAFETY: the out-pointer is valid.
            unsafe { call!(self.context.driver, cuEventCreate(&mut event, flags)) }?;
            table.released = event;
        }
        if table.device == 0 {
            // A server's cache often takes all of the GPU's memory. The table then stays on the host.
            table.device = match self.device_alloc(bytes) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => 0,
                allocated => allocated?,
            };
        }
        let allocate = || self.host_alloc(Api::Driver, bytes, AllocFlags::MAPPED);
        Ok(*table.host.insert(table.host.map_or_else(allocate, Ok)?))
    }

    /// # Safety
    /// As for [`enqueue_kernel_copies`](Self::enqueue_kernel_copies). `host` is the pinned memory
    /// of `table`, which has been completed, has room for the rows and is not in use.
    unsafe fn launch(
        &self,
        stream: &RawStream,
        launch: &Launch<'_>,
        host: NonNull<u8>,
        table: &Table,
    ) -> Result<()> {
        let Module::Loaded(_, kernel) = *lock(&self.context.copy_kernel.module) else {
            unreachable!("the caller has loaded the kernel");
        };
        let (rows, to_host) = (launch.rows, launch.direction == Direction::Download);
        let (driver, bytes) = (self.context.driver, size_of_val(rows));
        let (blocks, warps) = match (launch.long_pieces, to_host) {
            (true, true) => FOR_LONG_DOWNLOADS,
            (true, false) => FOR_LONG_UPLOADS,
            (false, _) => FOR_SHORT_PIECES,
        };
        let (blocks, threads) = (
            blocks.min(rows.len().div_ceil(warps)) as u32,
            (warps * WARP) as u32,
        );
        let on_device = match table.device {
            0 => self.mapped_address(host.addr().get())?,
            address => Some(address),
        };
        let unmapped = || Error::unsupported("the GPU has no room for a table, and cannot map one");
        let mut args = [
            on_device.ok_or_else(unmapped)?,
            rows.len() as u64,
            to_host.into(),
        ];
        let mut params = args
            .each_mut()
            .map(|arg| ptr::from_mut(arg).cast::<c_void>());
        let (params, extra, raw) = (params.as_mut_ptr(), ptr::null_mut(), stream.raw);
        let from = host.as_ptr().expose_provenance() as u64;
        // SAFETY: the caller's promise. The table is not written again before the event is done.
        unsafe {
            host.copy_from_nonoverlapping(NonNull::from(rows).cast(), bytes);
            if table.device != 0 {
                self.enqueue_copy(stream, Direction::Upload, from, table.device, bytes)?;
            }
            call!(
                driver,
                cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, raw, params, extra)
            )?;
            call!(driver, cuEventRecord(table.released, raw))
        }
    }

    /// Frees the kernel and its tables, as the context is dropped.
    ///
    /// # Safety
    /// No launch of the kernel will follow.
    pub(super) unsafe fn release_copy_kernel(&self) {
        let (driver, kernel) = (self.context.driver, &self.context.copy_kernel);
        let tables = mem::take(&mut *lock(&kernel.tables));
        // A launch can outlive this context if its buffers belong to another handle of the GPU. If
        // the wait for it fails, it may still be running, so everything is left as it is.
        for table in tables.iter().filter(|table| !table.released.is_null()) {
            // SAFETY: the event is ours, and its context is current.
            if unsafe { call!(driver, cuEventSynchronize(table.released)) }.is_err() {
                return;
            }
        }
        // SAFETY: all of it is ours, and every launch has ended.
        unsafe {
            for table in tables {
                let _ = table.host.map(|host| self.host_free(Api::Driver, host));
                let _ = (table.device != 0).then(|| self.device_free(table.device));
                if !table.released.is_null() {
                    let _ = call!(driver, cuEventDestroy_v2(table.released));
                }
            }
            if let Module::Loaded(module, _) = *lock(&kernel.module) {
                let _ = call!(driver, cuModuleUnload(module));
            }
        }
    }
}
