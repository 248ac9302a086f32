//! Arrays that we pin: new ones, and others' in place.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice};
use dlpark::metadata::Dynamic;
use dlpark::python::ExportRequest;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pinmem::{AllocOptions, RawRegistration, RegisterFlags, RegisterOptions};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::Array;
use crate::errors::{Result, invalid};
use crate::gpu::{Gpu, in_child, lock};
use crate::release::{Guarded, catch_up};

/// A contiguous array in pinned memory, from `pinmem.empty`.
///
/// Other libraries view it without a copy, through DLPack or the buffer protocol. The memory is freed
/// after its last view, once no GPU can be copying it.
#[pyclass(module = "pinmem", frozen)]
pub struct PinnedArray {
    memory: Arc<Guarded>,
    address: usize,
    /// The size in bytes.
    #[pyo3(get)]
    nbytes: isize,
    /// The name of the elements' type.
    #[pyo3(get)]
    dtype: String,
    element: DLDataType,
    format: CString,
    shape: Vec<isize>,
    /// In bytes.
    strides: Vec<isize>,
}

#[pymethods]
impl PinnedArray {
    /// `dtype` is a name, DLPack's code for it, its bits, and its format for the buffer protocol.
    #[new]
    fn new(
        py: Python<'_>,
        shape: Vec<isize>,
        dtype: (String, u8, u8, CString),
        gpu: Option<usize>,
    ) -> Result<Self> {
        let (dtype, code, bits, format) = dtype;
        let (mut strides, mut nbytes) = (shape.clone(), isize::from(bits / 8));
        for (stride, &len) in strides.iter_mut().zip(&shape).rev() {
            *stride = nbytes;
            nbytes = (nbytes.checked_mul(len).filter(|_| len >= 0))
                .ok_or_else(|| invalid(format!("the shape {shape:?} is negative or too large")))?;
        }
        let device = py.detach(|| Gpu::open(gpu))?.device.clone();
        catch_up(py, &device);
        // Shared, so that forked workers see the same pages.
        let allocate = || {
            AllocOptions::new()
                .shared(true)
                .zeroed::<u8>(&device, nbytes as usize)
        };
        let mut buffer = py.detach(allocate)?;
        Ok(Self {
            address: buffer.as_mut_ptr().expose_provenance(),
            memory: Arc::new(Guarded::new(device, buffer)),
            nbytes,
            dtype,
            element: DLDataType {
                code: DLDataTypeCode(code),
                bits,
                lanes: 1,
            },
            format,
            shape,
            strides,
        })
    }

    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!(
            "PinnedArray(shape={}, dtype='{}')",
            self.shape(py)?,
            self.dtype
        ))
    }

    /// PyTorch does not import DLPack's own kind for pinned memory, so this says it is the CPU's.
    fn __dlpack_device__(&self) -> (u32, i32) {
        (DLDevice::CPU.device_type.0, 0)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = ExportRequest::parse(stream.as_ref(), max_version, dl_device, copy)?;
        request.export_zero_copy(
            py,
            DLDevice::CPU,
            DlpackFlags::empty(),
            || self.export(),
            || self.export(),
        )
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (array, wants) = (this.get(), |flag| flags & flag == flag);
        if wants(ffi::PyBUF_F_CONTIGUOUS) && array.shape.iter().filter(|&&len| len > 1).count() > 1
        {
            return Err(PyBufferError::new_err(
                "the array is in C order, not Fortran's",
            ));
        }
        // SAFETY: Python passes a valid view. That holds the array, whose fields never change.
        unsafe {
            if ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                array.start().cast(),
                array.nbytes,
                0,
                flags,
            ) != 0
            {
                return Err(PyErr::fetch(this.py()));
            }
            // A consumer that asks for less gets plain bytes.
            if wants(ffi::PyBUF_ND | ffi::PyBUF_FORMAT) {
                let view = &mut *view;
                view.itemsize = isize::from(array.element.bits / 8);
                view.format = array.format.as_ptr().cast_mut();
                (view.ndim, view.shape) =
                    (array.shape.len() as c_int, array.shape.as_ptr().cast_mut());
                if wants(ffi::PyBUF_STRIDES) {
                    view.strides = array.strides.as_ptr().cast_mut();
                }
            }
        }
        Ok(())
    }
}

impl PinnedArray {
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let tensor = Dynamic::compact(&self.shape[..]).initialize_as(self.memory.clone());
        let mut tensor = tensor.map_err(|why| PyBufferError::new_err(why.to_string()))?;
        (tensor.set_data(self.start().cast()))
            .set_dtype(self.element)
            .set_device(DLDevice::CPU);
        // SAFETY: the shape and the type describe the memory, which the tensor holds.
        Ok(unsafe { tensor.finish() })
    }
}

/// Keeps an array pinned and alive, from `pinmem.pin`, until it is closed or dropped.
#[pyclass(module = "pinmem", frozen, weakref)]
pub struct Pin(Mutex<Option<Guarded>>);

/// Both are `Some` until it is dropped.
struct Registration(Option<(RawRegistration, Array)>);

impl Drop for Registration {
    fn drop(&mut self) {
        // CUDA would go on using the old pages for whatever came to live at their address.
        if let Some((registration, array)) = self.0.take()
            && registration.unregister().is_err()
        {
            mem::forget(array);
        }
    }
}

#[pymethods]
impl Pin {
    #[new]
    fn new(py: Python<'_>, capsule: Bound<'_, PyAny>, gpu: Option<usize>) -> Result<Self> {
        let array = Array::new("the array".into(), &capsule)?;
        if array.gpu.is_some() {
            return Err(invalid(
                "the array is on a GPU, and only host memory can be pinned",
            ));
        } else if array.bytes == 0 {
            return Ok(Self(Mutex::new(None)));
        }
        let device = py.detach(|| Gpu::open(gpu))?.device.clone();
        catch_up(py, &device);
        let options = match array.is_read_only {
            true => {
                RegisterOptions::new().flags(RegisterFlags::default() | RegisterFlags::READ_ONLY)
            }
            false => RegisterOptions::new(),
        };
        // SAFETY: the array is kept until it has been unregistered, for which `Guarded` waits.
        let registration =
            py.detach(|| unsafe { options.register_raw(&device, array.start(), array.bytes) })?;
        let guarded = Guarded::new(device, Registration(Some((registration, array))));
        Ok(Self(Mutex::new(Some(guarded))))
    }

    /// Waits until no GPU can be copying the array, and unpins it. A second call does nothing.
    fn close(&self) {
        let guarded = (!in_child()).then(|| lock(&self.0).take());
        drop(guarded);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: Bound<'_, PyTuple>) {
        drop(exception);
        self.close();
    }
}
