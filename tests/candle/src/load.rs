//! A candle `VarBuilder` whose tensors pinmem has loaded. This file needs no other of the example's.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, DType, Device, Storage, Tensor};
use candle_nn::VarBuilder;
use pinmem::safetensors::{Checkpoint, Dtype, Loader, View};
use pinmem::{Stager, Stream};

/// Evaluates `$body` with `$it` as the `CudaSlice<T>` in a candle slice, whatever its `T`.
macro_rules! with_slice {
    ($slice:expr, $it:ident => $body:expr) => {{
        use candle_core::cuda::CudaStorageSlice::*;
        match $slice {
            U8($it) | F4($it) | F6E2M3($it) | F6E3M2($it) | F8E8M0($it) => $body,
            U32($it) => $body,
            I16($it) => $body,
            I32($it) => $body,
            I64($it) => $body,
            F8E4M3($it) => $body,
            BF16($it) => $body,
            F16($it) => $body,
            F32($it) => $body,
            F64($it) => $body,
        }
    }};
}
pub(crate) use with_slice;

/// Loads a safetensors file, an index with its shards, or a model's folder onto a CUDA `device`.
///
/// Every tensor is on the GPU on return, with the type that it has in the file. The builder
/// converts one to `dtype` when it is asked for it.
pub fn var_builder(path: &Path, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
    let cuda = device.as_cuda_device()?;
    let checkpoint = Checkpoint::open(path)?;

    // candle frees each tensor's memory by itself, so each gets an allocation of candle's own.
    let mut slices = Vec::new();
    for name in checkpoint.entries().keys() {
        let view = checkpoint.view(name)?;
        let slice = allocate(cuda, &view).with_context(|| format!("tensor {name:?}"))?;
        slices.push((name, view, slice));
    }

    // candle's stream may be the per-thread one, which pinmem cannot adopt, so pinmem has its own.
    let gpu = pinmem::Device::from_cudarc(cuda.cuda_stream().context())?;
    let mut loader = Loader::new();
    for (_, view, slice) in &mut slices {
        with_slice!(slice, it => loader.fill(view.clone(), it));
    }
    loader.load(&mut Stager::new(&gpu), &Stream::new(&gpu)?)?;

    let mut tensors = HashMap::new();
    for (name, view, slice) in slices {
        let device = cuda.clone();
        let storage = Storage::Cuda(CudaStorage { slice, device });
        let tensor = Tensor::from_storage(storage, view.shape(), BackpropOp::none(), false);
        tensors.insert(name.clone(), tensor);
    }
    Ok(VarBuilder::from_tensors(tensors, dtype, device))
}

/// Device memory of the view's type and size.
fn allocate(cuda: &CudaDevice, view: &View) -> Result<Slice> {
    // candle keeps the types that are smaller than a byte as their packed bytes.
    let len = view.bytes() / view.dtype().bitsize().div_ceil(8);
    Ok(match view.dtype() {
        Dtype::U8 => Slice::U8(cuda.alloc_zeros(len)?),
        Dtype::U32 => Slice::U32(cuda.alloc_zeros(len)?),
        Dtype::I16 => Slice::I16(cuda.alloc_zeros(len)?),
        Dtype::I32 => Slice::I32(cuda.alloc_zeros(len)?),
        Dtype::I64 => Slice::I64(cuda.alloc_zeros(len)?),
        Dtype::F4 => Slice::F4(cuda.alloc_zeros(len)?),
        Dtype::F6_E2M3 => Slice::F6E2M3(cuda.alloc_zeros(len)?),
        Dtype::F6_E3M2 => Slice::F6E3M2(cuda.alloc_zeros(len)?),
        Dtype::F8_E4M3 => Slice::F8E4M3(cuda.alloc_zeros(len)?),
        Dtype::F8_E8M0 => Slice::F8E8M0(cuda.alloc_zeros(len)?),
        Dtype::BF16 => Slice::BF16(cuda.alloc_zeros(len)?),
        Dtype::F16 => Slice::F16(cuda.alloc_zeros(len)?),
        Dtype::F32 => Slice::F32(cuda.alloc_zeros(len)?),
        Dtype::F64 => Slice::F64(cuda.alloc_zeros(len)?),
        other => bail!("candle has no type for {other}"),
    })
}
