//! Streams, and the work on them that holds buffers out of the host's reach.

mod blocking;
mod buffers;
#[cfg(feature = "device-pool")]
mod device_pool;
pub(crate) mod endpoint;
mod enqueue;
mod event;
#[cfg(feature = "async")]
mod future;
mod in_flight;
mod kinds;
mod part;
#[cfg(feature = "batch")]
mod pieces;
mod scope;
mod stream;
mod watcher;

#[cfg(feature = "graph")]
pub(crate) use buffers::for_tuples;
pub use buffers::{Buffers, KernelArg};
pub use endpoint::{AnyDest, AnySource, DeviceDest, DeviceSource, Endpoint, HostDest, HostSource};
#[cfg(feature = "graph")]
pub(crate) use enqueue::launch_failed;
pub use event::Event;
#[cfg(feature = "async")]
pub use future::{EventFuture, TransferFuture};
pub use in_flight::Transfer;
pub use part::Part;
#[cfg(feature = "batch")]
pub use pieces::{Pieces, Rows};
pub use scope::Scope;
pub use stream::{Priority, Stream};
