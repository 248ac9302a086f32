//! Deals out the tasks of a staged transfer. It makes no CUDA call and touches no memory or thread.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::copy::Stores;
use super::tuning::ChunkLayout;

/// A range of the data, and where in the ring it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Place {
    pub data: Range<usize>,
    pub in_ring: usize,
}

/// Something for one thread to do. `E` is the event that marks the end of a copy.
pub(super) enum Task<E> {
    /// Fill the slice for an upload, or empty it for a download.
    Cpu(Place),
    /// Start the GPU's copy of the payload.
    Enqueue(Place),
    /// Wait for the GPU's copy of the payload.
    Wait(Place, E),
}

/// A task that is over.
pub(super) enum Done<E> {
    Cpu(Place),
    /// An `Enqueue` that failed has no event.
    Enqueued(Place, Option<E>),
    Waited(Place),
}

#[derive(Clone, Default)]
struct Chunk {
    /// Empty once the chunk has no more to carry.
    payload: Place,
    /// The bytes of the payload that the CPU has yet to handle.
    unhandled: usize,
}

/// Until a task is reported done, no other task overlaps its place in the ring or in the data.
/// A single thread gets the CPU's slices in order.
pub(super) struct Scheduler<E> {
    layout: ChunkLayout,
    upload: bool,
    /// Where the next payload starts.
    next: usize,
    /// Where the data ends: at its total, or at the earliest failure.
    end: usize,
    chunks: Vec<Chunk>,
    for_cpu: VecDeque<Place>,
    to_enqueue: VecDeque<Place>,
    in_flight: VecDeque<(Place, E)>,
    /// Whether a thread has a `Wait`. Copies end in order, so a second waiting thread would learn
    /// nothing sooner, and the two would contend in the driver.
    has_waiter: bool,
    /// Whether a thread has an `Enqueue`. A second would sleep on the stream's lock, and on a busy
    /// host a thread that sleeps gets its core back only after milliseconds.
    has_enqueuer: bool,
}

impl<E> Scheduler<E> {
    pub fn new(layout: ChunkLayout, upload: bool) -> Self {
        let chunks = layout.chunks().min(layout.total.div_ceil(layout.payload));
        let mut scheduler = Self {
            layout,
            upload,
            next: 0,
            end: layout.total,
            chunks: vec![Chunk::default(); chunks],
            for_cpu: VecDeque::new(),
            to_enqueue: VecDeque::new(),
            in_flight: VecDeque::new(),
            has_waiter: false,
            has_enqueuer: false,
        };
        (0..chunks).for_each(|chunk| scheduler.assign_next_payload(chunk));
        scheduler
    }

    /// Whether everything before the end has arrived. A chunk whose payload arrives gets the next at
    /// once, so any data that is still to come shows in some chunk.
    pub fn is_finished(&self) -> bool {
        let mut payloads = self.chunks.iter().map(|chunk| &chunk.payload.data);
        payloads.all(|data| data.is_empty() || data.start >= self.end)
    }

    /// Gives up the data from `end` on, where a task failed, and carries on with what lies before.
    /// Call it before that task is reported.
    pub fn truncate(&mut self, end: usize) {
        self.end = self.end.min(end);
        self.to_enqueue.retain(|payload| payload.data.start < end);
        for slice in mem::take(&mut self.for_cpu) {
            match slice.data.start < end {
                true => self.for_cpu.push_back(slice),
                false => drop(self.report(Done::Cpu(slice))),
            }
        }
    }

    /// Whether [`take`](Self::take) would give a task.
    pub fn has_task(&self) -> bool {
        let to_wait = !self.has_waiter && !self.in_flight.is_empty();
        !self.for_cpu.is_empty() || self.may_enqueue() || to_wait
    }

    /// A task, if one is ready. The link is the bottleneck, so feeding it comes first. A wait gets
    /// nothing done, so it comes last.
    pub fn take(&mut self) -> Option<Task<E>> {
        if self.may_enqueue() {
            self.has_enqueuer = true;
            return self.to_enqueue.pop_front().map(Task::Enqueue);
        }
        let work = self.for_cpu.pop_front().map(Task::Cpu);
        if work.is_some() || self.has_waiter {
            return work;
        }
        let (payload, event) = self.in_flight.pop_front()?;
        self.has_waiter = true;
        Some(Task::Wait(payload, event))
    }

    /// Returns the data that has reached its destination by this task, if any has.
    pub fn report(&mut self, done: Done<E>) -> Option<Range<usize>> {
        // A payload has two stages, the CPU's and the GPU's, in the order that the direction sets.
        let (mut payload, was_last_stage) = match done {
            Done::Enqueued(payload, event) => {
                self.has_enqueuer = false;
                self.in_flight.extend(event.map(|event| (payload, event)));
                return None;
            }
            Done::Waited(payload) => {
                self.has_waiter = false;
                (payload, self.upload)
            }
            Done::Cpu(slice) => {
                let chunk = &mut self.chunks[self.layout.chunk_at(slice.in_ring)];
                chunk.unhandled -= slice.data.len();
                let payload = (chunk.unhandled == 0).then(|| chunk.payload.clone())?;
                (payload, !self.upload)
            }
        };
        payload.data.end = payload.data.end.min(self.end);
        if payload.data.is_empty() {
            None
        } else if was_last_stage {
            self.assign_next_payload(self.layout.chunk_at(payload.in_ring));
            Some(payload.data)
        } else {
            self.deal(payload, !self.upload);
            None
        }
    }

