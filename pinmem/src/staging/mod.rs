//! Moves ordinary memory and files at nearly the speed of pinned memory.

mod copy;
mod dispatch;
mod engine;
mod file;
mod io;
mod job;
mod layout;
#[cfg(all(test, pinmem_shuttle))]
mod model;
mod options;
mod pipeline;
mod plan;
mod progress;
mod scheduler;
mod segments;
mod stager;
mod workers;

#[cfg(feature = "safetensors")]
pub(crate) use file::read_exact_at;
pub use options::StagerOptions;
pub use plan::StagingPlan;
pub use progress::Progress;
pub use stager::Stager;
