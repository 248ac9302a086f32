//! What a suite has while it runs in the child: its GPU, the plan, and the pipe to the parent.

use std::cell::Cell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use cuda_sys::driver::CUresult;
use pinmem::__cli::REGISTRATION_REFUSALS;
use pinmem::{Device, Registered};
use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::child::task::Sink;
use crate::gpu::{query::Handle, status::CallError};
use crate::os::system::System;
use crate::report::{bench::Gpu, id::Id, probe::Link};

/// What the child tells the parent. An event is about the GPU that was reached last.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Reached(Reached),
    /// Why the GPU cannot be opened, with pinmem's advice and without it.
    Unusable {
        message: String,
        problem: String,
    },
    /// A GPU, and how many steps will run on it.
    Opened {
        gpu: Gpu,
        steps: usize,
    },
    Started(String),
    Finished,
    Link(Link),
    Measured(Samples),
    /// What was left out, and why.
    Skipped(Id, String),
    Failed(String),
}

/// A GPU that the child is about to open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Reached {
    pub index: u32,
    pub is_last: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Samples {
    pub id: Id,
    pub bytes: usize,
    pub threads: usize,
    pub values: Vec<f64>,
}

/// A run on one GPU, whose context is current.
pub(crate) struct Session<'a> {
    pub device: &'a Device,
    pub plan: &'a Plan,
    pub sink: &'a Sink<Event>,
    pub last_heartbeat: Cell<Instant>,
}

impl Session<'_> {
    pub fn handle(&self) -> Result<Handle, CallError> {
        Handle::new(self.device.driver(), self.device.index() as i32)
    }

    /// Tells the parent that work goes on, so that slow work is not taken for a hang.
    ///
    /// A write to the pipe would disturb fast work, so it writes at most every 50 ms, which is half
    /// of the shortest `--timeout`.
    pub fn heartbeat(&self, what: impl Display) {
        if self.last_heartbeat.get().elapsed() > Duration::from_millis(50) {
            self.sink.send(Event::Started(what.to_string()));
            self.last_heartbeat.set(Instant::now());
        }
    }

    /// Whether `--only` and `--skip` leave this result in.
    pub fn wants(&self, id: Id) -> bool {
        self.plan.filter.wants(id)
    }

    /// Reports the samples of one result, which are in the id's unit.
    pub fn record(&self, id: Id, bytes: usize, threads: usize, values: Vec<f64>) {
        if !self.wants(id) {
            return;
        }
        self.sink.send(Event::Measured(Samples {
            id,
            bytes,
            threads,
            values,
        }));
    }

    pub fn skip(&self, id: Id, reason: impl Display) {
        if self.wants(id) {
            self.sink.send(Event::Skipped(id, reason.to_string()));
        }
    }

    /// Why memory cannot be registered here, if it cannot.
    ///
    /// A GPU can claim registration and then refuse it, as under confidential computing, so this
    /// tries it. Any other failure is a fault, which is left for the measurement to report.
    pub fn why_no_registration(&self) -> Option<String> {
        if !self.device.capabilities().registration {
            return Some("this GPU cannot register memory".into());
        }
        let trial = Registered::new(self.device, vec![1_u8; 4096]).err()?;
        let status = CUresult(trial.error().code()? as u32);
        let reason = format!("this GPU refuses to register memory (status {})", status.0);
        REGISTRATION_REFUSALS.contains(&status).then_some(reason)
    }

    /// Reports the PCIe link as it is now.
    pub fn read_link(&self) {
        let bus_id = self.handle().ok().and_then(Handle::bus_id);
        if let Some(link) = bus_id.and_then(|id| System::new().link(&id)) {
            self.sink.send(Event::Link(link));
        }
    }

    /// The threads that pinmem may use to pin or stage.
    pub fn threads(&self) -> usize {
        self.plan.threads.unwrap_or_else(super::pattern::cores)
    }
}
