//! Drops at awkward times: in thread-locals, at exit, and after the context was reset.

use std::{cell::RefCell, process, ptr::null_mut, sync::Mutex, thread};

use cuda_sim::{Fault, LeakKind};
use pinmem::{Device, ErrorKind, PinnedBuffer, RegisterOptions};

use super::{
    KIB,
    everything::{Everything, finish_and_release},
    expect_silence, limit_time,
};
use crate::support::{Machine, open, refused, skip, subprocess};

thread_local! {
    static KEPT: RefCell<Option<Everything>> = const { RefCell::new(None) };
}

/// Runs `body` in a process of its own, which must not write to stderr.
#[track_caller]
fn silently(body: impl FnOnce()) {
    match subprocess() {
        Some(mut command) => expect_silence(&mut command, " 1 passed"),
        None => {
            limit_time();
            body();
        }
    }
}

#[test]
fn thread_locals_release_everything() {
    silently(|| {
        let machine = Machine::new();
        let device = open(&machine, 0);
        // Thread-locals are dropped in the reverse order of first use, so ours goes once after
        // the library's own and once before them.
        for ours_first in [true, false] {
            let fill = || {
                if ours_first {
                    KEPT.set(None);
                }
                let all = Everything::new(&machine, 1);
                let buffers = all.buffers.iter().map(|buffer| buffer.as_ptr().addr());
                let addresses: Vec<_> = buffers.collect();
                KEPT.set(Some(all));
                addresses
            };
            // Unlike the end of a scope, `join` waits for the thread's destructors.
            for address in thread::scope(|scope| scope.spawn(fill).join().unwrap()) {
                let info = device.pointer_info(address as *const u8).unwrap();
                assert!(!info.is_pinned(), "{address:#x} is still pinned");
            }
        }
        finish_and_release(&machine);
    });
}

#[test]
fn exit_handlers_drop_everything_before_and_after_cuda_shuts_down() {
    static LEFT: Mutex<Vec<Everything>> = Mutex::new(Vec::new());
    static MACHINE: Mutex<Option<Machine>> = Mutex::new(None);
    extern "C" fn before_shutdown() {
        drop(LEFT.lock().unwrap().pop().unwrap());
    }
    extern "C" fn after_shutdown() {
        let machine = MACHINE.lock().unwrap().take().unwrap();
        finish_and_release(&machine);
        if let Some(sim) = machine.simulator() {
            sim.fail(Fault::any().code(4));
        }
        drop(LEFT.lock().unwrap().pop().unwrap());
        finish_and_release(&machine);
        drop(machine);
        println!("all dropped");
    }

    if let Some(mut command) = subprocess() {
        return expect_silence(&mut command, "all dropped");
    }
    limit_time();
    // Handlers run in reverse order, so CUDA's own come between these two.
    // SAFETY: the handler is a plain function of this program.
    assert_eq!(unsafe { libc::atexit(after_shutdown) }, 0);
    let machine = Machine::new().allow_leaks();
    *LEFT.lock().unwrap() = vec![Everything::new(&machine, 1), Everything::new(&machine, 2)];
    KEPT.set(Some(Everything::new(&machine, 3)));
    *MACHINE.lock().unwrap() = Some(machine);
    // SAFETY: as above.
    assert_eq!(unsafe { libc::atexit(before_shutdown) }, 0);
    process::exit(0);
}

/// Resets a simulated context under one of everything, lets someone else take the same addresses,
/// and only then drops the old values.
fn reset_and_reuse(settings: &str) {
    // A transfer whose wait fails is leaked, and keeps its reference to the context.
    let machine = Machine::simulated(settings).allow_leaks();
    let (sim, cu) = (machine.sim(), machine.driver());
    let held = || {
        let mut leaks = sim.leaks();
        leaks.retain(|leak| leak.kind != LeakKind::Context);
        leaks
    };
    let addresses = |all: &Everything| {
        (
            all.buffers[0].as_ptr(),
            all.buffers[1].as_ptr(),
            all.gpu.address(),
        )
    };
    let mut memory = vec![0u8; 64 * KIB];
    let (start, len) = (memory.as_mut_ptr(), memory.len());
    // SAFETY: the vector outlives both registrations, and the GPU never uses it.
    let register =
        |device: &Device| unsafe { RegisterOptions::new().register_raw(device, start, len) };

    for reopen_first in [true, false] {
        let old = Everything::new(&machine, 1);
        let (old_range, old_addresses) = (register(&old.device).unwrap(), addresses(&old));
        ok!(cu.cuDevicePrimaryCtxReset_v2(0));
        refused(old.stream.synchronize(), ErrorKind::ContextLost, "");
        if !reopen_first {
            drop((old, old_range));
            finish_and_release(&machine);
            assert_eq!(held(), []);
            continue;
        }
        let mut new = Everything::new(&machine, 2);
        let new_range = register(&new.device).unwrap();
        assert_eq!(addresses(&new), old_addresses, "nothing was reused");
        let lost = "open the device again";
        refused(
            PinnedBuffer::<u8>::zeroed(&old.device, KIB),
            ErrorKind::ContextLost,
            lost,
        );
        refused(
            new.stream.download_blocking(&old.gpu, &mut new.data),
            ErrorKind::ContextLost,
            lost,
        );

        let before = held();
        drop((old, old_range));
        finish_and_release(&machine);
        assert_eq!(
            held(),
            before,
            "the old values released the new ones' memory"
        );
        new.check();
        drop((new, new_range));
        finish_and_release(&machine);
        assert_eq!(held(), []);
    }
}

#[test]
fn after_a_reset_nothing_of_anyone_elses_is_freed() {
    silently(|| reset_and_reuse(""));
}

#[test]
fn after_a_reset_nothing_is_freed_with_a_driver_that_does_not_number_contexts() {
    silently(|| reset_and_reuse("driver=11.8"));
}

/// What the two tests above take for granted, checked without resetting a real GPU.
#[test]
fn each_life_of_the_primary_context_has_its_own_id() {
    if Machine::new().driver().version().major < 12 {
        return skip("cuda-12", "an older driver does not number its contexts");
    }
    silently(|| {
        let machine = Machine::new();
        let cu = machine.driver();
        ok!(cu.cuInit(0));
        let retain = || {
            let (mut context, mut id) = (null_mut(), 0);
            ok!(cu.cuDevicePrimaryCtxRetain(&mut context, 0));
            ok!(cu.cuCtxGetId(context, &mut id));
            id
        };
        let first = retain();
        assert_eq!(retain(), first, "the id changed within one life");
        ok!(cu.cuDevicePrimaryCtxRelease_v2(0));
        ok!(cu.cuDevicePrimaryCtxRelease_v2(0));
        assert_ne!(retain(), first, "a reset could not be told by the id");
        ok!(cu.cuDevicePrimaryCtxRelease_v2(0));
    });
}
