//! The options of `compare`.

use super::values::parse_size;

pub(crate) const EXAMPLES: &str = "\
Examples:
  pinmem-cli compare                   Every runtime that the driver can run
  pinmem-cli compare --runtime-lib libcudart.so.12 --runtime-lib libcudart.so.13
  pinmem-cli compare --device all --json
  pinmem-cli compare --opencl          OpenCL's host buffers beside CUDA's";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Compare CUDA with OpenCL instead, by default on every GPU
    #[arg(long)]
    pub opencl: bool,
    /// The size of each buffer of --opencl [default: 256M]
    #[arg(long, value_parser = parse_size, allow_hyphen_values = true, requires = "opencl")]
    pub size: Option<usize>,
}
