//! `bench pin`: the time to pin and to release, by method.

use std::time::Duration;

use anyhow::{Context, Result};
use pinmem::{AllocOptions, Device, DeviceBuffer, HugePages, Registered};

use crate::commands::bench::buffers::{ensure_pinned, pageable};
use crate::commands::bench::raw::{self, Allocation, Allocator};
use crate::commands::bench::timing::{interleave, seconds, timed};
use crate::commands::bench::{pattern, session::Session};
use crate::report::id::{Id, PinMethod};
use crate::size::{MIB, format_len};

/// Pinning large buffers takes seconds, so beyond this size a sweep has only pinmem and its
/// baseline.
const ALL_METHODS: usize = 256 * MIB;
/// A method's first use may set something up, so each first pins up to this much, untimed.
const WARM_UP: usize = 64 * MIB;
/// A buffer that was pinned too short is wrong at its end, so this much of the end is checked.
const CHECKED: usize = 4096;

/// The call that a [`PinMethod`] stands for.
#[derive(Clone, Copy)]
pub(super) enum PinCall {
    Pinmem(AllocOptions),
    Cuda(Allocator),
    Register,
}

pub(crate) fn measure(session: &Session, bytes: usize) -> Result<()> {
    let mut methods = methods(session, bytes);
    methods.retain(|&(name, _)| session.wants(Id::Pin(name)) || session.wants(Id::Release(name)));
    let sample = |index: usize, bytes| {
        let (name, method) = methods[index];
        session.heartbeat(format_args!("{} {}", Id::Pin(name), format_len(bytes)));
        cycle(session.device, method, bytes).context(Id::Pin(name))
    };
    for index in 0..methods.len() {
        sample(index, bytes.min(WARM_UP))?;
    }

    let samples = interleave(methods.len(), |index| sample(index, bytes))?;
    for ((name, method), samples) in methods.into_iter().zip(samples) {
        let threads = match method {
            PinCall::Pinmem(_) => session.threads(),
            _ => 1,
        };
        for (phase, id) in [Id::Pin(name), Id::Release(name)].into_iter().enumerate() {
            let times = samples.iter().map(|s| seconds(s[phase]) * 1e3).collect();
            session.record(id, bytes, threads, times);
        }
    }
    Ok(())
}

/// The default options, on the threads that were asked for.
pub(super) fn options(session: &Session) -> AllocOptions {
    let (default, threads) = (AllocOptions::new(), session.plan.threads);
    threads.map_or(default, |threads| default.threads(threads))
}

fn methods(session: &Session, bytes: usize) -> Vec<(PinMethod, PinCall)> {
    let options = options(session);
    let driver = Allocator::Driver(session.device.driver(), 0);
    let mut methods = vec![
        (PinMethod::Pinmem, PinCall::Pinmem(options)),
        (PinMethod::Driver, PinCall::Cuda(driver)),
    ];
    if session.plan.size.is_none() && bytes > ALL_METHODS {
        return methods;
    }
    match raw::runtime().map(Allocator::Runtime) {
        Ok(runtime) => methods.push((PinMethod::Runtime, PinCall::Cuda(runtime))),
        Err(error) => session.skip(Id::Pin(PinMethod::Runtime), format_args!("{error:#}")),
    }
    let small_pages = PinCall::Pinmem(options.huge_pages(HugePages::Off));
    let no_registration = session.why_no_registration();
    for (name, method) in [
        (PinMethod::SmallPages, small_pages),
        (PinMethod::Register, PinCall::Register),
    ] {
        match &no_registration {
            None => methods.push((name, method)),
            Some(reason) => session.skip(Id::Pin(name), reason),
        }
    }
    methods
}

/// Pins, checks and releases a buffer, and gives the time to pin and the time to release.
pub(super) fn cycle(device: &Device, method: PinCall, bytes: usize) -> Result<[Duration; 2]> {
    let tail = bytes.saturating_sub(CHECKED);
    Ok(match method {
        PinCall::Pinmem(options) => {
            let (mut buffer, pin) = timed(|| options.zeroed::<u8>(device, bytes))?;
            check(device, &mut buffer[tail..])?;
            let release = || {
                drop(buffer);
                anyhow::Ok(())
            };
            [pin, timed(release)?.1]
        }
        PinCall::Cuda(allocator) => {
            let (mut allocation, pin) = timed(|| Allocation::new(allocator, bytes))?;
            check(device, allocation.tail(bytes - tail))?;
            [pin, timed(|| allocation.free())?.1]
        }
        PinCall::Register => {
            let data = pageable(bytes)?;
            let (mut registered, pin) = timed(|| anyhow::Ok(Registered::new(device, data)?))?;
            check(device, &mut registered[tail..])?;
            [pin, timed(|| registered.into_inner())?.1]
        }
    })
}

/// The driver must know the memory as pinned, and the GPU must read what the host wrote there.
fn check(device: &Device, tail: &mut [u8]) -> Result<()> {
    ensure_pinned(device, tail.as_ptr())?;
    pattern::write(tail, 0);
    pattern::read(&DeviceBuffer::from_slice(device, tail)?.to_vec()?, 0)
}
