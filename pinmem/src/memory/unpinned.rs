//! The tuned path's pages, before they are registered.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use super::registered::{Owner, sealed::Stable};
use crate::os::pages::Pages;

/// Memory that is ready to be pinned quickly, and is unmapped on drop. It derefs to its bytes.
/// [`AllocOptions::unpinned`](crate::AllocOptions::unpinned) makes it, and has an example.
///
/// If you register it by a call of your own, unregister it before it drops.
pub struct UnpinnedPages {
    pages: Pages,
    len: usize,
}

impl UnpinnedPages {
    /// # Safety
    /// `pages` has `len` bytes, which nothing else uses.
    pub(super) unsafe fn new(pages: Pages, len: usize) -> Self {
        Self { pages, len }
    }
}

impl Deref for UnpinnedPages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the promise of `new`, and pages start as zeros.
        unsafe { slice::from_raw_parts(self.pages.start().as_ptr(), self.len) }
    }
}

impl DerefMut for UnpinnedPages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.pages.start().as_ptr(), self.len) }
    }
}

impl Stable for UnpinnedPages {}

impl Owner for UnpinnedPages {
    type Item = u8;
}

impl fmt::Debug for UnpinnedPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UnpinnedPages({:p}, len {})", self.as_ptr(), self.len)
    }
}
