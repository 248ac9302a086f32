//! How a thread waits for the GPU.
//!
//! CUDA's own waits spin. It can sleep on an event that was made for that, but on an H200 each such
//! event cost the stream 1.4 µs more, waited for or not, and woke its thread 15 to 140 µs late.
//! Polling with pauses is about as prompt, and costs only the threads that wait.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::Context;
use crate::error::Result;

/// A sleep ends some 50 µs later than asked, which from here on is under 3% of the wait.
pub(super) const LONGEST_SPIN: Duration = Duration::from_millis(2);

/// A poll takes about 1.5 µs. With many streams each is polled less often, so that all of them
/// together take no more than about a fifth of a core.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(8);

/// How long to pause between polls. Work can end just after a poll, so a pause that is a fixed share
/// of the wait so far makes the waiter at most that much late, and long waits cheap.
#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    divisor: u32,
    longest: Duration,
}

impl Backoff {
    /// For a thread that is blocked on a copy. It ends under 1% late, and a long wait takes about 1%
    /// of a core.
    pub(super) const BLOCKED: Self = Self {
        divisor: 128,
        longest: Duration::from_millis(1),
    };
    /// For waking tasks, which takes a few percent of a core.
    #[cfg(feature = "async")]
    pub const TASKS: Self = Self {
        longest: Duration::from_micros(200),
        ..Self::RELEASES
    };
    /// For giving memory back, to the system or to a pool's waiters.
    pub const RELEASES: Self = Self {
        divisor: 8,
        longest: Duration::from_millis(2),
    };

    /// The pause after `waited`, where each round polls this many streams.
    pub fn pause(self, waited: Duration, streams: usize) -> Duration {
        let crowded = PAUSE_PER_STREAM.saturating_mul(streams as u32);
        (waited / self.divisor).min(self.longest.max(crowded))
    }
}

/// How a thread waits for a copy, a scope, an event or a stream, and how a task awaits one.
///
/// A task spins by asking once and yielding to its executor, so other tasks go on running.
///
/// [`Device::synchronize`](crate::Device::synchronize), and freeing or unpinning memory, wait inside
/// CUDA and spin whatever the mode. So does a copy of pageable memory, for the stream's earlier work.
///
/// ```
/// # cuda_sim::restart_on_simulator();
/// use pinmem::{Device, WaitMode};
///
/// let device = Device::new(0)?;
/// assert_eq!(device.wait_mode(), WaitMode::Auto);
/// device.set_wait_mode(WaitMode::Spin); // this process has cores to spare
/// # Ok::<(), pinmem::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitMode {
    /// Spins for 2 ms and then sleeps. Short waits end at once, and long ones leave the core free.
    /// A task spins only if the last two waits awaited on its stream were that short, and no other
    /// task is spinning for that stream.
    #[default]
    Auto,
    /// Leaves the wait to CUDA, which spins unless the context's scheduling flags say otherwise.
    /// Every task spins until its work is done.
    Spin,
    /// Always sleeps, for a host with no core to spare. A short wait ends up to about 0.1 ms late.
    Sleep,
}

impl Context {
    #[inline]
    pub fn wait_mode(&self) -> WaitMode {
        [WaitMode::Auto, WaitMode::Spin, WaitMode::Sleep][usize::from(self.wait_mode.load(Relaxed))]
    }

    pub fn set_wait_mode(&self, mode: WaitMode) {
        self.wait_mode.store(mode as u8, Relaxed);
    }
}

/// Returns once `is_done` says so, or at once if the wait is to be left to CUDA. `is_done` is told
/// how long the wait had lasted at the poll before.
pub(super) fn poll_until_done(
    mode: WaitMode,
    mut is_done: impl FnMut(Duration) -> Result<bool>,
) -> Result<()> {
    let spin_for = match mode {
        WaitMode::Spin => return Ok(()),
        WaitMode::Auto => LONGEST_SPIN,
        WaitMode::Sleep => Duration::ZERO,
    };
    let (start, mut waited) = (Instant::now(), Duration::ZERO);
    while !is_done(waited)? {
        waited = start.elapsed();
        let pause = Backoff::BLOCKED.pause(waited, 1);
        if waited >= spin_for {
            thread::sleep(pause.max(Duration::from_micros(1)));
        } else {
            // A poll takes a lock of the driver's, which other threads need in order to launch.
            while start.elapsed() < waited + pause {
                hint::spin_loop();
            }
        }
    }
    Ok(())
}
