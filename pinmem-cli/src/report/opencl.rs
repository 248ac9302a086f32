//! What `compare --opencl` found.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::check::Bandwidth;
use super::id::as_text;

#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    /// CUDA's GPUs first. One that both APIs show is here twice, with one UUID.
    pub devices: Vec<Device>,
    pub results: Vec<Row>,
    pub unavailable: Vec<Unavailable>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Api {
    Cuda,
    OpenCl,
}

impl Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::OpenCl => "OpenCL",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Device {
    pub api: Api,
    /// Among the devices of its API.
    pub index: u32,
    pub name: String,
    pub uuid: Option<String>,
    /// OpenCL's name for the implementation.
    pub platform: Option<String>,
    pub is_gpu: bool,
    /// The largest buffer that OpenCL allows there.
    pub max_buffer_bytes: Option<u64>,
}

/// One kind of host memory, and the way in which it is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Case {
    Pageable(Api),
    /// pinmem's default buffer.
    Pinmem(Api),
    HostAlloc,
    /// Mapped, with the mapped pointer given to `clEnqueueWriteBuffer` and `clEnqueueReadBuffer`.
    Map(HostPtr),
    /// Unmapped, and given to `clEnqueueCopyBuffer`.
    Copy(HostPtr),
}

/// The flag of an OpenCL buffer: `CL_MEM_ALLOC_HOST_PTR` or `CL_MEM_USE_HOST_PTR`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum HostPtr {
    Alloc,
    Use,
}

impl Case {
    pub fn all(api: Api) -> Vec<Self> {
        let own = match api {
            Api::Cuda => vec![Self::HostAlloc],
            Api::OpenCl => [HostPtr::Alloc, HostPtr::Use]
                .map(|flag| [Self::Map(flag), Self::Copy(flag)])
                .concat(),
        };
        [vec![Self::Pageable(api)], own, vec![Self::Pinmem(api)]].concat()
    }

    pub fn api(self) -> Api {
        match self {
            Self::Pageable(api) | Self::Pinmem(api) => api,
            Self::HostAlloc => Api::Cuda,
            Self::Map(_) | Self::Copy(_) => Api::OpenCl,
        }
    }
}

/// The case's id.
impl Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Pageable(_) => "pageable",
            Self::Pinmem(_) => "pinmem",
            Self::HostAlloc => "cuMemHostAlloc",
            Self::Map(HostPtr::Alloc) => "alloc-host-ptr/map",
            Self::Copy(HostPtr::Alloc) => "alloc-host-ptr/copy",
            Self::Map(HostPtr::Use) => "use-host-ptr/map",
            Self::Copy(HostPtr::Use) => "use-host-ptr/copy",
        };
        write!(f, "{}/{name}", self.api().to_string().to_lowercase())
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Row {
    #[serde(serialize_with = "as_text")]
    pub id: Case,
    /// The index of a device of the id's API.
    pub device: u32,
    pub bytes: usize,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Debug, Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
pub(crate) enum Outcome {
    Measured(Figures),
    Skipped { reason: String },
    Failed { reason: String },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Figures {
    #[serde(flatten)]
    pub bandwidth: Bandwidth,
    /// `None` for pageable memory.
    pub pin_ms: Option<f64>,
    /// What the host buffer took of the GPU's memory. Only CUDA can tell, and only of its own GPUs.
    pub device_memory_bytes: Option<u64>,
}

/// An API that has no device here.
#[derive(Debug, Serialize)]
pub(crate) struct Unavailable {
    pub api: Api,
    pub reason: String,
}
