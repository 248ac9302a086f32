//! Copies many ranges out of a file in one call, through a mapping that only the kernel reads.
//!
//! A process that touches a mapping beyond the end of its file gets `SIGBUS`, and another process can
//! cut the file short at any time. The kernel, asked to copy from there, only stops short.
#![allow(unsafe_code)]

use std::fs::File;

/// All of a file, as long as it was when it was mapped.
#[cfg(target_os = "linux")]
pub(crate) struct FileMapping {
    address: usize,
    bytes: usize,
}

#[cfg(target_os = "linux")]
impl FileMapping {
    pub fn new(file: &File) -> Option<Self> {
        use rustix::mm::{MapFlags, ProtFlags, mmap};

        let (anywhere, bytes) = (std::ptr::null_mut(), file.metadata().ok()?.len() as usize);
        // SAFETY: the mapping is new, and no reference into it is ever made.
        let start = unsafe { mmap(anywhere, bytes, ProtFlags::READ, MapFlags::SHARED, file, 0) };
        let address = start.ok()?.expose_provenance();
        Some(Self { address, bytes })
    }

    /// Copies these ranges of `file`, each an offset and a size, to `to`, end to end. Says how many
    /// bytes of `to` are right, which after any trouble is fewer than all.
    pub fn read(
        &self,
        file: &File,
        ranges: impl Iterator<Item = (u64, usize)>,
        to: &mut [u8],
    ) -> usize {
        let is_mapped = |&(offset, bytes): &(u64, usize)| {
            offset.saturating_add(bytes as u64) <= self.bytes as u64
        };
        let mut ranges = ranges.take_while(is_mapped).fuse();
        let (mut from, mut done, mut end) = (Vec::new(), 0, 0);
        loop {
            from.clear();
            for (offset, iov_len) in ranges.by_ref().take(libc::UIO_MAXIOV as usize) {
                let iov_base =
                    std::ptr::with_exposed_provenance_mut(self.address + offset as usize);
                from.push(libc::iovec { iov_base, iov_len });
                end = end.max(offset + iov_len as u64);
            }
            let dest = &mut to[done..][..from.iter().map(|range| range.iov_len).sum()];
            let dest = libc::iovec {
                iov_base: dest.as_mut_ptr().cast(),
                iov_len: dest.len(),
            };
            // SAFETY: the kernel reads only the mapping, and writes only `dest`, which is ours.
            let copy = || unsafe {
                libc::process_vm_writev(libc::getpid(), from.as_ptr(), from.len() as _, &dest, 1, 0)
            };
            if from.is_empty() || copy() != dest.iov_len as isize {
                break;
            }
            done += dest.iov_len;
        }
        // What lies past the end of a file in its last page reads as zeros, with no error.
        let is_whole = file.metadata().is_ok_and(|now| now.len() >= end);
        if is_whole { done } else { 0 }
    }
}

#[cfg(target_os = "linux")]
impl Drop for FileMapping {
    fn drop(&mut self) {
        let Self { address, bytes } = *self;
        let unmap = move || {
            let start = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: we mapped it, nothing refers to it, and only one of the two calls below runs.
            let _ = unsafe { rustix::mm::munmap(start, bytes) };
        };
        // Unmapping takes one thread 1.5 to 30 ms for each GiB that was read from, by the size of the
        // page cache's pages. That can be longer than all threads took to copy.
        let spawn = || {
            std::thread::Builder::new()
                .name("pinmem-unmap".into())
                .spawn(unmap)
        };
        if bytes < 256 << 20 || super::signals::blocked_in(spawn).is_err() {
            unmap();
        }
    }
}

/// Other systems have no such call.
#[cfg(not(target_os = "linux"))]
pub(crate) enum FileMapping {}

#[cfg(not(target_os = "linux"))]
impl FileMapping {
    pub fn new(_: &File) -> Option<Self> {
        None
    }

    pub fn read(&self, _: &File, _: impl Iterator<Item = (u64, usize)>, _: &mut [u8]) -> usize {
        match *self {}
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_mapping_goes_whatever_its_size() {
        for bytes in [1 << 20, 1 << 30] {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(bytes).unwrap();
            let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
            let is_mapped = || maps().contains(file.path().file_name().unwrap().to_str().unwrap());
            let (mapping, start) = (FileMapping::new(file.as_file()), Instant::now());
            assert!(is_mapped());
            drop(mapping);
            while is_mapped() {
                assert!(start.elapsed() < Duration::from_secs(60));
            }
        }
    }
}
