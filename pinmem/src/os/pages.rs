//! Private anonymous mappings on Linux.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::{fs, io};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
pub(crate) use rustix::param::page_size;

use super::cgroup::field;
use super::parallel::HUGE_PAGE;
use crate::error::{Error, ErrorKind, Result};
use crate::flags::HugePages;
use crate::size::Size;

/// Zeroed memory of our own, unmapped on drop. No page is touched yet.
pub(crate) struct Pages {
    base: *mut libc::c_void,
    len: usize,
    /// The first aligned byte, at or after `base`.
    start: NonNull<u8>,
}

// SAFETY: a mapping belongs to the process, and `Pages` gives no access to its contents.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps at least `bytes` (not zero, at most `isize::MAX`), aligned to `align`.
    pub fn map(bytes: usize, align: usize, huge: HugePages) -> Result<Self> {
        let (unit, align, flags) = match huge {
            HugePages::Off => (page_size(), align, MapFlags::empty()),
            HugePages::Transparent => (page_size(), align.max(HUGE_PAGE), MapFlags::empty()),
            HugePages::Hugetlb => (hugetlb_size(), align, MapFlags::HUGETLB),
        };
        // The slack that alignment needs is never touched, so it costs address space only.
        let len = bytes.next_multiple_of(unit) + align.saturating_sub(unit);
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            flags | MapFlags::PRIVATE,
        );
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) };
        let base = base.map_err(|errno| {
            let (error, size) = (Error::io("mmap", errno.into()), Size::of(len));
            match huge {
                HugePages::Hugetlb => error.note(format_args!(
                    "the hugetlb pool needs {size} free: raise vm.nr_hugepages, \
                     or use HugePages::Transparent"
                )),
                _ => error.note(format_args!("asked for {size}")),
            }
        })?;
        let start = base.cast::<u8>().map_addr(|at| at.next_multiple_of(align));
        let start = NonNull::new(start).expect("`mmap` never chooses address zero");
        let pages = Self { base, len, start };
        // `fork` copies pinned pages at once, which takes seconds, so the child must not get them.
        // A hole in their place could be filled by the child's next mapping under a live slice, so
        // they are wiped instead, except where hugetlb pages or an old kernel cannot be.
        if huge == HugePages::Hugetlb || !pages.advise(Advice::LinuxWipeOnFork) {
            pages.advise(Advice::LinuxDontFork);
        }
        match huge {
            HugePages::Off => pages.advise(Advice::LinuxNoHugepage),
            HugePages::Transparent => pages.advise(Advice::LinuxHugepage),
            HugePages::Hugetlb => true,
        };
        Ok(pages)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Leaves the mapping out of core dumps.
    pub fn exclude_from_dumps(&self) {
        self.advise(Advice::LinuxDontDump);
    }

    /// Gives the pages at these offsets back to the system. Unmapping does that too, but for the
    /// whole mapping in one go, during which other threads cannot map memory.
    ///
    /// # Safety
    /// The offsets lie within the bytes that were asked for, and nothing uses those pages any more.
    pub unsafe fn discard(&self, offsets: Range<usize>) {
        // SAFETY: the caller's promise. Pages that the kernel refuses go when they are unmapped.
        let _ = unsafe {
            let start = self.start.add(offsets.start).as_ptr().cast();
            mm::madvise(start, offsets.len(), Advice::LinuxDontNeed)
        };
    }

    /// Asks that pages come from NUMA node `node` while it has any.
    pub fn prefer_node(&self, node: u32) -> Result<()> {
        // Linux can be built for 1,024 nodes at most, and the mask has a bit for each.
        let mut mask = [0u64; 16];
        let word = mask.get_mut(node as usize / 64);
        *word.ok_or_else(|| Error::invalid(format!("there is no NUMA node {node}")))? =
            1 << (node % 64);
        let (bits, mask) = (mask.len() * 64 + 1, mask.as_ptr());
        let (base, len, mode) = (self.base, self.len, libc::MPOL_PREFERRED as usize);
        // SAFETY: the range is our own mapping, and the kernel reads `bits - 1` bits of the mask.
        if unsafe { libc::syscall(libc::SYS_mbind, base, len, mode, mask, bits, 0usize) } == 0 {
            return Ok(());
        }
        let cause = io::Error::last_os_error();
        let advice = match cause.raw_os_error() {
            Some(libc::EPERM) => {
                "Docker's default profile forbids the call without CAP_SYS_NICE; \
                 run with `--cap-add SYS_NICE`, or choose no node"
            }
            Some(libc::ENOSYS) => "this kernel has no NUMA support, so choose no node",
            _ => "the node must exist and be allowed to this process (see `numactl -H`)",
        };
        let error = Error::io("mbind", cause).note(format_args!("asked for NUMA node {node}"));
        Err(error.advise(advice))
    }

    /// Says whether the kernel took the advice. The memory works without, so a refusal is no error.
    fn advise(&self, advice: Advice) -> bool {
        // SAFETY: the range is our own mapping, and no advice we give changes its contents here.
        unsafe { mm::madvise(self.base, self.len, advice) }.is_ok()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its owner hands out no more references into it.
        let _ = unsafe { mm::munmap(self.base, self.len) };
    }
}

