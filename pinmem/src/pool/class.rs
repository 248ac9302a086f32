//! Rounds requests to block sizes.

/// The smallest block, and what every block's size and address is a multiple of. The driver's
/// own small pinned allocations lie this far apart, so a lease is aligned as well as they are.
pub(super) const GRANULE: usize = 512;

/// The largest block that threads cache. Filling a larger one takes far longer than the pool's lock
/// does, so a cache would gain nothing, and its blocks would keep free space from merging. Blocks
/// that are not cached need not come in a few sizes, so they are only rounded to a page.
const LARGEST_CACHED: usize = 1 << 20;

/// Eight classes up to 4 KiB, and eight for each of the eight doublings to [`LARGEST_CACHED`].
pub(super) const CLASSES: usize = 8 + 8 * 8;

/// What a lease needs of the pool.
#[derive(Clone, Copy)]
pub(super) struct Request {
    /// What the lease asked for.
    pub bytes: usize,
    /// The size of its block.
    pub size: usize,
    /// The block's bin in a cache, if it is small enough to be cached.
    pub class: Option<usize>,
    /// How many of its bytes it would rather do without than wait long for.
    pub spare: usize,
    padding: usize,
}

impl Request {
    #[inline(always)]
    pub fn new(bytes: usize, padding: usize) -> Self {
        let (size, class) = round(bytes + padding);
        Self {
            bytes,
            size,
            class,
            spare: 0,
            padding,
        }
    }

    #[inline(always)]
    pub fn with_spare(self, spare: usize) -> Self {
        Self { spare, ..self }
    }

    /// The same with half of its spare bytes given up, or all if less than a page would be left.
    pub fn with_less_spare(self) -> Self {
        let spare = Some(self.spare / 2)
            .filter(|&half| half >= 4096)
            .unwrap_or(0);
        Self::new(self.bytes - self.spare + spare, self.padding).with_spare(spare)
    }
}

/// The bytes that a block must have to spare so that a `T` can be aligned in it.
pub(super) const fn padding<T>() -> usize {
    align_of::<T>().saturating_sub(GRANULE)
}

/// The size of the block for `bytes` (at most `isize::MAX` plus padding), and its cache class.
#[inline]
pub(super) fn round(bytes: usize) -> (usize, Option<usize>) {
    if bytes > LARGEST_CACHED {
        return (bytes.next_multiple_of(4096), None);
    }
    // Sizes go up in steps of one granule (2^9) as far as 8 KiB. From 4 KiB (2^12) on, each
    // doubling has eight steps, so rounding up wastes at most an eighth.
    let last = bytes.max(1) - 1;
    let doublings = (last | 4096).ilog2() as usize - 12;
    let steps = last >> (9 + doublings);
    ((steps + 1) << (9 + doublings), Some(doublings * 8 + steps))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_tight_and_a_class_has_one_size() {
        let mut rng = fastrand::Rng::with_seed(4);
        let edges = (0..40).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        let random: Vec<_> = (0..100_000)
            .map(|_| 2f64.powf(rng.f64() * 34.0) as usize)
            .collect();
        let mut sizes = [None; CLASSES];
        for bytes in edges.chain(random) {
            let (size, class) = round(bytes);
            assert!(size >= bytes && size % GRANULE == 0);
            assert!(
                size - bytes <= (bytes / 8).clamp(GRANULE, 2 << 20),
                "{bytes}"
            );
            assert_eq!(round(size), (size, class));
            if let Some(class) = class {
                assert_eq!(*sizes[class].get_or_insert(size), size);
            }
        }
        assert_eq!(round(LARGEST_CACHED).1, Some(CLASSES - 1));
    }
}
