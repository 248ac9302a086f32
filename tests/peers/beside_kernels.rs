//! Swaps of a KV cache beside a stream of kernels: what each costs the other.
//!
//! A block has a piece in each of 160 layers, and one slot on the host. Two threads upload and two
//! download 1 to 64 blocks at a time. The kernels are bound by memory, as decoding is. Arguments choose
//! among the parts `methods`, `engines` and `priorities`.
#![allow(unsafe_code)]

mod statistics;
#[path = "../../pinmem/examples/support/mod.rs"]
mod support;

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use pinmem::{BoxError, Device, DeviceBuffer, Pieces, PinnedBuffer, Priority, Stream};
use statistics::median;
use support::{Kernel, param};

const PIECES: [usize; 5] = [2 << 10, 4 << 10, 8 << 10, 16 << 10, 32 << 10];
const LAYERS: usize = 160;
const SLOTS: usize = 128;

/// The kernel adds one to each word of this many bytes, which takes an H100 about 100 µs.
const KERNEL_BYTES: usize = 128 << 20;
/// The blocks of 256 threads that fill an H100 once, and those that give each thread one vector.
const ONE_WAVE: u32 = 1056;
const MANY_WAVES: u32 = KERNEL_BYTES as u32 / 4096;
const KERNEL: &CStr = c"
.version 7.0
.target sm_52
.address_size 64
.visible .entry add_one(.param .u64 data, .param .u64 bytes)
{
    .reg .u32 %r<4>;
    .reg .u64 %at, %end, %step;
    .reg .pred %more;
    ld.param.u64 %at, [data];
    ld.param.u64 %end, [bytes];
    add.u64 %end, %end, %at;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %tid.x;
    mad.lo.u32 %r0, %r0, 256, %r1;
    mul.wide.u32 %step, %r0, 16;
    add.u64 %at, %at, %step;
    mov.u32 %r0, %nctaid.x;
    mul.wide.u32 %step, %r0, 4096;
AGAIN:
    ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%at];
    add.u32 %r0, %r0, 1;
    add.u32 %r1, %r1, 1;
    add.u32 %r2, %r2, 1;
    add.u32 %r3, %r3, 1;
    st.global.v4.u32 [%at], {%r0, %r1, %r2, %r3};
    add.u64 %at, %at, %step;
    setp.lt.u64 %more, %at, %end;
    @%more bra AGAIN;
    ret;
}";

struct Kernels {
    stream: Stream,
    add_one: Kernel,
    data: DeviceBuffer<u8>,
}

impl Kernels {
    fn new(device: &Device, bytes: usize) -> Result<Self, BoxError> {
        Ok(Self {
            stream: Stream::new(device)?,
            add_one: Kernel::load(device, KERNEL, c"add_one")?,
            data: DeviceBuffer::zeroed(device, bytes)?,
        })
    }

    fn launch(&self, blocks: u32) -> Result<(), BoxError> {
        let (address, bytes) = (self.data.address(), self.data.len() as u64);
        let params = &mut [param(&address), param(&bytes)];
        // SAFETY: the grid is no larger than the buffer, which nothing else uses.
        let launch = || unsafe { self.add_one.launch(&self.stream, blocks * 256, params) };
        self.stream.device().with_context(launch)?
    }

    /// The mean seconds of a kernel, by the host's clock, so that a launch that is held up counts.
    fn time(&self, blocks: u32, duration: Duration) -> Result<f64, BoxError> {
        const IN_A_STEP: usize = 10;
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < duration {
            (0..IN_A_STEP).try_for_each(|_| self.launch(blocks))?;
            self.stream.synchronize()?;
            count += IN_A_STEP;
        }
        Ok(start.elapsed().as_secs_f64() / count as f64)
    }
}

#[derive(Clone, Copy, Debug)]
enum Method {
    Default,
    Fastest,
    EnginesOnly,
}

/// One thread's cache, and its tier on the host.
struct Swapper {
    stream: Stream,
    layers: Vec<DeviceBuffer<u8>>,
    tier: PinnedBuffer<u8>,
    uploads: bool,
    rng: fastrand::Rng,
}

impl Swapper {
    fn new(device: &Device, number: u64) -> pinmem::Result<Self> {
        let bytes = SLOTS * PIECES[PIECES.len() - 1];
        let layer = |_| DeviceBuffer::zeroed(device, bytes);
        Ok(Self {
            stream: Stream::new(device)?,
            layers: (0..LAYERS).map(layer).collect::<Result<_, _>>()?,
            tier: PinnedBuffer::zeroed(device, LAYERS * bytes)?,
            uploads: number < 2,
            rng: fastrand::Rng::with_seed(number),
        })
    }

    fn swap(&mut self, blocks: usize, piece: usize, method: Method) -> pinmem::Result<Duration> {
        let [slots, numbers] = [(); 2].map(|()| self.rng.choose_multiple(0..SLOTS, blocks));
        let start = Instant::now();
        let host = Pieces::blocks([&mut self.tier], LAYERS * piece, slots);
        let gpu = Pieces::blocks(&mut self.layers, piece, numbers);
        let gpu = match method {
            Method::Default => gpu,
            Method::Fastest => gpu.fastest(),
            Method::EnginesOnly => gpu.copy_engines_only(),
        };
        match self.uploads {
            true => self.stream.upload_blocking(host, gpu),
            false => self.stream.download_blocking(gpu, host),
        }?;
        Ok(start.elapsed())
    }

