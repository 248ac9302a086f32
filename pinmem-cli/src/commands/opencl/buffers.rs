//! Host and device buffers in either API, with timed copies between them. No method leaves work in
//! flight.

#![allow(unsafe_code)]

use std::ops::DerefMut;
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::Device as ClDevice;
use opencl3::memory::{
    Buffer, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE,
    CL_MEM_USE_HOST_PTR, ClMem,
};
use opencl3::types::{CL_BLOCKING, cl_mem};
use pinmem::{Device, DeviceBuffer, Stream};

use crate::commands::bench::timing::timed;
use crate::report::id::Direction;

/// Implementations use a program's memory in place only if it starts on a page.
pub(super) const PAGE: usize = 4096;

pub(super) type Memory = Box<dyn DerefMut<Target = [u8]>>;

/// A zeroed buffer on a device.
pub(super) enum DeviceEnd {
    Cuda(Stream, DeviceBuffer<u8>),
    OpenCl(ClEnd),
}

impl DeviceEnd {
    pub fn cuda(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self::Cuda(
            Stream::new(device)?,
            DeviceBuffer::zeroed(device, bytes)?,
        ))
    }

    /// Copies between `host` and the start of this buffer, and waits.
    pub fn copy(&mut self, direction: Direction, host: &mut [u8]) -> Result<()> {
        let len = host.len();
        match (self, direction) {
            (Self::Cuda(stream, gpu), Direction::Up) => {
                stream.upload_blocking(&*host, gpu.slice_mut(..len)?)?
            }
            (Self::Cuda(stream, gpu), Direction::Down) => {
                stream.download_blocking(gpu.slice(..len)?, host)?
            }
            (Self::OpenCl(ClEnd { buffer, queue, .. }), _) => {
                // SAFETY: OpenCL checks the length against the buffer's, and the call blocks.
                let copied = unsafe {
                    match direction {
                        Direction::Up => {
                            queue.enqueue_write_buffer(buffer, CL_BLOCKING, 0, host, &[])
                        }
                        Direction::Down => {
                            queue.enqueue_read_buffer(buffer, CL_BLOCKING, 0, host, &[])
                        }
                    }
                };
                copied.context("cannot write or read the device's buffer")?;
                // A blocking write may return once it has taken the data, before that has arrived.
                queue.finish().context("clFinish")?;
            }
        }
        Ok(())
    }
}

pub(super) struct ClEnd {
    buffer: Buffer<u8>,
    queue: CommandQueue,
    context: Context,
}

impl ClEnd {
    pub fn new(device: ClDevice, bytes: usize) -> Result<Self> {
        let context = Context::from_device(&device).context("clCreateContext")?;
        let queue = CommandQueue::create_default(&context, 0).context("clCreateCommandQueue")?;
        // SAFETY: no host pointer is given.
        let buffer = unsafe { Buffer::create(&context, CL_MEM_READ_WRITE, bytes, null_mut()) };
        let mut buffer = buffer.context("clCreateBuffer")?;
        // A buffer takes its memory at its first use, which must not be charged to the host's.
        // SAFETY: that is the whole buffer, and OpenCL copies the pattern before it returns.
        unsafe { queue.enqueue_fill_buffer(&mut buffer, &[0], 0, bytes, &[]) }
            .context("clEnqueueFillBuffer")?;
        queue.finish().context("clFinish")?;
        Ok(Self {
            buffer,
            queue,
            context,
        })
    }
}

/// An OpenCL buffer in host memory. Between calls it is mapped, unless one has failed.
pub(super) struct ClHostBuffer {
    buffer: Buffer<u8>,
    /// Null while it is not mapped.
    mapped: cl_mem,
    len: usize,
    is_written: bool,
}

impl ClHostBuffer {
    /// Lets OpenCL allocate the memory, or has it use the first whole pages of `own`, which is a
    /// page longer than `len`. OpenCL may release a buffer late, so that memory is never freed.
    pub fn new(end: &ClEnd, len: usize, own: Option<&'static mut [u8]>) -> Result<Self> {
        let (flag, start) = match own {
            None => (CL_MEM_ALLOC_HOST_PTR, null_mut()),
            Some(own) => {
                let skip = own.as_ptr().align_offset(PAGE);
                (CL_MEM_USE_HOST_PTR, own[skip..][..len].as_mut_ptr())
            }
        };
        // SAFETY: the pointer is null or to `len` bytes that nothing else ever uses or frees.
        let buffer =
            unsafe { Buffer::create(&end.context, CL_MEM_READ_WRITE | flag, len, start.cast()) };
        let mut buffer = Self {
            buffer: buffer.context("clCreateBuffer")?,
            mapped: null_mut(),
            len,
            is_written: false,
        };
        buffer.map(end)?;
        Ok(buffer)
    }

    /// The mapping. A new buffer's bytes are undefined, so the first call zeroes them.
    pub fn bytes(&mut self) -> &mut [u8] {
        assert!(!self.mapped.is_null());
        let start = self.mapped.cast::<u8>();
        // SAFETY: the mapping is writable, has that length, and cannot end during this borrow.
        unsafe {
            if !std::mem::replace(&mut self.is_written, true) {
                start.write_bytes(0, self.len);
            }
            std::slice::from_raw_parts_mut(start, self.len)
        }
    }

    /// Copies with `clEnqueueCopyBuffer`, and gives the time from one side's use to the other's.
    ///
    /// An implementation may keep this buffer on the device, and cross the link when it is unmapped
    /// or mapped. So an upload counts its unmapping, and a download its mapping.
    pub fn copy(&mut self, end: &mut ClEnd, direction: Direction) -> Result<Duration> {
        let ((), unmapping) = timed(|| self.unmap(end))?;
        let (from, to) = match direction {
            Direction::Up => (&self.buffer, &mut end.buffer),
            Direction::Down => (&end.buffer, &mut self.buffer),
        };
        let ((), copying) = timed(|| {
            // SAFETY: OpenCL checks the length against both buffers, and neither is mapped.
            unsafe { end.queue.enqueue_copy_buffer(from, to, 0, 0, self.len, &[]) }
                .context("clEnqueueCopyBuffer")?;
            end.queue.finish().context("clFinish")
        })?;
        let ((), mapping) = timed(|| self.map(end))?;
        Ok(match direction {
            Direction::Up => unmapping + copying,
            Direction::Down => copying + mapping,
        })
    }

    fn map(&mut self, end: &ClEnd) -> Result<()> {
        let (buffer, access, mut start) = (&self.buffer, CL_MAP_READ | CL_MAP_WRITE, null_mut());
        // SAFETY: that is the whole buffer, and the call blocks.
        unsafe {
            end.queue
                .enqueue_map_buffer(buffer, CL_BLOCKING, access, 0, self.len, &mut start, &[])
        }
        .context("clEnqueueMapBuffer")?;
        ensure!(!start.is_null(), "OpenCL mapped a null pointer");
        self.mapped = start;
        Ok(())
    }

    fn unmap(&mut self, end: &ClEnd) -> Result<()> {
        let mapped = std::mem::replace(&mut self.mapped, null_mut());
        // SAFETY: the pointer came from mapping this buffer, and is forgotten above.
        unsafe {
            end.queue
                .enqueue_unmap_mem_object(self.buffer.get(), mapped, &[])
        }
        .context("clEnqueueUnmapMemObject")?;
        end.queue.finish().context("clFinish")
    }
}
