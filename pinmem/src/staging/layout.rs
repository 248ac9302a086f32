//! Chooses the sizes that a staged transfer is cut into.
//!
//! The ring is cut into chunks, and each chunk carries one piece of the data at a time. Every copy
//! leaves a gap on the link, so pieces are large and the GPU copies each one whole. A ring with a
//! large piece for every thread would not fit in the CPU's shared cache, so the CPU's work on a
//! piece is cut again into slices, and all threads work on the same few chunks.
//!
//! The sizes were tuned with `pinmem-cli bench stage` on several H100 and H200 hosts with Xeons.

use crate::size::MIB;

/// Pieces and slices start on multiples of this, which suits pages and direct I/O.
pub(super) const ALIGN: usize = 4096;

/// The sizes of one transfer's parts, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChunkLayout {
    pub total: usize,
    pub ring: usize,
    pub piece: usize,
    pub slice: usize,
    /// How many filled pieces are held back from the GPU while there are others to fill.
    pub held_back: usize,
}

impl ChunkLayout {
    /// `ring` is a multiple of [`ALIGN`]. `cached` says that the CPU fills it through its caches.
    pub fn new(total: usize, ring: usize, threads: usize, cached: bool) -> Self {
        let aligned = |bytes: usize| (bytes / ALIGN).max(1) * ALIGN;
        // The CPU and the GPU overlap on all pieces but one, so the data should make eight and the
        // ring hold four. The limits keep the gaps on the link few, and the ring in the cache.
        let piece = aligned((total / 8).clamp(256 << 10, 4 * MIB).min(ring / 4));
        let is_long = total / 4 > ring;
        // With four slices for each thread, a slow thread holds up little. Every slice takes the
        // job's lock, which sets the lower limit. The upper one lets eight threads share a piece,
        // or sixteen where the wait for the first piece is a large part of the whole.
        let largest = if is_long { 512 << 10 } else { 256 << 10 };
        let slice = aligned((total / threads / 4).clamp(64 << 10, largest).min(piece));
        // The GPU is slow to read lines that are still in a core's own cache. While a filled piece
        // waits, later ones push its lines out to the shared cache. The link is idle until the first
        // piece is let go, so three chunks in eight wait in a long transfer and one in a short one.
        let eighths = if is_long { 3 } else { 1 };
        let held_back = if cached {
            ring / piece * eighths / 8
        } else {
            0
        };
        Self {
            total,
            ring,
            piece,
            slice,
            held_back,
        }
    }
}
