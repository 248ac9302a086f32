//! What the memory check counts as needed and as available. The machine's figures are made up, and
//! the real requests are small, so nothing here can run a machine out of memory.

mod in_pieces;

use std::{
    fs::{self, File},
    hint::black_box,
    io::{Seek, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileExt, PermissionsExt, fchown},
    },
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use libc::c_long;
use memmap2::{Advice, MmapMut, MmapOptions};
use pinmem::{
    AllocOptions, ErrorKind, MemoryLimits, Method, PinnedBuffer, RegisterOptions, Registered,
    RegisteredReadOnly,
};
use tempfile::NamedTempFile;

use super::{
    KIB, MIB,
    intercept::{self, Answer, intercepting, opened_path},
    limits::turned_down,
    mapped_files::{folder, read_only, writable},
};
use crate::support::{Rig, eventually, in_subprocess, pattern, refused, skip};

const LEN: usize = 16 * MIB;

/// Runs `test` in a subprocess that is in no cgroup, and whose `/proc/meminfo` shows `available()`
/// bytes at each reading. Its other `openat` calls, and `mincore`, go to `answer`.
fn on_a_machine(
    mut available: impl FnMut() -> usize,
    mut answer: impl FnMut(c_long, [u64; 6]) -> Answer<'static>,
    test: impl FnOnce(&Rig) + Send,
) {
    if !intercept::is_possible() {
        return;
    }
    in_subprocess(|| {
        let mut meminfo = &tempfile::tempfile().unwrap();
        let answer = |number, args| {
            // SAFETY: the call is still waiting for its answer.
            match (number == libc::SYS_openat).then(|| unsafe { opened_path(args) }) {
                Some(b"/proc/meminfo") => {
                    let kib = available() / KIB;
                    meminfo.rewind().unwrap();
                    write!(
                        meminfo,
                        "MemTotal: 9999999999 kB\nMemAvailable: {kib:20} kB\n"
                    )
                    .unwrap();
                    meminfo.rewind().unwrap();
                    Answer::Open(meminfo.as_fd())
                }
                Some(b"/proc/self/cgroup" | b"/proc/spl/kstat/zfs/arcstats") => {
                    Answer::Fail(libc::ENOENT)
                }
                _ => answer(number, args),
            }
        };
        let rig = Rig::simulated("");
        intercepting(&[libc::SYS_openat, libc::SYS_mincore], answer, || {
            test(&rig)
        });
    });
}

fn with_available(bytes: usize, test: impl FnOnce(&Rig) + Send) {
    on_a_machine(|| bytes, |_, _| Answer::Proceed, test);
}

fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn anonymous() -> MmapMut {
    MmapMut::map_anon(LEN).unwrap()
}

fn read_every_page(bytes: &[u8]) {
    black_box(black_box(bytes).iter().step_by(4 * KIB).max());
}

/// A file of `LEN` bytes, on tmpfs or on a disk. Its pages are all in RAM, or none is.
fn file(tmpfs: bool, in_ram: bool) -> Option<NamedTempFile> {
    let mut file = NamedTempFile::new_in(folder(tmpfs)?).unwrap();
    file.as_file().set_len(LEN as u64).unwrap();
    if in_ram {
        file.write_all(&pattern(LEN, 1)).unwrap();
    }
    Some(file)
}

#[track_caller]
fn needs_room(rig: &Rig, memory: &[u8]) {
    turned_down(rig, "16.0 MiB: 6.0 MiB", "0 bytes", || {
        RegisterOptions::new().with_read_only_slice(&rig.device, memory, |_| Ok(()))
    });
}

#[track_caller]
fn needs_no_room(rig: &Rig, memory: &[u8]) {
    let pinned = |slice: &[u8]| Ok(rig.is_pinned(slice.as_ptr()));
    let options = RegisterOptions::new();
    assert!(
        options
            .with_read_only_slice(&rig.device, memory, pinned)
            .unwrap()
    );
}

