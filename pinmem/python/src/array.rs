//! Another library's array, held through DLPack.
#![allow(unsafe_code)]

use std::ptr;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use pinmem::{Device, ForeignDevice, ForeignHost, Stream};
use pyo3::prelude::*;

use crate::errors::{Result, invalid};

/// A contiguous array, which stays alive for as long as this does.
pub struct Array {
    /// What errors call it.
    pub name: String,
    pub address: u64,
    pub bytes: usize,
    pub shape: Vec<i64>,
    pub dtype: DLDataType,
    /// `None` for host memory.
    pub gpu: Option<usize>,
    pub is_read_only: bool,
    _owner: ImportedDlpack,
}

impl Array {
    pub fn new(name: String, capsule: &Bound<'_, PyAny>) -> Result<Self> {
        let refuse = |problem: &dyn std::fmt::Display| invalid(format!("{name} {problem}"));
        let owner = from_dlpack(capsule.as_borrowed(), None, None)?;
        let tensor =
            (owner.validate()).map_err(|why| refuse(&format_args!("is malformed: {why}")))?;
        let gpu = match tensor.device().device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => {
                Some(tensor.device().device_id as usize)
            }
            _ => return Err(refuse(&"is neither in host memory nor on a CUDA device")),
        };
        let (start, bytes) = (
            tensor.data_ptr().expose_provenance() as u64,
            tensor.num_bytes(),
        );
        if bytes > 0 && start == 0 {
            return Err(refuse(
                &"has no memory of its own; pass the plain tensor that it wraps",
            ));
        }
        if bytes > 0 && !is_contiguous(tensor.shape(), tensor.strides()) {
            return Err(refuse(
                &"is not contiguous; use a contiguous array in its place",
            ));
        }
        Ok(Self {
            address: start.wrapping_add(tensor.byte_offset()),
            bytes,
            shape: tensor.shape().to_vec(),
            dtype: tensor.dtype(),
            gpu,
            is_read_only: owner.flags().contains(DlpackFlags::READ_ONLY),
            name,
            _owner: owner,
        })
    }

    /// The arrays of an argument that is a list.
    pub fn list(argument: &str, capsules: &[Bound<'_, PyAny>]) -> Result<Vec<Self>> {
        let array = |(index, capsule)| Self::new(format!("{argument}[{index}]"), capsule);
        capsules.iter().enumerate().map(array).collect()
    }

    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address as usize)
    }

    pub fn is_pinned(&self, device: &Device) -> Result<bool> {
        let is_pinned =
            |at| (device.pointer_info(self.start().wrapping_add(at))).map(|it| it.is_pinned());
        Ok(self.gpu.is_none() && self.bytes > 0 && is_pinned(0)? && is_pinned(self.bytes - 1)?)
    }

    /// # Safety
    /// It is host memory, and outlives all work on the result. If that writes it, it has passed
    /// [`check_writes`]. What other Python threads do with it meanwhile is the caller's affair, as
    /// with any array library that releases the GIL.
    pub unsafe fn on_host(&self) -> Result<ForeignHost<u8, ()>> {
        // SAFETY: the caller's promise, and DLPack's that the range is the array's.
        Ok(unsafe { ForeignHost::new(self.start(), self.bytes, ()) }?)
    }

    /// # Safety
    /// As for [`on_host`](Self::on_host), but it is memory of `device`.
    pub unsafe fn on_device(&self, device: &Device) -> Result<ForeignDevice<u8, ()>> {
        // SAFETY: as above. The work goes to the stream that the Python half has chosen for it.
        Ok(unsafe { ForeignDevice::new(device, self.address, self.bytes, ()) }?)
    }
}

/// A dimension of one element can have any stride, as it has after `a[None]`.
fn is_contiguous(shape: &[i64], strides: Option<&[i64]>) -> bool {
    let mut next = 1;
    let mut dimensions = shape.iter().zip(strides.unwrap_or_default()).rev();
    dimensions.all(|(&len, &stride)| {
        let fits = len == 1 || stride == next;
        next = next.saturating_mul(len);
        fits
    })
}

/// Waits for the stream if it may have work on any of `arrays`, which the CPU is about to use. Copies
/// of pageable memory end before their calls do, so that is only if one is pinned.
pub fn wait_for_pinned(arrays: &[Array], stream: &Stream) -> Result<()> {
    for array in arrays {
        if array.is_pinned(stream.device())? {
            return Ok(stream.synchronize()?);
        }
    }
    Ok(())
}

/// The one GPU that any of `arrays` are on.
pub fn gpu_of<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<Option<usize>> {
    let mut on_gpus = arrays
        .into_iter()
        .filter_map(|it| Some((&it.name, it.gpu?)));
    let Some((first, gpu)) = on_gpus.next() else {
        return Ok(None);
    };
    match on_gpus.find(|other| other.1 != gpu) {
        None => Ok(Some(gpu)),
        Some((second, other)) => Err(invalid(format!(
            "{first} is on GPU {gpu} but {second} on GPU {other}; make a call for each GPU"
        ))),
    }
}

/// Checks that `destinations` are writable, and share no byte with each other or with `sources`. In
/// Rust the borrow checker would.
pub fn check_writes(destinations: &[Array], sources: &[Array]) -> Result<()> {
    if let Some(array) = destinations.iter().find(|it| it.is_read_only) {
        return Err(invalid(format!("{} is read-only", array.name)));
    }
    let written = destinations.iter().map(|it| (it, true));
    let mut all = Vec::from_iter(written.chain(sources.iter().map(|it| (it, false))));
    all.retain(|(array, _)| array.bytes > 0);
    all.sort_unstable_by_key(|(array, _)| (array.gpu, array.address));
    let end = |array: &Array| (array.gpu, array.address.saturating_add(array.bytes as u64));
    // Of the arrays so far, and of the written ones among them, the one that reaches furthest.
    let (mut furthest, mut furthest_written): (Option<&Array>, Option<&Array>) = (None, None);
    for (array, is_written) in all {
        let rival = if is_written {
            furthest
        } else {
            furthest_written
        };
        if let Some(rival) = rival.filter(|it| end(it) > (array.gpu, array.address)) {
            let (a, b) = (&rival.name, &array.name);
            return Err(invalid(format!(
                "{a} and {b} share memory, and one of them is written"
            )));
        }
        furthest = furthest.filter(|it| end(it) > end(array)).or(Some(array));
        furthest_written = is_written.then_some(array).or(furthest_written);
    }
    Ok(())
}
