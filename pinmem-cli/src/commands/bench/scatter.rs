//! Pieces at chosen places in a pinned buffer and a device buffer, and the ways to move them.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::c_void;
use std::ptr;

use anyhow::{Result, ensure};
use cuda_sys::driver::{
    CUDA_MEMCPY2D, CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUmemorytype, CUstream,
};
use pinmem::{Device, DeviceBuffer, Pieces, PinnedBuffer, PinnedMemory, Rows, Stream};

use super::pattern::{self, POISON};
use crate::gpu::status::{CallError, call};
use crate::report::id::{BatchMethod, Direction};

/// Users report crashes at some 50,000 copies in one call of `cuMemcpyBatchAsync`.
pub(crate) const COPIES_PER_CALL: usize = 32_768;

/// Pieces of one length. Piece `i` is at `host[i] * host_pitch` in one buffer, and likewise in the
/// other.
pub(crate) struct Placement {
    len: usize,
    host: Vec<usize>,
    device: Vec<usize>,
    host_pitch: usize,
    device_pitch: usize,
}

impl Placement {
    /// Distinct blocks of a buffer, drawn apart for the two sides. They fill at most half of it.
    pub fn random(len: usize, count: usize, buffer: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut draw = || {
            let mut taken = HashSet::new();
            let numbers = std::iter::repeat_with(|| rng.usize(..buffer / len));
            numbers.filter(|&n| taken.insert(n)).take(count).collect()
        };
        Self {
            len,
            host: draw(),
            device: draw(),
            host_pitch: len,
            device_pitch: len,
        }
    }

    /// Rows that are padded on both sides, to twice their width and to four times.
    pub fn rows(len: usize, count: usize) -> Self {
        Self {
            len,
            host: (0..count).collect(),
            device: (0..count).collect(),
            host_pitch: 2 * len,
            device_pitch: 4 * len,
        }
    }

    pub fn bytes(&self) -> usize {
        self.len * self.host.len()
    }

    /// Each piece's offset on the host and on the device.
    fn offsets(&self) -> impl Iterator<Item = (usize, usize)> {
        let pairs = self.host.iter().zip(&self.device);
        pairs.map(|(host, device)| (host * self.host_pitch, device * self.device_pitch))
    }
}

/// Two buffers of one length, and pieces inside both. No method leaves work in flight.
pub(crate) struct Scatter {
    host: PinnedBuffer<u8>,
    gpu: DeviceBuffer<u8>,
    stream: Stream,
    pub pieces: Placement,
    /// The lists that `cuMemcpyBatchAsync` takes, made once so that the baseline is at its best.
    host_addresses: Vec<u64>,
    device_addresses: Vec<u64>,
    sizes: Vec<usize>,
}

impl Scatter {
    pub fn new(device: &Device, buffer: usize, pieces: Placement) -> Result<Self> {
        let inside = |(host, gpu): (usize, usize)| host.max(gpu) + pieces.len <= buffer;
        ensure!(pieces.offsets().all(inside), "a piece is out of range");
        let host = PinnedBuffer::zeroed(device, buffer)?;
        let gpu = DeviceBuffer::zeroed(device, buffer)?;
        // Where registered memory has another address on the device, the batch call needs that one.
        let start = host.device_address(device).unwrap_or(host.as_ptr() as u64);
        let addresses = |(at, on)| (start + at as u64, gpu.address() + on as u64);
        let (host_addresses, device_addresses) = pieces.offsets().map(addresses).unzip();
        Ok(Self {
            sizes: vec![pieces.len; pieces.host.len()],
            stream: Stream::new(device)?,
            host,
            gpu,
            pieces,
            host_addresses,
            device_addresses,
        })
    }

    /// Moves the pieces, or for [`BatchMethod::Contiguous`] the whole buffer, and waits.
    pub fn copy(&mut self, method: BatchMethod, direction: Direction) -> Result<()> {
        let (host, gpu, stream) = (&mut self.host, &mut self.gpu, &self.stream);
        let (pieces, len) = (&self.pieces, self.pieces.len);
        let (host_blocks, gpu_blocks) =
            (pieces.host.iter().copied(), pieces.device.iter().copied());
        let (host_pitch, gpu_pitch) = (pieces.host_pitch, pieces.device_pitch);
        let (host_end, gpu_end) = (
            pieces.host.len() * host_pitch,
            pieces.host.len() * gpu_pitch,
        );
        match (method, direction) {
            (BatchMethod::Pieces, Direction::Up) => stream.upload_blocking(
                Pieces::blocks([&*host], len, host_blocks),
                Pieces::blocks([gpu], len, gpu_blocks),
            )?,
            (BatchMethod::Pieces, Direction::Down) => stream.download_blocking(
                Pieces::blocks([&*gpu], len, gpu_blocks),
                Pieces::blocks([host], len, host_blocks),
            )?,
            (BatchMethod::Rows, Direction::Up) => stream.upload_blocking(
                Rows::new(&host[..host_end], len, host_pitch),
                Rows::new(gpu.slice_mut(..gpu_end)?, len, gpu_pitch),
            )?,
            (BatchMethod::Rows, Direction::Down) => stream.download_blocking(
                Rows::new(gpu.slice(..gpu_end)?, len, gpu_pitch),
                Rows::new(&mut host[..host_end], len, host_pitch),
            )?,
            (BatchMethod::Contiguous, Direction::Up) => stream.upload_blocking(&*host, gpu)?,
            (BatchMethod::Contiguous, Direction::Down) => stream.download_blocking(&*gpu, host)?,
            (BatchMethod::Driver, _) => self.raw(direction, Self::start_batches)?,
            (BatchMethod::Loop, _) => self.raw(direction, Self::start_each)?,
            (BatchMethod::DriverRows, _) => self.raw(direction, Self::start_rows)?,
        }
        Ok(())
    }

