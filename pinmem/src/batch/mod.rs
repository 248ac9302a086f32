//! Copies whose ends are in many pieces: checks them, merges neighbours and chooses the method.
//!
//! It works on addresses. Whoever calls it holds the buffers until the work has ended.
#![allow(unsafe_code)]

mod dispatch;
mod host_map;
mod layout;

use std::ops::Range;

use self::dispatch::Dispatcher;
use self::host_map::{Extent, HostMap};
pub(crate) use self::layout::{Layout, Selection, Shape};
use crate::api::{Current, Direction, INVALID_VALUE, Piece, RawStream, Strided};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Span, pinned_ranges};

/// The largest pitch that a strided copy of CUDA's takes.
const LARGEST_PITCH: usize = i32::MAX as usize;

/// A copy in pieces whose ends have been checked.
pub(crate) struct Batch<'a> {
    direction: Direction,
    host: Layout<'a>,
    device: Layout<'a>,
    /// The number of elements in each end, and the size of one.
    len: usize,
    item: usize,
}

impl<'a> Batch<'a> {
    /// Refuses pieces that are out of range, and a destination that overlaps itself.
    pub fn new(
        direction: Direction,
        source: Layout<'a>,
        dest: Layout<'a>,
        item: usize,
    ) -> Result<Self> {
        let len = (source.checked_len()).map_err(|e| e.note("that is in the source"))?;
        let dest_len = (dest.checked_len()).map_err(|e| e.note("that is in the destination"))?;
        dest.check_disjoint()?;
        if len != dest_len {
            let message = format!(
                "the source has {len} elements in all but the destination has {dest_len}; \
                 the pieces of both ends must add up to the same length"
            );
            return Err(Error::new(ErrorKind::LengthMismatch, message));
        }
        if source.selection.fill.is_some() {
            return Err(Error::invalid("only a destination can have a fill"));
        }
        let (host, device) = match direction {
            Direction::Upload => (source, dest),
            Direction::Download => (dest, source),
        };
        let mut on_host = host.buffers.iter();
        on_host.try_for_each(|it| {
            pinned_ranges::check_not_parted(it.address as usize, it.len * item)
        })?;
        Ok(Self {
            direction,
            host,
            device,
            len,
            item,
        })
    }

    /// The addresses of each host buffer that is a plain shared slice.
    pub fn shared_ranges(&self) -> Vec<Range<usize>> {
        let shared = self.host.buffers.iter().filter(|s| s.shared && s.len > 0);
        (shared.map(|span| self.addresses(span)))
            .map(|range| range.start as usize..range.end as usize)
            .collect()
    }

    /// Enqueues all of it. On an error, whatever had started has been waited for.
    ///
    /// # Safety
    /// The buffers of both ends stay where they are, pinned or not, and are kept from the host,
    /// until the stream has run this.
    pub unsafe fn enqueue(&self, current: &Current<'_>, stream: &RawStream) -> Result<()> {
        if self.item == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let enqueue = || unsafe {
            self.enqueue_fill(current, stream)?;
            let mut map = HostMap::new(current);
            if let Some(rows) = self.as_strided()
                && map.is_uniform(self.addresses(&self.host.buffers[0]))?
            {
                match current.enqueue_strided(stream, self.direction, rows) {
                    // Another thread may have pinned a part of a shared slice since the map was
                    // asked. CUDA has then started nothing, and the rows can still go one by one.
                    Err(error) if error.code() == Some(INVALID_VALUE) => {
                        map = HostMap::new(current);
                    }
                    outcome => return outcome,
                }
            }
            self.enqueue_pieces(current, stream, map)
        };
        enqueue().inspect_err(|_| stream.wait_or_abort())
    }

