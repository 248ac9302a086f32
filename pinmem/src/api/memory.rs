//! Allocating, registering, querying and copying memory.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use cuda_sys::driver::{CUmemorytype, CUpointer_attribute as Attribute};

use super::pinned_ranges::cut_at_sections;
use super::status::{INVALID_VALUE, NOT_REGISTERED};
use super::{Context, Current, RawStream};
use crate::error::{Error, ErrorKind, Result};
use crate::flags::{AllocFlags, Api, RegisterFlags};

/// What kind of memory an address lies in.
///
/// ```
/// # cuda_sim::restart_on_simulator();
/// # use pinmem::*;
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let kind = |pointer: *const u8| device.pointer_info(pointer).map(|info| info.kind);
/// assert_eq!(kind([0u8; 4].as_ptr())?, MemoryKind::Pageable);
/// assert_eq!(kind(PinnedBuffer::zeroed(&device, 4)?.as_ptr())?, MemoryKind::Pinned);
/// # Ok::<(), pinmem::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory, or an address that CUDA does not know.
    Pageable,
    /// Page-locked host memory, allocated or registered.
    Pinned,
    /// A GPU's own memory.
    Device,
    /// Managed memory, which migrates on demand.
    Managed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Direction {
    #[default]
    Upload,
    Download,
    /// From device memory to device memory.
    Within,
}

impl Direction {
    /// Of something of the source's and the same of the destination's: the host's, or within the
    /// GPU the source's.
    #[inline(always)]
    pub fn host_end<T>(self, from: T, to: T) -> T {
        match self {
            Self::Upload | Self::Within => from,
            Self::Download => to,
        }
    }
}

/// What one copy moves: two addresses and a size.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Piece {
    pub to: u64,
    pub from: u64,
    pub bytes: usize,
}

impl Piece {
    /// The `bytes` that start `skipped` bytes into it.
    #[inline(always)]
    pub fn part(self, skipped: usize, bytes: usize) -> Self {
        let (to, from) = (self.to + skipped as u64, self.from + skipped as u64);
        Self { to, from, bytes }
    }
}

/// Turns the status that means "CUDA does not know this address" into `None`.
fn known<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Some(INVALID_VALUE) => Ok(None),
        other => other.map(Some),
    }
}

impl Context {
    /// Reads an attribute of at most eight bytes.
    fn pointer_attribute<T: Default + Into<u64>>(
        &self,
        attribute: Attribute,
        address: u64,
    ) -> Result<u64> {
        let mut value = [T::default(), T::default()];
        // SAFETY: `value` has room for the attribute, and the address is only looked up.
        unsafe {
            call!(
                self.driver,
                cuPointerGetAttribute(value.as_mut_ptr().cast(), attribute, address)
            )
        }?;
        let [value, _] = value;
        Ok(value.into())
    }

    pub(super) fn buffer_id(&self, address: u64) -> Result<u64> {
        self.pointer_attribute::<u64>(Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID, address)
    }
}

