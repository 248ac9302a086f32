//! How much memory it would take to pin a range that is already mapped, on Linux.
//!
//! That a page is in RAM does not settle it. The kernel pins a page of a private mapping only after
//! giving the process a copy of its own, so a cached file and the shared page of zeros both cost
//! their full size. A page of a shared mapping is pinned where it is.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::geteuid;

use super::limits::Demand;
use super::mappings;
use super::maps::{self, Mapping};
use super::pages::{self, Pages, page_size};
use super::sharing::Sharing;
use crate::flags::HugePages;

/// What pinning `range` would take. A part that is not mapped, or of which the system tells
/// nothing, counts as nothing and is left to the driver.
pub(crate) fn demand(range: &Range<usize>) -> Demand {
    let page = page_size();
    let range = range.start - range.start % page..range.end.saturating_add(page - 1) / page * page;
    let mut demand = Demand::default();
    for mapping in mappings::overlapping_in_detail(&range) {
        // Hugetlb pages come from a pool of their own, and a lack of them gives an error.
        if mapping.page_size.is_some_and(|size| size > page) {
            continue;
        }
        let part = mapping.part(&range);
        if let Some(in_place) = pinned_in_place(&mapping, &part) {
            demand.new_bytes += part.len() - in_place;
            demand.cached_bytes += if mapping.is_page_cache() { in_place } else { 0 };
        }
    }
    demand
}

/// How many bytes of `part` can be pinned without new memory.
fn pinned_in_place(mapping: &Mapping, part: &Range<usize>) -> Option<usize> {
    let claimed = pages::resident_bytes(part)?;
    // Without `pagemap`, as under gVisor, the figure for the whole mapping is the best bound.
    let at_most = || claimed.min(mapping.own_bytes.unwrap_or(usize::MAX));
    let in_page_tables = || in_page_tables(part, mapping.shared).unwrap_or_else(at_most);
    if !mapping.shared {
        return Some(in_page_tables());
    }
    // Only `mincore` sees cached pages that this process has not touched. Where it will not tell,
    // it calls every page resident: under gVisor, and for a file that the user may not write.
    let file = fs::metadata(&mapping.path).ok();
    let file = file.filter(|file| file.ino() == mapping.file.inode);
    let may_write = mapping.writable
        || maps::is_nameless_memory(&mapping.path)
        || file.as_ref().is_some_and(|file| {
            file.uid() == geteuid().as_raw()
                || accessat(CWD, &mapping.path, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
        });
    if claimed < part.len() || (may_write && mincore_sees_absent_pages()) {
        return Some(claimed);
    }
    // A file that lives in memory has a page for every block, so only its holes are missing.
    let holes = |file: fs::Metadata| file.len().saturating_sub(file.blocks() * 512) as usize;
    let missing = file.filter(|_| !mapping.on_disk).map_or(usize::MAX, holes);
    Some(in_page_tables().max(part.len().saturating_sub(missing)))
}

fn mincore_sees_absent_pages() -> bool {
    Pages::map(1, 1, HugePages::Off, Sharing::Private).is_ok_and(|untouched| {
        let start = untouched.start().addr().get();
        pages::resident_bytes(&(start..start + page_size())) == Some(0)
    })
}

/// The bytes of `part` that the process's page tables lead to. In a private mapping only anonymous
/// pages that no other process shares are counted.
fn in_page_tables(part: &Range<usize>, shared: bool) -> Option<usize> {
    // `pagemap` has 64 bits for each page. These are from the kernel's admin-guide/mm/pagemap.
    const PRESENT: u64 = 1 << 63;
    const OF_A_FILE: u64 = 1 << 61;
    const EXCLUSIVE: u64 = 1 << 56;
    let (mask, wanted) = match shared {
        true => (PRESENT, PRESENT),
        false => (PRESENT | EXCLUSIVE | OF_A_FILE, PRESENT | EXCLUSIVE),
    };
    let pagemap = File::open("/proc/self/pagemap").ok()?;
    let (first, end) = (part.start / page_size(), part.end / page_size());
    let (mut batch, mut count) = (vec![0u64; pages::PAGES_PER_QUERY], 0);
    for page in (first..end).step_by(batch.len()) {
        let entries = &mut batch[..pages::PAGES_PER_QUERY.min(end - page)];
        let offset = (page * size_of::<u64>()) as u64;
        pagemap
            .read_exact_at(bytemuck::cast_slice_mut(entries), offset)
            .ok()?;
        count += entries.iter().filter(|&bits| bits & mask == wanted).count();
    }
    Some(count * page_size())
}
