//! Runs the segment lists of one transfer through the ring, on as many threads as suit each.
#![allow(unsafe_code)]

use std::ops::Range;

use super::io::Outcome;
use super::job::{CopyQueue, Handler, Job};
use super::layout::{ChunkLayout, is_long};
use super::segments::{RangeError, SegmentList};
use super::workers::Workers;
use crate::api::{Direction, RawEvent, RawStream};
use crate::error::Result;
use crate::size::MIB;
use crate::sync::{Mutex, lock};

/// Waking a thread takes about as long as copying this many bytes. It was fitted on a busy host,
/// where waking sixteen threads made a 4 MiB upload slower than the driver's own.
const WAKE_COST: usize = 128 << 10;

/// On the Xeons measured, the GPU writes at less than half speed to lines that a core still has in
/// its own cache of 2 MiB. A thread that reads this much of the ring in each round has evicted a
/// line before the GPU comes back to it, so a download uses no more threads than get that much.
const RING_PER_READER: usize = 3 * MIB;

/// With a small ring, too few threads would cost a download more than the slow writes do.
const FEWEST_READERS: usize = 4;

/// So few threads leave main memory idle enough. On an H200 host, four uploaded a third faster by
/// writing past the caches than through them.
const FEW_THREADS: usize = 4;

pub(super) struct Pipeline<'a> {
    stream: &'a RawStream,
    /// Told of each number of bytes that arrives.
    count: &'a (dyn Fn(usize) + Sync),
    /// The failure in the earliest range.
    failure: Mutex<Option<RangeError>>,
}

/// What a transfer borrows from its stager.
pub(super) struct Resources<'a> {
    pub ring: &'a mut [u8],
    /// The ring starts and ends on multiples of this, which suits every file of the transfer.
    pub align: usize,
    /// Where in the ring the last download to memory or to a writer ended.
    pub cursor: &'a mut usize,
    pub workers: &'a mut Workers,
    pub threads: usize,
}

impl<'a> Pipeline<'a> {
    /// Moves the lists, and returns when nothing is in flight. After a failure, every range before
    /// the one that it names has arrived. `caller` handles a list that is a reader or a writer.
    ///
    /// # Safety
    /// The lists' device memory stays allocated, and is this call's to use, until it returns.
    pub unsafe fn run(
        stream: &'a RawStream,
        count: &'a (dyn Fn(usize) + Sync),
        mut resources: Resources<'_>,
        lists: &[SegmentList<'_>],
        mut caller: Option<&mut Handler<'_>>,
    ) -> Result<(), RangeError> {
        let failure = Mutex::new(None);
        let pipeline = Self {
            stream,
            count,
            failure,
        };
        for lists in lists.chunk_by(SegmentList::may_run_beside) {
            let list = &lists[0];
            if let Some(handler) = &mut caller {
                let layout = ChunkLayout::new(list.len(), resources.ring.len(), 1, resources.align);
                let layout = match list.direction() {
                    // The reader writes the ring itself, with ordinary stores.
                    Direction::Upload => layout.caching(list.len()),
                    Direction::Download => layout.starting_at(resources.cursor),
                };
                pipeline.run_job(list, layout, resources.ring, |job| {
                    job.lead(handler, &|| ())
                });
            } else if list.writes_a_file() {
                pipeline.write_files(&mut resources, lists);
            } else {
                pipeline.share(&mut resources, list);
            }
        }
        lock(&pipeline.failure).take().map_or(Ok(()), Err)
    }

    /// All threads work on one list.
    fn share(&self, resources: &mut Resources<'_>, list: &SegmentList<'_>) {
        let (total, ring) = (list.len(), resources.ring.len());
        let upload = list.direction() == Direction::Upload;
        let readers = (ring / RING_PER_READER).max(FEWEST_READERS);
        let most = resources
            .threads
            .min(if upload { usize::MAX } else { readers });
        // Each worker must be woken, so n of them take at most n * WAKE_COST to start and
        // total / n to copy. That sum is least at n = sqrt(total / WAKE_COST).
        let threads = (total / WAKE_COST).isqrt().clamp(1, most);
        let layout = ChunkLayout::new(total, ring, threads, resources.align);
        let layout = match upload {
            true => layout.caching(cached_bytes(list, ring, threads)),
            false => layout.starting_at(resources.cursor),
        };
        self.run_job(list, layout, resources.ring, |job| {
            if threads == 1 {
                return job.lead(&mut handler(list, layout), &|| ());
            }
            let dispatcher = resources.workers.dispatcher(threads - 1);
            let help = || job.help(&mut handler(list, layout), &|| dispatcher.request_help());
            let lead = || job.lead(&mut handler(list, layout), &|| dispatcher.request_help());
            dispatcher.run(threads - 1, &help, lead);
        });
    }

    /// Each thread takes one file after another, and has a part of the ring to itself.
    ///
    /// Linux locks a file for each write to it, and the threads that wait for that lock spin. On an
    /// H200 host one file took 3.7 GB/s from any number of threads, and 16 files took 39 GB/s.
    fn write_files(&self, resources: &mut Resources<'_>, lists: &[SegmentList<'_>]) {
        let (align, blocks) = (resources.align, resources.ring.len() / resources.align);
        let threads = resources.threads.min(lists.len()).min(blocks);
        let part = blocks / threads * align;
        let waiting = Mutex::new(lists.iter());
        let next = || lock(&waiting).next();
        let parts = Mutex::new(resources.ring.chunks_exact_mut(part).take(threads));
        let dispatcher = resources.workers.dispatcher(threads - 1);
        // Once every part has its thread, another worker would have nothing to do.
        let call_for_help = || {
            if lock(&parts).len() > 0 {
                dispatcher.request_help();
            }
        };
        let work = || {
            let Some(ring) = lock(&parts).next() else {
                return;
            };
            while let Some(list) = next() {
                let mut layout = ChunkLayout::new(list.len(), part, 1, align);
                // No other thread could take a slice, so each piece is one write.
                layout.slice = layout.piece;
                self.run_job(list, layout, ring, |job| {
                    job.lead(&mut handler(list, layout), &call_for_help)
                });
            }
        };
        dispatcher.run(threads - 1, &work, work);
    }

