//! The page cache that this process holds pinned. The kernel goes on reporting such pages as
//! reclaimable, so they have to be counted here and taken off its figures.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::maps::{FileId, Mapping};
use crate::sync::{Mutex, lock};

/// A range of bytes in a file. Extents sort by file, and then by where they start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Extent {
    file: FileId,
    start: u64,
    end: u64,
}

/// How many times each extent is pinned.
static EXTENTS: Mutex<BTreeMap<Extent, usize>> = Mutex::new(BTreeMap::new());

/// The size of the extents' union. It is kept outside the lock so that a forked child can read it.
static PINNED_BYTES: AtomicU64 = AtomicU64::new(0);

pub(super) fn pinned_bytes() -> u64 {
    PINNED_BYTES.load(Ordering::Relaxed)
}

/// Counts the page cache under a pinned range, until it is dropped.
#[derive(Default)]
pub(crate) struct PinnedCache(Vec<Extent>);

impl PinnedCache {
    /// `mappings` are those that overlap `range`.
    pub fn new(mappings: &[Mapping], range: &Range<usize>) -> Self {
        let extent = |mapping: &Mapping| {
            let part = mapping.part(range);
            let offset = |at: usize| {
                mapping
                    .offset
                    .saturating_add((at - mapping.range.start) as u64)
            };
            Extent {
                file: mapping.file,
                start: offset(part.start),
                end: offset(part.end),
            }
        };
        let cached = mappings.iter().filter(|mapping| mapping.is_page_cache());
        let pinned = Self(cached.map(extent).collect());
        pinned.update(|count| *count.or_default() += 1);
        pinned
    }

    fn update(&self, change: impl Fn(Entry<'_, Extent, usize>)) {
        if self.0.is_empty() {
            return;
        }
        let mut extents = lock(&EXTENTS);
        self.0.iter().for_each(|&own| change(extents.entry(own)));
        extents.retain(|_, count| *count > 0);
        PINNED_BYTES.store(union_size(extents.keys()), Ordering::Relaxed);
    }
}

impl Drop for PinnedCache {
    fn drop(&mut self) {
        self.update(|count| *count.or_default() -= 1);
    }
}

/// Two mappings of one file share its pages, so a byte that several extents cover counts once.
fn union_size<'a>(sorted: impl Iterator<Item = &'a Extent>) -> u64 {
    let (mut size, mut file, mut counted_to) = (0, None, 0);
    for extent in sorted {
        if file.replace(extent.file) != Some(extent.file) {
            counted_to = 0;
        }
        size += extent.end.saturating_sub(extent.start.max(counted_to));
        counted_to = counted_to.max(extent.end);
    }
    size
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_byte_of_each_file_counts_once() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..500 {
            let (mut extents, mut bytes) = (BTreeSet::new(), BTreeSet::new());
            for _ in 0..rng.usize(..8) {
                let (device, inode) = (rng.u64(..2), rng.u64(..2));
                let (file, start) = (FileId { device, inode }, rng.u64(..30));
                let end = start + rng.u64(..20);
                extents.insert(Extent { file, start, end });
                bytes.extend((start..end).map(|at| (file, at)));
            }
            assert_eq!(union_size(extents.iter()), bytes.len() as u64);
        }
    }
}
