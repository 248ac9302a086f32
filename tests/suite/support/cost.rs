//! How the cost of a job grows with its size.
#![allow(unsafe_code)]

use std::fs;

/// The CPU time that `work` takes on this thread, which other load on the machine hardly changes.
fn cpu_seconds(work: impl FnOnce()) -> f64 {
    let now = || {
        // SAFETY: zeros are a valid `timespec`, and the call only writes it.
        unsafe {
            let mut time: libc::timespec = std::mem::zeroed();
            assert_eq!(
                libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time),
                0
            );
            time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
        }
    };
    let start = now();
    work();
    now() - start
}

/// Fails if the work that `prepare(n)` returns grows like the square of `n`. At 16 times the size,
/// linear work costs 16 times as much and square work 256 times, so the bound lies between them.
#[track_caller]
pub fn assert_linear<W: FnOnce()>(small: usize, mut prepare: impl FnMut(usize) -> W) {
    let [few, many] = [small, 16 * small].map(|n| cpu_seconds(prepare(n)));
    assert!(
        many < 64.0 * few,
        "{small} took {few} s, and 16 times as many {many} s"
    );
}

/// By how many bytes `work` raises the memory in use. The process must be the test's own.
pub fn peak_memory_of(work: impl FnOnce()) -> usize {
    let peak = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        line.unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse::<usize>()
            .unwrap()
            * 1024
    };
    // This sets the peak back to the present figure.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = peak();
    work();
    peak().saturating_sub(before)
}
