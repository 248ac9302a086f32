//! Loads a safetensors checkpoint onto the GPU, checks it against the file, and can save it again.
//!
//! `cargo run --release --features safetensors --example checkpoint_loader -- FILE [COPY [SHARDS]]`
//!
//! `FILE` is a `.safetensors` file, the `.index.json` of shards or a model's folder, and `COPY` one
//! of the first two. With no arguments it makes a small checkpoint of its own.

use std::env;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Instant;

use pinmem::safetensors::{Checkpoint, Dtype, Saver};
use pinmem::{BoxError, Device, DeviceBuffer, Stager, Stream};

fn main() -> Result<(), BoxError> {
    let mut args = env::args_os().skip(1);
    let (path, copy) = (args.next().map(PathBuf::from), args.next());
    let shards = args.next().map(|count| count.to_string_lossy().parse());
    let shards = shards.transpose().map_err(|_| "SHARDS must be a number")?;

    let device = Device::new(0)?;
    let (stream, mut stager) = (Stream::new(&device)?, Stager::new(&device));
    let folder = tempfile::tempdir()?;
    let path = path.map_or_else(|| save_a_sample(&mut stager, &stream, folder.path()), Ok)?;

    let start = Instant::now();
    let checkpoint = Checkpoint::open(&path)?;
    let tensors = checkpoint.load(&mut stager, &stream)?;
    let bytes: usize = tensors.values().map(|tensor| tensor.data.len()).sum();
    let speed = |start: Instant| bytes as f64 / start.elapsed().as_secs_f64() / 1e9;
    println!("loaded at {:.2} GB/s", speed(start));

    if let Some(copy) = copy {
        let start = Instant::now();
        let mut saver = Saver::new();
        saver.tensors(&tensors).metadata(checkpoint.metadata());
        match shards {
            Some(count) => saver.save_shards(&mut stager, &stream, copy, count)?,
            None => saver.save(&mut stager, &stream, copy)?,
        }
        println!("saved at {:.2} GB/s", speed(start));
    }

    for (name, tensor) in tensors.iter().take(3) {
        let (dtype, shape, address) = (tensor.dtype, &tensor.shape, tensor.data.address());
        println!("{name:?}: {dtype} {shape:?} at {address:#x}");
    }
    let (mut expected, mut found) = (Vec::new(), Vec::new());
    for (name, entry) in checkpoint.entries() {
        expected.resize(entry.bytes(), 0);
        entry.file().seek(SeekFrom::Start(entry.offset()))?;
        entry.file().read_exact(&mut expected)?;
        found.resize(entry.bytes(), 0);
        stream.download_blocking(&tensors[name].data, &mut found)?;
        if found != expected {
            return Err(format!("{name:?} on the GPU differs from the file's").into());
        }
    }
    let count = tensors.len();
    println!("verified: {count} tensors are on {}", device.name());
    Ok(())
}

/// Saves two tensors as two shards, and gives the path of their index.
fn save_a_sample(stager: &mut Stager, stream: &Stream, folder: &Path) -> Result<PathBuf, BoxError> {
    let values: Vec<f32> = (0..512 * 300).map(|i| i as f32).collect();
    let weight = DeviceBuffer::from_slice(stream.device(), &values)?;
    let positions = DeviceBuffer::from_slice(stream.device(), &[0i64, 1, 2])?;
    let index = folder.join("model.safetensors.index.json");
    Saver::new()
        .tensor("weight", Dtype::F32, &[512, 300], &weight)
        .tensor("positions", Dtype::I64, &[3], &positions)
        .save_shards(stager, stream, &index, 2)?;
    Ok(index)
}
