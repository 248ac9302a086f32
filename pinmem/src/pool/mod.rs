//! A pool of pinned memory. `handle` and `lease` join it to CUDA, and what they use knows none.
//!
//! The pool pins large *slabs*, and a `heap` carves *blocks* from them. A lease is a block in the
//! hands of the user. A small block that comes back goes to its thread's `cache`. The block of a
//! detached lease is *parked* until the GPU has finished with it. The `allocator` moves blocks
//! between these places.
//!
//! A lease that finds no block ready joins the `queue`. For the first waiter, `acquire` gathers free
//! blocks and asks `growth` what to pin or free. `task` has a thread do that for an awaited lease.

mod acquire;
mod allocator;
mod biased;
mod block;
mod cache;
mod class;
#[cfg(test)]
mod fakes;
mod growable;
mod growth;
mod handle;
mod heap;
mod lease;
mod locked;
#[cfg(all(test, pinmem_shuttle))]
mod model;
mod parked;
mod queue;
mod signal;
mod state;
mod stats;
#[cfg(any(test, feature = "async"))]
mod task;
#[cfg(all(test, not(pinmem_shuttle)))]
mod tests;

pub use growable::GrowableBuffer;
pub use handle::{Pool, PoolOptions};
pub use stats::PoolStats;
