//! Requests for more memory than there is. They run on the simulator, which never touches a range
//! that it registers, and none could exhaust the machine even if the check were broken.

use std::{
    io::{Seek, Write},
    os::fd::AsFd,
};

use memmap2::MmapOptions;
use pinmem::{
    AllocOptions, Api, Arena, DeviceBuffer, Error, ErrorKind, MemoryLimits, Method, PinnedBuffer,
    Pool, PoolOptions, RegisterOptions, Result, Stager, StagerOptions, WriteCombinedBuffer,
};

use super::{
    MIB,
    intercept::{self, Answer, intercepting, opened_path},
};
use crate::support::{Rig, in_subprocess, pattern, refused};

/// More than any address space, so that not even a mapping of it can be made.
const EXBIBYTE: usize = 1 << 60;

/// Checks that `request` is refused with these figures, and without asking CUDA to pin.
#[track_caller]
pub fn turned_down<T>(
    rig: &Rig,
    asked: &str,
    held: &str,
    request: impl FnOnce() -> Result<T>,
) -> Error {
    let pins = || {
        [
            "cuMemHostAlloc",
            "cudaHostAlloc",
            "cuMemHostRegister",
            "cudaHostRegister",
        ]
        .map(|call| rig.sim().calls(call))
    };
    let before = pins();
    let error = refused(
        request(),
        ErrorKind::OutOfMemory,
        &format!("cannot pin {asked}"),
    );
    let text = error.to_string();
    assert!(
        text.contains("B is available") && text.contains(&format!("holds {held}")),
        "{text}"
    );
    assert_eq!((error.call(), pins()), (None, before));
    error
}

#[test]
fn more_than_the_machine_has_is_refused_by_every_route() {
    in_subprocess(|| {
        let rig = Rig::simulated("");
        let device = &rig.device;
        let _held = PinnedBuffer::<u8>::zeroed(device, 3 * MIB).unwrap();
        let refuses =
            |request: &dyn Fn() -> Result<()>| turned_down(&rig, "1.0 EiB", "3.0 MiB", request);
        for method in [Method::Auto, Method::Driver, Method::Runtime, Method::Pages] {
            let options = AllocOptions::new().method(method);
            refuses(&|| options.zeroed::<u64>(device, EXBIBYTE / 8).map(drop));
            let unchecked = options.check_memory(false).zeroed::<u8>(device, EXBIBYTE);
            let error = refused(unchecked, ErrorKind::OutOfMemory, "1.0 EiB");
            assert!(error.call().is_some(), "the check was still made: {error}");
        }
        refuses(&|| PinnedBuffer::from_iter(device, (0..EXBIBYTE).map(|_| 0u8)).map(drop));
        refuses(&|| WriteCombinedBuffer::<u8>::zeroed(device, EXBIBYTE).map(drop));
        refuses(&|| Arena::new(device, EXBIBYTE).map(drop));
        refuses(&|| PoolOptions::new().reserve(EXBIBYTE).build(device).map(drop));
        let pool = Pool::new(device);
        refuses(&|| pool.lease::<u8>(EXBIBYTE).map(drop));
        refuses(&|| pool.reserve(EXBIBYTE));
        assert_eq!(pool.stats().held, 0);
        assert_eq!(pool.lease::<u8>(MIB).unwrap().len(), MIB);
    });
}

/// Runs `test` in a subprocess that is told that 6 MiB are available.
fn on_a_full_machine(mincore_fails: bool, test: impl FnOnce(&Rig) + Send) {
    if !intercept::is_possible() {
        return;
    }
    in_subprocess(|| {
        let mut meminfo = &tempfile::tempfile().unwrap();
        meminfo
            .write_all(b"MemTotal: 1048576 kB\nMemAvailable: 6144 kB\n")
            .unwrap();
        let answer = |number, args| match number {
            libc::SYS_mincore if mincore_fails => Answer::Fail(libc::EAGAIN),
            // SAFETY: the call is still waiting for its answer.
            libc::SYS_openat if unsafe { opened_path(args) } == b"/proc/meminfo" => {
                meminfo.rewind().unwrap();
                Answer::Open(meminfo.as_fd())
            }
            _ => Answer::Proceed,
        };
        let rig = Rig::simulated("");
        intercepting(&[libc::SYS_openat, libc::SYS_mincore], answer, || {
            assert_eq!(MemoryLimits::read().unwrap().available, 6 << 20);
            test(&rig);
        });
    });
}

#[test]
fn registration_needs_room_only_for_pages_that_are_not_in_ram() {
    on_a_full_machine(false, |rig| {
        let untouched = || MmapOptions::new().len(16 * MIB).map_anon().unwrap();
        for api in [Api::Driver, Api::Runtime] {
            let (options, device) = (RegisterOptions::new().api(api), &rig.device);
            let refuses = |request: &dyn Fn() -> Result<()>| {
                turned_down(rig, "16.0 MiB: 6.0 MiB", "0 bytes", request)
            };
            refuses(&|| Ok(options.register(device, untouched()).map(drop)?));
            refuses(&|| Ok(options.register_read_only(device, untouched()).map(drop)?));
            refuses(&|| options.with_slice(device, &mut untouched(), |_| Ok(())));
            options
                .check_memory(false)
                .register(device, untouched())
                .unwrap();
            let mut mostly_there = untouched();
            mostly_there[..12 * MIB].fill(1);
            options.register(device, mostly_there).unwrap();
        }
    });
}

#[test]
fn registration_is_left_to_the_driver_when_mincore_fails() {
    on_a_full_machine(true, |rig| {
        let untouched = MmapOptions::new().len(16 * MIB).map_anon().unwrap();
        let pinned = RegisterOptions::new()
            .register(&rig.device, untouched)
            .unwrap();
        assert_eq!(rig.sim().pinned_bytes(), pinned.len() as u64);
    });
}

#[test]
fn buffers_and_pools_can_turn_the_check_off() {
    on_a_full_machine(false, |rig| {
        let (device, unchecked) = (&rig.device, AllocOptions::new().check_memory(false));
        let figures = "8.0 MiB: 6.0 MiB";
        turned_down(rig, figures, "0 bytes", || {
            PinnedBuffer::<u8>::zeroed(device, 8 * MIB)
        });
        turned_down(rig, figures, "0 bytes", || {
            Pool::new(device).lease::<u8>(8 * MIB)
        });
        let pool = PoolOptions::new()
            .alloc_options(unchecked)
            .build(device)
            .unwrap();
        let _both = (
            unchecked.zeroed::<u8>(device, 8 * MIB).unwrap(),
            pool.lease::<u8>(8 * MIB).unwrap(),
        );
        assert_eq!(rig.sim().pinned_bytes(), 16 << 20);
    });
}

#[test]
fn a_stager_that_does_not_fit_is_refused_unless_smaller_or_unchecked() {
    on_a_full_machine(false, |rig| {
        let data = pattern(32 * MIB, 1);
        let mut gpu = DeviceBuffer::zeroed(&rig.device, data.len()).unwrap();
        let mut stager = Stager::new(&rig.device);
        turned_down(rig, "", "0 bytes", || {
            stager.upload(&rig.stream, &data, &mut gpu)
        });
        let unchecked = AllocOptions::new().check_memory(false);
        let small = StagerOptions::new().max_bytes(MIB);
        for options in [small, StagerOptions::new().alloc_options(unchecked)] {
            let (mut stager, mut gpu) = (options.build(&rig.device).unwrap(), rig.gpu(data.len()));
            stager.upload(&rig.stream, &data, &mut gpu).unwrap();
            assert!(gpu.to_vec().unwrap() == data);
        }
    });
}
