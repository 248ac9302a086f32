//! Where a workload runs, and how it says what a failed CUDA call does at each of its steps.

use std::panic::Location;

use cuda_sim::LeakKind;
use pinmem::{Device, Result};

use super::everything::Releaser;
use crate::support::{Machine, Rig};

/// The leaks that a failure leaves: exactly one of these lists.
pub type Leaks = &'static [&'static [LeakKind]];

/// What a failed CUDA call does during one step.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub gives_error: bool,
    pub leaks: Leaks,
    /// Where the step is stated.
    pub at: &'static Location<'static>,
}

/// Where a workload runs.
pub struct Bench<'a> {
    pub machine: &'a Machine,
    pub device: &'a Device,
    pub stream: &'a pinmem::Stream,
    pub releaser: &'a Releaser,
    /// Told as each step begins, and with `None` after the last.
    pub on_step: &'a dyn Fn(Option<Step>),
}

impl<'a> Bench<'a> {
    /// For a run that has no use for the steps.
    pub fn new(rig: &'a Rig, releaser: &'a Releaser) -> Self {
        let Rig {
            machine,
            device,
            stream,
            ..
        } = rig;
        Self {
            machine,
            device,
            stream,
            releaser,
            on_step: &|_| (),
        }
    }

    #[track_caller]
    pub fn step(&self, gives_error: bool, leaks: Leaks) {
        let at = Location::caller();
        (self.on_step)(Some(Step {
            gives_error,
            leaks,
            at,
        }));
    }

    /// From here a failure gives an error, and leaks this.
    #[track_caller]
    pub fn fails(&self, leaks: Leaks) {
        self.step(true, leaks);
    }

    /// A failure during this drop is silent, and leaks this.
    #[track_caller]
    pub fn drops<T>(&self, value: T, leaks: Leaks) {
        self.step(false, leaks);
        drop(value);
    }

    pub fn done(&self) {
        (self.on_step)(None);
    }

    /// Passes on the result of a call that hands borrows back, and so must leave nothing running.
    #[track_caller]
    pub fn at_rest<T>(&self, result: Result<T>) -> Result<T> {
        if let Some(sim) = self.machine.simulator() {
            assert_eq!(
                sim.pending(),
                0,
                "work outlived its borrows: {:?}",
                result.err()
            );
        }
        result
    }
}