    /// Whether the next payload may go to the GPU, which takes one thread at a time.
    ///
    /// Cached payloads are held back, but only in the hope of later ones. With no slice to fill, and
    /// either no data left or no chunk about to come free, there will be none, so all may go.
    fn may_enqueue(&self) -> bool {
        let no_more_to_come = self.next >= self.end || self.in_flight.is_empty();
        let is_cached =
            |payload: &Place| self.layout.stores_at(payload.data.start) == Stores::Cached;
        let holds_back = self.to_enqueue.front().is_some_and(is_cached)
            && !(self.for_cpu.is_empty() && no_more_to_come);
        let held_back = if holds_back { self.layout.held_back } else { 0 };
        !self.has_enqueuer && self.to_enqueue.len() > held_back
    }

    fn assign_next_payload(&mut self, chunk: usize) {
        let data = self.next..self.end.min(self.next + self.layout.payload);
        let (unhandled, in_ring) = (data.len(), self.layout.chunk_start(chunk));
        let payload = Place { data, in_ring };
        if unhandled > 0 {
            self.next += unhandled;
            self.deal(payload.clone(), self.upload);
        }
        self.chunks[chunk] = Chunk { payload, unhandled };
    }

    /// Queues a payload for the CPU, in slices, or whole for the GPU.
    fn deal(&mut self, payload: Place, to_cpu: bool) {
        if !to_cpu {
            return self.to_enqueue.push_back(payload);
        }
        for start in payload.data.clone().step_by(self.layout.slice) {
            self.for_cpu.push_back(Place {
                data: start..payload.data.end.min(start + self.layout.slice),
                in_ring: payload.in_ring + start - payload.data.start,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tuning::ALIGN;
    use super::*;

    /// Moves numbered pages through a model ring, with tasks ending in a random order. A copy takes
    /// effect when it is waited for, and has clobbered its destination from when it is enqueued.
    /// In every second round, some of the tasks fail.
    #[test]
    fn every_page_before_the_first_failure_arrives_whatever_the_order() {
        let mut rng = fastrand::Rng::with_seed(6);
        for round in 0..600 {
            let total = rng.usize(1..1 << 26) >> rng.u32(..20) | 1;
            let (threads, upload) = (rng.usize(1..17), rng.bool());
            let ring = ALIGN * (1 + (rng.usize(..8192) >> rng.u32(..13)));
            let mut layout =
                ChunkLayout::new(total, ring, threads, ALIGN).starting_at(&mut rng.usize(..ring));
            if upload && rng.bool() {
                layout = layout.caching(rng.usize(..2 * total).min(total));
            }
            let mut scheduler = Scheduler::new(layout, upload);
            let mut ring = vec![None; ring / ALIGN];
            let mut dest = vec![None; total.div_ceil(ALIGN)];
            let (mut running, mut cpu_reached, mut arrived, mut end) = (Vec::new(), 0, 0, total);
            while !scheduler.is_finished() {
                while running.len() < threads
                    && let Some(task) = scheduler.take()
                {
                    running.push(task);
                }
                assert!(running.len() == threads || !scheduler.has_task());
                let task = running.swap_remove(rng.usize(..running.len()));
                let (Task::Cpu(place) | Task::Enqueue(place) | Task::Wait(place, ())) = &task;
                let Place { data, in_ring } = place.clone();
                assert!(data.start.is_multiple_of(ALIGN) && in_ring.is_multiple_of(ALIGN));
                let mut pages = data.start / ALIGN..data.end.div_ceil(ALIGN);
                let fails = round % 2 == 1 && rng.u8(..30) == 0;
                if fails {
                    let is_cpu = matches!(task, Task::Cpu(_));
                    pages.end = pages.start + if is_cpu { rng.usize(..pages.len()) } else { 0 };
                    end = end.min(pages.end * ALIGN);
                    scheduler.truncate(pages.end * ALIGN);
                }
                let (done, into_ring) = match task {
                    Task::Cpu(place) => {
                        assert!(threads > 1 || data.start == cpu_reached);
                        cpu_reached = data.end;
                        (Done::Cpu(place), upload)
                    }
                    Task::Wait(place, ()) => (Done::Waited(place), !upload),
                    Task::Enqueue(place) => {
                        if !upload {
                            ring[in_ring / ALIGN..][..data.len().div_ceil(ALIGN)].fill(None);
                        }
                        let enqueuers = running.iter().filter(|it| matches!(it, Task::Enqueue(_)));
                        assert_eq!(enqueuers.count(), 0);
                        let done = Done::Enqueued(place, (!fails).then_some(()));
                        assert!(scheduler.report(done).is_none());
                        continue;
                    }
                };
                for (page, at) in pages.zip(in_ring / ALIGN..) {
                    match into_ring {
                        true => ring[at] = Some(page),
                        false => assert_eq!(mem::replace(&mut dest[page], ring[at]), None),
                    }
                }
                arrived += scheduler.report(done).map_or(0, |data| data.len());
            }
            if end == total {
                assert!(running.is_empty() && scheduler.take().is_none() && arrived == total);
            }
            assert!(arrived >= end);
            assert!((0..end.div_ceil(ALIGN)).all(|page| dest[page] == Some(page)));
        }
    }
}
