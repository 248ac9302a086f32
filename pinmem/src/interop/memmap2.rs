//! Mappings as owners of registered memory.

use memmap2::{Mmap, MmapMut};

use crate::memory::{Owner, Stable};

impl Stable for Mmap {}

/// For [`RegisteredReadOnly`](crate::RegisteredReadOnly). A file on disk must be mapped shared,
/// with `Mmap::map`.
impl Owner for Mmap {
    type Item = u8;
}

impl Stable for MmapMut {}

/// A file on disk must be mapped copy-on-write, with `MmapOptions::map_copy`, for the GPU to write.
impl Owner for MmapMut {
    type Item = u8;
}
