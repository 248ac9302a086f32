//! Reads and writes any range of a file, even one that was opened for direct I/O.
//!
//! Direct I/O takes only whole blocks, at aligned places in the file and in memory. The caller lays
//! data out in the ring as it lies within the file's blocks, so all of a range can go directly but
//! a partial block at either end.

use std::cell::Cell;
use std::fs::File;
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{FileExt, MetadataExt};
#[cfg(windows)]
use std::os::windows::fs::FileExt;

use super::copy::Stores;
use super::io::{ENDED, FULL, Outcome, repeat};
use super::tuning::ALIGN;
use crate::error::{Error, Result};
use crate::os::files;

/// A file, with what a transfer must know of it.
#[derive(Clone, Copy)]
pub(super) struct OpenFile<'a> {
    pub file: &'a File,
    /// The same for every handle of one file on Unix, and elsewhere for one handle.
    pub identity: (u64, u64),
    /// The size of its blocks if it is open for direct I/O: a power of two, and at least [`ALIGN`].
    pub block: Option<usize>,
    /// Whether writes go to the end of the file, wherever they are aimed.
    pub appends: bool,
}

impl<'a> OpenFile<'a> {
    pub fn inspect(file: &'a File) -> Result<Self> {
        #[cfg(unix)]
        let identity = {
            let metadata = file.metadata().map_err(|cause| Error::io("fstat", cause))?;
            (metadata.dev(), metadata.ino())
        };
        #[cfg(not(unix))]
        let identity = (0, std::ptr::from_ref(file).addr() as u64);
        let flags = files::flags(file).map_err(|cause| Error::io("fcntl", cause))?;
        Ok(Self {
            file,
            identity,
            block: flags.direct_align.map(|align| align.max(ALIGN)),
            appends: flags.append,
        })
    }

    /// For a direct file, `to` lies as far past a multiple of its block size as `offset` does.
    pub fn read(&self, offset: u64, to: &mut [u8], stores: Stores) -> Outcome {
        thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

        // Direct I/O involves no stores of the CPU's.
        if stores == Stores::Cached || self.block.is_some() {
            return self.read_in_place(offset, to);
        }
        // The kernel copies through the caches, so it gets a buffer that stays in this core's, and
        // we copy on from there. A thread that is ending may have lost its buffer, and then makes
        // one for the call.
        let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
        scratch.resize(scratch.len().max(to.len() + ALIGN), 0);
        // Windows does not tell us of an unbuffered file, which needs the alignment that `to` has.
        let skew = to.as_ptr().addr().wrapping_sub(scratch.as_ptr().addr()) % ALIGN;
        let buffer = &mut scratch[skew..skew + to.len()];
        let outcome = self.read_in_place(offset, buffer);
        let read = outcome.as_ref().map_or_else(|it| it.offset, |()| to.len());
        stores.copy(&mut to[..read], &buffer[..read]);
        _ = SCRATCH.try_with(|cell| cell.set(scratch));
        outcome
    }

    fn read_in_place(&self, offset: u64, to: &mut [u8]) -> Outcome {
        repeat("read", to.len(), ENDED, |done| {
            let (offset, to) = (offset + done as u64, &mut to[done..]);
            let (len, skew) = self.next_step(offset, to.len());
            let Some((skew, size)) = skew.zip(self.block) else {
                return read_at(self.file, &mut to[..len], offset);
            };
            let mut room = vec![0; 2 * size];
            let start = room.as_ptr().addr().wrapping_neg() % size;
            let block = &mut room[start..start + size];
            let end = read_at(self.file, block, offset - skew as u64)?;
            let count = end.saturating_sub(skew).min(len);
            to[..count].copy_from_slice(&block[skew..skew + count]);
            Ok(count)
        })
    }

    /// For a direct file, `from` lies as far past a multiple of its block size as `offset` does.
    pub fn write(&self, offset: u64, from: &[u8]) -> Outcome {
        repeat("write", from.len(), FULL, |done| {
            let (offset, from) = (offset + done as u64, &from[done..]);
            let (len, skew) = self.next_step(offset, from.len());
            let write = || write_at(self.file, &from[..len], offset);
            // Writing a partial block whole would need the right to read the rest of it, could
            // undo another writer's change there, and could lengthen the file. The page cache has
            // none of those problems, so such a block goes through it, as in `dd`.
            let cached = || files::without_direct(self.file, write);
            if skew.is_some() {
                return cached();
            }
            // A limit on the file's size cuts a write short, and "invalid" is all that direct I/O
            // then says. Through the page cache the write either works or fails with its real cause.
            write().or_else(|cause| match (cause.kind(), self.block) {
                (io::ErrorKind::InvalidInput, Some(_)) => cached(),
                _ => Err(cause),
            })
        })
    }

    /// How many of `len` bytes at `offset` one call can move. If they are only part of a direct
    /// file's block, also how far into the block they start.
    fn next_step(&self, offset: u64, len: usize) -> (usize, Option<usize>) {
        let Some(block) = self.block else {
            return (len, None);
        };
        match (offset % block as u64) as usize {
            0 if len >= block => (len / block * block, None),
            skew => (len.min(block - skew), Some(skew)),
        }
    }
}

/// Fills `to` from `offset` in a file that is not direct, whatever the file's own position is.
#[cfg(feature = "safetensors")]
pub(crate) fn read_exact_at(file: &File, offset: u64, to: &mut [u8]) -> Result<()> {
    let read = OpenFile::inspect(file)?.read_in_place(offset, to);
    read.map_err(|failure| failure.error)
}

fn read_at(file: &File, to: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return file.read_at(to, offset);
    #[cfg(windows)]
    return file.seek_read(to, offset);
}

fn write_at(file: &File, from: &[u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return file.write_at(from, offset);
    #[cfg(windows)]
    return file.seek_write(from, offset);
}