    /// Gives the bytes that it moved, and its slowest request of one block.
    fn swap_until(
        &mut self,
        done: &AtomicBool,
        piece: usize,
        method: Method,
    ) -> pinmem::Result<(usize, Duration)> {
        let (mut bytes, mut slowest) = (0, Duration::ZERO);
        while !done.load(Relaxed) {
            let blocks = 1 << self.rng.usize(..=6);
            let time = self.swap(blocks, piece, method)?;
            if blocks == 1 {
                slowest = slowest.max(time);
            }
            bytes += blocks * LAYERS * piece;
        }
        Ok((bytes, slowest))
    }
}

/// Runs the swappers beside kernels of `grid` blocks, and prints one row.
fn run(
    kernels: &Kernels,
    grid: u32,
    swappers: &mut [Swapper],
    piece: usize,
    method: Method,
    duration: Duration,
) -> Result<(), BoxError> {
    for swapper in &mut *swappers {
        swapper.swap(64, piece, method)?;
    }
    let alone = kernels.time(grid, duration / 5)?;
    let (done, start) = (&AtomicBool::new(false), Instant::now());
    let (beside, outcomes) = thread::scope(|threads| {
        let running = swappers
            .iter_mut()
            .map(|it| threads.spawn(|| it.swap_until(done, piece, method)));
        let running = Vec::from_iter(running);
        let beside = kernels.time(grid, duration);
        done.store(true, Relaxed);
        let outcomes = running
            .into_iter()
            .map(|it| it.join().expect("swaps do not panic"));
        (beside, outcomes.collect::<pinmem::Result<Vec<_>>>())
    });
    let (bytes, slowest): (Vec<_>, Vec<_>) = outcomes?.into_iter().unzip();
    println!(
        "{:2} KiB, {:11}: kernels of {grid:5} blocks and {:.0} µs take {:.2}x as long; {:.1} GB/s in all; slowest block {:.1?}",
        piece >> 10,
        format!("{method:?}"),
        alone * 1e6,
        beside? / alone,
        bytes.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64() / 1e9,
        slowest.into_iter().max().unwrap_or_default(),
    );
    Ok(())
}

/// How long one block takes to come back beside a kernel of about 5 ms.
fn priorities(device: &Device, swapper: &mut Swapper) -> Result<(), BoxError> {
    let long = Kernels::new(device, 50 * KERNEL_BYTES)?;
    for grid in [1000 * ONE_WAVE, ONE_WAVE] {
        for (priority, method) in [
            (Priority::Normal, Method::Default),
            (Priority::High, Method::Default),
            (Priority::Normal, Method::EnginesOnly),
        ] {
            swapper.stream = Stream::with_priority(device, priority)?;
            let restore = |_| {
                long.launch(grid)?;
                thread::sleep(Duration::from_micros(100));
                let time = swapper.swap(1, 8 << 10, method)?;
                long.stream.synchronize()?;
                Ok(time.as_secs_f64())
            };
            let seconds = median((0..9).map(restore).collect::<Result<_, BoxError>>()?);
            let time = Duration::from_secs_f64(seconds);
            let waves = grid / ONE_WAVE;
            println!(
                "one block beside a long kernel of {waves} waves, {priority:?}, {method:?}: {time:.1?}"
            );
        }
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let parts = Vec::from_iter(env::args().skip(1).filter(|it| !it.starts_with('-')));
    let is_chosen = |part: &str| parts.is_empty() || parts.iter().any(|it| it == part);
    let device = Device::new(0)?;
    let kernels = Kernels::new(&device, KERNEL_BYTES)?;
    let swappers = (0..4).map(|number| Swapper::new(&device, number));
    let swappers = &mut swappers.collect::<Result<Vec<_>, _>>()?;
    kernels.time(MANY_WAVES, Duration::from_millis(200))?;
    println!("{}", device.name());
    for piece in PIECES.into_iter().filter(|_| is_chosen("methods")) {
        for method in [Method::Default, Method::Fastest] {
            for grid in [ONE_WAVE, MANY_WAVES] {
                run(
                    &kernels,
                    grid,
                    swappers,
                    piece,
                    method,
                    Duration::from_millis(300),
                )?;
            }
            // The first swapper uploads, and the last downloads.
            let [up, down] = [0, 3].map(|number| {
                let times = (0..9).map(|_| swappers[number].swap(64, piece, method));
                let seconds = times.map(|time| Ok(time?.as_secs_f64()));
                let seconds = median(seconds.collect::<pinmem::Result<_>>()?);
                Ok::<_, pinmem::Error>((64 * LAYERS * piece) as f64 / seconds / 1e9)
            });
            println!(
                "        64 blocks on an idle GPU: {:.1} GB/s up, {:.1} down",
                up?, down?
            );
        }
    }
    for _ in (0..10).filter(|_| is_chosen("engines")) {
        run(
            &kernels,
            MANY_WAVES,
            swappers,
            8 << 10,
            Method::EnginesOnly,
            Duration::from_secs(1),
        )?;
    }
    if is_chosen("priorities") {
        priorities(&device, &mut swappers[0])?;
    }
    Ok(())
}
