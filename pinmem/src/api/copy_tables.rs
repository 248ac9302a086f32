//! The tables that tell the copy kernel which pieces to copy.
//!
//! All tables have one size. A stream fills a table launch by launch and then takes another, and a
//! table is free once its last launch has ended. Freeing memory waits for the whole GPU, so tables
//! stay until the context goes.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::ptr::{self, NonNull};

use cuda_sys::driver::{CUevent, CUevent_flags};

use super::queue::ready;
use super::{Current, Direction, Piece, RawStream, wait};
use crate::error::{Error, ErrorKind, Result};
use crate::flags::{AllocFlags, Api};
use crate::sync::{Mutex, lock};

/// A piece for the kernel: its destination and source as device addresses, and its size in bytes.
pub(crate) type Row = [u64; 3];

pub(crate) const TABLE_ROWS: usize = 1 << 15;

/// A stream that has this many tables in use waits for its oldest, as CUDA has a stream wait whose
/// queue is full. The figure is a choice: it is 12 MiB, for at least a quarter of a million rows.
const MOST_TABLES_PER_STREAM: usize = 16;

/// A context's tables, in the order of their last use. One that is being written is not among them.
#[derive(Default)]
pub(super) struct Tables(Mutex<VecDeque<Table>>);

/// The host writes rows to pinned memory, from which they are copied to the GPU, since a kernel that
/// read them across the link would wait for each. Parts not yet made are null.
#[derive(Default)]
struct Table {
    host: Option<NonNull<Row>>,
    device: u64,
    /// The number of the stream that used it last, and how many rows that has written.
    stream: u64,
    rows: usize,
    /// The end of the last launch that used it.
    released: CUevent,
}

impl Tables {
    /// Puts `rows` on the GPU, and gives their address to `launch`, which enqueues on `stream` the
    /// only work that reads them.
    pub fn with_rows(
        &self,
        current: &Current<'_>,
        stream: &RawStream,
        rows: &[Row],
        launch: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        assert!(
            rows.len() <= TABLE_ROWS,
            "a launch has more rows than a table"
        );
        let mut table = self.take(current, stream.number(), rows.len())?;
        let enqueued = table.complete(current).and_then(|host| {
            let enqueue = || {
                launch(table.append(current, stream, host, rows)?)?;
                // SAFETY: both handles are valid. The event then covers the stream's earlier
                // launches from this table too.
                unsafe {
                    call!(
                        current.context.driver,
                        cuEventRecord(table.released, stream.raw)
                    )
                }
            };
            // With no event to say when the table is free again, that must be now.
            enqueue().inspect_err(|_| stream.wait_or_abort())
        });
        lock(&self.0).push_back(table);
        enqueued
    }

    /// A table with room for `rows`, which no other stream's launch is using.
    fn take(&self, current: &Current<'_>, stream: u64, rows: usize) -> Result<Table> {
        let mut tables = lock(&self.0);
        let has_room = |it: &Table| it.stream == stream && it.rows + rows <= TABLE_ROWS;
        if let Some(table) = tables
            .iter()
            .rposition(has_room)
            .and_then(|at| tables.remove(at))
        {
            return Ok(table);
        }
        // A stream's launches end in order, so only its oldest table needs asking after.
        let (mut asked, mut free) = (BTreeSet::new(), None);
        for (at, table) in tables.iter().enumerate() {
            if asked.insert(table.stream) && table.is_free(current)? {
                free = Some(at);
                break;
            }
        }
        let own = || (0..tables.len()).filter(|&at| tables[at].stream == stream);
        let oldest = own()
            .next()
            .filter(|_| own().count() >= MOST_TABLES_PER_STREAM);
        let table = free.or(oldest).and_then(|at| tables.remove(at));
        drop(tables);
        let table = table.unwrap_or_default();
        if free.is_none()
            && let Err(error) = table.wait(current)
        {
            lock(&self.0).push_front(table);
            return Err(error);
        }
        Ok(Table {
            stream,
            rows: 0,
            ..table
        })
    }

    /// Frees the tables once their launches have ended.
    pub fn release(&self, current: &Current<'_>) -> Result<()> {
        let tables = mem::take(&mut *lock(&self.0));
        // A launch can outlive this context if its buffers belong to another handle of the GPU. If
        // the wait for it fails, it may still be running, so everything is left as it is.
        tables.iter().try_for_each(|table| table.wait(current))?;
        for table in tables {
            // SAFETY: all of it is ours, and every launch has ended.
            unsafe {
                let _ = table
                    .host
                    .map(|host| current.host_free(Api::Driver, host.cast()));
                let _ = (table.device != 0).then(|| current.device_free(table.device));
                if !table.released.is_null() {
                    let _ = call!(current.context.driver, cuEventDestroy_v2(table.released));
                }
            }
        }
        Ok(())
    }
}

impl Table {
    fn is_free(&self, current: &Current<'_>) -> Result<bool> {
        if self.released.is_null() {
            return Ok(true);
        }
        // SAFETY: the event is ours, and its context is current.
        let status = unsafe { current.context.driver.cuEventQuery(self.released) };
        ready(current.context, "cuEventQuery", status)
    }

    fn wait(&self, current: &Current<'_>) -> Result<()> {
        if self.released.is_null() {
            return Ok(());
        }
        wait::poll_until_done(current.context.wait_mode(), |_| self.is_free(current))?;
        // SAFETY: the event is ours, and its context is current.
        unsafe { call!(current.context.driver, cuEventSynchronize(self.released)) }
    }

    /// Makes whichever parts it lacks, and gives its pinned memory.
    fn complete(&mut self, current: &Current<'_>) -> Result<NonNull<Row>> {
        let bytes = TABLE_ROWS * size_of::<Row>();
        if let Some(host) = self.host {
            return Ok(host);
        }
        if self.released.is_null() {
            let (mut event, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING.0);
            // SAFETY: the out-pointer is valid.
            unsafe { call!(current.context.driver, cuEventCreate(&mut event, flags)) }?;
            self.released = event;
        }
        if self.device == 0 {
            // A server's cache often takes all of the GPU's memory. The table then stays on the host.
            self.device = match current.device_alloc(bytes) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => 0,
                allocated => allocated?,
            };
        }
        let host = current.host_alloc(Api::Driver, bytes, AllocFlags::MAPPED)?;
        Ok(*self.host.insert(host.cast()))
    }

    /// Adds `rows`, for which it has room, and gives their device address. `host` is its pinned memory.
    fn append(
        &mut self,
        current: &Current<'_>,
        stream: &RawStream,
        host: NonNull<Row>,
        rows: &[Row],
    ) -> Result<u64> {
        let first = self.rows;
        self.rows += rows.len();
        // SAFETY: the rows from `first` on lie within the table, and no launch is using them.
        let host = unsafe {
            let host = host.add(first);
            host.copy_from_nonoverlapping(NonNull::from(rows).cast(), rows.len());
            host.as_ptr().expose_provenance()
        };
        if self.device == 0 {
            let unmapped =
                || Error::unsupported("the GPU has no room for a table, and cannot map one");
            return current.mapped_address(host)?.ok_or_else(unmapped);
        }
        let device = self.device + (first * size_of::<Row>()) as u64;
        let piece = Piece {
            to: device,
            from: host as u64,
            bytes: size_of_val(rows),
        };
        // SAFETY: neither copy of these rows is written again before the table is free.
        unsafe { current.enqueue_copy(stream, Direction::Upload, piece) }?;
        Ok(device)
    }
}
