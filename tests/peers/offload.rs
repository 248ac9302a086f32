//! Moving state off the GPU: how long a snapshot holds up training steps, and how fast the blocks of
//! a cache go to a file in `TMPDIR` and back, beside the same by hand.
#![allow(unsafe_code)]

mod statistics;

use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::{Result, ensure};
use pinmem::safetensors::{Dtype, Saver, Snapshot};
use pinmem::{
    Device, DeviceBuffer, Event, FileRange, Pieces, PinnedBuffer, Stager, StagingPlan, Stream,
};
use statistics::median;

const ROUNDS: usize = 9;

const TENSOR: usize = 4_000_000;
const TENSORS: usize = 1000;
/// The part of a step that only reads the state.
const STEP_MS: f64 = 105.0;

const BLOCK: usize = 8 << 10;
const BLOCKS: usize = 10_240;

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

/// What runs beside a step.
#[derive(Clone, Copy, PartialEq)]
enum Beside {
    Nothing,
    Snapshot,
    /// One copy of as many bytes to pinned memory, which is the least that a snapshot can cost.
    PlainCopy,
}

fn snapshot_pause(device: &Device) -> Result<()> {
    let state = DeviceBuffer::<u8>::zeroed(device, TENSOR * TENSORS)?.into_chunks(TENSOR)?;
    let whole = DeviceBuffer::<u8>::zeroed(device, TENSOR * TENSORS)?;
    let mut pinned = PinnedBuffer::zeroed(device, whole.len())?;
    let scratch = DeviceBuffer::zeroed(device, 256 << 20)?;
    let (main, side, mut snapshot) = (Stream::new(device)?, Stream::new(device)?, Snapshot::new());
    // From the end of one optimiser's step to the start of the next: the milliseconds in which the
    // GPU has no training to do, and those in which it has.
    let mut step = |fills, beside| -> Result<[f64; 2]> {
        let (start, mut saver) = (main.record_timed()?, Saver::new());
        let tensors = state.iter().filter(|_| beside == Beside::Snapshot);
        for (number, tensor) in tensors.enumerate() {
            saver.tensor(format!("layers.{number}"), Dtype::U8, &[TENSOR], tensor);
        }
        side.wait_event(&start)?;
        let [began, computed, end]: [Event; 3] = side.scope(|s| {
            let copied = match beside {
                Beside::Nothing => start.clone(),
                Beside::Snapshot => snapshot.take_scoped(s, &saver)?,
                Beside::PlainCopy => s.download(&whole, &mut pinned)?.event().clone(),
            };
            let began = main.record_timed()?;
            compute(&main, &scratch, fills).map_err(pinmem::Error::other)?;
            let computed = main.record_timed()?;
            main.wait_event(&copied)?;
            Ok([began, computed, main.record_timed()?])
        })?;
        let (all, busy) = (end.elapsed_since(&start)?, computed.elapsed_since(&began)?);
        Ok([all.saturating_sub(busy), busy].map(|time| time.as_secs_f64() * 1e3))
    };
    step(10, Beside::Nothing)?;
    let fills = (STEP_MS / (step(100, Beside::Nothing)?[1] / 100.0)) as usize;
    let [first, _] = step(fills, Beside::Snapshot)?;
    println!("pause for the first snapshot of 4 GB: {first:.1} ms");
    let mut cases = [
        ("alone", Beside::Nothing, Vec::new()),
        ("beside a repeated snapshot", Beside::Snapshot, Vec::new()),
        ("beside a plain copy", Beside::PlainCopy, Vec::new()),
    ];
    for _ in 0..ROUNDS {
        for (_, beside, samples) in &mut cases {
            samples.push(step(fills, *beside)?);
        }
    }
    for (name, _, samples) in cases {
        let [pause, busy] = [0, 1].map(|part| median(samples.iter().map(|it| it[part]).collect()));
        println!("a step {name}: a pause of {pause:.1} ms, and {busy:.1} ms of work");
    }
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
