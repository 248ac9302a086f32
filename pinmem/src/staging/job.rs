//! One route under way: threads take tasks from the scheduler and do them.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::PoisonError;
use std::{mem, ptr, slice};

use super::io::{Failure, Outcome};
use super::scheduler::{Done, Place, Scheduler, Task};
use super::tuning::ChunkLayout;
use super::workers::{SPIN, spin_until};
use crate::error::Result;
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{Condvar, Mutex, MutexGuard, lock};

/// Fills or empties a slice's place in the ring, for a reader or a writer, on the caller's thread.
pub(crate) type Handler<'a> = dyn FnMut(&mut [u8]) -> Outcome + 'a;

/// Moves the bytes of a job's tasks: a route's carrier, or in the model check a stand-in.
pub(super) trait Carry {
    /// Marks the end of a copy.
    type Event;

    /// Does the CPU's part for a range of the data: fills or empties its place in the ring.
    ///
    /// # Safety
    /// No other call for any of this range runs at the same time.
    unsafe fn handle(&self, data: Range<usize>, ring: &mut [u8]) -> Outcome;

    /// Starts copying between a range of the data on the device and the ring at address `host`.
    ///
    /// # Safety
    /// Nothing else uses either place until a wait has covered the copy, even after an error.
    unsafe fn enqueue(&self, data: Range<usize>, host: u64) -> Result<Self::Event>;

    fn wait(&self, event: Self::Event) -> Result<()>;

    /// Returns only when no copy is running.
    fn wait_or_abort(&self);

    /// Is told of each payload that has reached its destination, outside the job's lock.
    fn arrived(&self, data: Range<usize>);
}

pub(super) struct Job<'a, C: Carry> {
    carrier: &'a C,
    /// The exposed address of the ring, of which several threads use separate parts.
    ring: usize,
    borrow: PhantomData<&'a mut [u8]>,
    state: Mutex<State<C::Event>>,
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

impl<'a, C: Carry> Job<'a, C> {
    /// # Safety
    /// The carrier's ends stay where they are, and are this job's to use, until the job drops.
    /// The job is not forgotten.
    pub unsafe fn new(
        carrier: &'a C,
        (layout, upload): (ChunkLayout, bool),
        ring: &'a mut [u8],
    ) -> Self {
        Self {
            carrier,
            ring: ring[..layout.ring].as_mut_ptr().expose_provenance(),
            borrow: PhantomData,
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
    pub fn lead(&self, mut caller: Option<&mut Handler<'_>>, call_for_help: &dyn Fn()) {
        loop {
            let state = self.do_ready_tasks(caller.as_deref_mut(), call_for_help);
            if state.is_over() {
                return;
            }
            self.idle(state);
        }
    }

    /// Like [`lead`](Self::lead), for any other thread, but returns as soon as no task is ready.
    pub fn help(&self, call_for_help: &dyn Fn()) {
        drop(self.do_ready_tasks(None, call_for_help));
    }

    fn do_ready_tasks(
        &self,
        mut caller: Option<&mut Handler<'_>>,
        call_for_help: &dyn Fn(),
    ) -> MutexGuard<'_, State<C::Event>> {
        struct StopOnPanic<'a, 'b, C: Carry>(&'a Job<'b, C>);
        impl<C: Carry> Drop for StopOnPanic<'_, '_, C> {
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
            let (done, outcome) = self.perform(task, caller.as_deref_mut());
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
                self.carrier.arrived(data);
                state = lock(&self.state);
            }
        }
        mem::forget(stop);
        state
    }

    /// The outcome, once every thread has left the job. Nothing is in flight afterwards.
    pub fn finish(self) -> Outcome {
        let failure = lock(&self.state).failure.take();
        let failure = failure.inspect(|_| self.carrier.wait_or_abort());
        failure.map_or(Ok(()), Err)
    }

    fn perform(
        &self,
        task: Task<C::Event>,
        caller: Option<&mut Handler<'_>>,
    ) -> (Done<C::Event>, Outcome) {
        let (Task::Cpu(place) | Task::Enqueue(place) | Task::Wait(place, _)) = &task;
        let Place { data, in_ring } = place.clone();
        let (start, len, address) = (data.start, data.len(), self.ring + in_ring);
        let (done, outcome) = match task {
            Task::Cpu(slice) => {
                let place = ptr::with_exposed_provenance_mut(address);
                // SAFETY: the scheduler keeps within the layout's ring, and gives this data and this
                // part of the ring to no other task or copy.
                let outcome = unsafe {
                    let bytes = slice::from_raw_parts_mut(place, len);
                    match caller {
                        Some(handler) => handler(bytes),
                        None => self.carrier.handle(data, bytes),
                    }
                };
                (Done::Cpu(slice), outcome)
            }
            Task::Enqueue(payload) => {
                // SAFETY: the scheduler keeps the chunk and the device range for this copy until a
                // wait for it succeeds. If none does, `finish` or dropping the job waits.
                match unsafe { self.carrier.enqueue(data, address as u64) } {
                    Ok(event) => (Done::Enqueued(payload, Some(event)), Ok(())),
                    Err(error) => (Done::Enqueued(payload, None), Err(error.into())),
                }
            }
            Task::Wait(payload, event) => {
                let outcome = self.carrier.wait(event).map_err(Failure::from);
                (Done::Waited(payload), outcome)
            }
        };
        (done, outcome.map_err(|failure| failure.after(start)))
    }

    fn wake_leader(&self, state: &State<C::Event>) {
        self.changes.fetch_add(1, Relaxed);
        if state.leader_sleeps {
            self.changed.notify_one();
        }
    }

    /// Returns once the state may have changed.
    fn idle(&self, state: MutexGuard<'_, State<C::Event>>) {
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
impl<C: Carry> Drop for Job<'_, C> {
    fn drop(&mut self) {
        let state = lock(&self.state);
        if state.failure.is_some() || !state.scheduler.is_finished() {
            self.carrier.wait_or_abort();
        }
    }
}
