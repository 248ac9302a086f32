//! The stagers of one context.

use std::sync::Mutex;

use pinmem::{AllocOptions, Device, Stager, StagerOptions, StagingPlan, Stream};

use crate::session::lock;

/// The most lanes of a context, and so of its copies that are staged at once. It is a choice, which
/// bounds the rings at 128 MiB. Loaders such as transformers' copy on four threads.
const MOST_LANES: usize = 4;

/// As many as a stager uses by default.
const MOST_THREADS: usize = 16;

/// The stream is ours because the program's may be its thread's default one, which our workers cannot
/// name, or the legacy one, on which an event can hang driver 580 when a thread exits.
struct Lane {
    stager: Stager,
    stream: Stream,
}

/// Lanes are kept while the context lives: releasing a ring would wait for the program's kernels.
#[derive(Default)]
pub(crate) struct Lanes(Mutex<State>);

#[derive(Default)]
struct State {
    idle: Vec<Lane>,
    busy: usize,
    /// Lanes in which a copy failed. The GPU may still be using their rings.
    retired: Vec<Lane>,
}

impl Lanes {
    /// Runs `plan` to its end, if a lane is free. The copies under way share `threads`. It never
    /// waits for a lane, since the program's threads did not wait for each other.
    pub fn run(&self, device: &Device, threads: usize, plan: StagingPlan<'_>) -> Option<()> {
        let (mut lane, busy) = {
            let mut state = lock(&self.0);
            let has_room = state.busy + state.retired.len() < MOST_LANES;
            let lane =
                (state.idle.pop()).or_else(|| has_room.then(|| Lane::new(device, threads))?)?;
            state.busy += 1;
            (lane, state.busy)
        };
        lane.stager.set_threads((threads / busy).min(MOST_THREADS));
        let outcome = lane.stager.run(&lane.stream, plan);
        let mut state = lock(&self.0);
        state.busy -= 1;
        match outcome {
            Err(_) => state.retired.push(lane),
            Ok(()) => state.idle.push(lane),
        }
        outcome.ok()
    }
}

impl Lane {
    fn new(device: &Device, threads: usize) -> Option<Self> {
        // For private pages, pinmem would put a handler of `SIGSEGV` in the program's forked children.
        let ring = AllocOptions::new().shared(true).threads(threads);
        Some(Self {
            stager: StagerOptions::new()
                .alloc_options(ring)
                .build(device)
                .ok()?,
            stream: Stream::new(device).ok()?,
        })
    }
}