    /// Device memory fills tens of times as fast as the link copies, so the buffers are filled
    /// whole and the pieces then written over that.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn enqueue_fill(&self, current: &Current<'_>, stream: &RawStream) -> Result<()> {
        let Some(value) = &self.device.selection.fill else {
            return Ok(());
        };
        let mut buffers = self.device.buffers.iter().filter(|span| span.len > 0);
        // SAFETY: the caller's promise, and `new` has checked that these are the destination.
        buffers.try_for_each(|span| unsafe {
            current.enqueue_fill(stream, span.address, span.len, value)
        })
    }

    /// The batch as one strided copy, if one end is rows and the other is rows of that width too,
    /// or a single range.
    fn as_strided(&self) -> Option<Strided> {
        let width = match (&self.host.selection.shape, &self.device.selection.shape) {
            (&Shape::Rows { width, .. }, _) | (_, &Shape::Rows { width, .. }) => width,
            _ => return None,
        };
        let pitch = |end: &Layout<'_>| {
            let elements = match end.selection.shape {
                Shape::Rows { width: own, pitch } if own == width => pitch,
                Shape::Whole if end.buffers.len() == 1 => width,
                _ => return None,
            };
            (elements.checked_mul(self.item)).filter(|&bytes| bytes <= LARGEST_PITCH)
        };
        let (Some(host_pitch), Some(device_pitch), 1..) =
            (pitch(&self.host), pitch(&self.device), self.len)
        else {
            return None;
        };
        // Rows with no padding on either side merge into one ordinary copy, which is faster.
        let padded = host_pitch.max(device_pitch) > width * self.item;
        padded.then(|| Strided {
            host: self.host.buffers[0].address,
            host_pitch,
            device: self.device.buffers[0].address,
            device_pitch,
            width: width * self.item,
            rows: self.len / width,
        })
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn enqueue_pieces(
        &self,
        current: &Current<'_>,
        stream: &RawStream,
        mut map: HostMap<'_>,
    ) -> Result<()> {
        let engines_only = [&self.host, &self.device].map(|end| end.selection.copy_engines_only);
        let mut dispatcher = Dispatcher::new(
            current,
            stream,
            self.direction,
            engines_only.contains(&true),
        );
        // The piece that is still growing, and the host extent and device allocation that it is in.
        // Most batches stay within one extent, so the map is asked only on leaving it.
        let (mut open, mut extent, mut allocation) = (Piece::default(), Extent::default(), 0);
        layout::for_each_pair(&self.host, &self.device, |on_host, on_device| {
            let host = &self.host.buffers[on_host.buffer];
            let device = &self.device.buffers[on_device.buffer];
            let mut rest = Piece {
                host: host.address + (on_host.start * self.item) as u64,
                device: device.address + (on_device.start * self.item) as u64,
                bytes: on_host.len * self.item,
            };
            while rest.bytes > 0 {
                let inside = (extent.start..extent.end).contains(&rest.host);
                let merges = open.leads_to(&rest) && allocation == device.allocation;
                if !(inside && merges && extent.uniform) {
                    // SAFETY: the caller's promise; `new` has checked that pieces are in range.
                    unsafe { dispatcher.add(open, &extent) }?;
                    (open, allocation) = (Piece { bytes: 0, ..rest }, device.allocation);
                }
                if !inside {
                    extent = map.find(rest.host, self.addresses(host))?;
                }
                open.bytes += rest.advance((extent.end - rest.host) as usize);
            }
            Ok(())
        })?;
        // SAFETY: as above.
        unsafe { dispatcher.add(open, &extent) }?;
        dispatcher.finish()
    }

    fn addresses(&self, span: &Span) -> Range<u64> {
        span.address..span.address + (span.len * self.item) as u64
    }
}

impl Piece {
    /// Takes up to `bytes` off its front, and says how many that was.
    #[inline]
    fn advance(&mut self, bytes: usize) -> usize {
        let bytes = bytes.min(self.bytes);
        self.host += bytes as u64;
        self.device += bytes as u64;
        self.bytes -= bytes;
        bytes
    }

    /// Whether `next` starts where this ends, on both sides.
    #[inline]
    fn leads_to(&self, next: &Self) -> bool {
        let bytes = self.bytes as u64;
        self.host + bytes == next.host && self.device + bytes == next.device
    }
}
