//! The part of `bench pin` that shows how long pinning holds up another thread's kernels.

use std::{panic, thread, time::Duration};

use anyhow::{Context, Result};
use pinmem::{AllocOptions, Device, Stream};

use super::pin::{self, PinCall};
use crate::commands::bench::session::Session;
use crate::commands::bench::timing::{interleave, seconds, timed};
use crate::gpu::kernel::{Kernel, SPIN_PTX};
use crate::gpu::status::call;
use crate::report::id::Id;
use crate::size::{MIB, format_len};

/// The size that pinmem's guide recommends.
const PIECE: usize = 32 * MIB;

pub(crate) fn measure(session: &Session, bytes: usize) -> Result<()> {
    let (device, options) = (session.device, pin::options(session));
    let kernel = Kernel::load(device.driver(), SPIN_PTX, c"spin");
    let pieces = options.in_pieces(PIECE);
    let mut cases = Vec::new();
    // Unless it is told otherwise, pinmem leaves half of the cores free while it pins in pieces.
    let half = (session.plan.threads).unwrap_or(session.threads().div_ceil(2));
    for (id, options, threads, obstacle) in [
        (Id::Stall, options, session.threads(), None),
        (
            Id::StallInPieces,
            pieces,
            half,
            session.why_no_registration(),
        ),
    ] {
        match (&kernel, obstacle) {
            (Err(error), _) => session.skip(id, format_args!("the kernel did not load: {error:#}")),
            (_, Some(reason)) => session.skip(id, reason),
            (Ok(kernel), None) => cases.push((id, options, threads, *kernel)),
        }
    }
    cases.retain(|&(id, ..)| session.wants(id));
    let samples = interleave(cases.len(), |index| {
        let (id, options, _, kernel) = cases[index];
        session.heartbeat(format_args!("{id} {}", format_len(bytes)));
        let stall = worst_stall(device, kernel, options, bytes).context(id)?;
        Ok(seconds(stall) * 1e3)
    })?;
    for ((id, _, threads, _), samples) in cases.into_iter().zip(samples) {
        session.record(id, bytes, threads, samples);
    }
    Ok(())
}

/// Runs empty kernels one after another while another thread pins, checks and releases a buffer,
/// and gives the time of the slowest. The driver's lock can hold up the wait for a kernel as well
/// as its launch, so both count.
#[allow(unsafe_code)]
fn worst_stall(
    device: &Device,
    kernel: Kernel,
    options: AllocOptions,
    bytes: usize,
) -> Result<Duration> {
    let (driver, stream) = (device.driver(), Stream::new(device)?);
    // SAFETY: the session's context is current and owns the stream. The kernel takes one number
    // and touches no memory.
    let run_kernel = || unsafe {
        kernel.launch(1, 1, stream.as_raw(), &[0])?;
        call!(driver.cuStreamSynchronize(stream.as_raw()))
    };
    // The first launch on a stream may set something up, so it is not timed.
    run_kernel()?;
    thread::scope(|threads| {
        let cycle = || pin::cycle(device, PinCall::Pinmem(options), bytes);
        let pinner = thread::Builder::new().spawn_scoped(threads, cycle)?;
        let mut worst = timed(run_kernel)?.1;
        while !pinner.is_finished() {
            worst = worst.max(timed(run_kernel)?.1);
        }
        pinner
            .join()
            .unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok(worst)
    })
}
