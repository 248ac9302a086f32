//! A host buffer of some kind, a device buffer and a stream, with the copies between them.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cuda_sys::Driver;
use cuda_sys::driver::CU_MEMHOSTALLOC_WRITECOMBINED;
use pinmem::{Device, DeviceBuffer, PinnedBuffer, PinnedMemory, Registered, Stream};

use super::pattern::{self, POISON};
use super::plan::READBACK;
use super::raw::{Allocation, Allocator, Zeroed};
use crate::gpu::kernel::{COPY_PTX, Kernel};
use crate::gpu::status::{CallError, call};
use crate::report::id::{Direction, MemoryKind};
use crate::size::format_len;

pub(crate) enum HostBuffer {
    Pageable(Vec<u8>),
    Pinned(PinnedBuffer<u8>),
    Registered(Registered<Vec<u8>>),
    Raw(Zeroed),
    Managed(Zeroed),
}

impl HostBuffer {
    /// A buffer that holds the test data.
    fn new(device: &Device, kind: MemoryKind, bytes: usize) -> Result<Self> {
        let driver = device.driver();
        let raw = |allocator| Allocation::new(allocator, bytes).map(Allocation::zeroed);
        let mut host = match kind {
            MemoryKind::Pageable => return Ok(Self::Pageable(pageable(bytes)?)),
            MemoryKind::Registered => {
                return Ok(Self::Registered(Registered::new(device, pageable(bytes)?)?));
            }
            MemoryKind::Pinned | MemoryKind::ZeroCopy => {
                Self::Pinned(PinnedBuffer::zeroed(device, bytes)?)
            }
            MemoryKind::Raw => Self::Raw(raw(Allocator::Driver(driver, 0))?),
            MemoryKind::WriteCombined => Self::Raw(raw(Allocator::Driver(
                driver,
                CU_MEMHOSTALLOC_WRITECOMBINED,
            ))?),
            MemoryKind::Managed => Self::Managed(raw(Allocator::Managed(driver))?),
        };
        pattern::fill(&mut host);
        Ok(host)
    }
}

/// Ordinary memory that holds the test data.
pub(crate) fn pageable(bytes: usize) -> Result<Vec<u8>> {
    let data = pinmem::bytemuck::allocation::try_zeroed_vec(bytes).ok();
    let mut data =
        data.with_context(|| format!("the host cannot allocate {}", format_len(bytes)))?;
    pattern::fill(&mut data);
    Ok(data)
}

/// Fails unless the driver knows the address of `byte` as pinned.
pub(crate) fn ensure_pinned(device: &Device, byte: *const u8) -> Result<()> {
    let pinned = device.pointer_info(byte)?.is_pinned();
    ensure!(pinned, "the driver says that the memory is not pinned");
    Ok(())
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Pageable(memory) => memory,
            Self::Pinned(memory) => memory,
            Self::Registered(memory) => memory,
            Self::Raw(memory) | Self::Managed(memory) => memory,
        }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Pageable(memory) => memory,
            Self::Pinned(memory) => memory,
            Self::Registered(memory) => memory,
            Self::Raw(memory) | Self::Managed(memory) => memory,
        }
    }
}

/// A host buffer and a device buffer of the same length, with a stream to copy between them.
///
/// Both start with the test data. No method leaves work in flight.
pub(crate) struct BufferPair {
    pub host: RefCell<HostBuffer>,
    pub gpu: RefCell<DeviceBuffer<u8>>,
    pub stream: Stream,
    driver: Driver,
}

impl BufferPair {
    pub fn new(device: &Device, kind: MemoryKind, bytes: usize) -> Result<Self> {
        let host = HostBuffer::new(device, kind, bytes)
            .with_context(|| format!("cannot get {} memory", kind.name()))?;
        let pair = Self {
            host: RefCell::new(host),
            gpu: RefCell::new(DeviceBuffer::zeroed(device, bytes)?),
            stream: Stream::new(device)?,
            driver: device.driver(),
        };
        pair.copy(Direction::Up)?;
        Ok(pair)
    }

