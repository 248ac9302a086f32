//! Mappings of our own on Linux, private or shared with other processes.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::{fs, fs::File, io};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
pub(crate) use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::cgroup::field;
use super::parallel::HUGE_PAGE;
use super::sharing::Sharing;
use super::withheld;
use crate::error::{Error, ErrorKind, Result};
use crate::flags::HugePages;
use crate::size::{MIB, Size};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

type Mapped = Result<Pages, Errno>;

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
    pub fn map(bytes: usize, align: usize, huge: HugePages, sharing: Sharing<'_>) -> Result<Self> {
        let (unit, align, flags) = match huge {
            HugePages::Off => (page_size(), align, MapFlags::empty()),
            HugePages::Transparent => (page_size(), align.max(HUGE_PAGE), MapFlags::empty()),
            HugePages::Hugetlb => (hugetlb_size(), align, MapFlags::HUGETLB),
        };
        let bytes = bytes.next_multiple_of(unit);
        let pages = match sharing {
            Sharing::Private => Self::private(bytes, align, unit, flags),
            Sharing::Forks => Self::shared(bytes, align, unit, flags, None),
            Sharing::File(file) => Self::shared(bytes, align, unit, flags, Some(file)),
        };
        let pages = pages.map_err(|errno| {
            let (error, size) = (Error::io("mmap", errno.into()), Size::of(bytes));
            match huge {
                HugePages::Hugetlb => error.note(format_args!(
                    "the hugetlb pool needs {size} free: raise vm.nr_hugepages, \
                     or use HugePages::Transparent"
                )),
                _ => error.note(format_args!("asked for {size}")),
            }
        })?;
        match huge {
            HugePages::Off => pages.advise(Advice::LinuxNoHugepage),
            HugePages::Transparent => pages.advise(Advice::LinuxHugepage),
            HugePages::Hugetlb => {}
        }
        Ok(pages)
    }

    /// A private mapping of `len` bytes, which must leave room to align its start.
    fn aligned(len: usize, align: usize, access: ProtFlags, flags: MapFlags) -> Mapped {
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags | MapFlags::PRIVATE) }?;
        let start = base.cast::<u8>().map_addr(|at| at.next_multiple_of(align));
        let start = NonNull::new(start).expect("`mmap` never chooses address zero");
        Ok(Self { base, len, start })
    }

    fn private(bytes: usize, align: usize, unit: usize, flags: MapFlags) -> Mapped {
        // The slack that alignment needs is never touched, so it costs address space only.
        let pages = Self::aligned(bytes + align.saturating_sub(unit), align, ACCESS, flags)?;
        withheld::add(pages.base.addr(), pages.len);
        pages.advise(Advice::LinuxDontFork);
        Ok(pages)
    }

    /// A shared page can be huge only if its address and its offset are both aligned. So the address
    /// is reserved first, and the memory is then mapped at the aligned start.
    fn shared(
        bytes: usize,
        align: usize,
        unit: usize,
        flags: MapFlags,
        file: Option<&File>,
    ) -> Mapped {
        let (align, flags) = (align.max(unit), flags | MapFlags::SHARED | MapFlags::FIXED);
        let mut pages = Self::aligned(bytes + align, align, ProtFlags::empty(), MapFlags::empty())?;
        // Threads that fault one shared mapping contend for its lock. On an H100 host, a mapping for
        // each thread pinned small pages 2.2 times as fast. The cap of 128 spares `max_map_count`.
        let part = (bytes / 128).max(32 * MIB);
        let part = part.next_multiple_of(unit.max(HUGE_PAGE));
        for offset in (0..bytes).step_by(part) {
            let len = part.min(bytes - offset);
            // SAFETY: the part lies within the range just reserved, which nothing uses yet.
            unsafe {
                let at = pages.start.add(offset).as_ptr().cast();
                let mapped = match file {
                    Some(file) => mm::mmap(at, len, ACCESS, flags, file, offset as u64),
                    None => mm::mmap_anonymous(at, len, ACCESS, flags),
                };
                if let Err(errno) = mapped {
                    // The kernel may have left a hole there, which another thread can have filled
                    // by now. So only what lies before and after it is unmapped.
                    let before = at.addr() - pages.base.addr();
                    let _ = mm::munmap(at.byte_add(len), pages.len - before - len);
                    pages.len = before;
                    return Err(errno);
                }
            }
        }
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

    /// The memory works without the advice, so a refusal is no error.
    fn advise(&self, advice: Advice) {
        // SAFETY: the range is our own mapping, and no advice we give changes its contents here.
        let _ = unsafe { mm::madvise(self.base, self.len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        withheld::remove(self.base.addr());
        // SAFETY: the mapping is ours, and its owner hands out no more references into it.
        let _ = unsafe { mm::munmap(self.base, self.len) };
    }
}

/// A nameless file in memory, of at least `bytes`. Its size is sealed, since a process that cut it
/// short would make every access in this one a `SIGBUS`.
pub(crate) fn memory_file(bytes: usize, huge: HugePages) -> Result<File> {
    let (unit, flags) = match huge {
        HugePages::Hugetlb => (hugetlb_size(), MemfdFlags::HUGETLB),
        _ => (page_size(), MemfdFlags::empty()),
    };
    let len = bytes.next_multiple_of(unit) as u64;
    // Past this limit the kernel would end the process with `SIGXFSZ`.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&it| it < len) {
        let (len, limit) = (Size(len), Size(limit));
        return Err(Error::io("ftruncate", Errno::FBIG.into())
            .note(format_args!("asked for {len}, and files may have {limit}"))
            .advise("raise `ulimit -f`"));
    }
    let failed = |call| move |errno: Errno| Error::io(call, errno.into());
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = rustix::fs::memfd_create("pinmem", flags).map_err(failed("memfd_create"))?;
    rustix::fs::ftruncate(&file, len).map_err(failed("ftruncate"))?;
    let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    rustix::fs::fcntl_add_seals(&file, seals).map_err(failed("fcntl"))?;
    Ok(file.into())
}

/// Gives huge pages to shared memory that is still zero, from the start of a huge page on.
///
/// Most systems fault shared memory in small pages, whatever the advice. From Linux 6.1 on it can be
/// collapsed into a huge page all the same, once one small page of that is there.
pub(crate) fn collapse(bytes: &mut [MaybeUninit<u8>]) {
    /// The `libc` crate has this for glibc only.
    const MADV_COLLAPSE: libc::c_int = 25;
    for page in bytes.chunks_exact_mut(HUGE_PAGE) {
        // SAFETY: the page is borrowed exclusively, and neither step changes its contents. After a
        // refusal it is faulted in small pages.
        unsafe {
            page[0].as_mut_ptr().write_volatile(0);
            libc::madvise(page.as_mut_ptr().cast(), HUGE_PAGE, MADV_COLLAPSE);
        }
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

    #[test]
    fn a_mapping_is_aligned_and_untouched() {
        let pages = Pages::map(3 * MIB, 8 * MIB, HugePages::Off, Sharing::Private).unwrap();
        let start = pages.start().addr().get();
        assert_eq!(start % (8 * MIB), 0);
        assert_eq!(resident_bytes(&(start..start + 3 * MIB)), Some(0));
        // SAFETY: the first byte of our own mapping.
        unsafe { pages.start().write_volatile(1) };
        assert_eq!(resident_bytes(&(start..start + 3 * MIB)), Some(page_size()));
    }
}
