//! One staged transfer under way: threads take tasks from the scheduler and do them.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::sync::PoisonError;

use super::copy::DisjointSlice;
use super::dispatch::{SPIN, spin_until};
use super::io::{Failure, Outcome};
use super::layout::ChunkLayout;
use super::scheduler::{Done, Place, Scheduler, Task};
use crate::error::Result;
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{Condvar, Mutex, MutexGuard, lock};

/// Does the CPU's part for a range of the data: fills or empties its place in the ring.
pub(super) type Handler<'a> = dyn FnMut(Range<usize>, &mut [u8]) -> Outcome + 'a;

/// The GPU's part of a transfer: a stream, or in the model check a stand-in.
pub(super) trait CopyQueue {
    /// Marks the end of a copy.
    type Event;

    /// Starts copying between a range of the data on the device and the ring at address `host`.
    ///
    /// # Safety
    /// Nothing else uses either place until a wait has covered the copy, even after an error.
    unsafe fn enqueue(&self, data: Range<usize>, host: u64) -> Result<Self::Event>;

    fn wait(&self, event: Self::Event) -> Result<()>;

    /// Returns only when no copy is running.
    fn wait_or_abort(&self);
}

pub(super) struct Job<'a, Q: CopyQueue> {
    queue: &'a Q,
    ring: DisjointSlice<'a>,
    /// Called outside the lock with each piece that has reached its destination.
    on_arrival: &'a (dyn Fn(Range<usize>) + Sync),
    state: Mutex<State<Q::Event>>,
    /// Counts the changes that concern the leader when it is idle. It changes only under the lock,
    /// and the leader reads it without while it spins.
    changes: AtomicUsize,
    changed: Condvar,
}

struct State<E> {
    scheduler: Scheduler<E>,
    /// Set when a thread panics.
    stopped: bool,
    leader_sleeps: bool,
    /// The failure nearest the start of the data.
    failure: Option<Failure>,
}

impl<E> State<E> {
    fn is_over(&self) -> bool {
        self.stopped || self.scheduler.is_finished()
    }
}

impl<'a, Q: CopyQueue> Job<'a, Q> {
    /// # Safety
    /// The queue's device memory stays allocated, and is this job's to use, until the job drops.
    /// The job is not forgotten.
    pub unsafe fn new(
        queue: &'a Q,
        (layout, upload): (ChunkLayout, bool),
        ring: &'a mut [u8],
        on_arrival: &'a (dyn Fn(Range<usize>) + Sync),
    ) -> Self {
        Self {
            queue,
            ring: DisjointSlice::new(&mut ring[..layout.ring]),
            on_arrival,
            state: Mutex::new(State {
                scheduler: Scheduler::new(layout, upload),
                stopped: false,
                leader_sleeps: false,
                failure: None,
            }),
            changes: AtomicUsize::new(0),
            changed: Condvar::new(),
        }
    }

    /// Does tasks until all before the earliest failure has arrived, or some thread has panicked.
    /// One thread leads a job. It calls `call_for_help` whenever there are tasks to spare.
    pub fn lead(&self, handler: &mut Handler<'_>, call_for_help: &dyn Fn()) {
        loop {
            let state = self.do_ready_tasks(handler, call_for_help);
            if state.is_over() {
                return;
            }
            self.idle(state);
        }
    }

    /// Like [`lead`](Self::lead), for any other thread, but returns as soon as no task is ready.
    pub fn help(&self, handler: &mut Handler<'_>, call_for_help: &dyn Fn()) {
        drop(self.do_ready_tasks(handler, call_for_help));
    }

    fn do_ready_tasks(
        &self,
        handler: &mut Handler<'_>,
        call_for_help: &dyn Fn(),
    ) -> MutexGuard<'_, State<Q::Event>> {
        struct StopOnPanic<'a, 'b, Q: CopyQueue>(&'a Job<'b, Q>);
        impl<Q: CopyQueue> Drop for StopOnPanic<'_, '_, Q> {
            fn drop(&mut self) {
                let mut state = lock(&self.0.state);
                state.stopped = true;
                self.0.wake_leader(&state);
            }
        }

