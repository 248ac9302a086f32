//! Registering mapped files and other memory that the driver refuses, or hangs on.

use std::{
    env,
    ffi::CString,
    fs::File,
    io::Write,
    mem,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    ptr::null_mut,
};

use memmap2::{Mmap, MmapMut, MmapOptions};
use pinmem::{
    Api, DeviceBuffer, ErrorKind, PinnedBuffer, RegisterOptions, Registered, RegisteredReadOnly,
    Result,
};

use super::intercept::{self, Answer, intercepting};
use super::{KIB, MIB, limit_time};
use crate::support::{Machine, Rig, in_subprocess, pattern, refused, skip};

const LEN: usize = 4 * MIB;

fn in_memory(path: &Path) -> Option<bool> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: all zeros are a valid `statfs`, and both pointers are valid.
    unsafe {
        let mut info: libc::statfs = mem::zeroed();
        (libc::statfs(path.as_ptr(), &mut info) == 0).then_some(info.f_type == libc::TMPFS_MAGIC)
    }
}

/// A writable folder on tmpfs, or on a disk. If there is none, the test is reported as skipped.
pub fn folder(tmpfs: bool) -> Option<PathBuf> {
    let beside_suite = env::current_exe().unwrap().with_file_name("");
    let folders = [
        "/dev/shm".into(),
        beside_suite,
        env::temp_dir(),
        "/var/tmp".into(),
    ];
    let suits = |folder: &PathBuf| {
        in_memory(folder) == Some(tmpfs) && tempfile::tempfile_in(folder).is_ok()
    };
    let found = folders.into_iter().find(suits);
    if found.is_none() {
        let fixture = if tmpfs { "tmpfs" } else { "disk" };
        skip(fixture, "no writable folder on that kind of file system");
    }
    found
}

/// Runs `test` in a subprocess, with a file and its contents.
fn with_file(tmpfs: bool, test: impl FnOnce(&Rig, &File, &[u8])) {
    let Some(folder) = folder(tmpfs) else {
        return;
    };
    in_subprocess(|| {
        limit_time();
        println!("the file is in {folder:?}");
        let (mut file, data) = (tempfile::tempfile_in(folder).unwrap(), pattern(LEN, 1));
        file.write_all(&data).unwrap();
        test(&Rig::new(), &file, &data);
    });
}

pub fn read_only(file: &File, shared: bool) -> Mmap {
    let options = MmapOptions::new();
    // SAFETY: the file has no name, so nobody else changes it.
    unsafe {
        if shared {
            options.map(file)
        } else {
            options.map_copy_read_only(file)
        }
    }
    .unwrap()
}

pub fn writable(file: &File, shared: bool) -> MmapMut {
    let options = MmapOptions::new();
    // SAFETY: as above.
    unsafe {
        if shared {
            options.map_mut(file)
        } else {
            options.map_copy(file)
        }
    }
    .unwrap()
}

fn each_api() -> [RegisterOptions; 2] {
    [Api::Driver, Api::Runtime].map(|api| RegisterOptions::new().api(api))
}

#[track_caller]
fn uploads(rig: &Rig, pinned: &[u8], expected: &[u8]) {
    let mut gpu = DeviceBuffer::zeroed(&rig.device, pinned.len()).unwrap();
    assert!(
        rig.device
            .pointer_info(pinned.as_ptr())
            .unwrap()
            .is_pinned()
    );
    rig.stream.upload_blocking(pinned, &mut gpu).unwrap();
    assert!(gpu.to_vec().unwrap() == expected);
}

/// Checks both directions, and leaves the memory as it was.
#[track_caller]
fn round_trips(rig: &Rig, mut pinned: Registered<MmapMut>, expected: &[u8]) {
    uploads(rig, &pinned, expected);
    let gpu = DeviceBuffer::from_slice(&rig.device, expected).unwrap();
    pinned.fill(0);
    rig.stream.download_blocking(&gpu, &mut pinned).unwrap();
    assert!(*pinned.into_inner().unwrap() == *expected);
}