    /// Where a copy in this direction ends.
    pub fn destination(&self, direction: Direction) -> Destination<'_> {
        Destination {
            pair: self,
            direction,
        }
    }

    /// Copies the whole buffer, and waits.
    pub fn copy(&self, direction: Direction) -> Result<()> {
        if let HostBuffer::Pinned(host) = &mut *self.host.borrow_mut() {
            let gpu = &mut *self.gpu.borrow_mut();
            return Ok(match direction {
                Direction::Up => self.stream.upload_blocking(&*host, gpu),
                Direction::Down => self.stream.download_blocking(&*gpu, host),
            }?);
        }
        // SAFETY: `finish` waits.
        self.finish(unsafe { self.start(direction) })
    }

    /// Uploads from this pair while `other` downloads, and calls `downloaded` as soon as that ends.
    pub fn exchange(&self, other: &Self, downloaded: impl FnOnce()) -> Result<()> {
        // SAFETY: `finish` waits for each.
        let (up, down) = unsafe { (self.start(Direction::Up), other.start(Direction::Down)) };
        // The upload is still in flight when `downloaded` runs. Holding this borrow keeps that
        // closure from touching the upload's buffer.
        let _busy = self.host.borrow_mut();
        let down = other.finish(down).map(|()| downloaded());
        self.finish(up).and(down)
    }

    /// Uploads the pieces of `len` bytes that start at `offsets` end to end, with one call each.
    pub fn upload_pieces(&self, offsets: &[usize], len: usize) -> Result<()> {
        let (driver, host, gpu) = (self.driver, self.host.borrow(), self.gpu.borrow_mut());
        let (stream, address) = (self.stream.as_raw(), gpu.address());
        let inside = offsets.iter().all(|offset| offset + len <= host.len());
        ensure!(inside && offsets.len() * len <= gpu.len(), "bad pieces");
        self.finish(offsets.iter().enumerate().try_for_each(|(index, &offset)| {
            let (to, from) = (address + (index * len) as u64, host[offset..].as_ptr());
            // SAFETY: both ranges were checked above, and `finish` waits.
            unsafe { call!(driver.cuMemcpyHtoDAsync_v2(to, from.cast(), len, stream)) }
        }))
    }

    /// Copies with a kernel, which reaches the pinned buffer in place.
    pub fn zero_copy(&self, kernel: &CopyKernel, direction: Direction) -> Result<()> {
        let (host, gpu) = (self.host.borrow_mut(), self.gpu.borrow_mut());
        let HostBuffer::Pinned(pinned) = &*host else {
            anyhow::bail!("only pinned memory is mapped");
        };
        let mapped = pinned.device_address(self.stream.device())?;
        // SAFETY: both buffers have that length, and `finish` waits.
        self.finish(unsafe {
            kernel.start(&self.stream, direction, mapped, gpu.address(), gpu.len())
        })
    }

    /// Runs the same kernel with nothing to copy.
    pub fn idle_kernel(&self, kernel: &CopyKernel) -> Result<()> {
        // SAFETY: with a length of zero it touches no memory.
        self.finish(unsafe { kernel.start(&self.stream, Direction::Up, 0, 0, 0) })
    }

    /// The time for `times` copies that are queued back to back.
    pub fn queue(&self, copy: QueuedCopy<'_>, times: usize, gpu_clock: bool) -> Result<Duration> {
        // SAFETY: both callers below wait with `finish`, whatever fails.
        let all = || (0..times).try_for_each(|_| unsafe { self.start_queued(copy) });
        if !gpu_clock {
            let start = Instant::now();
            return self.finish(all()).map(|()| start.elapsed());
        }
        let start = self.stream.record_timed()?;
        let (started, end) = (all(), self.stream.record_timed());
        self.finish(started)?;
        Ok(end?.elapsed_since(&start)?)
    }

    /// # Safety
    /// As for [`Self::start`], and for the copy's other pair too.
    unsafe fn start_queued(&self, copy: QueuedCopy<'_>) -> Result<(), CallError> {
        match copy {
            // SAFETY: the caller's promise.
            QueuedCopy::WithHost(direction) => unsafe { self.start(direction) },
            QueuedCopy::From(source) => {
                let (driver, stream) = (self.driver, self.stream.as_raw());
                let (to, from) = (self.gpu.borrow_mut(), source.gpu.borrow());
                let len = to.len().min(from.len());
                // SAFETY: both buffers have that length, and the caller waits.
                unsafe {
                    call!(driver.cuMemcpyDtoDAsync_v2(to.address(), from.address(), len, stream))
                }
            }
        }
    }

    /// # Safety
    /// The caller waits for the stream before the host next uses either buffer.
    unsafe fn start(&self, direction: Direction) -> Result<(), CallError> {
        let (driver, stream) = (self.driver, self.stream.as_raw());
        let (mut host, gpu) = (self.host.borrow_mut(), self.gpu.borrow_mut().address());
        let managed = matches!(*host, HostBuffer::Managed(_));
        let (host, len) = (host.as_mut_ptr(), host.len());
        // SAFETY: both buffers have that length, and the caller waits.
        unsafe {
            match (direction, managed) {
                (Direction::Up, false) => {
                    call!(driver.cuMemcpyHtoDAsync_v2(gpu, host.cast(), len, stream))
                }
                (Direction::Down, false) => {
                    call!(driver.cuMemcpyDtoHAsync_v2(host.cast(), gpu, len, stream))
                }
                (Direction::Up, true) => call!(driver.cuMemcpyAsync(gpu, host as u64, len, stream)),
                (Direction::Down, true) => {
                    call!(driver.cuMemcpyAsync(host as u64, gpu, len, stream))
                }
            }
        }
    }

    fn finish(&self, started: Result<(), impl Into<anyhow::Error>>) -> Result<()> {
        finish(&self.stream, started)
    }
}