#[test]
fn a_cached_copy_on_write_mapping_needs_room_until_it_is_written() {
    with_available(6 * MIB, |rig| {
        for file in [false, true]
            .into_iter()
            .filter_map(|tmpfs| file(tmpfs, true))
        {
            let mut map = writable(file.as_file(), false);
            needs_room(rig, &map);
            read_every_page(&map);
            needs_room(rig, &map);
            let register = || {
                Ok(Registered::new(
                    &rig.device,
                    writable(file.as_file(), false),
                )?)
            };
            turned_down(rig, "16.0 MiB", "0 bytes", register);
            map[..12 * MIB].fill(1);
            needs_no_room(rig, &map);
        }
    });
}

#[test]
fn zeroed_memory_that_was_only_read_needs_room() {
    with_available(6 * MIB, |rig| {
        for pages in [Advice::NoHugePage, Advice::HugePage] {
            let mut both = MmapMut::map_anon(2 * LEN).unwrap();
            // A kernel without transparent huge pages refuses this, and uses small ones.
            let _ = both.advise(pages);
            let (read, written) = both.split_at_mut(LEN);
            read_every_page(read);
            written.fill(1);
            needs_room(rig, read);
            needs_no_room(rig, written);
        }
    });
}

/// Answers a `mincore` call by calling every page resident.
fn all_resident([_, len, states, ..]: [u64; 6]) -> Answer<'static> {
    let pages = (len as usize).div_ceil(page_size());
    // SAFETY: the caller is in this process, and is blocked while it lends a byte for each page.
    unsafe { (states as *mut u8).write_bytes(1, pages) };
    Answer::Pretend
}

#[test]
fn a_sandbox_that_calls_every_page_resident_is_not_believed() {
    let as_gvisor = |number, args| match number {
        libc::SYS_mincore => all_resident(args),
        // SAFETY: the call is still waiting for its answer.
        _ if unsafe { opened_path(args) }.ends_with(b"/pagemap") => Answer::Fail(libc::ENOENT),
        _ => Answer::Proceed,
    };
    on_a_machine(
        || 6 * MIB,
        as_gvisor,
        |rig| {
            let mut map = anonymous();
            // Keeps the kernel from merging it with a neighbour whose pages are in use.
            map.advise(Advice::DontFork).unwrap();
            needs_room(rig, &map);
            map.fill(1);
            needs_no_room(rig, &map);
            if let Some(file) = file(false, false) {
                needs_room(rig, &read_only(file.as_file(), true));
            }
        },
    );
}

#[test]
fn a_file_that_is_not_known_to_be_writable_counts_only_as_far_as_it_was_read() {
    let hides_the_cache = |number, args: [u64; 6]| match number {
        libc::SYS_mincore if args[1] as usize == LEN => all_resident(args),
        _ => Answer::Proceed,
    };
    on_a_machine(
        || 6 * MIB,
        hides_the_cache,
        |rig| {
            if let Some(file) = file(false, false) {
                let map = read_only(&file.into_file(), true);
                needs_room(rig, &map);
                read_every_page(&map);
                needs_no_room(rig, &map);
            }
        },
    );
}

#[test]
fn a_file_of_another_user_needs_room_unless_tmpfs_holds_it() {
    with_available(6 * MIB, |rig| {
        let (Some(cold), Some(held)) = (file(false, false), file(true, true)) else {
            return;
        };
        for file in [cold.as_file(), held.as_file()] {
            if fchown(file, Some(65533), None).is_err() {
                return skip("root", "only root can give a file away");
            }
            file.set_permissions(PermissionsExt::from_mode(0o644))
                .unwrap();
        }
        // SAFETY: it changes only the user as whom this thread reaches files.
        let user = unsafe { libc::setfsuid(65534) };
        needs_room(rig, &read_only(cold.as_file(), true));
        needs_no_room(rig, &read_only(held.as_file(), true));
        // SAFETY: as above.
        unsafe { libc::setfsuid(user as _) };
    });
}

#[test]
fn a_shared_mapping_needs_room_only_for_what_is_not_cached() {
    with_available(6 * MIB, |rig| {
        for tmpfs in [false, true] {
            if let (Some(cold), Some(cached)) = (file(tmpfs, false), file(tmpfs, true)) {
                needs_room(rig, &read_only(cold.as_file(), true));
                needs_no_room(rig, &read_only(cached.as_file(), true));
            }
        }
    });
}