impl Current<'_> {
    /// Allocates `bytes` (not zero) of pinned memory, whose contents are unspecified.
    pub fn host_alloc(&self, api: Api, bytes: usize, flags: AllocFlags) -> Result<NonNull<u8>> {
        let (mut base, flags) = (ptr::null_mut(), flags.bits());
        // SAFETY: the out-pointer is valid.
        unsafe {
            match api {
                Api::Driver => call!(self.context.driver, cuMemHostAlloc(&mut base, bytes, flags)),
                Api::Runtime => {
                    self.runtime(|rt| call!(rt, cudaHostAlloc(&mut base, bytes, flags)))
                }
            }
        }?;
        NonNull::new(base.cast())
            .ok_or_else(|| Error::new(ErrorKind::Cuda, "CUDA allocated a null pointer"))
    }

    /// # Safety
    /// `base` came from `host_alloc` on this context, and nothing uses the memory any more.
    pub unsafe fn host_free(&self, api: Api, base: NonNull<u8>) -> Result<()> {
        let base = base.as_ptr().cast();
        // SAFETY: the caller's promise.
        unsafe {
            match api {
                Api::Driver => call!(self.context.driver, cuMemFreeHost(base)),
                Api::Runtime => self.runtime(|rt| call!(rt, cudaFreeHost(base))),
            }
        }
    }

    /// # Safety
    /// The range stays mapped until it is unregistered.
    pub unsafe fn register(
        &self,
        api: Api,
        start: NonNull<u8>,
        bytes: usize,
        flags: RegisterFlags,
    ) -> Result<()> {
        let (start, flags) = (start.as_ptr().cast(), flags.bits());
        // SAFETY: the caller's promise.
        unsafe {
            match api {
                Api::Driver => call!(
                    self.context.driver,
                    cuMemHostRegister_v2(start, bytes, flags)
                ),
                Api::Runtime => self.runtime(|rt| call!(rt, cudaHostRegister(start, bytes, flags))),
            }
        }
    }

    /// Succeeds too if someone else has unregistered the range.
    ///
    /// # Safety
    /// We registered the range at `start`, and the GPU has finished with it.
    pub unsafe fn unregister(&self, api: Api, start: NonNull<u8>) -> Result<()> {
        let start = start.as_ptr().cast();
        // SAFETY: the caller's promise.
        let result = unsafe {
            match api {
                Api::Driver => call!(self.context.driver, cuMemHostUnregister(start)),
                Api::Runtime => self.runtime(|rt| call!(rt, cudaHostUnregister(start))),
            }
        };
        match result {
            Err(error) if error.code() == Some(NOT_REGISTERED) => Ok(()),
            other => other,
        }
    }

    /// The flags of the pinned memory at `address`, or `None` if it is not pinned.
    pub fn pinned_flags(&self, address: usize) -> Result<Option<AllocFlags>> {
        let (mut flags, address) = (0, ptr::without_provenance_mut(address));
        // SAFETY: the out-pointer is valid, and the address is only looked up.
        let result = unsafe { call!(self.context.driver, cuMemHostGetFlags(&mut flags, address)) };
        Ok(known(result)?.map(|()| AllocFlags::from_bits_truncate(flags)))
    }

    /// Where this device sees the host memory at `address`, or `None` if it does not.
    pub fn mapped_address(&self, address: usize) -> Result<Option<u64>> {
        let (mut mapped, address) = (0, ptr::without_provenance_mut(address));
        // SAFETY: the out-pointer is valid, and the address is only looked up.
        let result = unsafe {
            call!(
                self.context.driver,
                cuMemHostGetDevicePointer_v2(&mut mapped, address, 0)
            )
        };
        Ok(known(result)?.map(|()| mapped))
    }

    /// Whether two addresses lie in one allocation or registration, or the driver cannot tell.
    pub fn in_one_buffer(&self, a: usize, b: usize) -> Result<bool> {
        if !self.context.device.capabilities.unified_addressing {
            return Ok(true);
        }
        let id = |address| known(self.context.buffer_id(address as u64));
        Ok(id(a)? == id(b)?)
    }

    /// The kind of memory at `address`, as far as unified addressing tells.
    pub fn memory_kind(&self, address: usize) -> Result<MemoryKind> {
        let read = |attribute| {
            known(
                self.context
                    .pointer_attribute::<u32>(attribute, address as u64),
            )
        };
        Ok(match read(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? {
            None | Some(0) => MemoryKind::Pageable,
            _ if read(Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED)?.unwrap_or(0) != 0 => {
                MemoryKind::Managed
            }
            Some(kind) if kind == u64::from(CUmemorytype::CU_MEMORYTYPE_HOST.0) => {
                MemoryKind::Pinned
            }
            Some(_) => MemoryKind::Device,
        })
    }

    /// Allocates `bytes` (not zero) on the GPU.
    pub fn device_alloc(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the out-pointer is valid.
        unsafe { call!(self.context.driver, cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(address)
    }

    /// # Safety
    /// `address` came from `device_alloc` on this context, and nothing uses the memory any more.
    pub unsafe fn device_free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.driver, cuMemFree_v2(address)) }
    }

    /// # Safety
    /// The device range stays allocated until the stream has run this.
    pub unsafe fn enqueue_zero(
        &self,
        stream: &RawStream,
        address: u64,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise; the stream is valid while it is borrowed.
        unsafe {
            call!(
                self.context.driver,
                cuMemsetD8Async(address, 0, bytes, stream.raw)
            )
        }
    }

    /// Enqueues a copy. After an error none of it is in flight.
    ///
    /// # Safety
    /// Both ranges stay allocated until the stream has run this. Until then nothing else writes
    /// the source or touches the destination. The host address's provenance is exposed.
    pub unsafe fn enqueue_copy(
        &self,
        stream: &RawStream,
        direction: Direction,
        piece: Piece,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.enqueue_range(stream, direction, piece)
                .or_else(|error| self.retry_by_section(error, stream, direction, piece))
        }
    }

    /// CUDA refuses a copy that crosses from one section of a range into the next, and starts none of
    /// it. Cutting it only after that refusal costs all other copies nothing.
    ///
    /// # Safety
    /// As for [`enqueue_copy`](Self::enqueue_copy).
    #[cold]
    unsafe fn retry_by_section(
        &self,
        error: Error,
        stream: &RawStream,
        direction: Direction,
        piece: Piece,
    ) -> Result<()> {
        let start = direction.host_end(piece.from, piece.to) as usize;
        let parts = cut_at_sections(start..start + piece.bytes);
        let Some(mut parts) = parts.filter(|_| error.code() == Some(INVALID_VALUE)) else {
            return Err(self.explain_copy(error, start, piece.bytes));
        };
        let enqueued = parts.try_for_each(|part| {
            // SAFETY: the caller's promise, and the part lies within both ranges.
            unsafe {
                self.enqueue_range(
                    stream,
                    direction,
                    piece.part(part.start - start, part.len()),
                )
            }
            .map_err(|error| self.explain_copy(error, part.start, part.len()))
        });
        // The caller gives the buffers back after an error, so the parts before it must have ended.
        enqueued.inspect_err(|_| stream.wait_or_abort())
    }

    /// # Safety
    /// As for [`enqueue_copy`](Self::enqueue_copy).
    #[inline]
    unsafe fn enqueue_range(
        &self,
        stream: &RawStream,
        direction: Direction,
        piece: Piece,
    ) -> Result<()> {
        let (driver, raw, Piece { to, from, bytes }) = (self.context.driver, stream.raw, piece);
        let host: *mut c_void =
            ptr::with_exposed_provenance_mut(direction.host_end(from, to) as usize);
        // SAFETY: the caller's promise; the stream is valid while it is borrowed.
        unsafe {
            match direction {
                _ if bytes == 0 => Ok(()),
                Direction::Upload => call!(driver, cuMemcpyHtoDAsync_v2(to, host, bytes, raw)),
                Direction::Download => call!(driver, cuMemcpyDtoHAsync_v2(host, from, bytes, raw)),
                Direction::Within => call!(driver, cuMemcpyDtoDAsync_v2(to, from, bytes, raw)),
            }
        }
    }

    /// CUDA copies within one allocation or registration, and refuses more with a bare status.
    fn explain_copy(&self, error: Error, start: usize, bytes: usize) -> Error {
        let last = start + (bytes - 1);
        let pinned = |address| self.pinned_flags(address).is_ok_and(|f| f.is_some());
        let apart = || self.in_one_buffer(start, last).is_ok_and(|one| !one);
        if error.code() == Some(INVALID_VALUE) && pinned(start) && (!pinned(last) || apart()) {
            return error.note(
                "the host memory runs past the end of the pinned range that it starts in, and CUDA \
                 copies within one only; register all of it at once, split the copy, or use a `Stager`",
            );
        }
        error
    }
}
