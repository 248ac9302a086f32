//! Copies between ordinary memory and a chunk.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

/// How the CPU writes what it copies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stores {
    /// Through its caches, as usual.
    Cached,
    /// Past its caches, straight to main memory.
    Streaming,
}

impl Stores {
    /// Copies between slices of one length.
    pub fn copy(self, to: &mut [u8], from: &[u8]) {
        match self {
            Self::Cached => to.copy_from_slice(from),
            Self::Streaming => streaming(to, from),
        }
    }
}

/// Copies with stores that bypass the caches. `memcpy` switches to those only at sizes far larger
/// than a slice of the ring, so it cannot serve.
fn streaming(to: &mut [u8], from: &[u8]) {
    // Such stores must end in a fence, which takes longer than an ordinary copy of a few lines.
    if to.len() < 1024 {
        return to.copy_from_slice(from);
    }
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{
            __m128i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
        };

        #[derive(Clone, Copy)]
        #[repr(C, align(64))]
        struct Line([__m128i; 4]);
        const PAGE_LINES: usize = 4096 / size_of::<Line>();

        // SAFETY: any bytes are a valid `Line`.
        let (head, lines, tail) = unsafe { to.align_to_mut::<Line>() };
        let (from_head, from) = from.split_at(head.len());
        let (from_lines, from_tail) = from.split_at(size_of_val(lines));
        head.copy_from_slice(from_head);
        tail.copy_from_slice(from_tail);
        let copy_line = |line: &mut Line, from: &[u8; 64]| {
            let from = from.as_ptr().cast::<__m128i>();
            let four_lines_on = from.wrapping_add(16);
            // SAFETY: `from` has four parts, `line` is aligned, and a prefetch may name any address.
            // Nothing touches the destination again before the fence below.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(four_lines_on.cast());
                let parts = [0, 1, 2, 3].map(|part| _mm_loadu_si128(from.add(part)));
                for (to, part) in line.0.iter_mut().zip(parts) {
                    _mm_stream_si128(to, part);
                }
            }
        };
        // The CPU reads ahead only within a page, so four pages are copied side by side. On an H200
        // host that made one thread's downloads about 1.4 times as fast.
        let (groups, rest) = lines.as_chunks_mut::<{ 4 * PAGE_LINES }>();
        let (from_groups, from_rest) = from_lines.as_chunks().0.as_chunks::<{ 4 * PAGE_LINES }>();
        for (group, from) in groups.iter_mut().zip(from_groups) {
            for line in 0..PAGE_LINES {
                for at in [0, 1, 2, 3].map(|page| page * PAGE_LINES + line) {
                    copy_line(&mut group[at], &from[at]);
                }
            }
        }
        for (line, from) in rest.iter_mut().zip(from_rest) {
            copy_line(line, from);
        }
        // SAFETY: every x86-64 has SSE.
        unsafe { _mm_sfence() }
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
}

/// A slice that several threads use disjoint parts of.
pub(super) struct DisjointSlice<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the only access is `with`, whose callers keep to disjoint ranges.
unsafe impl Sync for DisjointSlice<'_> {}

impl<'a> DisjointSlice<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            borrow: PhantomData,
        }
    }

    /// The exposed address of the byte at `offset`.
    pub fn address(&self, offset: usize) -> u64 {
        (self.start.expose_provenance() + offset) as u64
    }

    /// # Safety
    /// Nothing else uses any of `range` during the call.
    pub unsafe fn with<R>(&self, range: Range<usize>, f: impl FnOnce(&mut [u8]) -> R) -> R {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds of the borrowed slice, and ours alone by the caller's promise.
        f(unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) })
    }
}

/// Slices that are read as if they lay end to end.
pub(super) struct Gather<'a> {
    pieces: Vec<&'a [u8]>,
    /// Where each piece ends.
    ends: Vec<usize>,
}

impl<'a> Gather<'a> {
    pub fn new(pieces: Vec<&'a [u8]>) -> Self {
        let end = |end: &mut usize, piece: &&[u8]| {
            *end = end.saturating_add(piece.len());
            Some(*end)
        };
        let ends = pieces.iter().scan(0, end).collect();
        Self { pieces, ends }
    }

    /// Fills `to` with the bytes from `offset` on.
    pub fn read(&self, mut offset: usize, mut to: &mut [u8], stores: Stores) {
        let mut index = self.ends.partition_point(|&end| end <= offset);
        while !to.is_empty() {
            let piece = self.pieces[index];
            let rest = &piece[piece.len() - (self.ends[index] - offset)..];
            let (now, later) = to.split_at_mut(rest.len().min(to.len()));
            stores.copy(now, &rest[..now.len()]);
            (offset, index, to) = (offset + now.len(), index + 1, later);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streaming_copy_writes_exactly_its_range() {
        let mut rng = fastrand::Rng::with_seed(7);
        let from: Vec<u8> = (0..40_100).map(|_| rng.u8(1..)).collect();
        for longest in [2500, 40_000].repeat(500) {
            let (at, source, len) = (rng.usize(..100), rng.usize(..100), rng.usize(..longest));
            let (mut to, mut expected) = ([0; 40_100], [0; 40_100]);
            streaming(&mut to[at..at + len], &from[source..source + len]);
            expected[at..at + len].copy_from_slice(&from[source..source + len]);
            assert_eq!(to, expected);
        }
    }

    #[test]
    fn a_gather_reads_like_the_concatenation() {
        let mut rng = fastrand::Rng::with_seed(8);
        let pieces: Vec<Vec<u8>> = (0..50)
            .map(|_| (0..rng.usize(..9)).map(|_| rng.u8(..)).collect())
            .collect();
        let (gather, whole) = (
            Gather::new(pieces.iter().map(Vec::as_slice).collect()),
            pieces.concat(),
        );
        for _ in 0..500 {
            let offset = rng.usize(..=whole.len());
            let mut to = vec![0; rng.usize(..=whole.len() - offset)];
            gather.read(offset, &mut to, Stores::Streaming);
            assert_eq!(to, whole[offset..offset + to.len()]);
        }
    }
}
