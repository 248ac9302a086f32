//! Lets a thread sleep until a `Waker` is woken, so that the queue treats threads and tasks alike.

use std::sync::{Arc, PoisonError};
use std::task::Wake;
use std::time::Duration;

use crate::sync::{Condvar, Mutex, lock};

#[derive(Default)]
pub(super) struct Signal {
    woken: Mutex<bool>,
    changed: Condvar,
}

impl Signal {
    /// Sleeps for at most `limit`, and not at all if it has been woken since the last call. It may
    /// return early.
    pub fn wait(&self, limit: Duration) {
        let mut woken = lock(&self.woken);
        if !*woken && !limit.is_zero() {
            let outcome = self.changed.wait_timeout(woken, limit);
            woken = outcome.unwrap_or_else(PoisonError::into_inner).0;
        }
        *woken = false;
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *lock(&self.woken) = true;
        self.changed.notify_one();
    }
}
