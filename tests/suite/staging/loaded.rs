//! Staging on a host that has few cores to give.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use pinmem::{Stager, StagerOptions, StagingPlan};

use super::{LARGE, MIB, all_seven, contents, small};
use crate::support::{Rig, assert_same, eventually, file_of, in_subprocess, pattern};

static HELD: AtomicUsize = AtomicUsize::new(0);
static RELEASED: AtomicBool = AtomicBool::new(false);

/// Keeps a thread from its work, as a scheduler might. It gives up in the end, so that a stager
/// that does wait fails the test instead of hanging it.
extern "C" fn hold(_: libc::c_int) {
    let start = Instant::now();
    HELD.fetch_add(1, SeqCst);
    while !RELEASED.load(SeqCst) && start.elapsed() < Duration::from_secs(30) {
        thread::sleep(Duration::from_millis(5));
    }
    HELD.fetch_sub(1, SeqCst);
}

/// The ids of this process's staging workers that are asleep.
fn sleeping_workers() -> Vec<libc::pid_t> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let stats = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
    let id = |stat: String| stat.split_once(" (pinmem-stage) S")?.0.parse().ok();
    stats.filter_map(id).collect()
}

#[test]
fn a_worker_that_never_wakes_holds_nothing_up() {
    in_subprocess(|| {
        let rig = Rig::new();
        let (data, mut gpu) = (pattern(LARGE, 1), rig.gpu(LARGE));
        let mut stager = small().build(&rig.device).unwrap();
        stager.upload(&rig.stream, &data, &mut gpu).unwrap();
        eventually("both workers sleep", || sleeping_workers().len() == 2);
        // Workers block most signals, but not a profiler's.
        for worker in sleeping_workers() {
            // SAFETY: the handler only reads the clock, sleeps and uses atomics, and the thread is ours.
            unsafe {
                libc::signal(libc::SIGPROF, hold as *const () as libc::sighandler_t);
                libc::syscall(libc::SYS_tgkill, libc::getpid(), worker, libc::SIGPROF);
            }
        }
        eventually("both workers are held", || HELD.load(SeqCst) == 2);

        all_seven(&rig, &mut stager, LARGE, 1);
        let (files, mut plan) = ([(); 3].map(|()| file_of(&[])), StagingPlan::new());
        for file in &files {
            plan.download_file(&gpu, file, 0);
        }
        stager.run(&rig.stream, plan).unwrap();
        for file in &files {
            assert_same(&contents(file), &data);
        }
        assert_eq!(HELD.load(SeqCst), 2, "the stager waited for its workers");

        // They wake to find that the jobs they were called to are long gone.
        RELEASED.store(true, SeqCst);
        all_seven(&rig, &mut stager, LARGE, 1);
    });
}

#[test]
fn the_ring_fits_the_threads() {
    let rig = Rig::simulated("");
    let (data, mut gpu) = (pattern(5 * MIB, 2), rig.gpu(5 * MIB));
    for (threads, ring) in [(1, 4), (2, 8), (8, 32), (16, 32), (20, 40)] {
        let options = StagerOptions::new().threads(threads);
        let mut stager = options.build(&rig.device).unwrap();
        stager.upload(&rig.stream, &data, &mut gpu).unwrap();
        assert_eq!(rig.sim().pinned_bytes(), ring * MIB as u64, "{threads}");
    }
}

#[test]
fn on_one_core_the_driver_copies_what_staging_cannot_speed_up() {
    let rig = Rig::simulated("");
    let confined = || {
        // SAFETY: an empty set is all zeros, and the call is given the set's size.
        unsafe {
            let mut set = mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut set);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
        }
        Stager::new(&rig.device)
    };
    let mut stager = thread::scope(|scope| scope.spawn(confined).join().unwrap());
    for (len, ring) in [(4 * MIB, 0), (4 * MIB + 1, 4 * MIB as u64)] {
        let (data, mut gpu, mut back) = (pattern(len, 3), rig.gpu(len), vec![0; len]);
        stager.upload(&rig.stream, &data, &mut gpu).unwrap();
        stager.download(&rig.stream, &gpu, &mut back).unwrap();
        assert_same(&back, &data);
        assert_eq!(rig.sim().pinned_bytes(), ring);
    }
}