/// Faults in hugetlb pages that are still zero, from the start of a page on. Mapping them reserves
/// them in the pool, but a cgroup is charged only at the first touch, and refuses it with `SIGBUS`.
/// When the kernel makes that touch for us, the refusal is an error.
pub(crate) fn populate_hugetlb(bytes: &mut [MaybeUninit<u8>]) -> Result<()> {
    let (start, len) = (bytes.as_mut_ptr().cast(), bytes.len());
    // SAFETY: the range is borrowed exclusively, and this advice changes none of its contents.
    let (call, outcome) = match unsafe { mm::madvise(start, len, Advice::LinuxPopulateWrite) } {
        outcome @ (Ok(()) | Err(Errno::FAULT | Errno::NOMEM)) => ("madvise", outcome),
        // Before Linux 5.14 there is no such advice, so the kernel writes a zero to each page.
        Err(_) => {
            let zeros = fs::File::open("/dev/zero");
            let zeros = zeros.map_err(|e| Error::io("open", e).note("the file was /dev/zero"))?;
            let touch =
                |page: &mut [MaybeUninit<u8>]| rustix::io::read(&zeros, &mut page[..1]).map(drop);
            let mut pages = bytes.chunks_mut(hugetlb_size().min(HUGE_PAGE));
            ("read", pages.try_for_each(touch))
        }
    };
    outcome.map_err(|errno| {
        let error = Error::io(call, errno.into()).with_kind(ErrorKind::OutOfMemory);
        error.note("the kernel reserved the hugetlb pages, but then refused them").advise(
            "raise the cgroup's hugetlb limit (in Kubernetes, the pod's `hugepages-2Mi` resource), \
             or use HugePages::Transparent",
        )
    })
}

/// The size of the pages in the default hugetlb pool.
fn hugetlb_size() -> usize {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib = field(&meminfo, "Hugepagesize:").filter(|&kib| kib > 0);
    kib.map_or(HUGE_PAGE, |kib| kib as usize * 1024)
}

/// How many pages one question to the kernel covers. It bounds the buffer for the answer.
pub(super) const PAGES_PER_QUERY: usize = 1 << 16;

/// How many bytes of a range of whole pages `mincore` calls resident, if it answers.
pub(super) fn resident_bytes(range: &Range<usize>) -> Option<usize> {
    let (mut states, mut count) = (vec![0u8; PAGES_PER_QUERY], 0);
    let step = PAGES_PER_QUERY * page_size();
    for at in range.clone().step_by(step) {
        let len = step.min(range.end - at);
        let address = ptr::without_provenance_mut(at);
        // SAFETY: `mincore` only looks at page tables, and writes one byte a page to `states`.
        if unsafe { libc::mincore(address, len, states.as_mut_ptr()) } != 0 {
            return None;
        }
        let states = &states[..len / page_size()];
        count += states.iter().filter(|&state| state & 1 == 1).count();
    }
    Some(count * page_size())
}

/// Whether the calling thread is known to have no NUMA policy, such as `numactl` sets.
pub(crate) fn has_default_numa_policy() -> bool {
    let (mut mode, none): (libc::c_int, usize) = (-1, 0);
    // SAFETY: the call writes one `int`, and is given no mask, no address and no flags.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &mut mode, none, none, none, none) };
    mode == libc::MPOL_DEFAULT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::MIB;

    #[test]
    fn a_mapping_is_aligned_and_untouched() {
        let pages = Pages::map(3 * MIB, 8 * MIB, HugePages::Off).unwrap();
        let start = pages.start().addr().get();
        assert_eq!(start % (8 * MIB), 0);
        assert_eq!(resident_bytes(&(start..start + 3 * MIB)), Some(0));
        // SAFETY: the first byte of our own mapping.
        unsafe { pages.start().write_volatile(1) };
        assert_eq!(resident_bytes(&(start..start + 3 * MIB)), Some(page_size()));
    }
}
