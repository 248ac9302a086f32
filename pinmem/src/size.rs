//! Checked sizes and ranges.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};

use crate::error::{Error, Result};

pub(crate) const MIB: usize = 1 << 20;

/// The size in bytes of `len` elements, if a slice can be that large.
#[inline]
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => Err(overflow(len, size_of::<T>())),
    }
}

#[cold]
fn overflow(len: usize, size: usize) -> Error {
    Error::invalid(format!(
        "{len} elements of {size} bytes overflow the address space; check the length"
    ))
}

/// Collects `items`, or gives `None` where `collect` would panic or abort for lack of memory.
///
/// An endless iterator claims `usize::MAX` items, though perhaps only after its first few. One that
/// never says so cannot be told from a long one, and fills the heap.
pub(crate) fn try_collect<T>(mut items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    let mut all = Vec::new();
    loop {
        let (least, most) = items.size_hint();
        all.try_reserve(least).ok()?;
        if most == Some(least) {
            all.extend(items);
            return Some(all);
        }
        let Some(item) = items.next() else {
            return Some(all);
        };
        all.try_reserve(1).ok()?;
        all.push(item);
    }
}

/// Resolves `range` against a buffer of `len` elements.
pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start > end || end > len as u128 {
        return Err(Error::invalid(format!(
            "range {start}..{end} does not lie within a buffer of {len} elements"
        )));
    }
    Ok(start as usize..end as usize)
}

/// Shows a byte count in the largest binary unit that it fills, to one decimal.
///
/// `{}` gives `4.0 MiB` and `512 bytes`, for sentences. `{:#}` gives `4 MiB` and `512 B`, for
/// tables.
#[derive(Debug)]
pub struct Size(pub u64);

impl Size {
    pub(crate) fn of(bytes: usize) -> Self {
        Self(bytes as u64)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A value from 1023.95 up would be written as 1024.0, so it takes the next unit.
        let value = |power: usize| self.0 as f64 / (1u64 << (10 * power)) as f64;
        let power = (0..6).find(|&power| value(power) < 1023.95).unwrap_or(6);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
        let number = format!("{:.1}", value(power));
        match (f.alternate(), power) {
            (true, _) => write!(f, "{} {unit}", number.trim_end_matches(".0")),
            (false, 0) => write!(f, "{} bytes", self.0),
            (false, _) => write!(f, "{number} {unit}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_resolve_as_slices_do() {
        let mut rng = fastrand::Rng::with_seed(1);
        let model = [0u8; 6];
        let mut bound = || {
            let at = [rng.usize(..8), usize::MAX][usize::from(rng.u8(..8) == 0)];
            [Bound::Included(at), Bound::Excluded(at), Bound::Unbounded][rng.usize(..3)]
        };
        for _ in 0..2000 {
            let range = (bound(), bound());
            let ours = resolve(range, model.len()).ok();
            let ours = ours.map(|range| model[range].as_ptr_range());
            assert_eq!(ours, model.get(range).map(<[u8]>::as_ptr_range));
        }
    }

    #[test]
    fn sizes_read_in_binary_units() {
        assert_eq!(Size(0).to_string(), "0 bytes");
        assert_eq!(Size((1 << 20) - 1).to_string(), "1.0 MiB");
        assert_eq!(
            format!("{:#}, {:#}", Size(100), Size(10 << 20)),
            "100 B, 10 MiB"
        );
        assert_eq!(Size(3 << 29).to_string(), "1.5 GiB");
        assert_eq!(Size(u64::MAX).to_string(), "16.0 EiB");
    }
}