/// Waits for the stream, even if starting the last of its work failed.
pub(crate) fn finish(stream: &Stream, started: Result<(), impl Into<anyhow::Error>>) -> Result<()> {
    let driver = stream.device().driver();
    // SAFETY: the stream is live.
    let waited = unsafe { call!(driver.cuStreamSynchronize(stream.as_raw())) };
    if waited.is_err() {
        // The caller frees the buffers on an error, and work may still be using them. So when
        // the stream's wait fails, the whole device is waited for.
        let _ = stream.device().synchronize();
    }
    started.map_err(Into::into)?;
    Ok(waited?)
}

/// Which copy of a pair to queue.
#[derive(Clone, Copy)]
pub(crate) enum QueuedCopy<'a> {
    WithHost(Direction),
    /// From another pair's device buffer.
    From(&'a BufferPair),
}

/// The kernel that copies through a mapping.
pub(crate) struct CopyKernel(Kernel);

impl CopyKernel {
    pub fn load(device: &Device) -> Result<Self> {
        Kernel::load(device.driver(), COPY_PTX, c"copy").map(Self)
    }

    /// Starts a copy between the device addresses of mapped memory and of device memory.
    ///
    /// # Safety
    /// Both ranges have `len` bytes, and nothing else uses or frees them until the kernel ends.
    pub unsafe fn start(
        &self,
        stream: &Stream,
        direction: Direction,
        mapped: u64,
        gpu: u64,
        len: usize,
    ) -> Result<()> {
        let [to, from] = match direction {
            Direction::Up => [gpu, mapped],
            Direction::Down => [mapped, gpu],
        };
        ensure!((to | from) % 16 == 0, "a buffer is not aligned to 16 bytes");
        // Each of a block's 256 threads moves 16 bytes at a time, and loops over what remains.
        let blocks = len.div_ceil(16 * 256).clamp(1, 1024) as u32;
        // SAFETY: the kernel takes these three and stays within that length.
        Ok(unsafe {
            self.0
                .launch(blocks, 256, stream.as_raw(), &[to, from, len as u64])
        }?)
    }
}

/// The buffer that a pair's copy in one direction writes.
pub(crate) struct Destination<'a> {
    pair: &'a BufferPair,
    direction: Direction,
}

impl Destination<'_> {
    pub fn poison(&self) -> Result<()> {
        let Self { pair, direction } = *self;
        if direction == Direction::Down {
            pattern::poison(&mut pair.host.borrow_mut());
            return Ok(());
        }
        let (driver, stream, gpu) = (pair.driver, pair.stream.as_raw(), pair.gpu.borrow_mut());
        // SAFETY: that is the whole buffer, and `finish` waits.
        pair.finish(unsafe {
            call!(driver.cuMemsetD8Async(gpu.address(), POISON, gpu.len(), stream))
        })
    }

    pub fn verify(&self, readback: &Readback) -> Result<()> {
        let Self { pair, direction } = *self;
        if direction == Direction::Down {
            return pattern::verify(&pair.host.borrow(), 0);
        }
        let (gpu, mut window) = (pair.gpu.borrow(), readback.0.borrow_mut());
        for offset in (0..gpu.len()).step_by(window.len()) {
            let len = window.len().min(gpu.len() - offset);
            let window = &mut window[..len];
            // The window may still hold the right bytes from the last check, which would hide a
            // download that did nothing. So it is poisoned first.
            pattern::poison(window);
            let part = gpu.slice(offset..offset + len)?;
            pair.stream.download_blocking(part, &mut *window)?;
            pattern::verify(window, offset)?;
        }
        Ok(())
    }
}

/// The pinned window through which device memory is checked.
pub(crate) struct Readback(RefCell<PinnedBuffer<u8>>);

impl Readback {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let window = PinnedBuffer::zeroed(device, bytes.min(READBACK))?;
        Ok(Self(RefCell::new(window)))
    }
}
