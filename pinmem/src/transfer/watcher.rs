//! Background threads that act when events are done.
//!
//! They poll, sleeping in between. Blocking on one event would hold up all the others, and CUDA's
//! host callbacks stall their stream and are never called after a context error. The events of a
//! stream are done in order, so only the first of each stream is polled, however many wait behind it.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::endpoint::sealed::After;
use super::{Buffers, Event};
use crate::api::Backoff;
use crate::error::Result;
use crate::os::fork;
use crate::sync::{Condvar, Mutex, lock};

/// Linux lets a timer run 50 µs late by default, so asking for less than this gains nothing.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(20);
/// The manual promises that an action is at most this late, however many streams there are.
const LONGEST_INTERVAL: Duration = Duration::from_millis(2);
/// How long a thread with nothing to watch lingers. The figure is a choice: a program that detaches
/// work a few times a second then keeps one thread, and one that has stopped keeps none.
const IDLE: Duration = Duration::from_millis(500);

type Action = Box<dyn FnOnce(Result<()>) + Send>;

/// A thread that runs only while it has events to watch.
pub(super) struct Watcher {
    name: &'static str,
    backoff: Backoff,
    /// What the thread has not picked up yet. `None` while there is no thread.
    inbox: Mutex<Option<Vec<(Event, Action)>>>,
    arrived: Condvar,
}

/// The events that are watched on one stream.
struct Queue {
    /// By their order in the stream, and then of arrival: one event can be watched twice.
    waiting: BTreeMap<(u64, u64), (Event, Action)>,
    /// Since when the first of them has been first.
    since: Instant,
    polled: Option<Instant>,
}

impl Watcher {
    pub const fn new(name: &'static str, backoff: Backoff) -> Self {
        Self {
            name,
            backoff,
            inbox: Mutex::new(None),
            arrived: Condvar::new(),
        }
    }

    /// Calls `action` with the outcome of waiting for `event`. Blocks only if no thread can start.
    pub fn watch(&'static self, event: &Event, action: Action) {
        if !fork::in_child() {
            let mut inbox = lock(&self.inbox);
            let builder = || thread::Builder::new().name(self.name.into());
            if inbox.is_some()
                || crate::os::signals::blocked_in(|| builder().spawn(|| self.run())).is_ok()
            {
                inbox.get_or_insert_default().push((event.clone(), action));
                return self.arrived.notify_one();
            }
        }
        action(event.wait());
    }

    fn run(&self) {
        let (mut streams, mut sleep) = (BTreeMap::<u64, Queue>::new(), IDLE);
        let mut arrival_numbers = 0..;
        loop {
            let quiet = |inbox: &mut Option<Vec<_>>| inbox.as_ref().is_some_and(Vec::is_empty);
            let woken = (self.arrived).wait_timeout_while(lock(&self.inbox), sleep, quiet);
            let mut inbox = woken.unwrap_or_else(PoisonError::into_inner).0;
            let arrivals = inbox.as_mut().map(mem::take).unwrap_or_default();
            if arrivals.is_empty() && streams.is_empty() {
                *inbox = None;
                return;
            }
            drop(inbox);

            let now = Instant::now();
            for ((event, action), number) in arrivals.into_iter().zip(&mut arrival_numbers) {
                let (stream, order) = event.raw.position();
                let queue = streams.entry(stream).or_insert_with(|| Queue::new(now));
                queue.add((order, number), (event, action), now);
            }
            let (backoff, count) = (self.backoff, streams.len());
            let interval = |since| {
                (backoff.pause(now - since, count)).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
            };
            sleep = IDLE;
            streams.retain(|_, queue| {
                let next_poll = queue.poll_if_due(now, interval);
                sleep = next_poll.map_or(sleep, |next| next.min(sleep));
                next_poll.is_some()
            });
        }
    }
}

impl Queue {
    fn new(now: Instant) -> Self {
        Self {
            waiting: BTreeMap::new(),
            since: now,
            polled: None,
        }
    }

    fn add(&mut self, key: (u64, u64), watched: (Event, Action), now: Instant) {
        if self.waiting.keys().next().is_none_or(|first| key < *first) {
            (self.since, self.polled) = (now, None);
        }
        self.waiting.insert(key, watched);
    }

    /// Runs the actions of the events that are done, and says how long until the next poll, if any
    /// events are left. `interval` is told since when the first of them has been first.
    fn poll_if_due(
        &mut self,
        now: Instant,
        interval: impl Fn(Instant) -> Duration,
    ) -> Option<Duration> {
        // A stream that is half due goes now, so that streams come to share their wake-ups.
        let (full, waited) = (interval(self.since), self.polled.map(|at| now - at));
        if let Some(waited) = waited.filter(|&waited| waited < full / 2) {
            return Some(full - waited);
        }
        self.polled = Some(now);
        loop {
            let first = self.waiting.first_entry()?;
            let outcome = match first.get().0.is_done() {
                Ok(false) => return Some(interval(self.since)),
                outcome => outcome.map(drop),
            };
            let (_, action) = first.remove();
            self.since = now;
            survive(|| action(outcome));
        }
    }
}

/// Lets go of `buffers` once `event` is done. Leases are left to their pools. There may be thousands
/// of others, so they wait for the event together.
#[allow(unsafe_code)]
pub(super) fn release_after<B: Buffers + Send + 'static>(event: &Event, buffers: B) {
    struct Held(Vec<Box<dyn Any>>);
    // SAFETY: it holds elements of `B`'s tuples and `Vec`s, which are `Send` only if those are.
    unsafe impl Send for Held {}

    let mut sorted = After {
        event,
        held: Vec::new(),
    };
    buffers.park_all(&mut sorted);
    if !sorted.held.is_empty() {
        let release = |held: Held| held.0.into_iter().for_each(|it| survive(|| drop(it)));
        after(event, Held(sorted.held), release);
    }
}

/// Passes `value` to `release` once `event` is done. If waiting fails, it is leaked.
pub(super) fn after<T: Send + 'static>(event: &Event, value: T, release: fn(T)) {
    static RELEASER: Watcher = Watcher::new("pinmem-release", Backoff::RELEASES);
    let action = move |outcome: Result<()>| match outcome {
        Ok(()) => release(value),
        Err(_) => mem::forget(value),
    };
    RELEASER.watch(event, Box::new(action));
}

/// Runs the user's waker or drop code. A panic there would end the thread and lose the other
/// actions, and dropping its payload can panic again, so that is leaked.
fn survive(user_code: impl FnOnce()) {
    mem::forget(catch_unwind(AssertUnwindSafe(user_code)));
}
