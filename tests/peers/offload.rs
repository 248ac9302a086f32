//! Moving state off the GPU: how long a snapshot holds up training steps, and how fast the blocks of
//! a cache go to a file in `TMPDIR` and back, beside the same by hand.
#![allow(unsafe_code)]

use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::{Result, ensure};
use pinmem::safetensors::{Dtype, Saver, Snapshot};
use pinmem::{
    Device, DeviceBuffer, Event, FileRange, Pieces, PinnedBuffer, Stager, StagingPlan, Stream,
};

const ROUNDS: usize = 9;

const TENSOR: usize = 4_000_000;
const TENSORS: usize = 1000;
/// The part of a step that only reads the state.
const STEP_MS: f64 = 105.0;

const BLOCK: usize = 8 << 10;
const BLOCKS: usize = 10_240;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Stands in for a training step: fills device memory this many times, which the GPU does by a
/// kernel, as fast as its memory allows.
fn compute(stream: &Stream, scratch: &DeviceBuffer<u32>, times: usize) -> Result<()> {
    let (driver, address, raw) = (stream.device().driver(), scratch.address(), stream.as_raw());
    stream.device().with_context(|| {
        (0..times).try_for_each(|_| {
            // SAFETY: the range is the buffer's, which outlives the stream's work.
            Ok(unsafe { driver.cuMemsetD32Async(address, 7, scratch.len(), raw) }?.result()?)
        })
    })?
}

fn snapshot_pause(device: &Device) -> Result<()> {
    let state = DeviceBuffer::<u8>::zeroed(device, TENSOR * TENSORS)?.into_chunks(TENSOR)?;
    let scratch = DeviceBuffer::zeroed(device, 256 << 20)?;
    let (main, side, mut snapshot) = (Stream::new(device)?, Stream::new(device)?, Snapshot::new());
    // The milliseconds on the GPU from the end of one optimiser's step to the start of the next.
    let mut step = |fills, with_snapshot| -> Result<f64> {
        let (start, mut saver) = (main.record_timed()?, Saver::new());
        for (number, tensor) in state.iter().enumerate().filter(|_| with_snapshot) {
            saver.tensor(format!("layers.{number}"), Dtype::U8, &[TENSOR], tensor);
        }
        side.wait_event(&start)?;
        let end: Event = side.scope(|s| {
            let copied = with_snapshot.then(|| snapshot.take_scoped(s, &saver));
            compute(&main, &scratch, fills).map_err(pinmem::Error::other)?;
            copied
                .transpose()?
                .map_or(Ok(()), |it| main.wait_event(&it))?;
            main.record_timed()
        })?;
        Ok(end.elapsed_since(&start)?.as_secs_f64() * 1e3)
    };
    step(10, false)?;
    let fills = (STEP_MS / (step(100, false)? / 100.0)) as usize;
    let first = step(fills, true)?;
    let (mut alone, mut beside) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        alone.push(step(fills, false)?);
        beside.push(step(fills, true)?);
    }
    let (alone, beside) = (median(alone), median(beside));
    println!("a step alone: {alone:.1} ms");
    println!(
        "pause for the first snapshot of 4 GB: {:.1} ms",
        first - alone
    );
    println!("pause for a repeated one: {:.1} ms", beside - alone);
    Ok(())
}

fn blocks_and_a_file(device: &Device) -> Result<()> {
    let (stream, mut stager) = (Stream::new(device)?, Stager::new(device));
    let (mut rng, mut data) = (fastrand::Rng::with_seed(1), vec![0u8; 4 * BLOCKS * BLOCK]);
    rng.fill(&mut data);
    let cache = DeviceBuffer::from_slice(device, &data)?;
    let (mut bounce, file) = (
        PinnedBuffer::zeroed(device, BLOCKS * BLOCK)?,
        tempfile::tempfile()?,
    );
    let range = FileRange::new(&file, 0, data.len());
    file.write_all_at(&vec![0; data.len()], 0)?;
    let mut shuffled = || {
        let mut numbers = Vec::from_iter(0..4 * BLOCKS);
        rng.shuffle(&mut numbers);
        numbers[..BLOCKS].to_vec()
    };
    let pages = shuffled();
    let layouts = [
        ("one range", Vec::from_iter(0..BLOCKS)),
        ("scattered slots", shuffled()),
    ];
    for (layout, slots) in layouts {
        // By hand, neighbours in the file share a call too.
        let runs = Vec::from_iter(slots.chunk_by(|a, b| a + 1 == *b));
        let mut rates = [(); 4].map(|()| Vec::new());
        for way in (0..ROUNDS).flat_map(|_| 0..4) {
            let mut back = DeviceBuffer::<u8>::zeroed(device, data.len())?;
            let (start, mut done) = (Instant::now(), 0);
            let from = Pieces::blocks([&cache], BLOCK, pages.iter().copied());
            let to = Pieces::blocks([&mut back], BLOCK, pages.iter().copied());
            let in_file = Pieces::blocks([range], BLOCK, slots.iter().copied());
            let mut place = |run: &[usize]| {
                done += run.len() * BLOCK;
                (done - run.len() * BLOCK..done, (run[0] * BLOCK) as u64)
            };
            match way {
                0 | 1 => {
                    let mut plan = StagingPlan::new();
                    match way {
                        0 => plan.copy(from, in_file),
                        _ => plan.copy(in_file, to),
                    };
                    stager.run(&stream, plan)?;
                }
                2 => {
                    stream.download_blocking(from, &mut bounce)?;
                    for (bytes, offset) in runs.iter().map(|run| place(run)) {
                        file.write_all_at(&bounce[bytes], offset)?;
                    }
                }
                _ => {
                    for (bytes, offset) in runs.iter().map(|run| place(run)) {
                        file.read_exact_at(&mut bounce[bytes], offset)?;
                    }
                    stream.upload_blocking(&bounce, to)?;
                }
            }
            rates[way].push((BLOCKS * BLOCK) as f64 / start.elapsed().as_secs_f64() / 1e9);
            if way % 2 == 1 {
                let back = back.to_vec()?;
                let is_right =
                    |page: &usize| back[page * BLOCK..][..BLOCK] == data[page * BLOCK..][..BLOCK];
                ensure!(pages.iter().all(is_right), "wrong bytes came back");
            }
        }
        let [out, back, out_by_hand, back_by_hand] = rates.map(median);
        for (way, ours, theirs) in [("to", out, out_by_hand), ("from", back, back_by_hand)] {
            let ratio = ours / theirs;
            println!("blocks {way} {layout}: {ours:.2} GB/s, by hand {theirs:.2}: {ratio:.2}x");
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = Device::new(0)?;
    println!("{}, medians of {ROUNDS} alternating rounds", device.name());
    blocks_and_a_file(&device)?;
    snapshot_pause(&device)
}
