//! The ring and the threads that a stager keeps from one transfer to the next.

use super::job::Handler;
use super::layout::ALIGN;
use super::pipeline::{Pipeline, Resources};
use super::plan::StagingPlan;
use super::progress::{self, Observer};
use super::segments::{self, RangeError, Segment};
use super::workers::Workers;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{AllocOptions, PinnedBuffer};
use crate::os::parallel::cores;
use crate::size::{MIB, Size};
use crate::sync::Mutex;
use crate::transfer::Stream;
use crate::transfer::endpoint::sealed::Submission;

/// The default number of threads. A dozen or so fill a PCIe 5 link (docs/performance.md), and a
/// host whose memory is busy needs a few more.
const MOST_THREADS: usize = 16;

/// The GPU is slow to reach lines in a core's own cache, 2 MiB on the Xeons measured, so the ring
/// must be at least as large as those caches together.
const RING_PER_THREAD: usize = 2 * MIB;

/// A ring that outgrows the shared cache spills to main memory. This size suited every H100 and
/// H200 host that was measured with all of its cores.
const USUAL_RING: usize = 32 * MIB;

/// A few threads come round such a ring too slowly to find its lines still cached, so they get only
/// this much each. On one core of an H200 host, that made a long download 1.7 to 2.6 times as fast.
const MOST_RING_PER_THREAD: usize = 4 * MIB;

/// Up to this size the driver's own copy of pageable memory is as fast as waking threads. At twice
/// the size, staging was 1.1 to 1.5 times as fast on an H100 host (`pinmem-cli bench stage`).
const DIRECT_UP_TO: usize = 512 << 10;

/// One thread does just what the driver does. On H200 hosts it staged this much at 0.8 to 1.05
/// times the driver's speed, and gained only on longer transfers.
const DIRECT_UP_TO_ON_ONE_CORE: usize = 4 * MIB;

/// A bound on the ring for callers who ask for very many threads. It is no measured optimum.
const DEFAULT_MAX_BYTES: usize = 256 * MIB;

pub(super) struct Engine {
    pub device: Device,
    pub threads: usize,
    pub ring_bytes: usize,
    /// The largest slice that is left to the driver.
    pub direct_up_to: usize,
    alloc: AllocOptions,
    pub observer: Option<Mutex<Observer>>,
    ring: Option<PinnedBuffer<u8>>,
    cursor: usize,
    workers: Workers,
}

impl Engine {
    pub fn new(
        device: &Device,
        threads: Option<usize>,
        max_bytes: Option<usize>,
        alloc: AllocOptions,
    ) -> Self {
        let (threads, direct_up_to) = match threads {
            Some(threads) => (threads, DIRECT_UP_TO),
            None => match cores() {
                1 => (1, DIRECT_UP_TO_ON_ONE_CORE),
                cores => (cores.min(MOST_THREADS), DIRECT_UP_TO),
            },
        };
        let [least, most] =
            [RING_PER_THREAD, MOST_RING_PER_THREAD].map(|each| threads.saturating_mul(each));
        let wished = USUAL_RING.clamp(least, most);
        let ring_bytes = wished.min(max_bytes.unwrap_or(DEFAULT_MAX_BYTES)) / ALIGN * ALIGN;
        Self {
            device: device.clone(),
            threads: usable_threads(threads, ring_bytes),
            ring_bytes,
            direct_up_to,
            alloc,
            observer: None,
            ring: None,
            cursor: 0,
            workers: Workers::default(),
        }
    }

    pub fn begin<'a>(&self, stream: &'a Stream) -> Result<Submission<'a>> {
        self.device
            .check_usable_with(stream.device(), "the stager")?;
        stream.begin()
    }

    /// Checks the whole plan and then moves it. `caller` handles a reader or a writer.
    #[allow(unsafe_code)]
    pub fn run(
        &mut self,
        stream: &Stream,
        mut plan: StagingPlan<'_>,
        caller: Option<&mut Handler<'_>>,
    ) -> Result<(), RangeError> {
        let submission = self.begin(stream)?;
        let segments = plan.take_segments(&submission)?;
        let total = segments.iter().map(|segment| segment.device.len).sum();
        let align = segments
            .iter()
            .filter_map(Segment::block)
            .fold(ALIGN, usize::max);
        if self.ring_bytes < 2 * align {
            let (block, least) = (Size::of(align), Size::of(2 * align));
            let message = format!(
                "direct I/O on this file system takes blocks of {block}, \
                 so the stager needs at least {least}; raise `max_bytes`"
            );
            return Err(Error::invalid(message).into());
        }
        let lists = segments::into_lists(segments)?;
        if lists.is_empty() {
            return Ok(());
        }
        let ring = match &mut self.ring {
            Some(ring) => ring,
            none => none.insert(self.alloc.zeroed(&self.device, self.ring_bytes)?),
        };
        // Direct I/O needs aligned memory, and CUDA aligns a small allocation only to 512 bytes.
        let start = ring.as_ptr().addr().wrapping_neg() % align;
        let len = (ring.len() - start) / align * align;
        let resources = Resources {
            ring: &mut ring[start..start + len],
            align,
            cursor: &mut self.cursor,
            workers: &mut self.workers,
            threads: self.threads,
        };
        let count = progress::counter(self.observer.as_ref(), total);
        // SAFETY: the plan holds the device memory until this function returns.
        unsafe { Pipeline::run(&stream.raw, &count, resources, &lists, caller) }
    }
}

/// A thread needs a slice to work on while the GPU copies another, and the smallest slice has 64 KiB.
/// More threads than the ring allows that would only wait.
pub(super) fn usable_threads(wished: usize, ring_bytes: usize) -> usize {
    wished.clamp(1, ring_bytes.div_ceil(128 << 10))
}
