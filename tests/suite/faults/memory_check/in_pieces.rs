//! The memory check while a registration goes piece by piece.

use std::{
    ops::ControlFlow,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use memmap2::Advice;
use pinmem::{ErrorKind, PinProgress, PinnedBuffer, RegisterOptions, watch_pinning};

use super::{Answer, LEN, MIB, anonymous, on_a_machine, with_available};
use crate::support::{Rig, pattern, refused};

/// Registers `memory` in pieces of 2 MiB, and tells `observer` how much is pinned between them.
fn pin_in_pieces(
    rig: &Rig,
    memory: &mut [u8],
    mut observer: impl FnMut(usize),
) -> pinmem::Result<()> {
    let observer = |progress: PinProgress| {
        if !progress.releasing {
            observer(progress.pinned);
        }
        ControlFlow::Continue(())
    };
    let options = RegisterOptions::new().in_pieces(2 * MIB);
    watch_pinning(observer, || {
        options.with_slice(&rig.device, memory, |_| Ok(()))
    })
}

#[test]
fn registering_memory_that_is_in_ram_takes_no_room_from_other_requests() {
    with_available(20 * MIB, |rig| {
        let mut others = Vec::new();
        let allocate = |_| others.push(PinnedBuffer::<u8>::zeroed(&rig.device, 12 * MIB).is_ok());
        pin_in_pieces(rig, &mut pattern(LEN, 1), allocate).unwrap();
        assert!(others.len() >= 8 && !others.contains(&false), "{others:?}");
    });
}

#[test]
fn the_pieces_that_are_pinned_already_are_not_counted_twice() {
    let pinned = AtomicUsize::new(0);
    let available = || 32 * MIB - pinned.load(Relaxed);
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let fits = |bytes| PinnedBuffer::<u8>::zeroed(&rig.device, bytes).is_ok();
            let mut others = Vec::new();
            pin_in_pieces(rig, &mut anonymous(), |bytes| {
                pinned.store(bytes, Relaxed);
                others.push((fits(12 * MIB), fits(18 * MIB)));
            })
            .unwrap();
            assert_eq!(others, [(true, false); 9]);
        },
    );
}

#[test]
fn registering_in_pieces_stops_when_other_processes_take_the_room() {
    // Three more processes pin their own memory exactly as fast as this one.
    let used = AtomicUsize::new(0);
    let available = || (32 * MIB).saturating_sub(used.load(Relaxed));
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let mut memory = anonymous();
            let outcome = pin_in_pieces(rig, &mut memory, |bytes| used.store(4 * bytes, Relaxed));
            refused(outcome, ErrorKind::OutOfMemory, "taken meanwhile");
            assert!(used.load(Relaxed) <= 32 * MIB && !rig.is_pinned(memory.as_ptr()));
        },
    );
}

#[test]
fn a_registration_that_just_fits_is_not_refused_for_its_own_pieces() {
    // Only the first half needs new memory.
    let used = AtomicUsize::new(0);
    let available = || 9 * MIB - used.load(Relaxed);
    on_a_machine(
        available,
        |_, _| Answer::Proceed,
        |rig| {
            let mut memory = anonymous();
            let _ = memory.advise(Advice::NoHugePage);
            memory[LEN / 2..].fill(1);
            let observer = |bytes: usize| used.store(bytes.min(LEN / 2), Relaxed);
            pin_in_pieces(rig, &mut memory, observer).unwrap();
            assert_eq!(used.load(Relaxed), LEN / 2);
        },
    );
}
