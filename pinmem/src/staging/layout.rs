//! Chooses the sizes that a staged transfer is cut into.
//!
//! The ring is cut into chunks, and each chunk carries one piece of the data at a time. Every copy
//! leaves a gap on the link, so pieces are large and the GPU copies each one whole. A ring with a
//! large piece for every thread would not fit in the CPU's shared cache, so the CPU's work on a
//! piece is cut again into slices, and all threads work on the same few chunks.
//!
//! The sizes were tuned with `pinmem-cli bench stage` on several H100 and H200 hosts with Xeons.

use super::copy::Stores;
use crate::size::MIB;

/// Pieces and slices start on multiples of this, or of a direct file's larger block size.
pub(super) const ALIGN: usize = 4096;

/// The sizes of one transfer's parts, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChunkLayout {
    pub total: usize,
    pub ring: usize,
    pub piece: usize,
    pub slice: usize,
    /// The CPU fills the ring through its caches for the data before this position, and past them
    /// for the rest. A download has 0, since its destination may be far larger than the caches.
    pub cached_until: usize,
    /// How many cached pieces are held back from the GPU while there are others to fill.
    pub held_back: usize,
    /// The chunk that carries the first piece. The rest follow it round the ring.
    pub first_chunk: usize,
}

impl ChunkLayout {
    /// A layout in which the CPU writes past its caches. Pieces and slices start on multiples of
    /// `align`, and `ring` is one.
    pub fn new(total: usize, ring: usize, threads: usize, align: usize) -> Self {
        let aligned = |bytes: usize| (bytes / align).max(1) * align;
        // The CPU and the GPU overlap on all pieces but one, so the data should make eight and the
        // ring hold four. The limits keep the gaps on the link few, and the ring in the cache.
        let piece = aligned((total / 8).clamp(256 << 10, 4 * MIB).min(ring / 4));
        // With four slices for each thread, a slow thread holds up little. Every slice takes the
        // job's lock, which sets the lower limit. The upper one lets eight threads share a piece,
        // or sixteen where the wait for the first piece is a large part of the whole.
        let largest = if is_long(total, ring) {
            512 << 10
        } else {
            256 << 10
        };
        let slice = aligned((total / threads / 4).clamp(64 << 10, largest).min(piece));
        Self {
            total,
            ring,
            piece,
            slice,
            cached_until: 0,
            held_back: 0,
            first_chunk: 0,
        }
    }

    /// Has an upload go through the caches for the data before `position`, and hold those pieces
    /// back for a while.
    pub fn caching(self, position: usize) -> Self {
        // The GPU is slow to read lines that are still in a core's own cache. While a filled piece
        // waits, later ones push its lines out to the shared cache. The link is idle until the first
        // piece is let go, so three chunks in eight wait in a long transfer and one in a short one.
        let eighths = if is_long(self.total, self.ring) { 3 } else { 1 };
        Self {
            cached_until: position,
            held_back: self.chunks() * eighths / 8,
            ..self
        }
    }

    /// Starts a download at `cursor` in the ring, and moves that to where the download ends.
    ///
    /// The GPU is slow to write lines that a core has just read, so a short download should not use
    /// the chunks of the one before. On an H100 host, that made downloads of 4 and 16 MiB 2.2 times
    /// as fast when they followed each other.
    pub fn starting_at(mut self, cursor: &mut usize) -> Self {
        self.first_chunk = cursor.div_ceil(self.piece) % self.chunks();
        *cursor = self.chunk_start(self.total.div_ceil(self.piece));
        self
    }

    /// Where in the ring a chunk starts. Chunks are numbered from the first piece's.
    pub fn chunk_start(&self, chunk: usize) -> usize {
        (self.first_chunk + chunk) % self.chunks() * self.piece
    }

    /// The chunk that holds a byte of the ring.
    pub fn chunk_at(&self, in_ring: usize) -> usize {
        (in_ring / self.piece + self.chunks() - self.first_chunk) % self.chunks()
    }

    pub fn stores_at(&self, position: usize) -> Stores {
        match position < self.cached_until {
            true => Stores::Cached,
            false => Stores::Streaming,
        }
    }

    pub fn chunks(&self) -> usize {
        self.ring / self.piece
    }
}

/// Whether the data goes round the ring so often that the first and last rounds matter little.
pub(super) fn is_long(total: usize, ring: usize) -> bool {
    total / 4 > ring
}
