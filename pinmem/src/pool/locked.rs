//! The pool's lock. Releasing it serves the queue, so no change to the heap can forget a waiter.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::state::State;
use crate::sync::{Mutex, MutexGuard, lock};

/// The guard is `None` only while this is being dropped.
pub(super) struct Locked<'a, P>(Option<MutexGuard<'a, State<P>>>);

impl<'a, P> Locked<'a, P> {
    pub fn new(state: &'a Mutex<State<P>>) -> Self {
        Self(Some(lock(state)))
    }
}

impl<P> Deref for Locked<'_, P> {
    type Target = State<P>;

    fn deref(&self) -> &State<P> {
        self.0.as_ref().expect("the lock is held")
    }
}

impl<P> DerefMut for Locked<'_, P> {
    fn deref_mut(&mut self) -> &mut State<P> {
        self.0.as_mut().expect("the lock is held")
    }
}

impl<P> Drop for Locked<'_, P> {
    fn drop(&mut self) {
        self.serve();
        let wakers = self.queue.take_wakers();
        self.0 = None;
        for waker in wakers {
            // A panic in one task's waker must neither lose the other wakes nor end the agent.
            // Dropping the panic's payload can panic again, so that is leaked.
            mem::forget(catch_unwind(AssertUnwindSafe(|| waker.wake())));
        }
    }
}
