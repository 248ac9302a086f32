//! A simulated CUDA library: one shared object that exports the driver and runtime APIs.
//!
//! Load `libcuda_sim.so` in place of NVIDIA's libraries and configure it with `CUDA_SIM`, or
//! give each test a machine of its own with [`Simulator`]. `docs/simulator.md` is the manual.
#![cfg(target_os = "linux")]

mod call;
mod control;
mod exports;
mod faults;
mod model;
mod os;
mod ptx;
mod report;
mod restart;
mod settings;
mod simulator;
mod status;

pub use faults::Fault;
pub use report::{Leak, LeakKind, Violation, ViolationKind};
pub use restart::restart_on_simulator;
pub use simulator::{Hold, Simulator, library_path};

/// Makes a doctest of every Rust snippet in these pages.
macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    library_readme: "pinmem/README.md",
    bindings_readme: "cuda-sys/README.md",
    batches: "docs/batches.md",
    bindings: "docs/cuda-sys.md",
    checkpoints: "docs/checkpoints.md",
    decoding: "docs/decoding.md",
    guide: "docs/guide.md",
    interop: "docs/interop.md",
    plans: "docs/plans.md",
    testing: "docs/simulator.md",
}
