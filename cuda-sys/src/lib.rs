//! CUDA driver and runtime bindings that load at run time. One binary works with CUDA 11, 12 and
//! 13, and building it needs no CUDA, no libclang and no version feature.
//!
//! ```
//! # cuda_sim::restart_on_simulator();
//! use cuda_sys::Runtime;
//! use cuda_sys::runtime::cudaHostAllocPortable;
//!
//! let runtime = Runtime::load()?;
//! let mut memory = std::ptr::null_mut();
//! // SAFETY: `memory` is valid for the write, and is freed once.
//! unsafe {
//!     runtime.cudaHostAlloc(&mut memory, 1 << 20, cudaHostAllocPortable)?.result()?;
//!     assert!(!memory.is_null());
//!     runtime.cudaFreeHost(memory)?.result()?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each C function is an unsafe method of [`Driver`] or [`Runtime`]. Types and constants keep their
//! C names, in [`driver`] and [`runtime`]. Each `?` above stands for one way to fail:
//!
//! | What went wrong | Error |
//! |---|---|
//! | No usable library was found | [`LoadError`], which lists every file that was tried |
//! | The library lacks the function | [`MissingSymbol`] |
//! | The function ran and failed | Its status code, which [`result`](driver::CUresult::result) turns into an error |
//!
//! # Features
//! `bindgen` is off by default. It adds the module `toolkit`, which is generated from the headers on
//! your machine, for calls that are newer than this crate. It needs libclang and a CUDA toolkit.
#![cfg_attr(docsrs, feature(doc_cfg))]
#![deny(clippy::missing_errors_doc, clippy::missing_panics_doc)]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("CUDA exists for 64-bit targets only");

#[macro_use]
mod macros;

mod api;
mod attempt;
mod error;
mod file_header;
mod handles;
mod library;
mod loader;
mod os;
mod search;
#[cfg(feature = "bindgen")]
pub mod toolkit;
mod validate;
mod version;

pub use attempt::{Attempt, Origin, Outcome};
pub use error::{LoadError, MissingSymbol};
pub use handles::{Driver, Runtime};
pub use version::Version;

bindings! {
    /// The types and constants of the driver API (`cuda.h`). Its functions are methods of [`Driver`].
    pub mod driver {
        include!("generated/driver.rs");
    }
}

bindings! {
    /// The types and constants of the runtime API (`cuda_runtime_api.h`). Its functions are methods
    /// of [`Runtime`].
    pub mod runtime {
        include!("generated/runtime.rs");
    }
}
