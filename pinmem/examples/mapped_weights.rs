//! Loads the `f32` tensors of a memory-mapped file into a device buffer each.
//!
//! `cargo run --release --features memmap2 --example mapped_weights -- FILE`. With no file it
//! writes a temporary one. The file starts with the number of tensors, then each one's offset in
//! bytes and length in elements, all as little-endian `u64`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};

use memmap2::Mmap;
use pinmem::{BoxError, Device, DeviceBuffer, RegisteredReadOnly, Stager, Stream};

fn main() -> Result<(), BoxError> {
    let file = match std::env::args_os().nth(1) {
        Some(path) => {
            File::open(&path).map_err(|error| format!("cannot open {path:?}: {error}"))?
        }
        None => sample_file()?,
    };
    // SAFETY: nobody changes the file while it is mapped.
    let map = unsafe { Mmap::map(&file) }.map_err(|error| format!("cannot map it: {error}"))?;

    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let mut weights = Vec::new();
    for tensor in tensors(&map)? {
        weights.push(DeviceBuffer::<f32>::zeroed(&device, tensor.len())?);
    }

    let (map, route) = match RegisteredReadOnly::new(&device, map) {
        // The GPU reads the page cache itself, and all the copies are queued at once.
        Ok(pinned) => {
            let tensors = tensors(&pinned)?;
            stream.scope(|s| {
                for (tensor, gpu) in tensors.into_iter().zip(&mut weights) {
                    s.upload(tensor, gpu)?;
                }
                Ok(())
            })?;
            (pinned.into_inner()?, "registered")
        }
        // The GPU, the file system or a limit may forbid that. Staging works everywhere.
        Err(rejected) => {
            let (error, map) = rejected.into_parts();
            eprintln!("not registering the file: {error}");
            let mut stager = Stager::new(&device);
            for (tensor, gpu) in tensors(&map)?.into_iter().zip(&mut weights) {
                stager.upload(&stream, tensor, gpu)?;
            }
            (map, "staged")
        }
    };

    for (number, (tensor, gpu)) in tensors(&map)?.into_iter().zip(&weights).enumerate() {
        // As bits, since a NaN does not equal itself.
        if bytemuck::cast_slice::<f32, u32>(&gpu.to_vec()?)
            != bytemuck::cast_slice::<f32, u32>(tensor)
        {
            return Err(format!("tensor {number} on the GPU differs from the file's").into());
        }
    }
    println!(
        "verified: {} tensors from a {route} mapping are on {}",
        weights.len(),
        device.name()
    );
    Ok(())
}

/// The tensors that the file's header lists.
fn tensors(file: &[u8]) -> Result<Vec<&[f32]>, BoxError> {
    let word = |index: usize| {
        let bytes = file.get(8 * index..)?.first_chunk()?;
        usize::try_from(u64::from_le_bytes(*bytes)).ok()
    };
    let tensor = |number: usize| {
        let (offset, len) = (word(1 + 2 * number)?, word(2 + 2 * number)?);
        let bytes = file.get(offset..)?.get(..len.checked_mul(4)?)?;
        bytemuck::try_cast_slice(bytes).ok()
    };
    let count = word(0).filter(|&count| count > 0);
    let bad = |number| format!("not a weights file: tensor {number} is cut off or misaligned");
    (0..count.ok_or("not a weights file: it lists no tensors")?)
        .map(|number| tensor(number).ok_or_else(|| bad(number).into()))
        .collect()
}

/// A file with no name, holding tensors both small and large.
fn sample_file() -> io::Result<File> {
    let lens = [512 * 768, 768, 3, 256 * 256];
    let mut header = vec![lens.len() as u64];
    let mut offset = 8 + 16 * lens.len() as u64;
    for len in lens {
        header.extend([offset, len]);
        offset += 4 * len;
    }
    let values = (0..lens.iter().sum()).map(|index: u64| (index as f32).sin());
    let values: Vec<f32> = values.collect();
    let mut file = tempfile::tempfile()?;
    file.write_all(bytemuck::cast_slice(&header))?;
    file.write_all(bytemuck::cast_slice(&values))?;
    Ok(file)
}
