//! How a lease gets its block: from its thread's cache, from the heap, or through the queue.
//!
//! Only the first waiter is worked for. Its thread polls the parked blocks, pins and frees slabs,
//! and watches the clock, while the others sleep. All waiters of a pool have the same timeout, so
//! none runs out of time before the first does.

use std::sync::Arc;
use std::time::Duration;

use super::allocator::{Allocator, Block, Locked};
use super::block::Slab;
use super::class::Request;
use super::growth::Step;
use super::heap::Allocation;
use super::queue::Waiter;
use super::signal::Signal;
use crate::api::Backoff;
use crate::error::{Error, ErrorKind, Result};
use crate::os::limits::MemoryLimits;

/// The leases in a waiter's way may be kept for good, so it halves its spare room after each wait of
/// this length. With less room a growing buffer is copied more often, which takes far less time.
const WAIT_FOR_SPARE_ROOM: Duration = Duration::from_millis(10);

impl Allocator {
    /// A block for `requested` bytes and `padding` more. At the cap it waits for its turn, and may
    /// then come with up to `spare` bytes fewer.
    #[inline(always)]
    pub fn acquire(
        self: &Arc<Self>,
        requested: usize,
        padding: usize,
        spare: usize,
    ) -> Result<Box<Block>> {
        match self.pop_cached(Request::new(requested, padding)) {
            Some(block) => Ok(block),
            None => self.acquire_uncached(requested, padding, spare),
        }
    }

    /// A block, if one is ready and taking it overtakes nobody. It neither waits nor pins.
    pub fn try_acquire(self: &Arc<Self>, request: Request) -> Option<Box<Block>> {
        self.pop_cached(request).or_else(|| {
            let range = self.lock_for(request).start_lease_unless_gated(request)?;
            Some(self.block(request, range))
        })
    }

    #[cold]
    fn acquire_uncached(
        self: &Arc<Self>,
        requested: usize,
        padding: usize,
        spare: usize,
    ) -> Result<Box<Block>> {
        let request = Request::new(requested, padding).with_spare(spare);
        let mut state = self.lock_for(request);
        if let Some(range) = state.start_lease_unless_gated(request) {
            drop(state);
            return Ok(self.block(request, range));
        }
        state.check_fits(request.size)?;
        state.check_not_resizing_here()?;
        let signal = Arc::<Signal>::default();
        let ticket = state.queue.join(request, signal.clone().into(), false);
        loop {
            if let Some(outcome) = state.queue.collect(ticket) {
                drop(state);
                return outcome.map(|(request, range)| self.block(request, range));
            }
            let first = state.queue.first().filter(|first| first.ticket == ticket);
            drop(state);
            signal.wait(first.map_or(Duration::MAX, |first| self.make_room(first)));
            state = self.lock();
        }
    }

    pub fn block(self: &Arc<Self>, request: Request, range: Allocation<Slab>) -> Box<Block> {
        Box::new(Block {
            pool: self.clone(),
            range,
            class: request.class,
            requested: request.bytes,
            detached: Default::default(),
            next: None,
        })
    }

    /// Takes one step for the first waiter: looks in the parked blocks and the caches, and then
    /// resizes the pool or refuses the lease. Returns how long to sleep, unless there is news.
    pub fn make_room(&self, first: Waiter) -> Duration {
        let (size, waited) = (first.request.size, first.since.elapsed());
        let reclaimed = self.reclaim_parked();
        let mut state = self.lock();
        if state.queue.is_first(first.ticket) && !state.caches_stay_empty() {
            drop(state);
            let mut bypass = self.bypass.begin();
            state = self.lock_and_flush_caches(&mut bypass);
            state.serve_after_flush();
        }
        if !state.queue.is_first(first.ticket) {
            return Duration::ZERO;
        }
        if state.resizing.is_some() {
            return Duration::MAX;
        }
        let (room, is_late) = (state.room(), waited >= self.timeout);
        let patience = if is_late {
            Duration::ZERO
        } else {
            WAIT_FOR_SPARE_ROOM
        };
        if room >= size {
            self.grow_for(state, first);
        } else if room + state.heap.idle_bytes() >= size {
            self.shrink(state, size - room);
        } else if let Some(error) = reclaimed.context_lost {
            state.queue.finish(first.ticket, Err(error));
        } else if state.queue.cut_spare_of_first(patience) {
            // Releasing the lock serves it, if it fits now.
        } else if is_late {
            let error = state.exhausted(size, self.timeout);
            state.queue.finish(first.ticket, Err(error));
        } else {
            let next_poll = match state.parked.is_empty() {
                true if first.request.spare > 0 => WAIT_FOR_SPARE_ROOM,
                true => Duration::MAX,
                // Nothing announces that a fence is done, so the first waiter polls.
                false => Backoff::RELEASES.pause(waited, reclaimed.unfinished),
            };
            return next_poll.min(self.timeout.saturating_sub(first.since.elapsed()));
        }
        Duration::ZERO
    }

    /// Pins a slab for the first waiter, for which the cap has room, or frees outgrown ones first.
    fn grow_for(&self, mut state: Locked<'_>, first: Waiter) {
        let (step, live) = state.next_growth_step(first.request);
        let wished = match step {
            Step::Pin(bytes) => bytes,
            Step::FreeIdle(bytes) => {
                self.shrink(state, bytes);
                return;
            }
        };
        let needed = first.request.size;
        match self.grow(state, needed, wished) {
            Ok(mut state) => {
                // Only now does the lease count, or one that failed would raise the bound for good.
                state.growth.peak_live = state.growth.peak_live.max(live);
                // If it was served or cancelled meanwhile, the slab is there for others.
                if state.queue.is_first(first.ticket) {
                    state.serve_first(true);
                }
            }
            Err(error) if freeing_may_help(&error, needed) && self.trim() > 0 => {}
            Err(error) => self.lock().queue.finish(first.ticket, Err(error)),
        }
    }
}

/// Idle slabs are too small for a block of `needed` bytes, but may hold the memory that it lacks.
/// That cannot be so for one beyond all the machine's memory, such as a corrupt length asks for.
fn freeing_may_help(error: &Error, needed: usize) -> bool {
    error.kind() == ErrorKind::OutOfMemory
        && !MemoryLimits::read().is_ok_and(|limits| needed as u64 > limits.total)
}
