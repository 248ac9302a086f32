//! The copies of `bandwidth-test`, which are queued back to back as in NVIDIA's sample.

use anyhow::{Context, Result};

use crate::commands::bench::buffers::{BufferPair, QueuedCopy};
use crate::commands::bench::session::Session;
use crate::commands::bench::timing::{Case, Sampler};
use crate::report::id::{Direction, Id, MemoryKind, Route};

pub(crate) fn measure(session: &Session, bytes: usize) -> Result<()> {
    let copies = session.plan.queued.as_ref().context("no copies planned")?;
    let sampler = Sampler::new(session, bytes)?;
    let pair = BufferPair::new(session.device, copies.kind, bytes)?;
    for &route in &copies.routes {
        let other;
        let (copy, direction) = match route {
            Route::Upload => (QueuedCopy::WithHost(Direction::Up), Direction::Up),
            Route::Download => (QueuedCopy::WithHost(Direction::Down), Direction::Down),
            Route::OnDevice => {
                other = BufferPair::new(session.device, MemoryKind::Pageable, bytes)?;
                (QueuedCopy::From(&other), Direction::Up)
            }
        };
        let on_device = route == Route::OnDevice;
        // The host does part of a pageable copy, which the GPU's clock may miss.
        let gpu_clock = copies.gpu_clock && (on_device || copies.kind != MemoryKind::Pageable);
        let run = |times| pair.queue(copy, times, gpu_clock);
        let case = Case::self_timed(Id::Queued(route), run).fills(pair.destination(direction));
        sampler.measure([if on_device { case.twice() } else { case }])?;
    }
    session.read_link();
    Ok(())
}
