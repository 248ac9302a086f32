//! Starting the driver, and what a GPU says of itself.

use std::ffi::{CStr, c_char, c_int};

use cuda_sys::Driver;
use cuda_sys::driver::{CUdevice, CUdevice_attribute as Attribute, CUresult};

use super::status::{self, INVALID_VALUE};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{fork, pci};

/// What a GPU can do with host memory.
///
/// ```
/// # cuda_sim::restart_on_simulator();
/// let can = pinmem::Device::new(0)?.capabilities();
/// let both_directions_overlap = can.copy_engines >= 2;
/// assert!(can.mapped_memory && both_directions_overlap);
/// # Ok::<(), pinmem::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Host and device share one address space (UVA).
    pub unified_addressing: bool,
    /// Kernels can use pinned memory in place.
    pub mapped_memory: bool,
    /// Existing memory can be registered.
    pub registration: bool,
    /// Memory that is mapped read-only can be registered.
    pub read_only_registration: bool,
    /// Registered memory has the same address on the GPU as on the host.
    pub host_pointer_for_registered: bool,
    /// Managed memory can be allocated.
    pub managed_memory: bool,
    /// Kernels can use pageable memory in place.
    pub pageable_access: bool,
    /// How many copies can run beside a kernel. Two or more allow both directions at once.
    pub copy_engines: u32,
}

pub(crate) struct Description {
    pub handle: CUdevice,
    pub index: usize,
    pub name: String,
    pub numa_node: Option<u32>,
    pub capabilities: Capabilities,
    /// Whether it reaches host memory through the CPU's page tables, as on Grace Hopper.
    pub uses_host_page_tables: bool,
}

/// Starts `driver`, or the one that a search finds.
pub(crate) fn init(driver: Option<Driver>) -> Result<Driver> {
    fork::refuse_in_child()?;
    let driver = driver.map_or_else(Driver::load, Ok);
    let driver = driver.map_err(status::not_loaded)?;
    fork::watch()?;
    // SAFETY: zero is the only flag value, and the call may be repeated.
    unsafe { call!(driver, cuInit(0)) }?;
    Ok(driver)
}

pub(crate) fn count(driver: Driver) -> Result<usize> {
    let mut count = 0;
    // SAFETY: the out-pointer is valid.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

pub(super) fn handle(driver: Driver, index: usize) -> Result<CUdevice> {
    let count = count(driver)?;
    if index >= count {
        let message = format!(
            "there is no GPU {index}: CUDA sees {count}, numbered from 0 after CUDA_VISIBLE_DEVICES"
        );
        return Err(Error::new(ErrorKind::NoDevice, message));
    }
    let mut handle = 0;
    // SAFETY: the out-pointer is valid.
    unsafe { call!(driver, cuDeviceGet(&mut handle, index as c_int)) }?;
    Ok(handle)
}

pub(super) fn describe(driver: Driver, handle: CUdevice) -> Result<Description> {
    let number = |attribute| {
        let mut value = 0;
        // SAFETY: the out-pointer is valid.
        match unsafe { call!(driver, cuDeviceGetAttribute(&mut value, attribute, handle)) } {
            // A driver older than an attribute lacks the feature.
            Err(error) if error.code() != Some(INVALID_VALUE) => Err(error),
            _ => Ok(value as u32),
        }
    };
    let has = |attribute| number(attribute).map(|value| value != 0);
    let capabilities = Capabilities {
        unified_addressing: has(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)?,
        mapped_memory: has(Attribute::CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY)?,
        registration: has(Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?,
        read_only_registration: has(
            Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
        )?,
        host_pointer_for_registered: has(
            Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
        )?,
        managed_memory: has(Attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)?,
        pageable_access: has(Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)?,
        copy_engines: number(Attribute::CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT)?,
    };
    // SAFETY: `text` passes a buffer and its length.
    let name = text(|buffer, len| unsafe { call!(driver, cuDeviceGetName(buffer, len, handle)) })?;
    // SAFETY: as above.
    let bus =
        text(|buffer, len| unsafe { call!(driver, cuDeviceGetPCIBusId(buffer, len, handle)) });
    let numa_node = match bus {
        Ok(bus) => pci::numa_node("/".as_ref(), &bus),
        // An integrated GPU is on no bus.
        Err(error) if error.code() == Some(CUresult::CUDA_ERROR_NOT_SUPPORTED.0 as i32) => None,
        Err(error) => return Err(error),
    };
    Ok(Description {
        handle,
        // A device's handle is its ordinal, which CUDA's own interop between its APIs relies on.
        index: handle as usize,
        name,
        numa_node,
        capabilities,
        uses_host_page_tables: has(
            Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
        )?,
    })
}

fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut buffer = [0u8; 257];
    fill(buffer.as_mut_ptr().cast(), 256)?;
    let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
    Ok(text.to_string_lossy().into_owned())
}
