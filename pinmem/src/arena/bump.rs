//! The arena's bookkeeping in offsets. Knows neither CUDA nor memory.

use std::ops::Range;

/// A block that starts at `host` for the CPU and at `device` for a kernel.
#[derive(Debug)]
pub(super) struct Bump {
    pub host: usize,
    pub device: u64,
    pub capacity: usize,
    pub used: usize,
}

impl Bump {
    /// Allocates the next `bytes` that are aligned, and gives their device address.
    pub fn allocate(&mut self, bytes: usize, align: usize) -> Option<u64> {
        let start = (self.host + self.used).checked_next_multiple_of(align)? - self.host;
        let end = start
            .checked_add(bytes)
            .filter(|&end| end <= self.capacity)?;
        self.used = end;
        Some(self.device + start as u64)
    }

    /// The offsets of `bytes` at a device address, if they are all in use and aligned.
    pub fn offsets(&self, address: u64, bytes: usize, align: usize) -> Option<Range<usize>> {
        let start = usize::try_from(address.checked_sub(self.device)?).ok()?;
        let end = start.checked_add(bytes).filter(|&end| end <= self.used)?;
        (self.host + start)
            .is_multiple_of(align)
            .then_some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_allocated_is_found_and_nonsense_stays_in_bounds() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut bump = Bump {
            host: 0x7000,
            device: 0x2_0000,
            capacity: 4096,
            used: 0,
        };
        let mut end = 0;
        for _ in 0..400 {
            let (bytes, align) = (rng.usize(..40), 1 << rng.u32(..7));
            let Some(address) = bump.allocate(bytes, align) else {
                assert!(bump.used.next_multiple_of(align) + bytes > bump.capacity);
                continue;
            };
            let range = bump.offsets(address, bytes, align).unwrap();
            assert!(
                range.start >= end && range.start.is_multiple_of(align) && range.len() == bytes
            );
            assert_eq!(bump.offsets(address, bytes + 1, align), None);
            end = range.end;
        }
        for _ in 0..10_000 {
            let address = [rng.u64(..), 0x1_ff00 + rng.u64(..5000)][rng.usize(..2)];
            let bytes = rng.usize(..) >> rng.u32(..64);
            let inside =
                address >= 0x2_0000 && address as u128 + bytes as u128 <= 0x2_0000 + end as u128;
            assert_eq!(
                bump.offsets(address, bytes, 8).is_some(),
                inside && address.is_multiple_of(8)
            );
        }
    }
}
