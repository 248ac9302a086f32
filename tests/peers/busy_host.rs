//! What waiting costs on a real GPU: the cores that it uses, and how late a task is woken.
//!
//! Run it with `CUDA_DEVICE_MAX_CONNECTIONS=32`, or streams share queues and hold each other up.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};
use std::{hint, ptr, thread};

use anyhow::{Result, ensure};
use pinmem::cuda_sys::driver::CUmodule;
use pinmem::{Device, DeviceBuffer, PinnedBuffer, PinnedMemory, PoolOptions, Stream, WaitMode};

/// A GPU with the suite's kernels loaded.
struct Gpu {
    device: Device,
    module: CUmodule,
}

impl Gpu {
    fn open() -> Result<Self> {
        let (device, mut module) = (Device::new(0)?, ptr::null_mut());
        let ptx = CString::new(include_str!("../suite/support/kernels.ptx"))?;
        // SAFETY: the text ends in NUL, and the out-pointer is valid.
        let load = || unsafe {
            device
                .driver()
                .cuModuleLoadData(&mut module, ptx.as_ptr().cast())
        };
        device.with_context(load)??.result()?;
        Ok(Self { device, module })
    }

    /// # Safety
    /// `args` suit the kernel, and any memory among them outlives it.
    unsafe fn launch(&self, stream: &Stream, name: &CStr, args: &[u64]) -> Result<()> {
        let param = |arg: &u64| ptr::from_ref(arg).cast_mut().cast::<c_void>();
        let (cu, mut params) = (self.device.driver(), Vec::from_iter(args.iter().map(param)));
        let (mut kernel, raw, extra) = (ptr::null_mut(), stream.as_raw(), ptr::null_mut());
        // SAFETY: the caller's promise, and the handles are live.
        self.device.with_context(|| unsafe {
            cu.cuModuleGetFunction(&mut kernel, self.module, name.as_ptr())?
                .result()?;
            Ok(cu
                .cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, raw, params.as_mut_ptr(), extra)?
                .result()?)
        })?
    }

    /// Keeps `stream` busy for `time`.
    fn occupy(&self, stream: &Stream, time: Duration) -> Result<()> {
        // SAFETY: the kernel takes one number and touches no memory.
        unsafe { self.launch(stream, c"spin", &[time.as_nanos() as u64]) }
    }
}

/// The cores that the whole process uses, on average, while `work` runs.
fn cores_used(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let cpu_seconds = || {
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the out-pointer is valid.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let (start, before) = (Instant::now(), cpu_seconds());
    work()?;
    Ok((cpu_seconds() - before) / start.elapsed().as_secs_f64())
}

fn long_waits(gpu: &Gpu) -> Result<()> {
    let stream = Stream::new(&gpu.device)?;
    let host = PinnedBuffer::<u8>::zeroed(&gpu.device, 4096)?;
    let mut on_gpu = DeviceBuffer::zeroed(&gpu.device, host.len())?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    for mode in [WaitMode::Spin, WaitMode::Sleep, WaitMode::Auto] {
        gpu.device.set_wait_mode(mode);
        gpu.occupy(&stream, Duration::from_millis(300))?;
        let event = cores_used(|| Ok(stream.record()?.wait()?))?;
        gpu.occupy(&stream, Duration::from_millis(300))?;
        let copy = cores_used(|| Ok(stream.upload_blocking(&host, &mut on_gpu)?))?;
        // The task spins at first only if its stream's last waits were short.
        let awaited = || Ok(runtime.block_on(stream.record()?.into_future())?);
        (0..10).try_for_each(|_| awaited())?;
        gpu.occupy(&stream, Duration::from_millis(300))?;
        let task = cores_used(awaited)?;
        println!(
            "300 ms wait, {mode:?}: {event:.3} cores for an event, {copy:.3} for a blocking copy, \
             {task:.3} for a task"
        );
    }
    Ok(())
}

/// A task that notes when it is woken.
#[derive(Default)]
struct Task(OnceLock<Instant>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.get_or_init(Instant::now);
    }
}

/// Polls `work` once for `task`, which hands it to the background thread.
fn watched<F: IntoFuture<IntoFuture: Unpin>>(work: F, task: &Arc<Task>) -> F::IntoFuture {
    let (mut future, waker) = (work.into_future(), Waker::from(task.clone()));
    let _ = Pin::new(&mut future).poll(&mut Context::from_waker(&waker));
    future
}