        let stop = StopOnPanic(self);
        let mut state = lock(&self.state);
        while !state.is_over()
            && let Some(task) = state.scheduler.take()
        {
            let has_more = state.scheduler.has_task();
            if has_more {
                self.wake_leader(&state);
            }
            drop(state);
            if has_more {
                call_for_help();
            }
            let (done, outcome) = self.perform(task, handler);
            state = lock(&self.state);
            if let Err(failure) = outcome {
                state.scheduler.truncate(failure.offset);
                state.failure = Some(failure.or_earlier(state.failure.take()));
            }
            let arrived = state.scheduler.report(done);
            if state.is_over() {
                self.wake_leader(&state);
            }
            if let Some(data) = arrived {
                drop(state);
                (self.on_arrival)(data);
                state = lock(&self.state);
            }
        }
        mem::forget(stop);
        state
    }

    /// The outcome, once every thread has left the job. Nothing is in flight afterwards.
    pub fn finish(self) -> Outcome {
        let failure = lock(&self.state).failure.take();
        let failure = failure.inspect(|_| self.queue.wait_or_abort());
        failure.map_or(Ok(()), Err)
    }

    fn perform(
        &self,
        task: Task<Q::Event>,
        handler: &mut Handler<'_>,
    ) -> (Done<Q::Event>, Outcome) {
        let (Task::Cpu(place) | Task::Enqueue(place) | Task::Wait(place, _)) = &task;
        let Place { data, in_ring } = place.clone();
        let (start, in_ring) = (data.start, in_ring..in_ring + data.len());
        let (done, outcome) = match task {
            Task::Cpu(slice) => {
                // SAFETY: the scheduler gives this part of the ring to no other task or copy.
                let outcome = unsafe { self.ring.with(in_ring, |bytes| handler(data, bytes)) };
                (Done::Cpu(slice), outcome)
            }
            Task::Enqueue(piece) => {
                // SAFETY: the scheduler keeps the chunk and the device range for this copy until a
                // wait for it succeeds. If none does, `finish` or dropping the job waits.
                match unsafe { self.queue.enqueue(data, self.ring.address(in_ring.start)) } {
                    Ok(event) => (Done::Enqueued(piece, Some(event)), Ok(())),
                    Err(error) => (Done::Enqueued(piece, None), Err(error.into())),
                }
            }
            Task::Wait(piece, event) => {
                let outcome = self.queue.wait(event).map_err(Failure::from);
                (Done::Waited(piece), outcome)
            }
        };
        (done, outcome.map_err(|failure| failure.after(start)))
    }

    fn wake_leader(&self, state: &State<Q::Event>) {
        self.changes.fetch_add(1, Relaxed);
        if state.leader_sleeps {
            self.changed.notify_one();
        }
    }

    /// Returns once the state may have changed.
    fn idle(&self, state: MutexGuard<'_, State<Q::Event>>) {
        let seen = self.changes.load(Relaxed);
        let has_changed = || self.changes.load(Relaxed) != seen;
        drop(state);
        spin_until(SPIN, has_changed);
        let mut state = lock(&self.state);
        if !has_changed() {
            state.leader_sleeps = true;
            let woken = self.changed.wait(state);
            woken.unwrap_or_else(PoisonError::into_inner).leader_sleeps = false;
        }
    }
}

/// After a panic, copies may still be using the ring and the caller's device memory.
impl<Q: CopyQueue> Drop for Job<'_, Q> {
    fn drop(&mut self) {
        let state = lock(&self.state);
        if state.failure.is_some() || !state.scheduler.is_finished() {
            self.queue.wait_or_abort();
        }
    }
}
