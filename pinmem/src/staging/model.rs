//! The shipped job under shuttle's scheduler, which also reports deadlocks.
//! Run with `RUSTFLAGS='--cfg pinmem_shuttle' cargo test -p pinmem --lib staging::model`.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::{ptr, slice};

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};

use super::io::{Failure, Outcome};
use super::job::{Carry, Job};
use super::tuning::ChunkLayout;
use super::workers::Dispatcher;
use crate::error::{Error, Result};
use crate::sync::{Mutex, lock};

/// Four payloads, the last one short, through two chunks of two slices each.
const LAYOUT: ChunkLayout = ChunkLayout {
    total: 15,
    ring: 8,
    payload: 4,
    slice: 2,
    cached_until: 12,
    held_back: 0,
    first_chunk: 1,
};

/// The bytes of the data at which each kind of task fails.
#[derive(Clone, Copy, Default)]
struct Faults {
    cpu: Option<usize>,
    enqueue: Option<usize>,
    wait: Option<usize>,
}

fn strike(fault: Option<usize>, data: &Range<usize>) -> Result<()> {
    match fault.filter(|at| data.contains(at)) {
        Some(_) => Err(Error::invalid("on purpose")),
        None => Ok(()),
    }
}

/// A stream whose copies run in order, as late as possible: when a wait needs them.
struct LazyCarrier {
    upload: bool,
    faults: Faults,
    host: Mutex<Vec<u8>>,
    device: Mutex<Vec<u8>>,
    arrived: AtomicUsize,
    pending: Mutex<VecDeque<(Range<usize>, u64)>>,
}

impl LazyCarrier {
    fn run_while(&self, needed: impl Fn(&VecDeque<(Range<usize>, u64)>) -> bool) {
        let mut pending = lock(&self.pending);
        while needed(&pending) {
            let (data, host) = pending.pop_front().unwrap();
            let host = ptr::with_exposed_provenance_mut(host as usize);
            // SAFETY: `enqueue`'s caller keeps this part of the ring for the copy.
            let ring = unsafe { slice::from_raw_parts_mut(host, data.len()) };
            match self.upload {
                true => lock(&self.device)[data].copy_from_slice(ring),
                false => ring.copy_from_slice(&lock(&self.device)[data]),
            }
        }
    }
}

impl Carry for LazyCarrier {
    type Event = Range<usize>;

    unsafe fn handle(&self, data: Range<usize>, ring: &mut [u8]) -> Outcome {
        for (done, (at, byte)) in data.zip(ring).enumerate() {
            let struck = strike(self.faults.cpu, &(at..at + 1));
            struck.map_err(|error| Failure::from(error).after(done))?;
            // Taking the lock lets the scheduler switch threads between any two bytes.
            match self.upload {
                true => *byte = lock(&self.host)[at],
                false => lock(&self.host)[at] = *byte,
            }
        }
        Ok(())
    }

    fn arrived(&self, data: Range<usize>) {
        self.arrived.fetch_add(data.len(), Relaxed);
    }

    unsafe fn enqueue(&self, data: Range<usize>, host: u64) -> Result<Range<usize>> {
        // As when recording the event fails, the copy has started even if this gives an error.
        lock(&self.pending).push_back((data.clone(), host));
        strike(self.faults.enqueue, &data).map(|()| data)
    }

    fn wait(&self, event: Range<usize>) -> Result<()> {
        strike(self.faults.wait, &event)?;
        self.run_while(|pending| pending.iter().any(|(data, _)| *data == event));
        Ok(())
    }

    fn wait_or_abort(&self) {
        self.run_while(|pending| !pending.is_empty());
    }
}

/// Moves the data with two workers wanted, of which `workers` ever run, and checks that it has
/// arrived up to `resume_at`.
fn transfer(upload: bool, held_back: usize, workers: usize, faults: Faults, resume_at: usize) {
    let source: Vec<u8> = (1..=LAYOUT.total as u8).collect();
    let blank = vec![0; LAYOUT.total];
    let (host, device) = match upload {
        true => (source.clone(), blank),
        false => (blank, source.clone()),
    };
    let carrier = LazyCarrier {
        upload,
        faults,
        host: Mutex::new(host),
        device: Mutex::new(device),
        arrived: AtomicUsize::new(0),
        pending: Mutex::default(),
    };
    let (layout, mut ring) = (
        ChunkLayout {
            held_back,
            ..LAYOUT
        },
        [0xff; LAYOUT.ring],
    );
    // SAFETY: the carrier owns its device memory, and the job is finished below.
    let job = unsafe { Job::new(&carrier, (layout, upload), &mut ring) };
    let (dispatcher, is_over) = (Dispatcher::default(), AtomicBool::new(false));
    let help = || {
        job.help(&|| dispatcher.request_help());
        assert!(!is_over.load(Relaxed), "a worker outstayed the job");
    };
    thread::scope(|threads| {
        for number in 0..workers {
            let dispatcher = &dispatcher;
            threads.spawn(move || dispatcher.run_worker(number));
        }
        dispatcher.run(2, &help, || job.lead(None, &|| dispatcher.request_help()));
        is_over.store(true, Relaxed);
        dispatcher.shut_down();
    });

    let end = job
        .finish()
        .map_or_else(|failure| failure.offset, |()| LAYOUT.total);
    assert!(lock(&carrier.pending).is_empty(), "a copy outlived the job");
    assert_eq!(end, resume_at);
    assert!((end..=LAYOUT.total).contains(&carrier.arrived.load(Relaxed)));
    let dest = lock(if upload {
        &carrier.device
    } else {
        &carrier.host
    });
    assert_eq!(dest[..end], source[..end]);
    let is_right_or_untouched = |(got, byte): (&u8, &u8)| got == byte || *got == 0;
    assert!(dest.iter().zip(&source).all(is_right_or_untouched));
}

/// Random schedules, and PCT's, which look for bugs that need a few particular switches.
fn check(faults: Faults, resume_at: usize) {
    check_with(2, faults, resume_at);
}

fn check_with(workers: usize, faults: Faults, resume_at: usize) {
    for (upload, held_back) in [(true, 0), (true, 1), (false, 0)] {
        let model = move || transfer(upload, held_back, workers, faults, resume_at);
        Runner::new(RandomScheduler::new_from_seed(1, 200), Default::default()).run(model);
        Runner::new(PctScheduler::new_from_seed(1, 3, 400), Default::default()).run(model);
    }
}

#[test]
fn every_byte_arrives_and_every_thread_leaves() {
    check(Faults::default(), LAYOUT.total);
}

#[test]
fn a_worker_that_never_runs_is_not_waited_for() {
    check_with(1, Faults::default(), LAYOUT.total);
}

#[test]
fn all_before_a_failed_read_or_write_arrives() {
    let cpu = Some(9);
    check(
        Faults {
            cpu,
            ..Faults::default()
        },
        9,
    );
}

#[test]
fn a_copy_whose_end_was_not_recorded_is_waited_for() {
    let enqueue = Some(9);
    check(
        Faults {
            enqueue,
            ..Faults::default()
        },
        8,
    );
}

#[test]
fn the_earliest_of_several_failures_counts() {
    let (cpu, enqueue, wait) = (Some(9), Some(13), Some(5));
    check(Faults { cpu, enqueue, wait }, 4);
}