    /// Runs `method` once into a poisoned destination. Every piece must arrive, and every other
    /// byte must stay as it was.
    pub fn verify(&mut self, method: BatchMethod, direction: Direction) -> Result<()> {
        pattern::fill(&mut self.host);
        match direction {
            Direction::Up => self.raw(direction, Self::start_poisoning)?,
            Direction::Down => {
                self.copy(BatchMethod::Contiguous, Direction::Up)?;
                pattern::poison(&mut self.host);
            }
        }
        self.copy(method, direction)?;
        if direction == Direction::Up {
            pattern::poison(&mut self.host);
            self.copy(BatchMethod::Contiguous, Direction::Down)?;
        }
        if method == BatchMethod::Contiguous {
            return pattern::verify(&self.host, 0);
        }
        let to_and_from = |(host, device)| match direction {
            Direction::Up => (device, host),
            Direction::Down => (host, device),
        };
        let moves = self.pieces.offsets().map(to_and_from).collect();
        pattern::verify_pieces(&self.host, moves, self.pieces.len)
    }

    /// Starts work with plain driver calls, and waits even if the last of them failed.
    fn raw(&mut self, direction: Direction, start: Start) -> Result<()> {
        // SAFETY: the wait follows, and both buffers are borrowed until it has ended.
        let started = unsafe { start(self, direction, self.stream.as_raw()) };
        super::buffers::finish(&self.stream, started)
    }

    unsafe fn start_poisoning(&mut self, _: Direction, stream: CUstream) -> Result<(), CallError> {
        let (driver, gpu) = (self.stream.device().driver(), &self.gpu);
        // SAFETY: that is the whole buffer, and the caller waits.
        unsafe { call!(driver.cuMemsetD8Async(gpu.address(), POISON, gpu.len(), stream)) }
    }

    unsafe fn start_each(
        &mut self,
        direction: Direction,
        stream: CUstream,
    ) -> Result<(), CallError> {
        let (driver, len) = (self.stream.device().driver(), self.pieces.len);
        let (host, gpu) = (self.host.as_mut_ptr(), self.gpu.address());
        self.pieces.offsets().try_for_each(|(at, on)| {
            let (host, gpu) = (host.wrapping_add(at).cast(), gpu + on as u64);
            // SAFETY: `new` checked that each piece lies in both buffers, and the caller waits.
            unsafe {
                match direction {
                    Direction::Up => call!(driver.cuMemcpyHtoDAsync_v2(gpu, host, len, stream)),
                    Direction::Down => call!(driver.cuMemcpyDtoHAsync_v2(host, gpu, len, stream)),
                }
            }
        })
    }

    unsafe fn start_batches(
        &mut self,
        direction: Direction,
        stream: CUstream,
    ) -> Result<(), CallError> {
        let driver = self.stream.device().driver();
        let (to, from) = match direction {
            Direction::Up => (&mut self.device_addresses, &mut self.host_addresses),
            Direction::Down => (&mut self.host_addresses, &mut self.device_addresses),
        };
        let mut order = CUmemcpyAttributes {
            srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..Default::default()
        };
        for first in (0..self.sizes.len()).step_by(COPIES_PER_CALL) {
            let count = COPIES_PER_CALL.min(self.sizes.len() - first);
            let (to, from) = (to[first..].as_mut_ptr(), from[first..].as_mut_ptr());
            let sizes = self.sizes[first..].as_mut_ptr();
            // SAFETY: the lists have `count` entries, each a piece that `new` checked. The one set
            // of attributes applies from the first, and the caller waits.
            unsafe {
                call!(driver.cuMemcpyBatchAsync(
                    to, from, sizes, count, &mut order, &mut 0, 1, &mut 0, stream
                ))
            }?;
        }
        Ok(())
    }

    unsafe fn start_rows(
        &mut self,
        direction: Direction,
        stream: CUstream,
    ) -> Result<(), CallError> {
        let (driver, rows) = (self.stream.device().driver(), &self.pieces);
        let host: *mut c_void = self.host.as_mut_ptr().cast();
        let on_host = (CUmemorytype::CU_MEMORYTYPE_HOST, host, 0, rows.host_pitch);
        let (kind, gpu) = (CUmemorytype::CU_MEMORYTYPE_DEVICE, self.gpu.address());
        let on_device = (kind, ptr::null_mut(), gpu, rows.device_pitch);
        let (to, from) = match direction {
            Direction::Up => (on_device, on_host),
            Direction::Down => (on_host, on_device),
        };
        let mut copy = CUDA_MEMCPY2D {
            WidthInBytes: rows.len,
            Height: rows.host.len(),
            ..Default::default()
        };
        (
            copy.dstMemoryType,
            copy.dstHost,
            copy.dstDevice,
            copy.dstPitch,
        ) = to;
        (
            copy.srcMemoryType,
            copy.srcHost,
            copy.srcDevice,
            copy.srcPitch,
        ) = from;
        // SAFETY: the pieces have distinct numbers, so the last row ends no later than the last
        // piece, which `new` checked. The caller waits.
        unsafe { call!(driver.cuMemcpy2DAsync_v2(&copy, stream)) }
    }
}

/// Queues work on the stream. Its caller must wait for that before either buffer is used again.
type Start = unsafe fn(&mut Scatter, Direction, CUstream) -> Result<(), CallError>;
