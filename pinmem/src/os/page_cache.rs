//! The page cache that this process holds pinned. The kernel goes on reporting such pages as
//! reclaimable, so they have to be counted here and taken off its figures.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::maps::{FileId, Mapping};
use crate::sync::{Mutex, lock};

/// A range of bytes in a file.
#[derive(Clone, Copy)]
struct Extent {
    file: FileId,
    start: u64,
    end: u64,
}

static COVERAGE: Mutex<Coverage> = Mutex::new(Coverage(BTreeMap::new()));

/// The bytes that are covered. It is kept outside the lock so that a forked child can read it.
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
        for &extent in &pinned.0 {
            let mut coverage = lock(&COVERAGE);
            PINNED_BYTES.fetch_add(coverage.change(extent, 1), Ordering::Relaxed);
        }
        pinned
    }
}

impl Drop for PinnedCache {
    fn drop(&mut self) {
        for &extent in &self.0 {
            let mut coverage = lock(&COVERAGE);
            PINNED_BYTES.fetch_sub(coverage.change(extent, -1), Ordering::Relaxed);
        }
    }
}

/// How many pinned ranges cover each byte of each file. An entry gives the count from its place up
/// to the next entry's, and differs from the one before. Two mappings of one file share its pages,
/// so a byte counts once however many cover it.
#[derive(Default)]
struct Coverage(BTreeMap<(FileId, u64), usize>);

impl Coverage {
    /// Adds `step` to the counts in `extent`, and gives the bytes that came to be or ceased to be
    /// covered. It takes time only for the entries within the extent.
    fn change(&mut self, extent: Extent, step: isize) -> u64 {
        let [start, end] = [extent.start, extent.end].map(|at| (extent.file, at));
        for edge in [start, end] {
            let count = self
                .0
                .get(&edge)
                .copied()
                .unwrap_or(self.count_before(edge));
            self.0.insert(edge, count);
        }
        let (mut entries, mut changed) = (self.0.range_mut(start..=end).peekable(), 0);
        while let (Some((from, count)), Some((to, _))) = (entries.next(), entries.peek()) {
            let before = mem::replace(count, count.saturating_add_signed(step));
            changed += (to.1 - from.1) * u64::from(before == 0 || *count == 0);
        }
        for edge in [start, end] {
            if self.0.get(&edge) == Some(&self.count_before(edge)) {
                self.0.remove(&edge);
            }
        }
        changed
    }

    /// A file's last entry is zero, so this is right before the next file's first too.
    fn count_before(&self, place: (FileId, u64)) -> usize {
        self.0
            .range(..place)
            .next_back()
            .map_or(0, |(_, &count)| count)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_byte_of_each_file_counts_once() {
        let mut rng = fastrand::Rng::with_seed(6);
        let (mut coverage, mut extents, mut total) = (Coverage::default(), Vec::new(), 0);
        for _ in 0..5000 {
            if rng.usize(..8) < extents.len() {
                total -= coverage.change(extents.swap_remove(rng.usize(..extents.len())), -1);
            } else {
                let (device, inode) = (rng.u64(..2), rng.u64(..2));
                let (file, start) = (FileId { device, inode }, rng.u64(..30));
                let end = start + rng.u64(..20);
                extents.push(Extent { file, start, end });
                total += coverage.change(Extent { file, start, end }, 1);
            }
            let bytes = extents
                .iter()
                .flat_map(|it| (it.start..it.end).map(|at| (it.file, at)));
            assert_eq!(total, BTreeSet::from_iter(bytes).len() as u64);
            assert!(coverage.0.len() <= 2 * extents.len());
        }
    }
}