#[test]
fn page_cache_is_not_available_while_it_is_pinned() {
    with_available(24 * MIB, |rig| {
        let Some(file) = file(false, true) else {
            return;
        };
        let available = || MemoryLimits::read().unwrap().available as usize;
        let more = || PinnedBuffer::<u8>::zeroed(&rig.device, 12 * MIB);
        for check in [true, false] {
            let options = RegisterOptions::new().check_memory(check);
            let register =
                || options.register_read_only(&rig.device, read_only(file.as_file(), true));
            let pinned = register().unwrap();
            turned_down(rig, "12.0 MiB: 8.0 MiB", "16.0 MiB", more);
            let same_pages = register().unwrap();
            assert_eq!(available(), 8 * MIB);
            drop(pinned);
            assert_eq!(available(), 8 * MIB);
            drop(same_pages);
            assert_eq!(available(), 24 * MIB);
            more().unwrap();
        }
        // Memory that could never be reclaimed was not counted as available in the first place.
        let _heap = RegisteredReadOnly::new(&rig.device, pattern(LEN, 1)).unwrap();
        assert_eq!(available(), 24 * MIB);
    });
}

#[test]
fn a_hugetlb_mapping_needs_no_ordinary_memory() {
    with_available(6 * MIB, |rig| {
        // It reserves nothing, so it can be made on a machine that has no huge pages.
        match MmapOptions::new()
            .len(LEN)
            .huge(None)
            .no_reserve_swap()
            .map_anon()
        {
            Ok(map) => needs_no_room(rig, &map),
            Err(why) => skip("hugetlb", &format!("no hugetlb mappings: {why}")),
        }
    });
}

/// The limits of a machine of 1000 KiB, with 100 KiB available and these other files.
fn limits_with(files: &[(&str, &str)]) -> (u64, Option<u64>) {
    let root = tempfile::tempdir().unwrap();
    let meminfo = ("proc/meminfo", "MemTotal: 1000 kB\nMemAvailable: 100 kB\n");
    for (path, text) in [&[meminfo], files].concat() {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let limits = MemoryLimits::read_from(root.path()).unwrap();
    (limits.available, limits.cgroup_limit)
}

/// The files of a version 2 cgroup that uses 1000 bytes.
fn cgroup<'a>(max: &'a str, high: &'a str) -> [(&'a str, &'a str); 5] {
    [
        ("proc/self/cgroup", "0::/job\n"),
        (
            "proc/self/mountinfo",
            "3 2 0:3 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        ),
        ("sys/fs/cgroup/job/memory.current", "1000\n"),
        ("sys/fs/cgroup/job/memory.max", max),
        ("sys/fs/cgroup/job/memory.high", high),
    ]
}

#[test]
fn the_limit_at_which_a_cgroup_is_throttled_counts() {
    assert_eq!(limits_with(&cgroup("max\n", "5000\n")), (4000, Some(5000)));
    assert_eq!(limits_with(&cgroup("9000\n", "5000\n")), (4000, Some(5000)));
    assert_eq!(limits_with(&cgroup("3000\n", "5000\n")), (2000, Some(3000)));
    assert_eq!(limits_with(&cgroup("max\n", "max\n")), (102_400, None));
}

#[test]
fn what_the_cache_of_zfs_would_give_back_is_available() {
    let with_cache = |size: u64, cgroup: &[(&str, &str)]| {
        let stats = format!("9 1 0x01 147\nname type data\nc_min   4  20000\nsize   4  {size}\n");
        limits_with(&[&[("proc/spl/kstat/zfs/arcstats", &*stats)], cgroup].concat()).0
    };
    assert_eq!(with_cache(520_000, &[]), 602_400);
    assert_eq!(with_cache(10_000, &[]), 102_400);
    assert_eq!(with_cache(u64::MAX, &[]), 1_024_000);
    assert_eq!(with_cache(520_000, &cgroup("3000\n", "max\n")), 2000);
}

/// Tells how much this process's resident memory has grown, without allocating.
struct Growth {
    statm: File,
    start: AtomicUsize,
}

impl Growth {
    fn new() -> Self {
        let (statm, start) = (File::open("/proc/self/statm").unwrap(), usize::MAX.into());
        Self { statm, start }
    }

    /// The bytes gained since the first call.
    fn bytes(&self) -> usize {
        let mut text = [0; 128];
        let len = self.statm.read_at(&mut text, 0).unwrap();
        let pages = str::from_utf8(&text[..len]).unwrap().split(' ').nth(1);
        let resident = pages.unwrap().parse::<usize>().unwrap() * page_size();
        resident.saturating_sub(self.start.fetch_min(resident, Relaxed))
    }
}

#[test]
fn faulting_stops_when_other_processes_take_the_room() {
    const LIMIT: usize = 256 * MIB;
    // Three more processes fault their own 150 MiB exactly as fast as this one.
    let (growth, peak) = (Growth::new(), AtomicUsize::new(0));
    let available = || {
        let used = 4 * growth.bytes();
        peak.fetch_max(used, Relaxed);
        LIMIT.saturating_sub(used)
    };
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let (options, data) = (AllocOptions::new().threads(4), vec![0u8; 150 * MIB]);
            for copy in [false, true] {
                let outcome = match copy {
                    false => options.zeroed(&rig.device, data.len()),
                    true => options.copy_of(&rig.device, &data),
                };
                refused(outcome, ErrorKind::OutOfMemory, "taken meanwhile");
                assert!(peak.load(Relaxed) <= LIMIT, "{peak:?}");
                assert_eq!(rig.sim().calls("cuMemHostRegister"), 0);
            }
            // Nothing of the refused requests is still mapped or counted.
            options.zeroed::<u8>(&rig.device, 40 * MIB).unwrap();
        },
    );
}

