//! Moves blocks between the heap, the caches and the GPU, and resizes the pool. It has no CUDA or
//! `unsafe`, so that the tests and the model check can run it on fake slabs and fences.
//!
//! A CUDA call can take long, so slabs are pinned and freed, and fences polled and dropped, only
//! outside the pool's lock.

use std::cell::RefCell;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::biased::{Bypass, BypassGuard, Owner};
use super::block::{self, Slab};
use super::cache::Cache;
use super::class::{GRANULE, Request};
use super::growth::Growth;
use super::heap::Heap;
use super::locked;
use super::parked::{Fence, Key};
use super::signal::Signal;
use super::state::State;
use super::stats::PoolStats;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Mutex, current_thread, sleep, thread_local};

pub(super) type Block = block::Block<Allocator>;

/// Pins a slab of so many bytes, and gives its address too.
pub(super) type PinSlab = Box<dyn Fn(usize) -> Result<(usize, Slab)> + Send + Sync>;

pub(super) type Locked<'a> = locked::Locked<'a, Allocator>;

/// How long to let a thread run that was found inside its cache. It needs only nanoseconds, so any
/// sleep will do, and Linux adds 50 µs of timer slack to this one.
const CACHE_RETRY_INTERVAL: Duration = Duration::from_micros(10);

/// Parked blocks are otherwise polled only when the heap runs out, which in a large pool would let
/// their events pile up. So from this many on, parking also polls. The value is a choice: a shorter
/// queue is spared the cost of the queries, which is about a microsecond each.
const PARKED_BACKLOG: usize = 64;