/// Registers a range as writable, whatever is there, and unregisters it again.
fn try_raw(rig: &Rig, options: RegisterOptions, start: *const u8, len: usize) -> Result<()> {
    // SAFETY: the caller's mapping outlives the registration, and the GPU never uses it.
    unsafe { options.register_raw(&rig.device, start.cast_mut(), len) }?.unregister()
}

/// The rows that tmpfs and disks share.
fn common_rows(rig: &Rig, options: RegisterOptions, file: &File, data: &[u8]) {
    let map = read_only(file, true);
    let unflagged = try_raw(rig, options, map.as_ptr(), LEN);
    let error = refused(
        unflagged,
        ErrorKind::InvalidInput,
        "register it as read-only",
    );
    assert_eq!(error.code(), Some(1));
    uploads(
        rig,
        &options.register_read_only(&rig.device, map).unwrap(),
        data,
    );
    round_trips(
        rig,
        options
            .register(&rig.device, writable(file, false))
            .unwrap(),
        data,
    );
    let private = options.register_read_only(&rig.device, writable(file, false));
    uploads(rig, &private.unwrap(), data);
}

/// Checks that `register` is refused without a call that would hang.
#[track_caller]
fn never_reaches_the_driver<T>(machine: &Machine, register: impl FnOnce() -> Result<T>) {
    let calls = || {
        machine
            .simulator()
            .map(|sim| sim.calls("cuMemHostRegister") + sim.calls("cudaHostRegister"))
    };
    let before = calls();
    let error = refused(register(), ErrorKind::InvalidInput, "hangs the driver");
    assert!(error.to_string().contains("map it shared"), "{error}");
    assert_eq!((error.call(), calls()), (None, before));
}

#[test]
fn every_mapping_of_a_tmpfs_file_registers() {
    with_file(true, |rig, file, data| {
        for options in each_api() {
            common_rows(rig, options, file, data);
            let private = options.register_read_only(&rig.device, read_only(file, false));
            uploads(rig, &private.unwrap(), data);
            round_trips(
                rig,
                options.register(&rig.device, writable(file, true)).unwrap(),
                data,
            );
        }
    });
}

#[test]
fn each_mapping_of_a_disk_file_registers_or_is_explained() {
    with_file(false, |rig, file, data| {
        let Rig {
            device, machine, ..
        } = rig;
        let just_written = RegisteredReadOnly::new(device, read_only(file, true));
        uploads(rig, &just_written.unwrap(), data);
        file.sync_all().unwrap();
        for options in each_api() {
            common_rows(rig, options, file, data);
            let shared = options.register(device, writable(file, true));
            let error = refused(
                shared,
                ErrorKind::InvalidInput,
                "shared writable mapping of a disk file",
            );
            assert_eq!(error.code(), Some(1));

            let map = read_only(file, false);
            never_reaches_the_driver(machine, || {
                options.with_read_only_slice(device, &map[100..200], |_| Ok(()))
            });
            let flagged = options.flags(pinmem::RegisterFlags::READ_ONLY);
            never_reaches_the_driver(machine, || try_raw(rig, flagged, map.as_ptr(), LEN));
            never_reaches_the_driver(machine, || {
                options.register_read_only(device, map).map_err(|rejected| {
                    let (error, map) = rejected.into_parts();
                    assert!(*map == *data);
                    error
                })
            });
        }
        if in_memory(&env::current_exe().unwrap()) == Some(false) {
            static TABLE: [u8; 16 * KIB] = [7; 16 * KIB];
            never_reaches_the_driver(machine, || {
                RegisterOptions::new().with_read_only_slice(device, &TABLE, |_| Ok(()))
            });
        }
    });
}

