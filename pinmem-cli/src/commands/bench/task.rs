//! The child's task: opens each GPU and runs the plan's steps on it.

use std::{cell::Cell, time::Instant};

use anyhow::{Context, Result};
use pinmem::Device;
use serde::{Deserialize, Serialize};

use super::plan::{Plan, Step};
use super::session::{Event, Reached, Session};
use super::suites::{batch, copy, latency, load, pin, pool, queued, stage, stall};
use crate::args::selection::Selection;
use crate::child::task::{Sink, Task};
use crate::exit::no_gpu;
use crate::gpu::query;
use crate::report::bench::Gpu;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Measure {
    pub plan: Plan,
    pub selection: Selection,
    /// GPUs before this one are left out, because an earlier child has had them.
    pub first: u32,
}

impl Task for Measure {
    const NAME: &'static str = "bench";
    type Event = Event;

    fn run(self, sink: &Sink<Event>) -> Result<()> {
        sink.step("starting the driver");
        // `no_gpu` gives advice of its own, so it takes pinmem's errors without theirs.
        let count = Device::count().map_err(|error| no_gpu(error.problem()))?;
        let chosen = self.selection.devices(count as u32)?;
        for &index in chosen.iter().filter(|&&index| index >= self.first) {
            let is_last = chosen.last() == Some(&index);
            sink.send(Event::Reached(Reached { index, is_last }));
            sink.step(format_args!("opening GPU {index}"));
            match Device::new(index as usize) {
                Ok(device) => {
                    let session = Session {
                        device: &device,
                        plan: &self.plan,
                        sink,
                        last_heartbeat: Cell::new(Instant::now()),
                    };
                    device.with_context(|| run_suites(&session, index))??;
                }
                Err(error) => sink.send(Event::Unusable {
                    message: error.to_string(),
                    problem: error.problem().to_string(),
                }),
            }
        }
        Ok(())
    }
}

fn run_suites(session: &Session, index: u32) -> Result<()> {
    let (driver, sink) = (session.device.driver(), session.sink);
    let free = query::free_memory(driver).context("cannot read the GPU's free memory")?;
    let suites = session.plan.steps(free)?;
    let gpu = Gpu {
        index,
        name: session.device.name().into(),
        uuid: session.handle()?.uuid(),
        driver_version: driver.version().to_string(),
        ..Gpu::default()
    };
    let steps = suites.iter().map(Vec::len).sum();
    sink.send(Event::Opened { gpu, steps });
    for steps in suites {
        // The larger steps of a suite would fail alike, so a failure ends it. Other suites may
        // work.
        if let Err(error) = steps.iter().try_for_each(|&step| run_step(session, step)) {
            sink.send(Event::Failed(format!("GPU {index}: {error:#}")));
        }
    }
    Ok(())
}

fn run_step(session: &Session, step: Step) -> Result<()> {
    session.sink.step(step);
    session.sink.send(Event::Started(step.to_string()));
    match step {
        Step::Copy { bytes, cpu } => copy::measure(session, bytes, cpu),
        Step::Pin { bytes } => pin::measure(session, bytes),
        Step::Stall { bytes } => stall::measure(session, bytes),
        Step::Lease { bytes, threads } => pool::lease(session, bytes, threads),
        Step::Replace => pool::replace(session),
        Step::Overhead => pool::overhead(session),
        Step::Stage { bytes, file } => stage::measure(session, bytes, file),
        Step::Gather => stage::gather(session),
        Step::Load { load, bytes } => load::measure(session, load, bytes),
        Step::Pieces { bytes, buffer } => batch::pieces(session, bytes, buffer),
        Step::Rows { bytes, buffer } => batch::rows(session, bytes, buffer),
        Step::Latency { bytes } => latency::measure(session, bytes),
        Step::Queued { bytes } => queued::measure(session, bytes),
    }
    .context(step)?;
    session.sink.send(Event::Finished);
    Ok(())
}
