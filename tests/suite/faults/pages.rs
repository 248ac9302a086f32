//! The tuned path's pages: hugetlb pages that cannot be had, NUMA placement and vast sizes.

use std::{
    io::{Seek, Write},
    mem::ManuallyDrop,
    os::fd::AsFd,
};

use libc::c_long;
use memmap2::MmapOptions;
use pinmem::{AllocOptions, Api, ErrorKind, HugePages, RegisterOptions};

use super::{
    MIB,
    intercept::{self, Answer, intercepting, opened_path},
};
use crate::support::{Rig, in_subprocess, pattern, refused};

const GIB: usize = 1 << 30;

/// Runs `work` while a hugetlb mapping is answered with a mapping of a file of `file_len` bytes.
/// Beyond the file's end a touch raises `SIGBUS`, as it does beyond a cgroup's hugetlb limit.
/// `populate` answers `MADV_POPULATE_WRITE`.
fn with_hugetlb_pages<R: Send>(
    file_len: usize,
    populate: fn() -> Answer<'static>,
    work: impl FnOnce() -> R + Send,
) -> R {
    let file = tempfile::tempfile().unwrap();
    file.set_len(file_len as u64).unwrap();
    // The library unmaps the part that it was given.
    let map = ManuallyDrop::new(MmapOptions::new().len(513 * GIB).map_raw(&file).unwrap());
    let answer = |number: c_long, args: [u64; 6]| match number {
        libc::SYS_mmap if args[3] as i32 & libc::MAP_HUGETLB != 0 => {
            Answer::Return(map.as_ptr() as i64)
        }
        libc::SYS_madvise if args[2] as i32 == libc::MADV_POPULATE_WRITE => populate(),
        _ => Answer::Proceed,
    };
    intercepting(&[libc::SYS_mmap, libc::SYS_madvise], answer, work)
}

#[test]
fn hugetlb_pages_beyond_a_cgroup_limit_give_an_error() {
    if !intercept::is_possible() {
        return;
    }
    in_subprocess(|| {
        let (rig, data) = (Rig::simulated(""), pattern(8 * MIB + 1, 1));
        let options = AllocOptions::new().huge_pages(HugePages::Hugetlb);
        let before_linux_5_14 = || Answer::Fail(libc::EINVAL);
        for populate in [|| Answer::Proceed, before_linux_5_14] {
            for limit in [0, 4 * MIB, 8 * MIB] {
                let zeroed = || options.zeroed::<u8>(&rig.device, data.len()).map(drop);
                let copied = || options.copy_of(&rig.device, &data).map(drop);
                for outcome in [
                    with_hugetlb_pages(limit, populate, zeroed),
                    with_hugetlb_pages(limit, populate, copied),
                ] {
                    refused(outcome, ErrorKind::OutOfMemory, "cgroup's hugetlb limit");
                }
            }
            // Pages that can be had are filled, and get as far as the driver.
            let rig = Rig::simulated("fail=cuMemHostRegister");
            let copied = || options.copy_of(&rig.device, &data).map(drop);
            let outcome = with_hugetlb_pages(GIB, populate, copied);
            refused(outcome, ErrorKind::Cuda, "cuMemHostRegister");
        }
    });
}

#[test]
fn a_registration_of_512_gib_is_not_blamed_on_a_lack_of_memory() {
    if !intercept::is_possible() {
        return;
    }
    in_subprocess(|| {
        // An empty file backs each range, so a touch would end the test and take no memory.
        let rig = Rig::simulated("fail=cuMemHostRegister:2,fail=cudaHostRegister:2");
        let file = tempfile::tempfile().unwrap();
        let map = MmapOptions::new().len(512 * GIB).map_raw(&file).unwrap();
        for bytes in [512 * GIB - 2 * MIB, 512 * GIB] {
            let register = |api| {
                let options = RegisterOptions::new().api(api).check_memory(false);
                // SAFETY: the registration fails.
                unsafe { options.register_raw(&rig.device, map.as_mut_ptr(), bytes) }.map(drop)
            };
            let tuned = AllocOptions::new().huge_pages(HugePages::Hugetlb);
            let allocate = || tuned.zeroed::<u8>(&rig.device, bytes).map(drop);
            let allocated = with_hugetlb_pages(0, || Answer::Pretend, allocate);
            for outcome in [register(Api::Driver), register(Api::Runtime), allocated] {
                let text = refused(outcome, ErrorKind::OutOfMemory, "(2)").to_string();
                let says = ["512 GiB or more", "several", "free some memory"];
                let vast = bytes == 512 * GIB;
                assert_eq!(
                    says.map(|words| text.contains(words)),
                    [vast, vast, !vast],
                    "{text}"
                );
            }
        }
    });
}

/// Allocates on a GPU that is on NUMA node 1, in a thread whose memory policy has the mode
/// `policy`. Gives the node masks of the `mbind` calls.
fn placements(options: AllocOptions, policy: i32) -> Vec<u64> {
    let mut node = &tempfile::tempfile().unwrap();
    node.write_all(b"1\n").unwrap();
    let mut masks = Vec::with_capacity(8);
    // SAFETY: each call is still waiting for its answer, and lends what its arguments point to.
    let answer = |number, args: [u64; 6]| unsafe {
        match number {
            libc::SYS_openat if opened_path(args).ends_with(b"/numa_node") => {
                node.rewind().unwrap();
                return Answer::Open(node.as_fd());
            }
            libc::SYS_get_mempolicy => *(args[0] as *mut i32) = policy,
            libc::SYS_mbind => masks.push(*(args[3] as *const u64)),
            _ => return Answer::Proceed,
        }
        Answer::Pretend
    };
    let calls = [libc::SYS_openat, libc::SYS_get_mempolicy, libc::SYS_mbind];
    intercepting(&calls, answer, || {
        let rig = Rig::simulated("");
        assert_eq!(rig.device.numa_node(), Some(1));
        options
            .zeroed::<u8>(&rig.device, 2 * MIB)
            .map(drop)
            .unwrap();
    });
    masks
}

#[test]
fn the_default_placement_yields_to_the_memory_policy_of_the_user() {
    if !intercept::is_possible() {
        return;
    }
    let default = AllocOptions::new();
    assert_eq!(placements(default, libc::MPOL_DEFAULT), [1 << 1]);
    for policy in [
        libc::MPOL_PREFERRED,
        libc::MPOL_BIND,
        libc::MPOL_INTERLEAVE,
        libc::MPOL_LOCAL,
    ] {
        assert_eq!(placements(default, policy), [0; 0]);
        assert_eq!(placements(default.numa_node(3), policy), [1 << 3]);
    }
}

#[test]
fn a_node_that_cannot_be_chosen_is_explained() {
    if !intercept::is_possible() {
        return;
    }
    let rig = Rig::simulated("");
    for (errno, words) in [
        (libc::EPERM, "CAP_SYS_NICE"),
        (libc::ENOSYS, "no NUMA support"),
        (libc::EINVAL, "numactl -H"),
    ] {
        let allocate = || {
            AllocOptions::new()
                .numa_node(0)
                .zeroed::<u8>(&rig.device, 1)
        };
        let outcome = intercepting(&[libc::SYS_mbind], |_, _| Answer::Fail(errno), allocate);
        assert_eq!(refused(outcome, ErrorKind::Io, words).code(), Some(errno));
    }
}