/// The median time from the end of work of about `length` until its task is woken, in µs. The
/// work's last step sets a flag in host memory, on which this thread spins.
fn median_wake(
    gpu: &Gpu,
    stream: &Stream,
    flag: &mut PinnedBuffer<u64>,
    length: Duration,
) -> Result<f64> {
    let (address, seen) = (flag.device_address(&gpu.device)?, flag.as_mut_ptr());
    let mut delays = Vec::new();
    for _ in 0..41 {
        let (task, value) = (Arc::<Task>::default(), fastrand::u64(1..));
        gpu.occupy(stream, length.mul_f64(1.0 + fastrand::f64() / 4.0))?;
        // SAFETY: the flag outlives the kernel, whose store this thread waits for.
        unsafe { gpu.launch(stream, c"store", &[address, value]) }?;
        let _future = watched(
            stream.hold(DeviceBuffer::<u8>::zeroed_on(stream, 0)?)?,
            &task,
        );
        // SAFETY: the flag is ours, and is only read.
        while unsafe { seen.read_volatile() } != value {
            hint::spin_loop();
        }
        let ended = Instant::now();
        delays.push(task.0.wait().saturating_duration_since(ended));
    }
    delays.sort();
    Ok(delays[delays.len() / 2].as_secs_f64() * 1e6)
}

fn wakes_among_many(gpu: &Gpu) -> Result<()> {
    const STREAMS: usize = 24;
    const PENDING: usize = 8000;
    // This measures the background thread, which by default gets only the long waits.
    gpu.device.set_wait_mode(WaitMode::Sleep);
    let (stream, mut flag) = (
        Stream::new(&gpu.device)?,
        PinnedBuffer::zeroed(&gpu.device, 1)?,
    );
    let alone = median_wake(gpu, &stream, &mut flag, Duration::from_micros(500))?;

    let host = Arc::new(PinnedBuffer::<u8>::zeroed(&gpu.device, 64)?);
    let parts = DeviceBuffer::zeroed(&gpu.device, 64 * PENDING)?.into_chunks(64)?;
    let streams = (0..STREAMS).map(|_| Stream::new(&gpu.device));
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    for stream in &streams {
        gpu.occupy(stream, Duration::from_secs(2))?;
    }
    let (others, mut pending) = (Arc::<Task>::default(), Vec::new());
    for (part, stream) in parts.into_iter().zip(streams.iter().cycle()) {
        pending.push(watched(stream.upload(host.clone(), part)?, &others));
    }
    let short = median_wake(gpu, &stream, &mut flag, Duration::from_micros(500))?;
    let long = median_wake(gpu, &stream, &mut flag, Duration::from_millis(15))?;
    let watcher = cores_used(|| {
        thread::sleep(Duration::from_millis(300));
        Ok(())
    })?;
    ensure!(
        others.0.get().is_none(),
        "the other transfers ended too soon"
    );
    println!(
        "median wake: {alone:.0} µs alone; with {PENDING} pending on {STREAMS} streams {short:.0} µs \
         after 0.5 ms of work and {long:.0} µs after 15 ms, for {watcher:.2} cores"
    );
    Ok(gpu.device.synchronize()?)
}

/// Fills a pool with detached leases behind long kernels, and has threads wait for it.
fn blocked_leases(gpu: &Gpu) -> Result<()> {
    const THREADS: usize = 8;
    const STREAMS: usize = 16;
    const PARKED: usize = 4096;
    const BLOCK: usize = 4096;
    let cap = PARKED * BLOCK;
    let options = PoolOptions::new().max_bytes(cap).reserve(cap);
    let pool = options
        .wait_timeout(Duration::from_secs(30))
        .build(&gpu.device)?;
    let parts = DeviceBuffer::zeroed(&gpu.device, cap)?.into_chunks(BLOCK)?;
    let streams = (0..STREAMS).map(|_| Stream::new(&gpu.device));
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    for stream in &streams {
        gpu.occupy(stream, Duration::from_secs(2))?;
    }
    let mut copies = Vec::new();
    for (part, stream) in parts.into_iter().zip(streams.iter().cycle()) {
        let (lease, part) = stream.upload(pool.lease::<u8>(BLOCK)?, part)?.split();
        lease.detach();
        copies.push(part);
    }
    let cores = thread::scope(|threads| {
        let mut waiters = Vec::new();
        let cores = cores_used(|| {
            waiters.extend((0..THREADS).map(|_| threads.spawn(|| pool.lease::<u8>(BLOCK))));
            thread::sleep(Duration::from_millis(500));
            Ok(())
        })?;
        ensure!(pool.stats().in_flight == cap, "the copies ended too soon");
        for waiter in waiters {
            waiter.join().expect("a lease does not panic")?;
        }
        Ok(cores)
    })?;
    println!(
        "{THREADS} threads blocked in `lease`, with {PARKED} blocks parked on {STREAMS} streams: \
         {cores:.3} cores"
    );
    Ok(gpu.device.synchronize()?)
}

fn main() -> Result<()> {
    let gpu = Gpu::open()?;
    println!("{}", gpu.device.name());
    long_waits(&gpu)?;
    blocked_leases(&gpu)?;
    wakes_among_many(&gpu)
}
