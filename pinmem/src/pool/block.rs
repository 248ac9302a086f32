//! The record of a range that has left the heap.

use std::any::Any;
use std::sync::Arc;

use super::heap::Allocation;
use super::parked::Fences;

/// A piece of pinned memory, freed when the last reference drops.
pub(super) type Slab = Arc<dyn Any + Send + Sync>;

/// A range of a slab that is leased, cached or parked. It keeps its pool, a `P`, alive.
pub(super) struct Block<P> {
    pub pool: Arc<P>,
    /// A slab enters the heap with its address as its first offset, so offsets are addresses.
    pub range: Allocation<Slab>,
    /// Its bin in a cache, if it is small enough to be cached.
    pub class: Option<usize>,
    /// The bytes that its lease asked for, or zero while it is not leased.
    pub requested: usize,
    /// The detached work on its lease, for which it is to be parked when the lease ends.
    pub detached: Fences,
    /// The next block in its bin, or `None` outside a cache.
    pub next: Option<Box<Self>>,
}
