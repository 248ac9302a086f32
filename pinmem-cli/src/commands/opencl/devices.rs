//! The devices of each API. Runs in a child.

use anyhow::{Context, Result, anyhow, bail};
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device as ClDevice};
use opencl3::error_codes::{CL_PLATFORM_NOT_FOUND_KHR, ClError, DLOPEN_RUNTIME_LOAD_FAILED};
use opencl3::platform::{Platform, get_platforms};

use crate::gpu::query::{self, uuid_text};
use crate::report::opencl::{Api, Device};

pub(super) fn of_cuda() -> Result<Vec<Device>> {
    let count = pinmem::Device::count().map_err(|error| anyhow!("{}", error.problem()))?;
    let driver = cuda_sys::Driver::load()?;
    let describe = |index| {
        let (name, uuid) = query::name_and_uuid(driver, index);
        Device {
            api: Api::Cuda,
            index,
            name,
            uuid,
            platform: None,
            is_gpu: true,
            max_buffer_bytes: None,
        }
    };
    Ok((0..count as u32).map(describe).collect())
}

pub(super) fn of_opencl() -> Result<Vec<Device>> {
    let describe = |(index, (platform, device)): (u32, (Platform, ClDevice))| Device {
        api: Api::OpenCl,
        index,
        name: device.name().unwrap_or("unnamed device".into()),
        uuid: device.uuid_khr().ok().map(uuid_text),
        platform: platform.name().ok(),
        is_gpu: device
            .dev_type()
            .is_ok_and(|kind| kind & CL_DEVICE_TYPE_GPU != 0),
        max_buffer_bytes: device.max_mem_alloc_size().ok(),
    };
    Ok((0..).zip(opencl_handles()?).map(describe).collect())
}

/// The devices of all platforms, in the order that gives them their indices.
pub(super) fn opencl_handles() -> Result<Vec<(Platform, ClDevice)>> {
    let platforms = match get_platforms() {
        Err(ClError(DLOPEN_RUNTIME_LOAD_FAILED)) => bail!(
            "its loader (libOpenCL.so.1 or OpenCL.dll) was not found; on Debian, install \
             ocl-icd-libopencl1"
        ),
        Err(ClError(CL_PLATFORM_NOT_FOUND_KHR)) => bail!(
            "no implementation is registered; for NVIDIA's, write libnvidia-opencl.so.1 in \
             /etc/OpenCL/vendors/nvidia.icd"
        ),
        found => found.context("clGetPlatformIDs")?,
    };
    let devices = |platform: Platform| {
        // One broken implementation must not hide the others' devices.
        let ids = platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default();
        ids.into_iter().map(move |id| (platform, ClDevice::new(id)))
    };
    Ok(platforms.into_iter().flat_map(devices).collect())
}
