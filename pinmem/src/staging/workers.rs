//! Starts a stager's worker threads when they are first needed, and ends them.

use std::mem;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::dispatch::Dispatcher;
use crate::os::{fork, signals};

#[derive(Default)]
pub(super) struct Workers {
    dispatcher: Arc<Dispatcher>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    /// The dispatcher, with at least `workers` threads if that many can start.
    pub fn dispatcher(&mut self, workers: usize) -> &Dispatcher {
        while self.threads.len() < workers {
            let (dispatcher, builder) = (self.dispatcher.clone(), thread::Builder::new());
            let builder = builder.name("pinmem-stage".into());
            match signals::blocked_in(|| builder.spawn(move || dispatcher.run_worker())) {
                Ok(thread) => self.threads.push(thread),
                Err(_) => break,
            }
        }
        &self.dispatcher
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let threads = mem::take(&mut self.threads);
        if fork::in_child() {
            // A forked child has none of the threads, so joining them would never return.
            return mem::forget(threads);
        }
        self.dispatcher.shut_down();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
