//! `bench copy`: bandwidth by kind of memory.

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use anyhow::Result;
use cuda_sys::driver::CUdevice_attribute;

use super::{managed, styles};
use crate::commands::bench::buffers::{BufferPair, CopyKernel};
use crate::commands::bench::pattern;
use crate::commands::bench::session::Session;
use crate::commands::bench::timing::{Case, Sampler, seconds, timed};
use crate::report::id::MemoryKind::{Managed, Pageable, Pinned, Raw, Registered, WriteCombined};
use crate::report::id::{Direction, Id, MemoryKind};
use crate::size::{KIB, MIB};

/// The most managed memory to have at once. It moves by page faults, which makes large sizes slow.
const MANAGED: usize = 64 * MIB;
const MANAGED_IS_LIMITED: &str = "managed memory is kept to 64 MiB in all";
/// Registered and write-combined memory reach their full speed long before this size, so a sweep
/// saves time by taking them no further.
const SHORT_SWEEP_END: usize = 256 * MIB;
/// Write-combined memory can be very slow to read, so the CPU reads only this much for one sample.
const READ_WINDOW: usize = 16 * MIB;

pub(crate) fn measure(session: &Session, bytes: usize, cpu: bool) -> Result<()> {
    let sampler = Sampler::new(session, bytes)?;
    let pair = |kind| BufferPair::new(session.device, kind, bytes);
    for kind in [Pinned, Pageable, Registered, WriteCombined, Managed] {
        if !session.wants(Id::AnyCopy(kind)) || !is_measured(session, kind, bytes) {
            continue;
        }
        let first = pair(kind)?;
        let baseline = (kind == Pinned).then(|| pair(Raw)).transpose()?;
        for direction in Direction::BOTH {
            let subject = match kind {
                Managed => managed::one_way(&first, direction),
                _ => one_way(Id::Copy(direction, kind), &first, direction),
            };
            let raw = baseline
                .as_ref()
                .map(|raw| one_way(Id::Copy(direction, Raw), raw, direction));
            let styled = (kind == Pinned).then(|| styles::copies(&first, direction));
            sampler.measure(
                [subject]
                    .into_iter()
                    .chain(raw)
                    .chain(styled.into_iter().flatten()),
            )?;
        }
        if baseline.is_some() {
            session.read_link();
            drop(baseline);
            zero_copy(session, &sampler, &first)?;
        }
        if kind != Managed || 2 * bytes <= MANAGED {
            let second = pair(kind)?;
            let both = if kind == Managed {
                let concurrent = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
                managed::both(
                    &first,
                    &second,
                    session.handle()?.attribute(concurrent)? != 0,
                )
            } else {
                Case::new(Id::CopyBoth(kind), || first.exchange(&second, || ()))
            };
            sampler.measure([both
                .twice()
                .fills(first.destination(Direction::Up))
                .fills(second.destination(Direction::Down))])?;
        } else if session.plan.size.is_some() {
            session.skip(Id::CopyBoth(kind), MANAGED_IS_LIMITED);
        }
        if cpu && matches!(kind, Pinned | Pageable | WriteCombined) {
            cpu_access(&sampler, &first, kind)?;
        }
    }
    Ok(())
}

/// The case that times a pair's own copy in one direction.
pub(crate) fn one_way(id: Id, pair: &BufferPair, direction: Direction) -> Case<'_> {
    Case::new(id, move || pair.copy(direction)).fills(pair.destination(direction))
}

fn is_measured(session: &Session, kind: MemoryKind, bytes: usize) -> bool {
    let (can, sweep) = (session.device.capabilities(), session.plan.size.is_none());
    if kind == Registered
        && let Some(reason) = session.why_no_registration()
    {
        session.skip(Id::AnyCopy(kind), reason);
        return false;
    }
    let reason = match kind {
        Managed if !can.managed_memory || !can.unified_addressing => {
            "this GPU has no managed memory"
        }
        Managed if bytes > MANAGED && sweep => return false,
        Managed if bytes > MANAGED => MANAGED_IS_LIMITED,
        Registered | WriteCombined => {
            return !sweep || bytes <= SHORT_SWEEP_END;
        }
        _ => return true,
    };
    session.skip(Id::AnyCopy(kind), reason);
    false
}

