//! The child process that runs some cases for one column.

use std::ffi::OsString;

use anyhow::Context;
use cuda_sys::Driver;
use serde::{Deserialize, Serialize};

use super::api::Api;
use super::cases::{self, Case};
use super::fixture::{Fixture, Series};
use super::gpu::Gpu;
use super::inventory::load_runtime;
use crate::child::task::{Sink, Task};
use crate::report::compare::Outcome;

/// The name of the step that comes before each case that needs a context. A failure in it is not
/// the case's own.
pub(super) const SET_UP: &str = "making a context";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunCases {
    /// `None` for the driver's column.
    pub runtime: Option<OsString>,
    pub device: u32,
    /// The most that may be pinned at once, in bytes.
    pub budget: usize,
    pub ids: Vec<String>,
}

/// The result of one case. A child sends them in order, and stops after a case that leaves
/// something behind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Finished {
    pub outcome: Outcome,
    pub measured: Vec<Series>,
}

impl From<Outcome> for Finished {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            measured: Vec::new(),
        }
    }
}

impl Task for RunCases {
    const NAME: &'static str = "compare";
    type Event = Finished;

    fn run(self, sink: &Sink<Finished>) -> anyhow::Result<()> {
        sink.step(SET_UP);
        // A runtime uses a driver that is already loaded, so loading ours first makes it use ours.
        let driver = Driver::load()?;
        let api = match &self.runtime {
            Some(path) => Api::Runtime(load_runtime(path)?),
            None => Api::Driver(driver),
        };
        let mut fixture = Fixture::new(api, Gpu::new(driver, self.device.try_into()?), self.budget);
        let all = cases::all();
        for id in &self.ids {
            let case = all
                .iter()
                .find(|case| case.id == id)
                .context("no such case")?;
            if !case.first_in_process {
                sink.step(SET_UP);
                fixture.enter()?;
            }
            sink.step(id);
            let outcome = answer(case, &mut fixture);
            let clean = fixture.clean_up().unwrap_or(false);
            sink.send(Finished {
                outcome,
                measured: fixture.take_measurements(),
            });
            if !clean {
                break;
            }
        }
        Ok(())
    }
}

fn answer(case: &Case, fixture: &mut Fixture) -> Outcome {
    match (case.run)(fixture) {
        Ok(answer) => Outcome::Answer(answer),
        Err(blocked) if blocked.unsupported => Outcome::Unsupported(blocked.reason),
        Err(blocked) => Outcome::NotRun(blocked.reason),
    }
}
