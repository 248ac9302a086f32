//! Spreads work on a large range over short-lived threads.

use std::num::NonZero;
use std::{mem, thread};

use super::signals;
use crate::error::Result;
use crate::size::MIB;
use crate::sync::{Mutex, lock};

/// The size of a transparent huge page on x86-64. Work is cut at multiples of it, so that two
/// threads never fault the same one.
pub(crate) const HUGE_PAGE: usize = 2 * MIB;

/// Faulting is bound by memory bandwidth, so threads beyond some number add nothing. This cap is a
/// choice: the speed was measured on 16 cores only.
pub(crate) const MOST_THREADS: usize = 32;

/// The cores this process may use, after its affinity mask and its cgroup's quota.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

pub(crate) fn default_threads() -> usize {
    cores().min(MOST_THREADS)
}

/// Cuts `bytes` into runs, and calls `work(offset, run)` for each. The caller works too, so a thread
/// that cannot start only costs time. A thread stops at its first error, and one error is returned.
pub(crate) fn for_each_run<B: Send>(
    bytes: &mut [B],
    threads: Option<usize>,
    work: impl Fn(usize, &mut [B]) -> Result<()> + Sync,
) -> Result<()> {
    let threads = match bytes.len() / HUGE_PAGE {
        0 | 1 => 1,
        pages => pages.min(threads.unwrap_or_else(default_threads)),
    };
    // Threads that fault neighbouring huge pages contend for one page-table lock, so each takes a
    // long run at a time. Eight runs for each thread still let the others make up for a slow one.
    let run_len = (bytes.len() / HUGE_PAGE / threads / 8).max(1) * HUGE_PAGE;
    let runs = Mutex::new(bytes.chunks_mut(run_len).enumerate());
    let outcome = Mutex::new(Ok(()));
    let drain = || {
        loop {
            let Some((index, run)) = lock(&runs).next() else {
                return;
            };
            if let Err(error) = work(index * run_len, run) {
                *lock(&outcome) = Err(error);
                return;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            let builder = thread::Builder::new().name("pinmem-fault".into());
            if signals::blocked_in(|| builder.spawn_scoped(scope, drain)).is_err() {
                break;
            }
        }
        drain();
    });
    mem::replace(&mut *lock(&outcome), Ok(()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_visited_once_at_its_offset() {
        for (len, threads) in [(0, None), (5, Some(4)), (3 * HUGE_PAGE + 7, Some(3))] {
            let mut bytes = vec![0u8; len];
            let base = bytes.as_ptr().addr();
            for_each_run(&mut bytes, threads, |offset, piece| {
                assert_eq!(piece.as_ptr().addr(), base + offset);
                piece.iter_mut().for_each(|byte| *byte += 1);
                Ok(())
            })
            .unwrap();
            assert!(bytes == vec![1; len]);
        }
    }
}
