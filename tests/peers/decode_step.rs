//! A step of decoding through `Graphs`, waited for in each way, beside the same graph by raw calls.
//!
//! A step uploads three small inputs, runs a chain of kernels, and downloads the sampled ids.
#![allow(unsafe_code)]

#[path = "../../pinmem/examples/support/mod.rs"]
mod support;

use std::ffi::CString;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use pinmem::cuda_sys::driver::{CUgraphExec, CUstreamCaptureMode};
use pinmem::{BoxError, Device, DeviceBuffer, Graphs, PinnedBuffer, Stream, WaitMode};
use support::{Kernel, param};
use tokio::runtime::Builder;

/// The bytes of the inputs, and last of the output.
const SIZES: [usize; 4] = [1024, 1024, 16 << 10, 1024];
const KERNELS: usize = 20;
const ROUNDS: usize = 7;
/// How long one way runs before the next has its turn.
const TURN: Duration = Duration::from_millis(25);

type Ends = Vec<(PinnedBuffer<u8>, DeviceBuffer<u8>)>;

#[derive(Clone, Copy, Debug)]
enum Way {
    Raw,
    Blocking,
    Waited,
    /// On tokio's runtime with one thread.
    Awaited(WaitMode),
    /// In a task of its runtime with a thread for each core.
    Spawned(WaitMode),
}

fn ends(device: &Device) -> pinmem::Result<Ends> {
    let pair = |&len| {
        Ok((
            PinnedBuffer::zeroed(device, len)?,
            DeviceBuffer::zeroed(device, len)?,
        ))
    };
    SIZES.iter().map(pair).collect()
}

/// Launches kernels that are empty, but for a last one that lasts `work`.
fn model(spin: &Kernel, stream: &Stream, work: Duration) -> Result<(), BoxError> {
    (1..=KERNELS).try_for_each(|number| {
        let nanoseconds = work.as_nanos() as u64 * u64::from(number == KERNELS);
        // SAFETY: the kernel takes one number and touches no memory.
        unsafe { spin.launch(stream, 1, &mut [param(&nanoseconds)]) }
    })
}