#[test]
fn a_request_that_just_fits_is_not_refused_for_its_own_pages() {
    let growth = Growth::new();
    let available = || (180 * MIB).saturating_sub(growth.bytes());
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let buffer = AllocOptions::new()
                .threads(4)
                .zeroed::<u8>(&rig.device, 150 * MIB);
            assert!(rig.is_pinned(buffer.unwrap().as_ptr()));
        },
    );
}

/// CUDA pins a whole request in one call, during which its pages come to show in the figures.
#[test]
fn memory_that_cuda_is_pinning_is_not_counted_twice() {
    let shown = AtomicUsize::new(0);
    let available = || 28 * MIB - shown.load(Relaxed);
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let driver = AllocOptions::new().method(Method::Driver);
            let allocate = || drop(driver.zeroed::<u8>(&rig.device, LEN).unwrap());
            let register = || {
                let options = RegisterOptions::new();
                (options.with_slice(&rig.device, &mut anonymous(), |_| Ok(()))).unwrap()
            };
            let cases: [(_, &(dyn Fn() + Sync)); 2] = [
                ("cuMemHostRegister", &register),
                ("cuMemHostAlloc", &allocate),
            ];
            for (call, pin) in cases {
                shown.store(0, Relaxed);
                let before = rig.sim().calls(call);
                rig.sim().set(&format!("delay={call}:300"));
                thread::scope(|threads| {
                    threads.spawn(pin);
                    eventually("CUDA is called", || rig.sim().calls(call) > before);
                    shown.store(LEN, Relaxed);
                    driver.zeroed::<u8>(&rig.device, 10 * MIB).unwrap();
                    let more = driver.zeroed::<u8>(&rig.device, 14 * MIB);
                    refused(more, ErrorKind::OutOfMemory, "12.0 MiB is available");
                });
            }
        },
    );
}

#[test]
fn a_moment_without_room_does_not_end_the_faulting() {
    let readings = AtomicUsize::new(0);
    let available = || match readings.fetch_add(1, Relaxed) {
        1 => 0,
        _ => 20 * MIB,
    };
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let data = pattern(LEN, 1);
            assert!(*rig.pinned(&data) == data[..] && readings.load(Relaxed) > 2);
        },
    );
}

#[test]
fn with_ample_room_the_limits_are_read_once() {
    let readings = AtomicUsize::new(0);
    let available = || {
        readings.fetch_add(1, Relaxed);
        16 << 30
    };
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let _both = [16 * MIB, 256 * MIB].map(|len| rig.host::<u8>(len));
            assert_eq!(readings.load(Relaxed), 2);
        },
    );
}
