//! Slabs and fences without CUDA, for the allocator's tests and its model check.

use std::sync::Arc;
use std::time::Duration;

use super::allocator::{Allocator, Block};
use super::block::Slab;
use super::parked::Fence;
use crate::error::Result;
use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// The bytes that a pool has pinned.
#[derive(Default)]
pub struct Pinned {
    now: AtomicUsize,
    ever: AtomicUsize,
}

impl Pinned {
    pub fn now(&self) -> usize {
        self.now.load(SeqCst)
    }

    /// Counts the slabs that have since been freed too.
    pub fn ever(&self) -> usize {
        self.ever.load(SeqCst)
    }
}

pub struct FakeSlab {
    pub size: usize,
    pinned: Arc<Pinned>,
}

impl Drop for FakeSlab {
    fn drop(&mut self) {
        self.pinned.now.fetch_sub(self.size, SeqCst);
    }
}

/// A pool, and a count of the bytes that it has pinned, which is checked against `cap`.
pub fn pool(cap: usize) -> (Arc<Allocator>, Arc<Pinned>) {
    pool_with_timeout(cap, Duration::ZERO)
}

/// A pool whose leases wait for ever.
pub fn patient_pool(cap: usize) -> (Arc<Allocator>, Arc<Pinned>) {
    pool_with_timeout(cap, Duration::MAX)
}

fn pool_with_timeout(cap: usize, timeout: Duration) -> (Arc<Allocator>, Arc<Pinned>) {
    let pinned = Arc::new(Pinned::default());
    let count = pinned.clone();
    let source = move |size| {
        let pinned = count.clone();
        let before = pinned.now.fetch_add(size, SeqCst);
        assert!(before + size <= cap, "over the cap");
        pinned.ever.fetch_add(size, SeqCst);
        Ok((0, Arc::new(FakeSlab { size, pinned }) as Slab))
    };
    (Allocator::new(cap, timeout, Box::new(source)), pinned)
}

pub fn lease(allocator: &Arc<Allocator>, bytes: usize) -> Result<Box<Block>> {
    allocator.acquire(bytes, 0, 0)
}

/// Whether the two have a byte in common.
pub fn overlap(a: &Block, b: &Block) -> bool {
    Arc::ptr_eq(&a.range.slab, &b.range.slab)
        && a.range.offset < b.range.offset + b.requested
        && b.range.offset < a.range.offset + a.requested
}

impl Fence for AtomicBool {
    fn poll(&self) -> Result<bool> {
        Ok(self.load(SeqCst))
    }

    fn wait(&self) -> Result<()> {
        self.store(true, SeqCst);
        Ok(())
    }

    /// Each is done whenever a test says so, as if it had a stream of its own.
    fn position(&self) -> (u64, u64) {
        (std::ptr::from_ref(self).addr() as u64, 0)
    }
}