/// # Safety
/// The context is current, and `ends` outlive the graph's launches.
unsafe fn raw_graph(
    spin: &Kernel,
    stream: &Stream,
    work: Duration,
    ends: &mut Ends,
) -> Result<CUgraphExec, BoxError> {
    let (cu, raw) = (stream.device().driver(), stream.as_raw());
    let (mut graph, mut executable) = (null_mut(), null_mut());
    let ((sampled, on_gpu), inputs) = ends.split_last_mut().ok_or("no ends")?;
    // SAFETY: the caller's promise, and each copy stays within its two buffers.
    unsafe {
        cu.cuStreamBeginCapture_v2(raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?
            .result()?;
        for (host, gpu) in inputs {
            cu.cuMemcpyHtoDAsync_v2(gpu.address(), host.as_ptr().cast(), host.len(), raw)?
                .result()?;
        }
        model(spin, stream, work)?;
        cu.cuMemcpyDtoHAsync_v2(
            sampled.as_mut_ptr().cast(),
            on_gpu.address(),
            on_gpu.len(),
            raw,
        )?
        .result()?;
        cu.cuStreamEndCapture(raw, &mut graph)?.result()?;
        cu.cuGraphInstantiateWithFlags(&mut executable, graph, 0)?
            .result()?;
        cu.cuGraphDestroy(graph)?.result()?;
    }
    Ok(executable)
}

/// The times at which the steps of one turn ended.
struct Laps(Vec<Instant>);

impl Laps {
    fn goes_on(&mut self) -> bool {
        self.0.push(Instant::now());
        self.0.len() < 5 || self.0[0].elapsed() < TURN
    }
}

async fn awaited(
    stream: Stream,
    mut graphs: Graphs<Ends>,
    mut laps: Laps,
) -> pinmem::Result<(Graphs<Ends>, Laps)> {
    while laps.goes_on() {
        graphs = stream.launch(graphs, 0)?.await?;
    }
    Ok((graphs, laps))
}

fn measure(device: &Device, spin: &Kernel, work: Duration) -> Result<(), BoxError> {
    let (cu, stream, mut raw_ends) = (device.driver(), &Stream::new(device)?, ends(device)?);
    // SAFETY: the context is current, and `raw_ends` outlive every launch, since each is waited for.
    let raw = device.with_context(|| unsafe { raw_graph(spin, stream, work, &mut raw_ends) })??;
    let mut graphs = Graphs::new(device, ends(device)?);
    graphs.record(0, |r, mut ends| {
        let (sampled, mut on_gpu) = ends.remove(SIZES.len() - 1);
        ends.into_iter()
            .try_for_each(|(host, gpu)| r.upload(host, gpu))?;
        r.lend(&mut on_gpu, |_| model(spin, r.stream(), work))?;
        r.download(on_gpu, sampled)
    })?;
    let (one_thread, many) = (
        Builder::new_current_thread().build()?,
        Builder::new_multi_thread().build()?,
    );

    let modes = [WaitMode::Auto, WaitMode::Spin, WaitMode::Sleep];
    let ways = [Way::Raw, Way::Blocking, Way::Waited].into_iter();
    let ways = ways
        .chain(modes.map(Way::Awaited))
        .chain(modes.map(Way::Spawned));
    let mut ways = Vec::from_iter(ways.map(|way| (way, Vec::new())));
    for turn in 0..ROUNDS * ways.len() {
        let (count, mut laps) = (ways.len(), Laps(Vec::new()));
        let (way, times) = &mut ways[turn % count];
        device.set_wait_mode(match *way {
            Way::Awaited(mode) | Way::Spawned(mode) => mode,
            _ => WaitMode::Auto,
        });
        match way {
            Way::Raw => device.with_context(|| {
                while laps.goes_on() {
                    // SAFETY: the handles are live.
                    unsafe {
                        cu.cuGraphLaunch(raw, stream.as_raw())?.result()?;
                        cu.cuStreamSynchronize(stream.as_raw())?.result()?;
                    }
                }
                Ok::<_, BoxError>(())
            })??,
            Way::Blocking => {
                while laps.goes_on() {
                    stream.launch_blocking(&mut graphs, 0)?;
                }
            }
            Way::Waited => {
                while laps.goes_on() {
                    graphs = stream.launch(graphs, 0)?.wait()?;
                }
            }
            Way::Awaited(_) => {
                (graphs, laps) = one_thread.block_on(awaited(stream.clone(), graphs, laps))?
            }
            Way::Spawned(_) => {
                (graphs, laps) =
                    many.block_on(many.spawn(awaited(stream.clone(), graphs, laps)))??
            }
        }
        times.extend(
            laps.0
                .windows(2)
                .map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e6),
        );
    }
    // SAFETY: the graph is ours, and no launch of it is running.
    let destroy = || unsafe { cu.cuGraphExecDestroy(raw) };
    device.with_context(destroy)??.result()?;

    println!("a step with {work:?} of work: median and 99th percentile in µs, and median over raw");
    ways.iter_mut()
        .for_each(|(_, times)| times.sort_by(f64::total_cmp));
    let percentile = |times: &[f64], percent| times[times.len() * percent / 100];
    for (way, times) in &ways {
        let (median, slow) = (percentile(times, 50), percentile(times, 99));
        let ratio = median / percentile(&ways[0].1, 50);
        println!(
            "  {:16} {median:8.1} {slow:8.1} {ratio:6.2}x",
            format!("{way:?}")
        );
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let device = Device::new(0)?;
    let ptx = CString::new(include_str!("../suite/support/kernels.ptx"))?;
    let spin = Kernel::load(&device, &ptx, c"spin")?;
    println!("{}", device.name());
    [0, 1, 8]
        .into_iter()
        .try_for_each(|ms| measure(&device, &spin, Duration::from_millis(ms)))
}
