//! How much scattered 16 KiB batches slow back-to-back bf16 matrix products on the same GPU.
//!
//! The products come from cuBLAS, which is loaded at run time. They must run in this process, since
//! two processes take turns on a GPU instead of sharing it.
#![allow(unsafe_code)]

mod statistics;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use std::{ptr, thread};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use pinmem::{Device, DeviceBuffer, Pieces, PinnedBuffer, Stream};
use statistics::median;

const PIECE: usize = 16 << 10;
const PIECES: usize = 16 << 10;
const ROUNDS: usize = 7;

type Handle = *mut c_void;
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Handle, i32, i32, i32, i32, i32,
    &f32, u64, i32, i32, u64, i32, i32, &f32, u64, i32, i32, i32, i32,
) -> i32;

struct Products {
    gemm: Gemm,
    handle: Handle,
    stream: Stream,
    matrices: Vec<DeviceBuffer<u16>>,
}

impl Products {
    fn new(device: &Device) -> Result<Self> {
        // Random values between 0.5 and 1 in size. Zeros would draw less power and run faster.
        let mut rng = fastrand::Rng::with_seed(1);
        let values: Vec<_> = (0..8192 * 8192)
            .map(|_| rng.u16(..) & 0x807f | 0x3f00)
            .collect();
        let matrices = (0..3).map(|_| DeviceBuffer::from_slice(device, &values));
        let (stream, mut handle) = (Stream::new(device)?, ptr::null_mut());
        let names = ["libcublas.so", "libcublas.so.13", "libcublas.so.12"];
        // SAFETY: the types are those of cuBLAS, and the library is never unloaded.
        let gemm = unsafe {
            let library = names.into_iter().find_map(|name| Library::new(name).ok());
            let library = Box::leak(Box::new(
                library.context("cuBLAS is not on the library path")?,
            ));
            let create =
                library.get::<unsafe extern "C" fn(&mut Handle) -> i32>("cublasCreate_v2")?;
            let set =
                library.get::<unsafe extern "C" fn(Handle, Handle) -> i32>("cublasSetStream_v2")?;
            let start = || create(&mut handle) == 0 && set(handle, stream.as_raw().cast()) == 0;
            ensure!(device.with_context(start)?, "cuBLAS did not start");
            *library.get("cublasGemmEx")?
        };
        Ok(Self {
            gemm,
            handle,
            stream,
            matrices: matrices.collect::<Result<_, _>>()?,
        })
    }

    /// The seconds that `count` products of `side` x 8192 x `side` take on the GPU.
    fn time(&self, side: i32, count: usize) -> Result<f64> {
        const BF16: i32 = 14;
        const COMPUTE_IN_F32: i32 = 68;
        let ([a, b, c], k) = ([0, 1, 2].map(|i| self.matrices[i].address()), 8192);
        // SAFETY: each matrix has room for 8192 x 8192, and nothing else uses them.
        #[rustfmt::skip]
        let multiply = |_| unsafe {
            (self.gemm)(
                self.handle, 1, 0, side, side, k,
                &1.0, a, BF16, k, b, BF16, k, &0.0, c, BF16, side, COMPUTE_IN_F32, -1,
            ) == 0
        };
        let start = self.stream.record_timed()?;
        let launched = self
            .stream
            .device()
            .with_context(|| (0..count).all(multiply))?;
        ensure!(launched, "cuBLAS refused the product");
        Ok(self
            .stream
            .record_timed()?
            .elapsed_since(&start)?
            .as_secs_f64())
    }
}

fn main() -> Result<()> {
    let device = Device::new(0)?;
    let (products, stream) = (Products::new(&device)?, Stream::new(&device)?);
    let mut host = PinnedBuffer::<u8>::zeroed(&device, 4 * PIECES * PIECE)?;
    let mut gpu = DeviceBuffer::<u8>::zeroed(&device, host.len())?;
    let [on_host, on_gpu] = [2, 3].map(|seed| {
        let mut numbers: Vec<_> = (0..4 * PIECES).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut numbers);
        numbers[..PIECES].to_vec()
    });
    let mut batch = |upload: bool| {
        let host = Pieces::blocks([&mut host], PIECE, on_host.iter().copied());
        let gpu = Pieces::blocks([&mut gpu], PIECE, on_gpu.iter().copied());
        match upload {
            true => stream.upload_blocking(host, gpu),
            false => stream.download_blocking(gpu, host),
        }
    };
    batch(true)?;

    println!("{}, medians of {ROUNDS} alternating rounds", device.name());
    for (side, count) in [(8192, 60), (2048, 900)] {
        for (upload, name) in [(true, "uploads"), (false, "downloads")] {
            products.time(side, count)?;
            let (mut ratios, mut rates) = (Vec::new(), Vec::new());
            for _ in 0..ROUNDS {
                let (alone, done) = (products.time(side, count)?, AtomicBool::new(false));
                let (beside, rate) = thread::scope(|threads| {
                    let copying = threads.spawn(|| {
                        let (start, mut bytes) = (Instant::now(), 0);
                        while !done.load(Relaxed) {
                            batch(upload)?;
                            bytes += PIECES * PIECE;
                        }
                        anyhow::Ok(bytes as f64 / start.elapsed().as_secs_f64() / 1e9)
                    });
                    let beside = products.time(side, count);
                    done.store(true, Relaxed);
                    (beside, copying.join().expect("the copies do not panic"))
                });
                // The GPU's clock drifts under load, so the baseline is timed on both sides.
                ratios.push(beside? / f64::midpoint(alone, products.time(side, count)?));
                rates.push(rate?);
            }
            let (ratio, rate) = (median(ratios), median(rates));
            println!(
                "{side} x 8192 x {side} beside {name}: {ratio:.3}x their time, {rate:.1} GB/s"
            );
        }
    }
    Ok(())
}
