//! Biased locking: values that each belong to one thread, the *owner*, which uses its value with
//! plain loads and stores, and that one *visitor* can still reach, at a higher price.
//!
//! An owner sets its `busy` flag and then reads the bypass count. The visitor raises that count and
//! then reads `busy`. With a full fence between the two steps on each side, at least one side sees
//! the other's store, and stays out. A fence costs as much as a lock, so where the system can fence
//! all threads at once, the visitor does that and the owners run none.
//!
//! A try-lock for each value would be simpler, but its locked instruction is slow. On a Xeon host
//! it took a lease and its drop from 28 ns to 38 ns.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

#[cfg(all(test, pinmem_loom))]
use loom::sync::atomic::{AtomicBool, AtomicUsize, fence};

use crate::os::barrier;
#[cfg(not(all(test, pinmem_loom)))]
use crate::sync::atomic::{AtomicBool, AtomicUsize, fence};

/// Tells the owners of a visitor's values to do without them.
///
/// Owners read it on every use, so it must not share a line of the CPU's cache with anything that
/// is often written. Intel's CPUs fetch 64-byte lines in pairs, hence the alignment.
#[repr(align(128))]
pub(super) struct Bypass {
    /// How many guards and holds are alive.
    guards: AtomicUsize,
    visitor_fences_all: bool,
}

/// While it lives, no owner starts to use its value.
pub(super) struct BypassGuard<'a> {
    bypass: &'a Bypass,
    /// False if a sandbox has forbidden the fence on all threads since the visitor was made.
    fenced: bool,
    /// The owners of this many values, counted from the first, have been seen outside them.
    seen_outside: usize,
}

/// While it lives, owners that have seen it do without their values. It costs no fence, and so it
/// allows no visit. But one that is made while a guard lives keeps all owners out after the guard.
pub(super) struct BypassHold(Arc<Bypass>);

impl Drop for BypassHold {
    fn drop(&mut self) {
        self.0.guards.fetch_sub(1, Release);
    }
}

impl Bypass {
    pub fn hold(self: Arc<Self>) -> BypassHold {
        self.guards.fetch_add(1, Relaxed);
        BypassHold(self)
    }

    pub fn begin(&self) -> BypassGuard<'_> {
        self.guards.fetch_add(1, Relaxed);
        fence(SeqCst);
        BypassGuard {
            bypass: self,
            fenced: !self.visitor_fences_all || barrier::all_threads(),
            seen_outside: 0,
        }
    }
}

impl Drop for BypassGuard<'_> {
    fn drop(&mut self) {
        self.bypass.guards.fetch_sub(1, Release);
    }
}

/// Each owner writes its own on every use, so it is aligned for the same reason as [`Bypass`].
#[repr(C, align(128))]
struct Slot<T> {
    bypass: Arc<Bypass>,
    busy: AtomicBool,
    owned: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: a slot has one visitor and at most one owner, and the protocol lets one in at a time.
unsafe impl<T: Send> Sync for Slot<T> {}

/// The side that can reach all values.
pub(super) struct Visitor<T> {
    bypass: Arc<Bypass>,
    /// It only grows, so a guard's count of the slots that it has seen stays true.
    slots: Vec<Arc<Slot<T>>>,
}

impl<T> Visitor<T> {
    pub fn new() -> Self {
        let bypass = Arc::new(Bypass {
            guards: AtomicUsize::new(0),
            // loom knows nothing of the system's fence, so it checks the owners' own instead.
            visitor_fences_all: !cfg!(pinmem_loom) && barrier::available(),
        });
        let slots = Vec::new();
        Self { bypass, slots }
    }

    pub fn bypass(&self) -> Arc<Bypass> {
        self.bypass.clone()
    }

    /// An owner for a value whose last owner has been dropped, or else for a new value.
    pub fn new_owner(&mut self, new_value: impl FnOnce() -> T) -> Owner<T> {
        let mut slots = self.slots.iter();
        if let Some(slot) = slots.find(|slot| !slot.owned.swap(true, Acquire)) {
            return Owner(slot.clone());
        }
        let slot = Arc::new(Slot {
            bypass: self.bypass(),
            busy: AtomicBool::new(false),
            owned: AtomicBool::new(true),
            value: UnsafeCell::new(new_value()),
        });
        self.slots.push(slot.clone());
        Owner(slot)
    }

    /// All values, or none of them if `guard` cannot keep their owners out. It never waits: `None`
    /// says that an owner is still inside its value, and to try again later with the same guard.
    pub fn try_visit<'a>(
        &'a mut self,
        guard: &'a mut BypassGuard<'_>,
    ) -> Option<impl Iterator<Item = &'a mut T>> {
        let keeps_out = guard.fenced && ptr::eq(guard.bypass, &*self.bypass);
        let slots = if keeps_out { &self.slots[..] } else { &[] };
        // An owner that is turned away sets `busy` for a moment too. With many owners, one might
        // always be doing so, and so those that were seen outside once are not asked again.
        while let Some(slot) = slots.get(guard.seen_outside) {
            if slot.busy.load(Acquire) {
                return None;
            }
            guard.seen_outside += 1;
        }
        // SAFETY: each owner was outside at some time after the guard's fence, so it sees the
        // bypass for as long as `guard` is borrowed. `&mut self` keeps other visits out.
        Some(slots.iter().map(|slot| unsafe { &mut *slot.value.get() }))
    }
}

/// The side that uses one value cheaply.
pub(super) struct Owner<T>(Arc<Slot<T>>);

impl<T> Owner<T> {
    /// Whether its visitor is the one with this `bypass`. An owner keeps its bypass alive, so no
    /// later one can have the same address.
    #[inline]
    pub fn belongs_to(&self, bypass: *const Bypass) -> bool {
        Arc::as_ptr(&self.0.bypass) == bypass
    }

    /// Whether the visitor has been dropped.
    pub fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Runs `f` on the value, unless it is bypassed. The visitor cannot get in until `f` has
    /// returned, so `f` must neither block nor panic.
    #[inline(always)]
    pub fn with<R>(&mut self, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        let (slot, bypass) = (&*self.0, &*self.0.bypass);
        slot.busy.store(true, Relaxed);
        if bypass.visitor_fences_all {
            compiler_fence(SeqCst)
        } else {
            fence(SeqCst)
        }
        // SAFETY: there is no guard, so a visitor that makes one from now on will see `busy`.
        let result =
            (bypass.guards.load(Acquire) == 0).then(|| f(unsafe { &mut *slot.value.get() }));
        slot.busy.store(false, Release);
        result
    }
}

/// Takes no lock, so it is harmless in a thread that is ending and in a forked child.
impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        self.0.owned.store(false, Release);
    }
}
