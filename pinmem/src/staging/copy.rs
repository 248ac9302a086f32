//! Copies between ordinary memory and a chunk.
#![allow(unsafe_code)]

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
}
