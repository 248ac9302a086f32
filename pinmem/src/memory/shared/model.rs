//! The shipped registry under shuttle's scheduler, which also reports deadlocks. Its waits never
//! time out, so these runs also show that no single thread needs the deferral's time limit.

use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};

use super::{AccessKind, Noted, Registry, SliceAccess, WorkEnd};
use crate::error::Result;
use crate::memory::{Home, Span};
use crate::sync::atomic::{AtomicBool, Ordering::SeqCst};
use crate::sync::{Mutex, lock};

/// Whether an asynchronous copy has ended, which it does when it is first polled or waited for.
type Ended = Arc<AtomicBool>;

impl WorkEnd for Ended {
    fn is_known_done(&self) -> bool {
        self.load(SeqCst)
    }

    fn poll(&self) {
        self.store(true, SeqCst);
    }

    fn wait(&self) -> Result<()> {
        self.poll();
        Ok(())
    }
}

struct Memory {
    registry: Registry<Ended>,
    /// The copies that rely on the memory being pinned. `None` while it is not.
    copies: Mutex<Option<Vec<Ended>>>,
}

impl Memory {
    fn access(&self, range: std::ops::Range<usize>) -> SliceAccess<'_, Ended> {
        let span = Span {
            home: Home::SharedHost,
            address: range.start as u64,
            bytes: range.len(),
        };
        self.registry
            .access(&[span], AccessKind::Copy)
            .unwrap()
            .unwrap()
    }

    /// A copy of pinned memory is asynchronous, and one of pageable memory is over at once.
    fn upload(&self, range: std::ops::Range<usize>) {
        let (access, ended) = (self.access(range), Ended::default());
        match &mut *lock(&self.copies) {
            Some(copies) => copies.push(ended.clone()),
            None => ended.poll(),
        }
        access.report(&ended);
    }

    fn pin_briefly(&self) {
        let registration = self.registry.announce(0..10);
        *lock(&self.copies) = Some(Vec::new());
        thread::yield_now();
        registration.close(10).unwrap();
        let copies = lock(&self.copies).take().unwrap();
        assert!(
            copies.iter().all(Ended::is_known_done),
            "unpinned under a copy"
        );
    }
}

fn check(threads: &'static [fn(&Memory)]) {
    let model = move || {
        let memory = Memory {
            registry: Registry::new(),
            copies: Mutex::new(None),
        };
        thread::scope(|scope| {
            for run in threads {
                scope.spawn(|| run(&memory));
            }
        });
        let state = lock(&memory.registry.state);
        assert!(state.accesses.is_empty() && state.entries.is_empty());
        let mut slots = memory.registry.slots.iter();
        assert!(slots.all(|slot| matches!(*lock(&slot.0), Noted::Nothing)));
    };
    Runner::new(RandomScheduler::new_from_seed(1, 3000), Default::default()).run(model);
    Runner::new(PctScheduler::new_from_seed(1, 3, 5000), Default::default()).run(model);
}

#[test]
fn memory_is_never_unpinned_under_a_copy() {
    check(&[
        |memory| (0..2).for_each(|_| memory.pin_briefly()),
        |memory| (0..3).for_each(|_| memory.upload(0..5)),
        |memory| (0..3).for_each(|_| memory.upload(4..20)),
    ]);
}

#[test]
fn a_thread_that_holds_an_access_can_start_another() {
    check(&[Memory::pin_briefly, |memory| {
        let _lent = memory.access(0..5);
        memory.upload(5..10);
    }]);
}

#[test]
fn a_registration_ends_inside_an_access_of_its_own_thread() {
    check(&[
        |memory| {
            let _lent = memory.access(0..5);
            memory.pin_briefly();
        },
        |memory| memory.upload(0..10),
    ]);
}

#[test]
fn a_thread_that_holds_back_goes_on_once_another_registration_waits_for_it() {
    check(&[
        Memory::pin_briefly,
        |memory| {
            let _lent = memory.access(20..30);
            memory.upload(0..5);
        },
        |memory| {
            let _lent = memory.access(0..5);
            memory.registry.announce(20..30).close(10).unwrap();
        },
    ]);
}

#[test]
fn a_registration_that_failed_halfway_waits_for_no_loan_of_the_rest() {
    fn fail_inside_a_loan(memory: &Memory, lent: usize, failing: usize) {
        let _lent = memory.access(lent + 5..lent + 10);
        let registration = memory.registry.announce(failing..failing + 10);
        registration.close(5).unwrap();
    }
    check(&[
        |memory| fail_inside_a_loan(memory, 0, 20),
        |memory| fail_inside_a_loan(memory, 20, 0),
    ]);
}
