//! How much memory a command may pin.

use anyhow::Context;

use crate::exit::Exit;
use crate::size::{format_len, format_size};

/// What the host and the tightest cgroup can still give.
pub(crate) fn available_memory() -> anyhow::Result<u64> {
    let limits =
        pinmem::MemoryLimits::read().context("cannot tell how much memory is safe to pin")?;
    Ok(limits.available)
}

/// The most that a default run pins.
///
/// The largest buffer of any sweep is 4 GiB. Pinned memory cannot be swapped out and the machine
/// may be shared, so a run also keeps to a quarter of what is available.
pub(crate) fn pin_budget(available: u64) -> u64 {
    (available / 4).min(4 << 30)
}

/// Refuses a need that would leave the rest of the machine under a quarter of the available memory.
pub(crate) fn fit_host(
    option: &str,
    value: usize,
    needed: usize,
    available: u64,
) -> anyhow::Result<()> {
    if needed as u64 <= available / 4 * 3 {
        return Ok(());
    }
    Err(Exit::Usage.because(format_args!(
        "{option} {} does not fit: it needs {} of host memory, and a run takes at most three \
         quarters of the {} available; choose a smaller size",
        format_len(value),
        format_len(needed),
        format_size(available)
    )))
}