thread_local! {
    /// This thread's caches, one for each pool that it has used.
    static CACHES: RefCell<Vec<Owner<Cache<Allocator>>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Allocator {
    /// Keeps threads out of their caches. Its address also tells a thread which cache is ours.
    pub bypass: Arc<Bypass>,
    pub cap: usize,
    /// How long a lease waits at the cap.
    pub timeout: Duration,
    pin_slab: PinSlab,
    state: Mutex<State<Self>>,
}

/// What came of polling parked blocks.
#[derive(Default)]
pub(super) struct Reclaimed {
    /// How many fences were not done, which is about one for each busy stream.
    pub unfinished: usize,
    /// The error, if some never will come back because their context is lost.
    pub context_lost: Option<Error>,
}

impl Allocator {
    pub fn new(cap: usize, timeout: Duration, pin_slab: PinSlab) -> Arc<Self> {
        let state = State::new(cap);
        Arc::new(Self {
            bypass: state.caches.bypass(),
            cap,
            timeout,
            pin_slab,
            state: Mutex::new(state),
        })
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked::new(&self.state)
    }

    /// A block from this thread's cache.
    #[inline(always)]
    pub fn pop_cached(&self, request: Request) -> Option<Box<Block>> {
        let (class, pool) = (request.class?, Arc::as_ptr(&self.bypass));
        with_cache(pool, move |cache| cache.pop(class, request.bytes))?
    }

    /// Takes the pool's lock for a lease, whose block this thread can then cache when it ends.
    pub fn lock_for(&self, request: Request) -> Locked<'_> {
        if request.class.is_some() {
            // This fails only in a thread that is ending, which can do without a cache.
            let _ = CACHES.try_with(|caches| self.add_cache(&mut caches.borrow_mut()));
        }
        self.lock()
    }

    /// Adds a cache for this pool to a thread's `caches`, unless it has one.
    fn add_cache(&self, caches: &mut Vec<Owner<Cache<Self>>>) {
        if !caches.iter().any(|cache| cache.belongs_to(&*self.bypass)) {
            caches.retain(|cache| !cache.is_abandoned());
            caches.push(self.lock().caches.new_owner(Cache::new));
        }
    }

    /// Takes the pool's lock and runs `visit` on every cache.
    fn lock_and_visit_caches(
        &self,
        bypass: &mut BypassGuard<'_>,
        mut visit: impl FnMut(&mut Heap<Slab>, &mut Cache<Self>),
    ) -> Locked<'_> {
        loop {
            let mut state = self.lock();
            if state.try_visit_caches(bypass, &mut visit).is_some() {
                return state;
            }
            // A thread is inside its cache, and may have been preempted there, even by this thread.
            // A real-time thread keeps its core if it spins or yields, so only sleeping is sure to
            // let the other one finish. Meanwhile the rest need the pool's lock.
            drop(state);
            sleep(CACHE_RETRY_INTERVAL);
        }
    }

    /// Takes the pool's lock and returns every cached block to the heap.
    pub fn lock_and_flush_caches(&self, bypass: &mut BypassGuard<'_>) -> Locked<'_> {
        self.lock_and_visit_caches(bypass, |heap, cache| {
            for block in cache.drain() {
                heap.release(block.range.node);
            }
        })
    }

    /// Runs `work`, which pins or frees slabs, outside the lock. No other thread may be resizing.
    fn resize<'a, R>(&'a self, mut state: Locked<'a>, work: impl FnOnce() -> R) -> (Locked<'a>, R) {
        state.resizing = Some(current_thread().id());
        drop(state);
        let result = work();
        let mut state = self.lock();
        state.resizing = None;
        state.queue.has_news = true;
        let sleepers = mem::take(&mut state.after_resize);
        state.queue.to_wake.extend(sleepers);
        (state, result)
    }

    fn wait_for_resize<'a>(&'a self, mut state: Locked<'a>) -> Result<Locked<'a>> {
        state.check_not_resizing_here()?;
        while state.resizing.is_some() {
            let signal = Arc::<Signal>::default();
            state.after_resize.push(signal.clone().into());
            drop(state);
            signal.wait(Duration::MAX);
            state = self.lock();
        }
        Ok(state)
    }

    /// Adds a slab of `wished` bytes, or fewer if the cap or the machine does not allow that many.
    /// It has at least `needed`, for which the cap must have room.
    pub fn grow<'a>(
        &'a self,
        state: Locked<'a>,
        needed: usize,
        wished: usize,
    ) -> Result<Locked<'a>> {
        let wished = wished.min(state.room() / GRANULE * GRANULE);
        let pin = |size| (self.pin_slab)(size).map(|slab| (slab, size));
        let (mut state, pinned) = self.resize(state, || match pin(wished) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && wished > needed => pin(needed),
            pinned => pinned,
        });
        let ((address, slab), size) = pinned?;
        state.heap.add_slab(slab, address, size);
        state.stats.held += size;
        state.stats.peak_held = state.stats.peak_held.max(state.stats.held);
        Ok(state)
    }

    /// Frees idle slabs until they come to `bytes`, and says how much that was.
    pub fn shrink(&self, mut state: Locked<'_>, bytes: usize) -> usize {
        let (slabs, freed) = state.heap.remove_idle(bytes);
        let (mut state, ()) = self.resize(state, || drop(slabs));
        state.stats.held -= freed;
        freed
    }

    /// Grows, by one slab, until `bytes` are held.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let mut state = self.wait_for_resize(self.lock())?;
        state.check_fits(bytes)?;
        let bytes = bytes
            .min(self.cap / GRANULE * GRANULE)
            .next_multiple_of(GRANULE);
        if let missing @ 1.. = bytes.saturating_sub(state.stats.held) {
            state = self.grow(state, missing, missing)?;
        }
        state.growth.reserved = state.growth.reserved.max(bytes);
        Ok(())
    }

    pub fn trim(&self) -> usize {
        self.reclaim_parked();
        let mut state = self.lock_and_flush_caches(&mut self.bypass.begin());
        state.growth = Growth::default();
        let state = self.wait_for_resize(state);
        state.map_or(0, |state| self.shrink(state, usize::MAX))
    }

    /// Takes back every parked block whose work has ended.
    pub fn reclaim_parked(&self) -> Reclaimed {
        self.poll_parked(Key::default(), usize::MAX)
    }

    /// Polls up to `most` parked blocks, starting at `from`, and takes back those that are done.
    fn poll_parked(&self, mut from: Key, most: usize) -> Reclaimed {
        let (mut state, mut reclaimed) = (self.lock(), Reclaimed::default());
        // Other threads may park blocks as fast as this takes them back, so it leaves those out.
        let last_serial = state.parked.last_serial();
        for _ in 0..most {
            let Some((key, fence)) = state.parked.find(from, last_serial) else {
                from = Key::default();
                break;
            };
            drop(state);
            from = key.next_stream();
            match fence.poll() {
                Ok(true) => {
                    self.lock().unpark(key);
                    from = key.next();
                }
                Ok(false) => reclaimed.unfinished += 1,
                Err(error) if error.kind() == ErrorKind::ContextLost => {
                    reclaimed.context_lost = Some(error);
                }
                // If a fence fails, the GPU may still be using its block, so that stays parked too.
                Err(_) => from = key.next(),
            }
            drop(fence);
            state = self.lock();
        }
        state.parked.resume_at = from;
        reclaimed
    }

    /// Ends the pool once its last handle has gone. Slabs with live leases go with the last block.
    pub fn close(&self) {
        // A cached block and its pool would keep each other alive, so this bypass never ends.
        mem::forget(self.bypass.begin());
        let mut state = self.lock();
        state.closed = true;
        let all_parked = state.parked.take_all();
        let (agent, agent_thread) = (state.queue.agent.clone(), state.agent_thread.take());
        state.queue.to_wake.extend(agent);
        drop(state);
        // The agent may be pinning a slab for a task that was cancelled. It can also be the one
        // that closes the pool, if it drops a waker that owned the last handle.
        if let Some(agent) = agent_thread.filter(|it| it.thread().id() != current_thread().id()) {
            let _ = agent.join();
        }
        for (fence, block) in all_parked {
            block.release_after(&*fence);
        }
        self.trim();
    }

    pub fn stats(&self) -> PoolStats {
        self.reclaim_parked();
        let (bypass, mut in_caches) = (&mut self.bypass.begin(), 0);
        let state = self.lock_and_visit_caches(bypass, |_, cache| in_caches += cache.bytes());
        PoolStats {
            cached: state.stats.held - state.heap.used() + in_caches,
            ..state.stats
        }
    }
}

