//! Per-thread caches of free blocks: the warm path, which takes no lock and makes no locked
//! instruction.
//!
//! The pool can visit any cache. That is how `trim`, and a thread that finds no room in the heap,
//! reach the blocks of a thread that has gone idle or ended.

use std::{iter, mem};

use super::block::Block;
use super::class::CLASSES;

/// How many blocks of `size` a bin keeps. Programs hold many small leases at once and few large
/// ones, and no other thread can use a cached block. The figures were tuned with `bench pool`.
fn bin_capacity(size: usize) -> usize {
    if size <= 16 << 10 { 32 } else { 4 }
}

/// A stack of blocks of one class, linked through the blocks.
struct Bin<P> {
    top: Option<Box<Block<P>>>,
    len: usize,
}

impl<P> Bin<P> {
    #[inline]
    fn pop(&mut self) -> Option<Box<Block<P>>> {
        let mut block = self.top.take()?;
        mem::swap(&mut self.top, &mut block.next);
        self.len -= 1;
        Some(block)
    }
}

/// One thread's free blocks of one pool, and what it has counted since the pool last looked.
///
/// The compiler would update adjacent counters with one wide load, which stalls until the narrow
/// store of the previous operation has reached the CPU's cache. So the bins lie between them.
#[repr(C)]
pub(super) struct Cache<P> {
    /// Bytes leased less bytes returned. A lease can be returned on another thread, so this may
    /// wrap below zero, and only the sum over the pool has a meaning.
    pub requested: usize,
    bins: [Bin<P>; CLASSES],
    pub hits: u64,
}

impl<P> Cache<P> {
    pub fn new() -> Self {
        Self {
            requested: 0,
            bins: std::array::from_fn(|_| Bin { top: None, len: 0 }),
            hits: 0,
        }
    }

    #[inline]
    pub fn pop(&mut self, class: usize, requested: usize) -> Option<Box<Block<P>>> {
        let mut block = self.bins.get_mut(class)?.pop()?;
        block.requested = requested;
        self.requested = self.requested.wrapping_add(requested);
        self.hits += 1;
        Some(block)
    }

    /// Takes the block out of `offer`, if there is room for it.
    #[inline]
    pub fn push(&mut self, class: usize, offer: &mut Option<Box<Block<P>>>) {
        if let Some(bin) = self.bins.get_mut(class)
            && let Some(block) = offer
            && bin.len < bin_capacity(block.range.size)
        {
            self.requested = self.requested.wrapping_sub(mem::take(&mut block.requested));
            mem::swap(&mut block.next, &mut bin.top);
            mem::swap(&mut bin.top, offer);
            bin.len += 1;
        }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Box<Block<P>>> {
        self.bins
            .iter_mut()
            .flat_map(|bin| iter::from_fn(|| bin.pop()))
    }

    pub fn bytes(&self) -> usize {
        let bytes = |bin: &Bin<P>| {
            bin.top
                .as_ref()
                .map_or(0, |block| block.range.size * bin.len)
        };
        self.bins.iter().map(bytes).sum()
    }
}
