//! Pinned and device memory: one private owner of a pinned range, under thin types.

mod admission;
mod alloc;
mod buffer;
mod device;
mod device_split;
mod explain;
mod fill;
pub(crate) mod layout;
mod progress;
mod query;
mod region;
mod register;
mod registered;
mod registration;
pub(crate) mod selection;
pub(crate) mod shared;
mod split;
mod tuned;
mod unpinned;
mod write_combined;

pub use alloc::AllocOptions;
#[cfg(feature = "pool")]
pub(crate) use buffer::Keeper;
pub use buffer::PinnedBuffer;
#[cfg(feature = "batch")]
pub(crate) use buffer::bytes;
pub use device::{DeviceBuffer, DeviceSlice, DeviceSliceMut};
pub use explain::REGISTRATION_REFUSALS;
pub(crate) use layout::{Home, Layout, Span};
pub use progress::{PinProgress, watch_pinning};
pub(crate) use query::sealed::Located;
pub use query::{PinnedMemory, PointerInfo};
pub(crate) use region::Region;
pub use register::{RawRegistration, RegisterOptions};
#[cfg(feature = "memmap2")]
pub(crate) use registered::sealed::Stable;
pub use registered::{Owner, Registered, RegisteredReadOnly};
pub use unpinned::UnpinnedPages;
pub use write_combined::WriteCombinedBuffer;
