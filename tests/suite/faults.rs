//! The library under faults: failing calls, forks, resets, graph captures and hostile set-ups.
#![allow(unsafe_code)]

mod callbacks;
mod capture;
mod cuda_calls;
mod decoys;
mod drops;
mod everything;
mod fork;
mod fork_memory;
pub mod intercept;
mod last_error;
mod limits;
mod mapped_files;
mod memory_check;
mod os_calls;
mod pages;
mod shared_pages;
mod statuses;
mod steps;
mod workloads;

use std::process::{Command, Output};

use crate::support::output;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Ends this process, which must be a test's own, if it hangs in a call that no lock explains.
fn limit_time() {
    // SAFETY: it only arms a timer.
    unsafe { libc::alarm(60) };
}

/// Runs a test's subprocess, which must print `last_words`, end well and leave stderr empty.
#[track_caller]
fn expect_silence(command: &mut Command, last_words: &str) {
    let Output {
        status,
        stdout,
        stderr,
    } = output(command);
    let [stdout, stderr] = [&stdout, &stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        status.success() && stdout.contains(last_words) && stderr.is_empty(),
        "expected {last_words:?} and no complaint; {status}:\n{stdout}\n{stderr}"
    );
}
