//! How fast a checkpoint is saved in `TMPDIR`, beside plain writes of as many bytes from memory.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use pinmem::safetensors::{Dtype, Saver};
use pinmem::{Device, DeviceBuffer, Stager, Stream};

const TENSOR: usize = 4 << 20;
const TENSORS: usize = 512;
const ROUNDS: usize = 3;
const WAYS: [&str; 3] = ["pinmem", "pinmem, sync(false)", "write and fsync"];

/// Writes through the page cache, with a thread for each file.
fn write_plainly(folder: &Path, files: usize, data: &[u8]) -> Result<()> {
    let write = |number: usize| {
        let mut file = File::create(folder.join(number.to_string()))?;
        (0..TENSORS / files).try_for_each(|_| file.write_all(data))?;
        file.sync_all()
    };
    thread::scope(|threads| {
        let writers = Vec::from_iter((0..files).map(|number| threads.spawn(move || write(number))));
        let mut outcomes = writers
            .into_iter()
            .map(|it| it.join().expect("writing does not panic"));
        Ok(outcomes.try_for_each(|outcome| outcome)?)
    })
}

fn main() -> Result<()> {
    let device = Device::new(0)?;
    let (stream, mut stager) = (Stream::new(&device)?, Stager::new(&device));
    // A disk may compress zeros, or skip them.
    let mut data = vec![0; TENSOR];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let (gpu, mut saver) = (DeviceBuffer::from_slice(&device, &data)?, Saver::new());
    for number in 0..TENSORS {
        saver.tensor(format!("layers.{number}"), Dtype::U8, &[TENSOR], &gpu);
    }

    println!(
        "{}, GB/s, medians of {ROUNDS} alternating rounds",
        device.name()
    );
    for files in [1, 8] {
        let mut rates = WAYS.map(|_| Vec::new());
        for way in (0..ROUNDS).flat_map(|_| 0..WAYS.len()) {
            let (folder, start) = (tempfile::tempdir()?, Instant::now());
            let (saver, folder) = (saver.sync(way != 1), folder.path());
            match (way, files) {
                (2, _) => write_plainly(folder, files, &data)?,
                (_, 1) => saver.save(&mut stager, &stream, folder.join("a.safetensors"))?,
                _ => saver.save_shards(
                    &mut stager,
                    &stream,
                    folder.join("a.safetensors.index.json"),
                    files,
                )?,
            }
            rates[way].push((TENSORS * TENSOR) as f64 / start.elapsed().as_secs_f64() / 1e9);
            // Freeing the blocks would otherwise be part of the next round's first sync.
            fs::remove_dir_all(folder)?;
            File::open(std::env::temp_dir())?.sync_all()?;
        }
        for (way, mut rates) in WAYS.into_iter().zip(rates) {
            rates.sort_by(f64::total_cmp);
            println!("{files} files, {way}: {:.2} {rates:.2?}", rates[ROUNDS / 2]);
        }
    }
    Ok(())
}
