//! Loads a safetensors checkpoint through pinmem into a candle `VarBuilder`: see `load.rs`.
//!
//! With a path, it checks every tensor against candle's own loader, and prints the speed of both.
//! With none, it makes a small checkpoint and checks the values.

mod load;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Storage, Tensor};
use pinmem::safetensors::{Checkpoint, Dtype, Saver};
use pinmem::{Stager, Stream};

use load::{var_builder, with_slice};

/// How many times each loader is timed.
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [] => check_own_checkpoint(),
        [path] => compare(Path::new(path), &Device::new_cuda(0)?),
        _ => bail!("usage: pinmem-candle [FILE, INDEX or FOLDER]"),
    }
}

/// Checks that the two loaders give the same tensors, and then times them.
fn compare(path: &Path, device: &Device) -> Result<()> {
    let checkpoint = Checkpoint::open(path)?;
    let entries = checkpoint.entries();

    // candle's tensors come one at a time, so the GPU needs room for only one copy of the model.
    let ours = var_builder(path, DType::F32, device)?;
    load_with_candle(&checkpoint, device, |name, theirs| {
        let ours = ours.get_unchecked_dtype(name, entries[name].dtype().try_into()?)?;
        let same = (ours.dtype(), ours.shape()) == (theirs.dtype(), theirs.shape())
            && bytes_of(&ours)? == bytes_of(&theirs)?;
        ensure!(same, "tensor {name:?} differs from candle's");
        Ok(())
    })?;
    drop(ours);
    let bytes: usize = entries.values().map(|entry| entry.bytes()).sum();
    let count = entries.len();
    println!("{count} tensors, {bytes} bytes: the same from both loaders");

    // The check has read the files, so both loaders find as much of them cached as will fit.
    let (mut pinmem, mut candle) = (Duration::MAX, Duration::MAX);
    for _ in 0..ROUNDS {
        pinmem = pinmem.min(time(device, || var_builder(path, DType::F32, device))?);
        candle = candle.min(time(device, || {
            let mut tensors = Vec::new();
            load_with_candle(&checkpoint, device, |_, tensor| {
                tensors.push(tensor);
                Ok(())
            })?;
            Ok(tensors)
        })?);
    }
    let gpu = device.as_cuda_device()?.cuda_stream().context().name()?;
    println!("best of {ROUNDS} loads to {gpu}:");
    for (loader, time) in [("pinmem", pinmem), ("candle", candle)] {
        let speed = bytes as f64 / time.as_secs_f64() / 1e9;
        println!("  {loader}: {time:.1?}, {speed:.2} GB/s");
    }
    Ok(())
}

/// Loads each tensor as `VarBuilder::from_mmaped_safetensors` does, and gives it to `take`.
fn load_with_candle(
    checkpoint: &Checkpoint,
    device: &Device,
    mut take: impl FnMut(&str, Tensor) -> Result<()>,
) -> Result<()> {
    let mut files = BTreeMap::new();
    for path in BTreeSet::from_iter(checkpoint.entries().values().map(|entry| entry.path())) {
        // SAFETY: nobody changes the checkpoint while this program runs.
        files.insert(path, unsafe { MmapedSafetensors::new(path) }?);
    }
    for (name, entry) in checkpoint.entries() {
        take(name, files[entry.path()].load(name, device)?)?;
    }
    Ok(())
}

/// How long it takes until what `load` makes is on the GPU. Freeing it is not counted.
fn time<T>(device: &Device, load: impl FnOnce() -> Result<T>) -> Result<Duration> {
    device.synchronize()?;
    let start = Instant::now();
    let _loaded = load()?;
    device.synchronize()?;
    Ok(start.elapsed())
}

/// A tensor's whole storage, read without pinmem. Unlike values, bytes can be compared for a NaN,
/// and for the types that candle only stores.
fn bytes_of(tensor: &Tensor) -> Result<Vec<u8>> {
    let (storage, _) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        bail!("the tensor is not on the GPU");
    };
    let cuda = &storage.device;
    Ok(with_slice!(&storage.slice, it => bytemuck::cast_slice(&cuda.clone_dtoh(it)?).to_vec()))
}

fn check_own_checkpoint() -> Result<()> {
    use Dtype::*;
    let shared = [
        U8, U32, I16, I32, I64, F4, F6_E2M3, F6_E3M2, F8_E4M3, F8_E8M0, BF16, F16, F32, F64,
    ];
    let refused = [BOOL, I8, U16, U64, F8_E5M2, F8_E4M3FNUZ, F8_E5M2FNUZ, C64];

    let mut tensors = Vec::from_iter(shared.map(|it| Sample::new(&it.to_string(), it, &[3, 8])));
    tensors.push(Sample::new("scalar", F64, &[]));
    tensors.push(Sample::new("empty", F16, &[0, 8]));
    tensors.push(Sample::new("large", BF16, &[2500, 1001]));
    let weight = [[1.0f32, 2.0], [3.0, 4.0]];
    tensors.push(Sample {
        bytes: bytemuck::bytes_of(&weight).to_vec(),
        ..Sample::new("layer.weight", F32, &[2, 2])
    });
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    save(&path, &tensors)?;

    // The first works on the per-thread stream, and the second on a stream of its own.
    for device in [Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?] {
        let builder = var_builder(&path, DType::F32, &device)?;
        for Sample {
            name,
            dtype,
            shape,
            bytes,
        } in &tensors
        {
            let tensor = builder.get_unchecked_dtype(name, (*dtype).try_into()?)?;
            let same = tensor.dims() == shape && bytes_of(&tensor)? == *bytes;
            ensure!(same, "tensor {name:?} differs from what was saved");
        }
        let found = builder
            .pp("layer")
            .get((2, 2), "weight")?
            .to_vec2::<f32>()?;
        ensure!(found == weight, "the weight is {found:?}");
    }
    println!("{} tensors have the values that were saved", tensors.len());

    let device = Device::new_cuda(0)?;
    for dtype in refused {
        save(&path, &[Sample::new("odd", dtype, &[8])])?;
        let Err(error) = var_builder(&path, DType::F32, &device) else {
            bail!("{dtype} was not refused");
        };
        let expected = format!("tensor \"odd\": candle has no type for {dtype}");
        ensure!(format!("{error:#}") == expected, error);
    }
    println!("{} types that candle lacks are refused", refused.len());
    Ok(())
}

/// A tensor to save.
struct Sample {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Sample {
    /// Its bytes depend on its name and their place, so any that go astray are noticed.
    fn new(name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        let mut state = (name.bytes()).fold(1u32, |hash, it| hash.wrapping_mul(31) ^ u32::from(it));
        let next = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8
        };
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        Self {
            name: name.to_owned(),
            dtype,
            shape: shape.to_vec(),
            bytes: (0..len).map(next).collect(),
        }
    }
}

fn save(path: &Path, tensors: &[Sample]) -> Result<()> {
    let gpu = pinmem::Device::new(0)?;
    let mut saver = Saver::new();
    for it in tensors {
        saver.tensor(&it.name, it.dtype, &it.shape, &it.bytes[..]);
    }
    saver.save(&mut Stager::new(&gpu), &Stream::new(&gpu)?, path)?;
    Ok(())
}
