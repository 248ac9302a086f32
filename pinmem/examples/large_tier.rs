//! Pins a large host tier in pieces on one thread, while another goes on using the GPU.
//!
//! `cargo run --release --example large_tier -- MIB`. The default is 72 MiB.

use std::ops::ControlFlow;
use std::thread;
use std::time::{Duration, Instant};

use pinmem::{
    AllocOptions, BoxError, Device, DeviceBuffer, PinProgress, PinnedBuffer, Stream, watch_pinning,
};

const MIB: usize = 1 << 20;
const PIECE: usize = 32 * MIB;
const GIVE_UP_AFTER: Duration = Duration::from_secs(600);

fn main() -> Result<(), BoxError> {
    let mib = std::env::args().nth(1).map_or(Ok(72), |mib| mib.parse())?;
    let bytes = MIB.checked_mul(mib).ok_or("that size is too large")?;
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;

    let deadline = Instant::now() + GIVE_UP_AFTER;
    let show = |progress: PinProgress| {
        eprint!("\r{:8} MiB pinned", progress.pinned / MIB);
        match Instant::now() < deadline {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    };

    let options = AllocOptions::new().in_pieces(PIECE);
    let pin = || watch_pinning(show, || options.zeroed::<u8>(&device, bytes));
    let (tier, pinning) = while_serving(&stream, pin)?;
    let mut tier = tier?;

    // One copy takes any part of the tier, wherever its pieces end.
    let middle = PIECE.min(bytes / 2);
    let block = &mut tier[middle - middle.min(MIB)..middle + middle.min(MIB)];
    let data: Vec<u8> = (1..=251).cycle().take(block.len()).collect();
    stream.download_blocking(DeviceBuffer::from_slice(&device, &data)?, &mut *block)?;
    if *block != data[..] {
        return Err("the block in the tier differs from the original".into());
    }

    let ((), release) = while_serving(&stream, || watch_pinning(show, || drop(tier)))?;
    eprintln!();
    println!(
        "verified: {mib} MiB on {}; the slowest request took {pinning:.1?} while they were pinned, \
         and {release:.1?} while they were released",
        device.name()
    );
    Ok(())
}

/// Runs `work` on another thread, and meanwhile serves requests, each of which is one small upload.
/// Gives the result of the work, and the time of the slowest request.
fn while_serving<R: Send>(
    stream: &Stream,
    work: impl FnOnce() -> R + Send,
) -> Result<(R, Duration), BoxError> {
    let request = PinnedBuffer::<u8>::zeroed(stream.device(), 4096)?;
    let mut gpu = DeviceBuffer::zeroed(stream.device(), request.len())?;
    thread::scope(|threads| {
        let (worker, mut slowest) = (threads.spawn(work), Duration::ZERO);
        while !worker.is_finished() {
            let start = Instant::now();
            stream.upload_blocking(&request, &mut gpu)?;
            slowest = slowest.max(start.elapsed());
        }
        Ok((worker.join().map_err(|_| "the work panicked")?, slowest))
    })
}