/// A kernel reads pinned memory into device memory, and writes it from there.
fn zero_copy(session: &Session, sampler: &Sampler, pair: &BufferPair) -> Result<()> {
    const ID: Id = Id::AnyCopy(MemoryKind::ZeroCopy);
    const TRIAL: usize = 64 * KIB;
    if !session.wants(ID) {
        return Ok(());
    }
    let kernel = &match copy_kernel(session) {
        Ok(kernel) => kernel,
        Err(reason) => {
            session.skip(ID, reason);
            return Ok(());
        }
    };
    if sampler.bytes > TRIAL {
        // A kernel cannot be interrupted, and a display's watchdog ends a long one together with
        // its context. So a small trial comes first, and a copy that would take over a quarter of a
        // second is skipped. A trial under a millisecond is mostly launch cost and predicts
        // nothing.
        let small = BufferPair::new(session.device, Pinned, TRIAL)?;
        let mut best = f64::INFINITY;
        for _ in 0..3 {
            best = best.min(seconds(timed(|| small.zero_copy(kernel, Direction::Up))?.1));
        }
        if best > 1e-3 && best * (sampler.bytes / TRIAL) as f64 > 0.25 {
            session.skip(ID, "kernels are too slow here for the larger sizes");
            return Ok(());
        }
    }
    Direction::BOTH.into_iter().try_for_each(|direction| {
        let id = Id::Copy(direction, MemoryKind::ZeroCopy);
        let raw = Case::new(id, move || pair.zero_copy(kernel, direction));
        let lent = styles::lent(pair, kernel, direction);
        sampler.measure([raw.fills(pair.destination(direction)), lent])
    })
}

/// The kernel that uses pinned memory in place, or why it cannot run.
pub(crate) fn copy_kernel(session: &Session) -> Result<CopyKernel, String> {
    if !session.device.capabilities().mapped_memory {
        return Err("this GPU cannot map host memory".into());
    }
    CopyKernel::load(session.device).map_err(|error| format!("the kernel did not load: {error:#}"))
}

/// One thread compares the buffer with a block in its cache, and fills it from there.
fn cpu_access(sampler: &Sampler, pair: &BufferPair, kind: MemoryKind) -> Result<()> {
    // Reading one window again and again would measure the caches. So each read takes the next
    // window, and finds no more in the caches than a pass over the whole buffer would.
    let mut windows = windows(sampler.bytes);
    let read = |times| {
        let (host, mut bytes) = (pair.host.borrow(), 0);
        let ((), time) = timed(|| {
            windows.by_ref().take(times).try_for_each(|window| {
                bytes += window.len();
                pattern::read(black_box(&host[window.clone()]), window.start)
            })
        })?;
        Ok(time.mul_f64((sampler.bytes * times) as f64 / bytes as f64))
    };
    sampler.measure([Case::self_timed(Id::CpuRead(kind), read)])?;
    let write = || {
        pattern::write(black_box(&mut pair.host.borrow_mut()), 0);
        fence(Ordering::SeqCst);
        Ok(())
    };
    sampler.measure([Case::new(Id::CpuWrite(kind), write).fills(pair.destination(Direction::Down))])
}

/// Nearly equal parts of `0..len`, over and over.
fn windows(len: usize) -> impl Iterator<Item = Range<usize>> {
    let step = len.div_ceil(len.div_ceil(READ_WINDOW));
    let starts = (0..len).step_by(step).cycle();
    starts.map(move |start| start..len.min(start + step))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_are_short_and_cover_the_buffer_before_they_repeat() {
        for len in [
            1,
            20_001,
            READ_WINDOW,
            READ_WINDOW + 1,
            256 * MIB,
            1_000_000_007,
        ] {
            let (mut windows, mut end) = (windows(len), 0);
            while end < len {
                let window = windows.next().unwrap();
                assert_eq!(window.start, end);
                assert!((len.min(READ_WINDOW / 2)..=READ_WINDOW).contains(&window.len()));
                end = window.end;
            }
            assert_eq!((end, windows.next().unwrap().start), (len, 0));
        }
    }
}
