//! Checks a file's header before the system's loader gets the file. The loader blocks on a pipe,
//! crashes on a truncated library, and reports a library for another processor as missing.

use crate::attempt::Outcome;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

/// How much of a file is read. Linkers put the headers first, and this holds 72 ELF segment headers.
const HEAD_BYTES: u64 = 4096;

/// The absolute path of the file behind `path`, if it looks like a library for this machine.
pub(crate) fn check(path: &Path) -> Result<PathBuf, Outcome> {
    let unreadable = |error: io::Error| Outcome::Unloadable(error.to_string());
    let real = fs::canonicalize(path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => unreadable(error),
        _ if path.is_symlink() => Outcome::BrokenLink,
        ErrorKind::NotFound | ErrorKind::NotADirectory => Outcome::NotFound,
        _ => unreadable(error),
    })?;
    let metadata = fs::metadata(&real).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(Outcome::NotALibrary);
    }
    let mut head = Vec::new();
    File::open(&real)
        .and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head))
        .map_err(unreadable)?;
    if head.is_empty() {
        return Err(Outcome::Empty);
    }
    let native = if cfg!(windows) {
        pe_is_native(&head)
    } else {
        elf_is_native(&head, metadata.len())
    };
    match native {
        Some(true) => Ok(real),
        Some(false) => Err(Outcome::WrongArchitecture),
        None => Err(Outcome::NotALibrary),
    }
}

/// The little-endian number of `size` bytes at `offset`.
pub(crate) fn read_le(bytes: &[u8], offset: u64, size: usize) -> Option<u64> {
    let mut value = [0; 8];
    value[..size].copy_from_slice(bytes.get(offset as usize..)?.get(..size)?);
    Some(u64::from_le_bytes(value))
}

/// Whether `head` starts an ELF file for this machine. Gives `None` if it is no ELF file, or if its
/// segments do not lie within the `length` of the file. The offsets are those of `man 5 elf`.
pub(crate) fn elf_is_native(head: &[u8], length: u64) -> Option<bool> {
    const CLASS_64: u8 = 2;
    const SEGMENT_ENTRY: u64 = 56;
    let class = *head.strip_prefix(b"\x7fELF")?.first()?;
    let machine = read_le(head, 18, 2)?;
    // These are EM_X86_64 and EM_AARCH64.
    let foreign = cfg!(target_arch = "x86_64") && machine != 62
        || cfg!(target_arch = "aarch64") && machine != 183;
    if class != CLASS_64 || foreign {
        return Some(false);
    }
    // The table of segments is at `e_phoff`, and has `e_phnum` entries.
    let (table, count) = (read_le(head, 32, 8)?, read_le(head, 56, 2)?);
    let mut end = table.checked_add(count * SEGMENT_ENTRY)?;
    for index in 0..count {
        let Some(entry) = head.get((table + index * SEGMENT_ENTRY) as usize..) else {
            break;
        };
        // A segment takes `p_filesz` bytes of the file, from `p_offset`.
        if let (Some(offset), Some(size @ 1..)) = (read_le(entry, 8, 8), read_le(entry, 32, 8)) {
            end = end.max(offset.checked_add(size)?);
        }
    }
    (end <= length).then_some(true)
}

/// Whether `head` starts a 64-bit Windows image. Gives `None` if it is no Windows image.
pub(crate) fn pe_is_native(head: &[u8]) -> Option<bool> {
    const MAGIC_64: u64 = 0x20b;
    // The DOS header points to the PE header, which has the magic number 24 bytes in.
    let header = head.get(read_le(head, 60, 4)? as usize..)?;
    (head.starts_with(b"MZ") && header.starts_with(b"PE\0\0"))
        .then_some(read_le(header, 24, 2)? == MAGIC_64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A 64-bit ELF header for this machine, with segments of these offsets and sizes.
    fn elf(segments: &[(u64, u64)]) -> Vec<u8> {
        let mut head = vec![0; 64 + 56 * segments.len()];
        head[..5].copy_from_slice(b"\x7fELF\x02");
        head[18] = if cfg!(target_arch = "aarch64") {
            183
        } else {
            62
        };
        (head[32], head[56]) = (64, segments.len() as u8);
        for (entry, (offset, size)) in head[64..].chunks_mut(56).zip(segments) {
            entry[8..16].copy_from_slice(&offset.to_le_bytes());
            entry[32..40].copy_from_slice(&size.to_le_bytes());
        }
        head
    }

    #[test]
    fn an_elf_file_must_hold_its_last_segment_whatever_its_header_says() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let segments: Vec<_> = (0..random.usize(1..9))
                .map(|_| (random.u64(..1 << 40), random.u64(4096..1 << 30)))
                .collect();
            let end = segments
                .iter()
                .map(|(offset, size)| offset + size)
                .max()
                .unwrap();
            let mut head = elf(&segments);
            assert_eq!(elf_is_native(&head, end), Some(true));
            assert_eq!(elf_is_native(&head, end - 1), None);

            let start = random.usize(..head.len() - 8);
            head[start..start + 8].fill(random.u8(250..));
            head.truncate(random.usize(..=head.len()));
            assert_ne!(elf_is_native(&head, 0), Some(true));
            assert_eq!(pe_is_native(&head), None);
        }
    }

    #[test]
    fn a_windows_image_must_be_64_bit() {
        let mut head = vec![0; 256];
        head[..2].copy_from_slice(b"MZ");
        head[60] = 128;
        head[128..130].copy_from_slice(b"PE");
        for (magic, native) in [(0x20b_u16, true), (0x10b, false)] {
            head[152..154].copy_from_slice(&magic.to_le_bytes());
            assert_eq!(pe_is_native(&head), Some(native));
        }
    }
}
