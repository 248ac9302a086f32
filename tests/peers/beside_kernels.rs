//! Four threads swap blocks of a KV cache by the copy engines, beside a stream of short kernels.
//!
//! Two threads upload and two download 1 to 64 blocks at a time. A block has a piece of 8 KiB in
//! each of 160 layers, and one slot on the host. The kernels are bound by memory, as decoding is.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cuda_sys::driver::CUfunction;
use pinmem::{Device, DeviceBuffer, Pieces, PinnedBuffer, Stream};

const PIECE: usize = 8 << 10;
const LAYERS: usize = 160;
const SLOTS: usize = 128;
const RUNS: usize = 10;

/// The kernel adds one to each word of this many bytes, which takes an H100 about 100 µs.
const KERNEL_BYTES: usize = 128 << 20;
const KERNEL: &CStr = c"
.version 7.0
.target sm_52
.address_size 64
.visible .entry add_one(.param .u64 data)
{
    .reg .u32 %r<4>;
    .reg .u64 %at, %offset;
    ld.param.u64 %at, [data];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %tid.x;
    mad.lo.u32 %r0, %r0, 256, %r1;
    mul.wide.u32 %offset, %r0, 16;
    add.u64 %at, %at, %offset;
    ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%at];
    add.u32 %r0, %r0, 1;
    add.u32 %r1, %r1, 1;
    add.u32 %r2, %r2, 1;
    add.u32 %r3, %r3, 1;
    st.global.v4.u32 [%at], {%r0, %r1, %r2, %r3};
    ret;
}";

struct Kernels {
    stream: Stream,
    function: CUfunction,
    data: DeviceBuffer<u8>,
}

impl Kernels {
    fn new(device: &Device) -> Result<Self> {
        let (cu, mut module, mut function) = (device.driver(), null_mut(), null_mut());
        // SAFETY: both texts end in NUL, and the out-pointers are valid.
        device.with_context(|| unsafe {
            cu.cuModuleLoadData(&mut module, KERNEL.as_ptr().cast())?
                .result()?;
            anyhow::Ok(
                cu.cuModuleGetFunction(&mut function, module, c"add_one".as_ptr())?
                    .result()?,
            )
        })??;
        let (stream, data) = (
            Stream::new(device)?,
            DeviceBuffer::zeroed(device, KERNEL_BYTES)?,
        );
        Ok(Self {
            stream,
            function,
            data,
        })
    }

    /// The mean seconds of a kernel, by the host's clock, so that a launch that is held up counts.
    fn time(&self, duration: Duration) -> Result<f64> {
        const IN_A_STEP: usize = 10;
        let (device, raw, blocks) = (
            self.stream.device(),
            self.stream.as_raw(),
            KERNEL_BYTES as u32 / 4096,
        );
        let mut address = self.data.address();
        let mut params = [(&raw mut address).cast::<c_void>()];
        let (cu, params, start, mut count) =
            (device.driver(), params.as_mut_ptr(), Instant::now(), 0);
        while start.elapsed() < duration {
            for _ in 0..IN_A_STEP {
                // SAFETY: the grid covers just the buffer, which nothing else uses.
                let launch = || unsafe {
                    cu.cuLaunchKernel(
                        self.function,
                        blocks,
                        1,
                        1,
                        256,
                        1,
                        1,
                        0,
                        raw,
                        params,
                        null_mut(),
                    )
                };
                device.with_context(launch)??.result()?;
            }
            self.stream.synchronize()?;
            count += IN_A_STEP;
        }
        Ok(start.elapsed().as_secs_f64() / count as f64)
    }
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
    fn new(device: &Device, number: u64) -> Result<Self> {
        let layer = |_| DeviceBuffer::zeroed(device, SLOTS * PIECE);
        Ok(Self {
            stream: Stream::new(device)?,
            layers: (0..LAYERS).map(layer).collect::<Result<_, _>>()?,
            tier: PinnedBuffer::zeroed(device, SLOTS * LAYERS * PIECE)?,
            uploads: number < 2,
            rng: fastrand::Rng::with_seed(number),
        })
    }

    /// Gives the bytes that it moved, and its slowest request of one block.
    fn swap_until(&mut self, done: &AtomicBool) -> Result<(usize, Duration)> {
        let (mut bytes, mut slowest) = (0, Duration::ZERO);
        while !done.load(Relaxed) {
            let blocks = 1 << self.rng.usize(..=6);
            let [slots, numbers] = [(); 2].map(|()| self.rng.choose_multiple(0..SLOTS, blocks));
            let start = Instant::now();
            let host = Pieces::blocks([&mut self.tier], LAYERS * PIECE, slots);
            let gpu = Pieces::blocks(&mut self.layers, PIECE, numbers).copy_engines_only();
            match self.uploads {
                true => self.stream.upload_blocking(host, gpu),
                false => self.stream.download_blocking(gpu, host),
            }?;
            if blocks == 1 {
                slowest = slowest.max(start.elapsed());
            }
            bytes += blocks * LAYERS * PIECE;
        }
        Ok((bytes, slowest))
    }
}

fn main() -> Result<()> {
    let device = Device::new(0)?;
    let kernels = Kernels::new(&device)?;
    let swappers = (0..4).map(|number| Swapper::new(&device, number));
    let mut swappers = swappers.collect::<Result<Vec<_>>>()?;
    kernels.time(Duration::from_millis(200))?;
    println!("{}", device.name());
    for _ in 0..RUNS {
        let alone = kernels.time(Duration::from_millis(200))?;
        let (done, start) = (&AtomicBool::new(false), Instant::now());
        let (beside, outcomes) = thread::scope(|threads| {
            let running = Vec::from_iter(
                swappers
                    .iter_mut()
                    .map(|it| threads.spawn(|| it.swap_until(done))),
            );
            let beside = kernels.time(Duration::from_secs(1));
            done.store(true, Relaxed);
            let outcomes = running
                .into_iter()
                .map(|it| it.join().expect("swaps do not panic"));
            (beside, outcomes.collect::<Result<Vec<_>>>())
        });
        let (bytes, slowest): (Vec<_>, Vec<_>) = outcomes?.into_iter().unzip();
        println!(
            "kernels of {:.0} µs take {:.2}x as long; slowest request of {LAYERS} pieces {:.1?}; {:.1} GB/s in all",
            alone * 1e6,
            beside? / alone,
            slowest.into_iter().max().unwrap_or_default(),
            bytes.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64() / 1e9,
        );
    }
    Ok(())
}
