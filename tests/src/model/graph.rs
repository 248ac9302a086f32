//! Graphs: the work of a capture, which each launch queues again.
#![allow(unsafe_code)]

use super::{Handle, Machine, Work};
use crate::{report::ViolationKind, status::*};

pub struct Graph {
    pub context: Handle,
    steps: Vec<Step>,
    is_executable: bool,
}

pub struct Step {
    work: Work,
    /// The start and the id of each region that it uses.
    regions: Vec<(usize, u64)>,
}

impl Step {
    /// `None` for a host function or a free, which are not simulated in a graph.
    fn again(&self) -> Option<Self> {
        let work = match &self.work {
            &Work::Copy { to, from, len, .. } => Work::Copy {
                to,
                from,
                len,
                sample: None,
            },
            Work::Fill { to, len, pattern } => Work::Fill {
                to: *to,
                len: *len,
                pattern: pattern.clone(),
            },
            Work::Kernel(launch) => Work::Kernel(Box::new(launch.again())),
            _ => return None,
        };
        let regions = self.regions.clone();
        Some(Self { work, regions })
    }
}

impl Machine {
    pub(super) fn capture_step(&mut self, stream: Handle, work: Work) {
        // A capture has one stream here, so its events order nothing.
        if matches!(work, Work::Record { .. } | Work::Wait(_)) {
            return;
        }
        let used = self
            .memory
            .regions
            .values()
            .filter(|it| work.touches(it.range()));
        let regions = used.map(|region| (region.start, region.id)).collect();
        (self.streams.entry(stream)).and_modify(|it| it.captured.push(Step { work, regions }));
    }

    pub(super) fn add_graph(
        &mut self,
        context: Handle,
        steps: Vec<Step>,
        is_executable: bool,
    ) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(
            handle,
            Graph {
                context,
                steps,
                is_executable,
            },
        );
        handle
    }

    fn graph(&mut self, handle: Handle, is_executable: bool) -> Status<&Graph> {
        if !self.graphs.contains_key(&handle) {
            self.stale("graph", handle);
        }
        let graph = self.graphs.get(&handle);
        graph
            .filter(|it| it.is_executable == is_executable)
            .ok_or(INVALID_VALUE)
    }

    fn steps_of(&mut self, handle: Handle, is_executable: bool) -> Status<Vec<Step>> {
        let steps = self.graph(handle, is_executable)?.steps.iter();
        steps
            .map(|step| step.again().ok_or(NOT_SUPPORTED))
            .collect()
    }

    pub fn instantiate(&mut self, handle: Handle) -> Status<Handle> {
        let (context, steps) = (self.current()?, self.steps_of(handle, false)?);
        Ok(self.add_graph(context, steps, true))
    }

    /// Launches that are under way go on.
    pub fn destroy_graph(&mut self, handle: Handle, is_executable: bool) -> Status {
        self.graph(handle, is_executable)?;
        self.graphs.remove(&handle);
        Ok(())
    }

    pub fn launch_graph(&mut self, handle: Handle, stream: Handle) -> Status {
        let (stream, steps) = (self.stream(stream)?, self.steps_of(handle, true)?);
        let context = self.streams[&stream].context;
        require(self.graphs[&handle].context == context, INVALID_VALUE)?;
        self.refuse_capture(stream)?;
        let region =
            |&(start, id): &(usize, u64)| self.memory.regions.get(&start).filter(|it| it.id == id);
        if let Some((start, _)) = steps
            .iter()
            .flat_map(|it| &it.regions)
            .find(|it| region(it).is_none())
        {
            let message = format!("a graph was launched after its memory at {start:#x} had gone");
            self.violate(ViolationKind::ReleasedInFlight, message);
            self.kill(context, ILLEGAL_ADDRESS);
            return Ok(());
        }
        for Step { mut work, .. } in steps {
            if let Work::Copy {
                from, len, sample, ..
            } = &mut work
                && self
                    .host_region(context, *from)
                    .is_some_and(|it| it.is_host())
            {
                // SAFETY: the source lies in a live region.
                *sample = Some(unsafe { self.sample_source(*from, *len) });
            }
            self.enqueue(stream, work, false)?;
        }
        Ok(())
    }
}
