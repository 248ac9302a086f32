//! Raw CUDA calls. Tests that use [`both`] or [`each_api`] must give the same answers on the
//! simulator and on a real GPU, which keeps the simulator honest; the rest test its controls.
#![allow(unsafe_code)]

/// Makes a call that must succeed, and gives what it wrote through `$out`.
macro_rules! get {
    ($out:ident => $call:expr) => {{
        let mut value = Default::default();
        let $out = &raw mut value;
        ok!($call);
        value
    }};
}

mod contexts;
mod controls;
mod graphs;
mod kernels;
mod machines;
mod memory;
mod raw;
mod streams;

use raw::{Api, Gpu};

use crate::support::{Machine, in_subprocess};

/// Runs a two-mode test in a process of its own, where no other test's memory can disturb it.
fn both(test: impl FnOnce(&Gpu)) {
    in_subprocess(|| test(&Gpu::on(Machine::new())));
}

/// Likewise, once through the driver and once through the runtime.
fn each_api(test: impl Fn(&Gpu, Api)) {
    both(|gpu| {
        for api in [Api::Driver(gpu.cu), Api::Runtime(gpu.machine.runtime())] {
            println!("through {api:?}");
            test(gpu, api);
        }
    });
}

/// A simulated machine for a test that does not tidy up.
fn simulated(settings: &str) -> Gpu {
    Gpu::on(Machine::simulated(settings).allow_leaks())
}
