//! The libraries that Linux lists: in the loader's cache, and in a process's memory map.

use crate::file_header::read_le;

/// The paths in the contents of `/etc/ld.so.cache`, in the loader's order of preference.
///
/// After the magic text the header gives the number of entries. Each entry has, 8 bytes in, the
/// offset of its path from the start of the header (`struct cache_file_new` in glibc).
pub(super) fn loader_cache_paths(file: &[u8]) -> Vec<&str> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    const HEADER: usize = 48;
    const ENTRY: usize = 24;
    // Before glibc 2.32 a table in an older format comes first, so the header is searched for.
    let Some(start) = file.windows(MAGIC.len()).position(|bytes| bytes == MAGIC) else {
        return Vec::new();
    };
    let table = &file[start..];
    let count = read_le(table, MAGIC.len() as u64, 4).unwrap_or(0);
    let entries = table
        .get(HEADER..)
        .unwrap_or_default()
        .chunks_exact(ENTRY)
        .take(count as usize);
    let path = |entry| {
        let text = table.get(read_le(entry, 8, 4)? as usize..)?;
        std::ffi::CStr::from_bytes_until_nul(text)
            .ok()?
            .to_str()
            .ok()
    };
    entries
        .filter_map(path)
        .filter(|path| path.starts_with('/'))
        .collect()
}

/// The files in the contents of `/proc/self/maps`. A library has a line for each of its segments, so
/// neighbouring lines with the same file count once.
pub(super) fn mapped_files(maps: &str) -> Vec<&str> {
    let mut files: Vec<_> = maps
        .lines()
        .filter_map(|line| line.get(line.find('/')?..))
        .collect();
    files.dedup();
    files
}
