//! The state of the simulated machine and the rules by which it changes.

mod capture;
mod context;
mod copy;
mod device;
mod event;
mod graph;
mod memory;
mod pointer;
mod pool;
mod queue;
mod stream;
mod work;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    env,
    fs::OpenOptions,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub use copy::{Mode, Side};
pub use graph::UserObject;
pub use memory::Kind;
pub use pointer::Attributes;
pub use queue::StreamPosition;
pub use work::Work;

use crate::{
    faults::Faults,
    ptx::Kernel,
    report::{Leak, LeakKind, Violation, ViolationKind},
    settings::Settings,
    status::*,
};

/// A context, stream, event, module, function or graph. Never reused, so stale ones are known.
pub type Handle = usize;

#[derive(Default)]
pub struct Machine {
    pub settings: Settings,
    pub misconfigured: bool,
    pub faults: Faults,
    /// The function being served, for messages.
    pub function: &'static str,
    pub violations: Vec<Violation>,
    /// What was still alive when its primary context was released.
    abandoned: Vec<Leak>,
    /// Empty until `cuInit` succeeds.
    pub gpus: Vec<device::Gpu>,
    pub contexts: BTreeMap<Handle, context::Context>,
    threads: BTreeMap<u64, Thread>,
    pub memory: memory::Memory,
    pub streams: BTreeMap<Handle, queue::Stream>,
    pub events: BTreeMap<Handle, event::Event>,
    /// The live events that have been queried since a test last asked.
    pub queried_events: BTreeSet<Handle>,
    /// Each with its context.
    pub modules: BTreeMap<Handle, Handle>,
    /// Each with its module.
    pub functions: BTreeMap<Handle, (Handle, Arc<Kernel>)>,
    graphs: BTreeMap<Handle, graph::Graph>,
    /// Those that no graph has yet.
    pub user_objects: BTreeMap<Handle, UserObject>,
    pools: BTreeMap<Handle, pool::Pool>,
    /// Held streams, once for each hold; `None` holds them all.
    holds: Vec<Option<Handle>>,
    writes: work::WriteLog,
    handles: usize,
    /// Threads blocked in a call.
    pub waiters: usize,
    /// Threads blocked in a free or an unregister, which keeps launches out.
    pub releasing: usize,
    /// A kernel used up its turn, so the waiter should come back soon.
    pub kernel_running: bool,
}

#[derive(Default)]
pub struct Thread {
    pub stack: Vec<Handle>,
    pub device: i32,
    pub last_error: u32,
    pub capture_mode: u32,
}

/// Has no destructor, so calls from other thread-locals' destructors work, and takes no pthread
/// key, of which hundreds of loaded copies would run out.
fn thread_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Relaxed));
    }
    ID.get()
}

/// A number that tells this loaded copy from its neighbours in the process.
fn copy_number() -> usize {
    static ANCHOR: u8 = 0;
    (&raw const ANCHOR as usize >> 19) % 4093
}

fn first_handle() -> Handle {
    (copy_number() + 1) << 32
}

impl Machine {
    pub fn from_env() -> Self {
        let text = |name| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let mut machine = Self::default();
        machine.settings.visible = text("CUDA_VISIBLE_DEVICES");
        machine.misconfigured = machine
            .configure(&text("CUDA_SIM").unwrap_or_default())
            .is_err();
        machine
    }

    pub fn configure(&mut self, text: &str) -> Result<(), String> {
        self.settings
            .apply(text, &mut self.faults)
            .inspect_err(|why| eprintln!("cuda_sim: {why}"))
    }

    pub fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_id()).or_default()
    }

    pub fn new_handle(&mut self) -> Handle {
        self.handles += 16;
        first_handle() + self.handles
    }

    /// The status for a handle that names nothing, after noting it if it once did.
    pub fn stale(&mut self, what: &str, handle: Handle) -> u32 {
        if (first_handle()..=first_handle() + self.handles).contains(&handle) {
            let message = format!("{} got the destroyed {what} {handle:#x}", self.function);
            self.violate(ViolationKind::DestroyedHandle, message);
        }
        INVALID_HANDLE
    }

    pub fn violate(&mut self, kind: ViolationKind, message: String) {
        let violation = Violation { kind, message };
        if let Some(path) = &self.settings.log {
            let file = OpenOptions::new().create(true).append(true).open(path);
            let line = format!("{violation}\n");
            if let Err(why) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
                eprintln!(
                    "cuda_sim: cannot log to {}: {why}: {violation}",
                    path.display()
                );
            }
        }
        self.violations.push(violation);
    }

    pub fn leaks(&self) -> Vec<Leak> {
        let mut leaks = self.abandoned.clone();
        for (&handle, context) in &self.contexts {
            leaks.extend(self.alive_in(handle));
            if context.references > 0 {
                let message = format!("{} reference(s) on GPU {}", context.references, context.gpu);
                leaks.push(Leak {
                    kind: LeakKind::Context,
                    message,
                });
            }
        }
        leaks
    }

    /// What the caller has yet to release in a context. A killed context lets it release nothing.
    fn alive_in(&self, context: Handle) -> Vec<Leak> {
        if self.health(context).is_err() {
            return Vec::new();
        }
        let regions = self
            .memory
            .regions
            .values()
            .filter(|r| r.context == context && !r.doomed);
        let regions = regions.map(|region| {
            let kind = match region.kind {
                Kind::Allocated => LeakKind::HostAllocation,
                Kind::Registered => LeakKind::Registration,
                Kind::Device | Kind::Managed => LeakKind::DeviceMemory,
            };
            (kind, format!("{} bytes at {:#x}", region.len, region.start))
        });
        let streams = self
            .streams
            .iter()
            .filter(|(_, s)| s.context == context && s.is_users());
        let streams = streams.map(|(handle, _)| (LeakKind::Stream, format!("{handle:#x}")));
        let events = self
            .events
            .iter()
            .filter(|(_, event)| event.context == context);
        let events = events.map(|(handle, _)| (LeakKind::Event, format!("{handle:#x}")));
        let graphs = self.graphs.iter().filter(|(_, it)| it.context == context);
        let graphs = graphs.map(|(handle, _)| (LeakKind::Graph, format!("{handle:#x}")));
        regions
            .chain(streams)
            .chain(events)
            .chain(graphs)
            .map(|(kind, message)| Leak { kind, message })
            .collect()
    }
}
