//! Parses the kernel's list of the process's mappings, `/proc/self/maps`.

use std::ops::Range;

/// One mapping of the process.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Mapping {
    pub range: Range<usize>,
    pub readable: bool,
    pub writable: bool,
    pub shared: bool,
    /// Whether it maps a file that does not live in memory, as those of tmpfs and hugetlbfs do.
    pub on_disk: bool,
    pub path: String,
    pub file: FileId,
    /// Where in the file it starts.
    pub offset: u64,
    /// From `smaps` only: the size of its pages, which is larger for hugetlb pages alone.
    pub page_size: Option<usize>,
    /// From `smaps` only: its bytes in the page tables, or if it is private the anonymous ones.
    pub own_bytes: Option<usize>,
}

/// Tells one file from another. It is all zeros for anonymous memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl Mapping {
    /// The part of `range` that lies in this mapping.
    pub fn part(&self, range: &Range<usize>) -> Range<usize> {
        self.range.start.max(range.start)..self.range.end.min(range.end)
    }

    /// Whether pinning it pins page cache, which the kernel could otherwise reclaim.
    pub fn is_page_cache(&self) -> bool {
        self.on_disk && self.shared
    }
}

/// The mappings that overlap `wanted`, from the text of `maps` or `smaps` and of `mountinfo`, which
/// few mappings need.
pub(crate) fn parse<'a>(
    maps: &str,
    mounts: &dyn Fn() -> &'a str,
    wanted: &Range<usize>,
) -> Vec<Mapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mapping = |line| {
        let mut fields = str::splitn(line, 6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let range = hex(start)? as usize..hex(end)? as usize;
        if range.end <= wanted.start || wanted.end <= range.start {
            return None;
        }
        let (access, offset) = (fields.next()?, hex(fields.next()?)?);
        let (major, minor) = fields.next()?.split_once(':')?;
        let (major, minor, inode) = (hex(major)?, hex(minor)?, fields.next()?.parse().ok()?);
        let path = fields.next().unwrap_or("").trim_start();
        Some(Mapping {
            range,
            readable: access.contains('r'),
            writable: access.contains('w'),
            shared: access.contains('s'),
            // Every file system in memory has major number zero, but so have overlayfs, btrfs and
            // NFS. Only the mount tells them apart.
            on_disk: inode != 0 && !(major == 0 && in_memory(path, minor, mounts())),
            path: path.to_owned(),
            file: FileId {
                device: major << 32 | minor,
                inode,
            },
            offset,
            ..Mapping::default()
        })
    };
    // In `smaps`, each mapping's line is followed by lines such as "Rss:   8 kB".
    let as_figure = |line| str::split_once(line, ':').filter(|(name, _)| !name.contains(' '));
    let (mut lines, mut found) = (maps.lines().peekable(), Vec::new());
    while let Some(line) = lines.next() {
        let Some(mut mapping) = mapping(line) else {
            continue;
        };
        while let Some((name, value)) = lines.peek().and_then(|&line| as_figure(line)) {
            let kib = value.trim_end_matches("kB").trim().parse::<usize>().ok();
            let bytes = kib.map(|kib| kib.saturating_mul(1024));
            match (name, mapping.shared) {
                ("KernelPageSize", _) => mapping.page_size = bytes,
                ("Rss", true) | ("Anonymous", false) => mapping.own_bytes = bytes,
                _ => {}
            }
            lines.next();
        }
        found.push(mapping);
    }
    found
}

fn in_memory(path: &str, minor: u64, mounts: &str) -> bool {
    let device = format!("0:{minor}");
    let mut mounts = mounts.lines();
    match mounts.find(|mount| mount.split(' ').nth(2) == Some(&device)) {
        Some(mount) => [" - tmpfs ", " - hugetlbfs ", " - ramfs "]
            .iter()
            .any(|kind| mount.contains(kind)),
        None => is_nameless_memory(path),
    }
}

/// Whether `path` is what the kernel shows for shared memory that is in no mounted file system.
pub(crate) fn is_nameless_memory(path: &str) -> bool {
    let names = ["/memfd:", "/dev/zero", "/SYSV", "/anon_hugepage"];
    names.iter().any(|name| path.starts_with(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &str = "\
1000-2000 r--p 00000000 fe:00 77                         /data/my model.bin
2000-3000 rw-p 00000000 00:00 0 
3000-4000 r--p 00000000 00:1a 5                          /dev/shm/x
4000-5000 r--s 00000000 00:2b 6                          /app/weights
5000-6000 rw-s 00000000 00:01 9                          /memfd:x (deleted)
";
    const MOUNTS: &str = "\
30 1 0:26 / /dev/shm rw - tmpfs shm rw
31 1 0:43 / / rw - overlay overlay rw
";

    #[test]
    fn disk_files_are_told_from_memory() {
        let found = parse(MAPS, &|| MOUNTS, &(0x1fff..0x5001));
        let files: Vec<_> = found
            .iter()
            .map(|m| m.on_disk.then_some(&*m.path))
            .collect();
        let expected = [
            Some("/data/my model.bin"),
            None,
            None,
            Some("/app/weights"),
            None,
        ];
        assert_eq!(files, expected);
        assert!(!found[0].writable && !found[0].shared && found[3].shared && found[4].writable);
    }

    #[test]
    fn each_figure_of_smaps_goes_to_its_own_mapping() {
        let figures = |(n, line)| {
            format!(
                "{line}\nKernelPageSize: {n} kB\nRss:  1{n} kB\nAnonymous:  2{n} kB\nVmFlags: rd\n"
            )
        };
        let smaps: String = MAPS.lines().enumerate().map(figures).collect();
        let found = parse(&smaps, &|| MOUNTS, &(0x3000..0x5000));
        let found: Vec<_> = found.iter().map(|m| [m.page_size, m.own_bytes]).collect();
        let expected = [[2, 22], [3, 13]].map(|kib| kib.map(|kib| Some(kib * 1024)));
        assert_eq!(found, expected);
    }

    #[test]
    fn only_overlapping_mappings_are_returned() {
        let found = parse(MAPS, &|| MOUNTS, &(0x2000..0x3000));
        assert_eq!(found.len(), 1);
        assert_eq!(found[0].range, 0x2000..0x3000);
    }

    #[test]
    fn a_damaged_line_does_not_disturb_the_next() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (first, rest) = MAPS.split_once('\n').unwrap();
        let expected = parse(rest, &|| MOUNTS, &(0..usize::MAX));
        for _ in 0..500 {
            let keep = |_: &char| rng.u8(..5) > 0;
            let damaged: String = first.chars().filter(keep).collect();
            let found = parse(&format!("{damaged}\n{rest}"), &|| MOUNTS, &(0..usize::MAX));
            assert!(found.ends_with(&expected));
        }
    }
}
