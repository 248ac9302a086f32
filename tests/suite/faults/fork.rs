//! A child forked while everything is in use.

use std::{
    future::Future,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use pinmem::{
    AllocOptions, Arena, Device, DeviceBuffer, ErrorKind, PinnedBuffer, PinnedMemory, PoolOptions,
    RegisterOptions, Registered, Result, Stream, WriteCombinedBuffer, watch_pinning,
};

use super::{
    KIB, MIB,
    everything::{Everything, finish_and_release},
    limit_time,
};
use crate::support::{Machine, in_subprocess, open, options, pattern, refused};

/// Gives `child` a forked copy of `value`, and fails if it panics, crashes, hangs or calls the
/// simulator. The parent's value comes back.
#[track_caller]
fn forked<T>(machine: &Machine, value: T, child: impl FnOnce(T)) -> T {
    let (value, status) = status_of_child(machine, value, child);
    assert_eq!(status, 0, "the child's wait status; 14 means that it hung");
    value
}

/// The same, but gives the child's wait status.
pub fn status_of_child<T>(machine: &Machine, value: T, child: impl FnOnce(T)) -> (T, i32) {
    // SAFETY: the child uses only the allocator, which libc makes safe, and the library under test.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "fork failed");
    if pid == 0 {
        limit_time();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            child(value);
            let calls = machine.simulator().map_or(0, |sim| sim.calls_after_fork());
            assert_eq!(calls, 0, "the child called CUDA");
        }));
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(outcome.is_err().into()) }
    }
    let mut status = 0;
    // SAFETY: the child is ours, and the out-pointer is valid.
    assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
    (value, status)
}

#[track_caller]
fn is_refused<T>(result: Result<T, impl Into<pinmem::Error>>) {
    refused(result, ErrorKind::Forked, "fork before opening a device");
}

fn poll<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

fn try_every_call(machine: &Machine, mut all: Everything) {
    let (device, stream, gpu) = (&all.device, &all.stream, &mut all.gpu);
    is_refused(options(machine).open(0));
    is_refused(Device::count());
    is_refused(device.synchronize());
    is_refused(device.with_context(|| ()));
    is_refused(device.pointer_info(all.data.as_ptr()));
    is_refused(Stream::new(device));
    for len in [0, KIB, 4 * MIB] {
        is_refused(PinnedBuffer::<u8>::zeroed(device, len));
        is_refused(WriteCombinedBuffer::<u8>::zeroed(device, len));
        is_refused(DeviceBuffer::<u8>::zeroed(device, len));
        is_refused(Registered::new(device, vec![0u8; len]));
        is_refused(all.pool.lease::<u8>(len));
    }
    is_refused(RegisterOptions::new().with_slice(device, &mut all.data, |_| Ok(())));
    is_refused(RegisterOptions::new().with_read_only_slice(device, &all.data, |_| Ok(())));
    is_refused(Arena::new(device, KIB));
    is_refused(PoolOptions::new().build(device));
    is_refused(all.pool.reserve(16 * MIB));
    assert_eq!(all.pool.trim(), 0);
    is_refused(all.buffers[0].device_address(device));
    is_refused(gpu.to_vec());
    is_refused(stream.synchronize());
    is_refused(stream.is_done());
    is_refused(stream.record());
    is_refused(stream.wait_event(&all.events[0]));
    is_refused(stream.upload_blocking(&all.data, &mut *gpu));
    is_refused(stream.scope(|s| s.download(&*gpu, &mut all.data).map(drop)));
    is_refused(stream.lend(all.arena, |_| panic!("the launch closure ran")));
    is_refused(all.stager.upload(stream, &all.data, &mut *gpu));
    is_refused(all.stager.download_writer(stream, &*gpu, Vec::new()));
    let mut plan = pinmem::StagingPlan::new();
    plan.upload(&all.data, &mut *gpu);
    is_refused(all.stager.run(stream, plan));
    is_refused(all.events[0].wait());
    is_refused(all.events[1].is_done());
    is_refused(all.transfer.wait());
    match poll(&mut all.future) {
        Poll::Ready(result) => is_refused(result),
        Poll::Pending => panic!("nothing would ever wake this future"),
    }
    is_refused(all.read_only.into_inner());
    let [buffer, ..] = all.buffers;
    is_refused(stream.upload(buffer, all.gpu));
}

#[test]
fn the_child_is_refused_and_the_parent_is_unharmed() {
    in_subprocess(|| {
        let machine = Machine::new();
        let mut all = Everything::new(&machine, 1);
        all = forked(&machine, all, drop);
        all = forked(&machine, all, |all| try_every_call(&machine, all));
        all = forked(&machine, all, |all| all.transfer.detach());
        all.check();
        let (_, gpu) = all.transfer.wait().unwrap();
        assert!(gpu.to_vec().unwrap() == all.data);
        drop(all.future);
        finish_and_release(&machine);
    });
}

#[test]
fn a_child_neither_pins_nor_releases_pieces() {
    in_subprocess(|| {
        let machine = Machine::new();
        let (device, data) = (&open(&machine, 0), pattern(3 * MIB, 1));
        let new = AllocOptions::new().in_pieces(MIB);
        let existing = RegisterOptions::new().in_pieces(MIB);
        let mut both = (
            new.copy_of(device, &data).unwrap(),
            existing.register(device, data.clone()).unwrap(),
        );
        both = forked(&machine, both, |(buffer, registered)| {
            let work = || {
                is_refused(new.zeroed::<u8>(device, 2 * MIB));
                is_refused(existing.register(device, data.clone()));
                is_refused(DeviceBuffer::from_slice(device, &buffer));
                is_refused(registered.into_inner());
                drop(buffer);
            };
            watch_pinning(|progress| panic!("the child got {progress:?}"), work);
        });
        for host in [&*both.0, &*both.1] {
            let gpu = DeviceBuffer::from_slice(device, host).unwrap();
            assert!(gpu.to_vec().unwrap() == data);
        }
    });
}

#[test]
fn a_child_drops_work_that_background_threads_are_watching() {
    in_subprocess(|| {
        let machine = Machine::simulated("");
        let (mut all, other) = (Everything::new(&machine, 1), Everything::new(&machine, 2));
        let hold = machine.sim().hold_all();
        assert!(poll(&mut all.future).is_pending());
        other.transfer.detach();
        // The threads poll all the while, so some forks find one of their locks taken.
        for _ in 0..20 {
            all = forked(&machine, all, drop);
        }
        drop(hold);
        all.check();
        crate::support::eventually("the future is ready", || match poll(&mut all.future) {
            Poll::Ready(ends) => ends.unwrap().1.to_vec().unwrap() == all.data,
            Poll::Pending => false,
        });
        drop(other.future);
        finish_and_release(&machine);
    });
}
