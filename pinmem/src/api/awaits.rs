//! When a task polls its own event, and when it leaves that to the background thread.
//!
//! That thread's sleeps and the executor's wake-up make a task 70 µs late or more, which is longer than
//! a step of decoding can take. A task that polls and yields is not late, but keeps a core busy. A
//! stream's waits tend to be alike, so a task polls if the last two waits on its stream were short. One
//! would not do: where short and long waits alternate, just the long ones would then spin.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::wait::LONGEST_SPIN;
use super::{Backoff, RawEvent, WaitMode};
use crate::error::Result;

/// The last wait was long, or there was none.
const LONG: u8 = 0;
const SHORT_ONCE: u8 = 1;
const SHORT: u8 = 2;
/// A task is polling. A stream's events end in order, so a second would only take another core.
const TAKEN: u8 = 3;

/// What the tasks that await one stream's events know of each other. It only chooses how they wait.
#[derive(Default)]
pub(crate) struct Awaits(AtomicU8);

impl Awaits {
    /// Notes that the background thread has woken a task after this long.
    pub fn woken_after(&self, waited: Duration) {
        let next = |state| match state {
            TAKEN => None,
            _ if waited < LONGEST_SPIN => Some(SHORT.min(state + SHORT_ONCE)),
            _ => Some(LONG),
        };
        _ = self.0.fetch_update(Relaxed, Relaxed, next);
    }

    fn change(&self, from: u8, to: u8) -> bool {
        self.0.compare_exchange(from, to, Relaxed, Relaxed).is_ok()
    }
}

/// A task's permission to poll its event.
pub(crate) struct Spinner {
    /// The stream whose turn it has taken. `None` in [`WaitMode::Spin`], which sets no limits.
    turn: Option<Arc<Awaits>>,
    began: Instant,
    next_query: Duration,
}

impl Spinner {
    /// `None` if this wait is for the background thread.
    pub fn begin(event: &RawEvent) -> Option<Self> {
        let turn = match event.context.wait_mode() {
            WaitMode::Spin => None,
            WaitMode::Auto if event.awaits.change(SHORT, TAKEN) => Some(event.awaits.clone()),
            _ => return None,
        };
        Some(Self {
            turn,
            began: Instant::now(),
            next_query: Duration::ZERO,
        })
    }

    /// Whether the event is done, or `None` once the wait has turned out to be long.
    ///
    /// It makes one query at most. On an H100 that took 7 µs at worst, even while other threads pinned
    /// or freed memory, which holds up launches.
    pub fn poll(&mut self, event: &RawEvent) -> Option<Result<bool>> {
        let waited = self.began.elapsed();
        if waited < self.next_query {
            return Some(Ok(false));
        }
        self.next_query = waited + Backoff::BLOCKED.pause(waited, 1);
        let done = event.is_done();
        if matches!(done, Ok(false))
            && let Some(turn) = self.turn.take_if(|_| waited >= LONGEST_SPIN)
        {
            turn.change(TAKEN, LONG);
            return None;
        }
        Some(done)
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        if let Some(turn) = &self.turn {
            turn.change(TAKEN, SHORT);
        }
    }
}
