//! Which libraries and GPUs the user asked for.

use std::ffi::OsString;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::exit::no_gpu;

/// No machine has this many GPUs, so a higher number is bad usage and not a missing GPU.
const MAX_DEVICE: u32 = 1023;

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum DeviceChoice {
    All,
    One(u32),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(index) if index <= MAX_DEVICE => Ok(Self::One(index)),
            _ if text.eq_ignore_ascii_case("all") => Ok(Self::All),
            _ => Err(format!(
                "expected `all` or a GPU number from 0 to {MAX_DEVICE}"
            )),
        }
    }
}

/// The common options that a measurement needs.
///
/// Paths are absolute, and are `OsString`s so that any file name can be sent to a child.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Selection {
    pub device: Option<DeviceChoice>,
    pub driver: Option<OsString>,
    /// Empty when the runtimes are to be searched for.
    pub runtimes: Vec<OsString>,
    /// How long a child may stay silent, in place of the command's own default.
    pub timeout: Option<Duration>,
}

impl Selection {
    /// Names the chosen libraries in the environment, where every child's search finds them.
    /// No other thread may be running yet.
    #[allow(unsafe_code)]
    pub fn export(&self) {
        let named = [
            ("CUDA_SYS_DRIVER_LIB", self.driver.as_ref()),
            ("CUDA_SYS_RUNTIME_LIB", self.runtimes.first()),
        ];
        for (variable, path) in named {
            if let Some(path) = path {
                // SAFETY: the process has one thread, so nothing reads the environment meanwhile.
                unsafe { std::env::set_var(variable, path) };
            }
        }
    }

    /// The first and the last GPU to examine, before their count is known: all unless told
    /// otherwise.
    pub fn first_and_last(&self) -> (u32, u32) {
        match self.device {
            Some(DeviceChoice::One(index)) => (index, index),
            _ => (0, u32::MAX),
        }
    }

    /// The GPUs to measure, of the `count` that the driver shows: GPU 0 unless told otherwise.
    pub fn devices(&self, count: u32) -> anyhow::Result<Vec<u32>> {
        match self.device.unwrap_or(DeviceChoice::One(0)) {
            _ if count == 0 => Err(no_gpu("the driver shows none")),
            DeviceChoice::All => Ok((0..count).collect()),
            DeviceChoice::One(index) if index < count => Ok(vec![index]),
            DeviceChoice::One(index) => Err(no_gpu(format_args!(
                "there is no GPU {index}; the driver shows {count}, numbered from 0"
            ))),
        }
    }
}
