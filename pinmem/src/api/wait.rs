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
const LONGEST_SPIN: Duration = Duration::from_millis(2);

/// A pause is this fraction of the wait so far, so a wait ends less than 1% late on that account.
const PAUSE_DIVISOR: u32 = 128;

/// A thread that wakes this often uses about 1% of a core.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// How a thread waits for a copy, a scope, an event or a stream.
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
    #[default]
    Auto,
    /// Leaves the wait to CUDA, which spins unless the context's scheduling flags say otherwise.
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
        let pause = (waited / PAUSE_DIVISOR).min(LONGEST_PAUSE);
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