/// Runs `f` on this thread's cache for `pool`, if it has one that it may use.
#[inline(always)]
fn with_cache<R>(pool: *const Bypass, f: impl FnOnce(&mut Cache<Allocator>) -> R) -> Option<R> {
    let run = |caches: &RefCell<Vec<Owner<_>>>| {
        let mut caches = caches.try_borrow_mut().ok()?;
        let cache = caches.iter_mut().find(|cache| cache.belongs_to(pool))?;
        cache.with(f)
    };
    CACHES.try_with(run).ok()?
}

impl Block {
    /// Returns the block, which the GPU has finished with, to this thread's cache or to the heap.
    #[inline(always)]
    pub fn release(self: Box<Self>) {
        let (pool, class) = (Arc::as_ptr(&self.pool.bypass), self.class);
        let mut block = Some(self);
        if let Some(class) = class {
            with_cache(pool, |cache| cache.push(class, &mut block));
        }
        if let Some(block) = block {
            block.release_to_heap();
        }
    }

    /// Takes the box, so that the warm path has no code to move the block out of it.
    #[cold]
    #[allow(clippy::boxed_local)]
    fn release_to_heap(self: Box<Self>) {
        // Once the range is in the heap, another thread may remove its slab and count it as freed.
        // The memory would stay pinned while this reference lived, so it is dropped first.
        drop(self.range.slab);
        let mut state = self.pool.lock();
        state.end_lease(self.requested);
        state.release(self.range.node);
    }

    /// Waits for `fence`, and returns the block.
    pub fn release_after(self: Box<Self>, fence: &dyn Fence) {
        match fence.wait() {
            Ok(()) => self.release(),
            // The GPU may still be using the block, so it and its slab must leak.
            Err(_) => mem::forget(self),
        }
    }

    /// Returns the block once `fence` is done. Hands it back if the pool has closed.
    pub fn park(self: Box<Self>, fence: Arc<dyn Fence>) -> Option<Box<Self>> {
        let pool = self.pool.clone();
        let mut state = pool.lock();
        if state.closed {
            return Some(self);
        }
        state.park(self, fence);
        if state.parked.len() >= PARKED_BACKLOG {
            let from = state.parked.resume_at;
            drop(state);
            // Each call adds one block, so taking back up to two lets the backlog shrink.
            pool.poll_parked(from, 2);
        }
        None
    }
}

#[cfg(all(test, not(pinmem_shuttle)))]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;
    use crate::pool::fakes::{lease, pool};
    use crate::size::MIB;

    #[test]
    fn a_thread_that_stops_inside_its_cache_holds_up_only_those_that_need_its_blocks() {
        let (allocator, _) = pool(usize::MAX);
        lease(&allocator, 4096).unwrap().release();
        let (allocator, (send, leased)) = (&allocator, mpsc::channel());
        thread::scope(|threads| {
            let stopped = with_cache(Arc::as_ptr(&allocator.bypass), |_| {
                let trimmer = threads.spawn(|| allocator.trim());
                // Nothing shows when the trimmer has reached this cache, so allow it some time.
                thread::sleep(Duration::from_millis(50));
                threads.spawn(move || {
                    send.send(lease(allocator, 4096).map(Block::release))
                        .is_ok()
                });
                (trimmer, leased.recv_timeout(Duration::from_secs(20)))
            });
            let (trimmer, outcome) = stopped.unwrap();
            outcome.expect("the trimmer kept the pool's lock").unwrap();
            assert_eq!(trimmer.join().unwrap(), 2 * MIB);
        });
    }
}
