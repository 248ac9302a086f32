//! Prints reports as text, JSON, CSV, Prometheus's metrics and SVG. It never measures.

mod bandwidth_test;
mod bench;
mod check;
mod compare;
mod csv;
mod figures;
mod json;
mod opencl;
pub(crate) mod output;
mod page;
pub(crate) mod probe;
mod prometheus;
#[cfg(target_os = "linux")]
pub(crate) mod run;
pub(crate) mod svg;