    /// Makes the list's job, lets `work` bring threads to it, and notes a failure.
    fn run_job(
        &self,
        list: &SegmentList<'_>,
        layout: ChunkLayout,
        ring: &mut [u8],
        work: impl FnOnce(&Job<'_, SegmentQueue<'_>>),
    ) {
        let fails_before = |index| {
            lock(&self.failure)
                .as_ref()
                .is_some_and(|it| it.index < index)
        };
        // The caller resumes at the failure, so a list that lies wholly after it would be wasted.
        if fails_before(Some(list.first_index())) {
            return;
        }
        let queue = SegmentQueue {
            stream: self.stream,
            list,
        };
        let on_arrival = |positions| match list.bytes_in(positions) {
            0 => {}
            bytes => (self.count)(bytes),
        };
        let upload = list.direction() == Direction::Upload;
        // SAFETY: the caller of `run` holds the device memory, and the job ends in this function.
        let job = unsafe { Job::new(&queue, (layout, upload), ring, &on_arrival) };
        work(&job);
        if let Err(failure) = job.finish() {
            let new = list.error_at(failure.offset, failure.error);
            let mut earliest = lock(&self.failure);
            if earliest.as_ref().is_none_or(|old| new.index < old.index) {
                *earliest = Some(new);
            }
        }
    }
}

/// How much of an upload, from its start, is written to the ring through the CPU's caches.
///
/// That spares main memory a write and a read. But the GPU is slow to fetch a line until later
/// pieces have pushed it out of the core's own cache, and none follow the last round of the ring.
fn cached_bytes(list: &SegmentList<'_>, ring: usize, threads: usize) -> usize {
    match threads <= FEW_THREADS {
        // A file gets past the caches only by a second copy. With few threads the CPU is the
        // bottleneck, and on an H100 host that copy took a quarter off the speed.
        true if list.has_a_file() => list.len(),
        // A shorter upload loses more in the first and last rounds than it gains between them.
        false if is_long(list.len(), ring) => list.len() - ring,
        _ => 0,
    }
}

/// The CPU's part of the list's job.
fn handler(
    list: &SegmentList<'_>,
    layout: ChunkLayout,
) -> impl FnMut(Range<usize>, &mut [u8]) -> Outcome {
    move |positions, ring| {
        let stores = layout.stores_at(positions.start);
        // SAFETY: a list has one job, which deals each position once.
        unsafe { list.handle(positions, ring, stores) }
    }
}

/// Copies between the ring and a list's device memory.
struct SegmentQueue<'a> {
    stream: &'a RawStream,
    list: &'a SegmentList<'a>,
}

impl CopyQueue for SegmentQueue<'_> {
    type Event = RawEvent;

    unsafe fn enqueue(&self, data: Range<usize>, host: u64) -> Result<RawEvent> {
        // A reader or writer may have made another context current since the last copy.
        let (current, direction) = (self.stream.context.enter()?, self.list.direction());
        for (device, run) in self.list.copies(data.clone()) {
            let host = host + (run.start - data.start) as u64;
            // SAFETY: the caller's promise, since each run lies within `data`.
            unsafe { current.enqueue_copy(self.stream, direction, host, device, run.len()) }?;
        }
        RawEvent::record(&current, self.stream, false)
    }

    fn wait(&self, event: RawEvent) -> Result<()> {
        event.wait()
    }

    fn wait_or_abort(&self) {
        self.stream.wait_or_abort();
    }
}
