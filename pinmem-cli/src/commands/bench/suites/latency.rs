//! `bench latency`: the time for a few bytes to arrive.

use anyhow::Result;

use super::copy::{copy_kernel, one_way};
use crate::commands::bench::buffers::BufferPair;
use crate::commands::bench::session::Session;
use crate::commands::bench::timing::{Case, Sampler};
use crate::report::id::MemoryKind::{Pageable, Pinned, ZeroCopy};
use crate::report::id::{Direction, Id};

pub(crate) fn measure(session: &Session, bytes: usize) -> Result<()> {
    let sampler = Sampler::new(session, bytes)?;
    let pageable = &BufferPair::new(session.device, Pageable, bytes)?;
    let pinned = &BufferPair::new(session.device, Pinned, bytes)?;
    let kernel = &copy_kernel(session);
    if let Err(reason) = kernel {
        let mapped = Direction::BOTH.map(|direction| Id::Latency(direction, ZeroCopy));
        for id in mapped.into_iter().chain([Id::KernelLatency]) {
            session.skip(id, reason);
        }
    }
    let mut cases = Vec::new();
    for direction in Direction::BOTH {
        let id = |kind| Id::Latency(direction, kind);
        cases.push(one_way(id(Pageable), pageable, direction));
        cases.push(one_way(id(Pinned), pinned, direction));
        if let Ok(kernel) = kernel {
            let in_place = Case::new(id(ZeroCopy), move || pinned.zero_copy(kernel, direction));
            cases.push(in_place.fills(pinned.destination(direction)));
        }
    }
    if let Ok(kernel) = kernel {
        cases.push(Case::new(Id::KernelLatency, || pinned.idle_kernel(kernel)));
    }
    sampler.measure(cases)
}