#[test]
fn overlaps_and_holes_are_explained() {
    in_subprocess(|| {
        limit_time();
        let rig = Rig::new();
        let (device, cu) = (&rig.device, rig.device.driver());
        let overlap = |result, words| drop(refused(result, ErrorKind::AlreadyPinned, words));
        let mut map = MmapMut::map_anon(LEN).unwrap();
        let start = map.as_mut_ptr();
        let middle = start.wrapping_add(MIB);
        for options in each_api() {
            // SAFETY: the mapping outlives the registration, and the GPU never uses it.
            let ours = unsafe { options.register_raw(device, middle, MIB) }.unwrap();
            for (from, len) in [
                (MIB, MIB),
                (MIB + 5, 1),
                (0, MIB + 1),
                (2 * MIB - 1, MIB),
                (0, LEN),
            ] {
                overlap(
                    try_raw(&rig, options, start.wrapping_add(from), len),
                    "which pinmem holds",
                );
            }
            try_raw(&rig, options, start, MIB).expect("touching is not overlapping");
            drop(ours);

            let raw = |call: &dyn Fn()| device.with_context(call).unwrap();
            raw(&|| ok!(cu.cuMemHostRegister_v2(middle.cast(), MIB, 0)));
            overlap(try_raw(&rig, options, start, LEN), "another library");
            raw(&|| ok!(cu.cuMemHostUnregister(middle.cast())));

            for len in [4 * KIB, LEN] {
                let mut buffer = PinnedBuffer::<u8>::zeroed(device, len).unwrap();
                overlap(
                    options.with_slice(device, &mut buffer, |_| Ok(())),
                    "which pinmem holds",
                );
            }
            let mut theirs = null_mut();
            device
                .with_context(|| ok!(cu.cuMemHostAlloc(&mut theirs, MIB, 0)))
                .unwrap();
            overlap(
                try_raw(&rig, options, theirs.cast(), MIB),
                "another library",
            );
            raw(&|| ok!(cu.cuMemFreeHost(theirs)));
        }

        // SAFETY: the range lies in our own mapping, which nothing reads from here on.
        let hidden = unsafe { libc::mprotect(middle.cast(), MIB, libc::PROT_NONE) };
        assert_eq!(hidden, 0);
        let words = format!("nothing readable is mapped at {middle:p}");
        for options in each_api() {
            refused(
                try_raw(&rig, options, start, LEN),
                ErrorKind::InvalidInput,
                &words,
            );
        }
    });
}

#[test]
fn a_gpu_that_uses_the_hosts_page_tables_takes_read_only_memory_without_the_flag() {
    with_file(false, |_, file, data| {
        let rig = Rig::simulated("attribute=100:1,register-read-only=0");
        for shared in [true, false] {
            let pinned = RegisteredReadOnly::new(&rig.device, read_only(file, shared)).unwrap();
            assert!(
                rig.is_pinned(pinned.as_ptr()) && rig.uploaded(&pinned).to_vec().unwrap() == data
            );
        }
    });
}

#[test]
fn registering_a_mapping_reads_no_list_of_all_the_others() {
    if !intercept::is_possible() {
        return;
    }
    with_file(false, |_, file, _| {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        if release
            .split('.')
            .map_while(|part| part.parse::<u32>().ok())
            .lt([6, 11])
        {
            return skip(
                "linux-6.11",
                "Linux can be asked about one mapping only from 6.11 on",
            );
        }
        // The simulator's own registration reads that list, so the call is made to fail before it.
        let rig = Rig::simulated("fail=cuMemHostRegister:999");
        let options = RegisterOptions::new().check_memory(false);
        let maps = Vec::from_iter((0..500).map(|_| read_only(file, true)));
        let mut reads = 0;
        let count = |_, _| {
            reads += 1;
            Answer::Proceed
        };
        let register = |map| {
            refused(
                options.register_read_only(&rig.device, map),
                ErrorKind::Cuda,
                "Register",
            )
        };
        intercepting(&[libc::SYS_read], count, || {
            maps.into_iter().for_each(|map| drop(register(map)))
        });
        // One look at the mounts is enough for each, where the file system needs that.
        let mounts = std::fs::read("/proc/self/mountinfo").unwrap().len();
        let on_device = libc::major(file.metadata().unwrap().dev()) != 0;
        let most = if on_device {
            10
        } else {
            500 * (12 + mounts / 2048)
        };
        assert!(reads < most, "{reads} reads");
    });
}
