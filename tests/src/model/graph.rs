//! Graphs: the work of a capture, which each launch queues again.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Handle, Machine, Work};
use crate::{report::ViolationKind, status::*};

#[derive(Default)]
pub struct Graph {
    pub context: Handle,
    steps: Vec<Step>,
    is_executable: bool,
    objects: Vec<Arc<UserObject>>,
}

/// A destructor and its argument, called once no graph has it.
pub struct UserObject(pub unsafe extern "C" fn(usize), pub usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the caller asked for exactly this call.
        unsafe { self.0(self.1) }
    }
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
        let capture = self.streams[&stream].capture;
        if let Some(graph) = capture.and_then(|it| self.graphs.get_mut(&it.graph)) {
            graph.steps.push(Step { work, regions });
        }
    }

    pub(super) fn add_graph(&mut self, context: Handle) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(
            handle,
            Graph {
                context,
                ..Graph::default()
            },
        );
        handle
    }

    /// Moves the caller's one reference to the object into the graph.
    pub fn give_to_graph(&mut self, graph: Handle, object: Handle) -> Status {
        let graph = self.graphs.get_mut(&graph).ok_or(INVALID_VALUE)?;
        let object = self.user_objects.remove(&object).ok_or(INVALID_VALUE)?;
        graph.objects.push(Arc::new(object));
        Ok(())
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
        let (objects, executable) = (self.graphs[&handle].objects.clone(), self.new_handle());
        self.graphs.insert(
            executable,
            Graph {
                context,
                steps,
                is_executable: true,
                objects,
            },
        );
        Ok(executable)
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
