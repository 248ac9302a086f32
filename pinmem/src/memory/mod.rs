//! Pinned and device memory: one private owner of a pinned range, under thin types.

mod admission;
mod alloc;
mod buffer;
mod device;
mod device_split;
mod explain;
mod fill;
pub(crate) mod pinned_ranges;
mod progress;
mod query;
mod region;
mod register;
mod registered;
mod registration;
pub(crate) mod shared;
mod span;
mod split;
mod tuned;
mod unpinned;
mod write_combined;

pub use alloc::AllocOptions;
#[cfg(feature = "pool")]
pub(crate) use buffer::Keeper;
pub use buffer::PinnedBuffer;
#[cfg(any(feature = "batch", feature = "staging"))]
pub(crate) use buffer::bytes;
#[cfg(feature = "staging")]
pub(crate) use buffer::bytes_mut;
pub use device::{DeviceBuffer, DeviceSlice, DeviceSliceMut};
pub use explain::REGISTRATION_REFUSALS;
pub use progress::{PinProgress, watch_pinning};
pub(crate) use query::sealed::Located;
pub use query::{PinnedMemory, PointerInfo};
pub(crate) use region::Region;
pub use register::{RawRegistration, RegisterOptions};
#[cfg(feature = "memmap2")]
pub(crate) use registered::sealed::Stable;
pub use registered::{Owner, Registered, RegisteredReadOnly};
pub(crate) use span::Span;
pub use unpinned::UnpinnedPages;
pub use write_combined::WriteCombinedBuffer;
