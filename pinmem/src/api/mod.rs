//! The only callers of `cuda-sys`. Handles are owned here, so that the layers above need `unsafe`
//! only where memory is at stake.
#![allow(unsafe_code)]

/// Calls a CUDA function and turns its status into a `Result`.
macro_rules! call {
    ($library:expr, $name:ident($($arg:expr),*)) => {
        $crate::api::status::check($library, stringify!($name), $library.$name($($arg),*))
    };
}

#[cfg(feature = "async")]
mod awaits;
#[cfg(feature = "batch")]
mod batch;
mod context;
#[cfg(feature = "batch")]
mod copy_kernel;
#[cfg(feature = "batch")]
mod copy_tables;
mod device;
#[cfg(feature = "device-pool")]
mod device_pool;
#[cfg(feature = "graph")]
mod graph;
mod memory;
pub(crate) mod pinned_ranges;
mod queue;
mod runtime;
mod status;
mod wait;

#[cfg(feature = "async")]
pub(crate) use awaits::{Awaits, Spinner};
#[cfg(feature = "batch")]
pub(crate) use batch::Strided;
#[cfg(feature = "cudarc")]
pub(crate) use context::current_context;
pub(crate) use context::{Context, Current, KeepAlive};
#[cfg(feature = "batch")]
pub(crate) use copy_kernel::{Launch, Load, Run};
#[cfg(feature = "batch")]
pub(crate) use copy_tables::{BOUNCE_BYTES, Row, TABLE_ROWS};
pub use device::Capabilities;
pub(crate) use device::{count, init};
#[cfg(feature = "device-pool")]
pub(crate) use device_pool::PooledMemory;
#[cfg(feature = "graph")]
pub(crate) use graph::RawGraph;
pub use memory::MemoryKind;
pub(crate) use memory::{Direction, Piece};
pub(crate) use queue::{RawEvent, RawStream};
pub(crate) use status::{CONTEXT_GONE, INVALID_VALUE};
pub(crate) use wait::Backoff;
pub use wait::WaitMode;
