//! Every range that pinmem holds pinned, so that queries and errors can say what it is. Memory that
//! is in pieces has a range for each.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, ErrorKind, Result};
use crate::flags::Origin;
use crate::os::fork;
use crate::sync::{Mutex, lock};

/// A range's start and a serial number. After a context reset, CUDA can give out an address that an
/// old buffer still has, so the start alone would not be unique.
type Key = (usize, usize);

struct Pinned {
    range: Range<usize>,
    origin: Origin,
    /// If a fork can part it from the GPU, [`fork::harmful_forks`] when it was pinned.
    forks: Option<usize>,
}

static RANGES: Mutex<BTreeMap<Key, Pinned>> = Mutex::new(BTreeMap::new());

/// Keeps a range listed until it is dropped.
pub(super) struct Entry {
    pub range: Range<usize>,
    key: Key,
}

impl Entry {
    pub fn new(range: Range<usize>, origin: Origin, forks: Option<usize>) -> Self {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let key = (range.start, SERIAL.fetch_add(1, Ordering::Relaxed));
        lock(&RANGES).insert(
            key,
            Pinned {
                range: range.clone(),
                origin,
                forks,
            },
        );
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
    let (_, held) = ranges.range(..(range.end, 0)).next_back()?;
    (held.range.end > range.start).then(|| (held.range.clone(), held.origin))
}

/// Refuses host memory in which the GPU may see other pages than the process does.
#[inline]
pub(crate) fn check_not_parted(start: usize, bytes: usize) -> Result<()> {
    let now = fork::harmful_forks();
    // A child must not take the lock, and its copies are refused anyway.
    if now == 0 || bytes == 0 || fork::in_child() {
        return Ok(());
    }
    let ranges = lock(&RANGES);
    let below_end = ranges
        .range(..(start + bytes, 0))
        .rev()
        .map(|(_, held)| held);
    let mut overlapping = below_end.take_while(|held| held.range.end > start);
    if overlapping.any(|held| held.forks.is_some_and(|then| then != now)) {
        return Err(Error::new(
            ErrorKind::Forked,
            "the process has forked since this memory was registered, and on this system (gVisor, \
             WSL or Linux before 5.9) the GPU may then be left with stale pages; register it \
             again, or use a `PinnedBuffer`",
        ));
    }
    Ok(())
}

/// The size of all the ranges together.
pub(super) fn held_bytes() -> usize {
    lock(&RANGES).values().map(|held| held.range.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_found_until_it_drops() {
        let entry = Entry::new(100..200, Origin::Pages, None);
        assert_eq!(overlapping(&(199..300)), Some((100..200, Origin::Pages)));
        assert_eq!(overlapping(&(200..300)), None);
        assert_eq!(overlapping(&(0..100)), None);
        drop(entry);
        assert_eq!(overlapping(&(0..300)), None);
    }
}
