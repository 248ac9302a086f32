//! Every range that pinmem holds pinned, so that queries and errors can say what it is. Memory that
//! is in pieces has a range for each.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::flags::Origin;
use crate::sync::{Mutex, lock};

/// A range's start and a serial number. After a context reset, CUDA can give out an address that an
/// old buffer still has, so the start alone would not be unique.
type Key = (usize, usize);

static RANGES: Mutex<BTreeMap<Key, (Range<usize>, Origin)>> = Mutex::new(BTreeMap::new());

/// Keeps a range listed until it is dropped.
pub(super) struct Entry {
    pub range: Range<usize>,
    key: Key,
}

impl Entry {
    pub fn new(range: Range<usize>, origin: Origin) -> Self {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let key = (range.start, SERIAL.fetch_add(1, Ordering::Relaxed));
        lock(&RANGES).insert(key, (range.clone(), origin));
        Self { range, key }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&RANGES).remove(&self.key);
    }
}

/// A pinned range that overlaps `range`, if pinmem holds one.
pub(crate) fn overlapping(range: &Range<usize>) -> Option<(Range<usize>, Origin)> {
    let ranges = lock(&RANGES);
    let (_, (held, origin)) = ranges.range(..(range.end, 0)).next_back()?;
    (held.end > range.start).then(|| (held.clone(), *origin))
}

/// The size of all the ranges together.
pub(super) fn held_bytes() -> usize {
    lock(&RANGES).values().map(|(range, _)| range.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_found_until_it_drops() {
        let entry = Entry::new(100..200, Origin::Pages);
        assert_eq!(overlapping(&(199..300)), Some((100..200, Origin::Pages)));
        assert_eq!(overlapping(&(200..300)), None);
        assert_eq!(overlapping(&(0..100)), None);
        drop(entry);
        assert_eq!(overlapping(&(0..300)), None);
    }
}
