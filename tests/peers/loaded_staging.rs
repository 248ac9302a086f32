//! The stager on a real GPU when cores are scarce, beside the driver's own copy of pageable memory,
//! and on the idle host, beside the copy of pinned memory.
//!
//! A thread that loses its core makes a few copies very slow. A median would hide those, so every
//! figure is a mean. Name `one-core`, `busy` or `idle` to run only those parts.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, hint, mem, thread};

use anyhow::{Result, ensure};
use pinmem::{Device, DeviceBuffer, PinnedBuffer, Stager, Stream};

const MIB: usize = 1 << 20;

/// The stager and its peer take turns, so that a change in the host's load meets both. A turn
/// outlasts several of the scheduler's time slices.
const TURN: Duration = Duration::from_millis(30);
const TURNS: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Work {
    Upload,
    Download,
    /// An upload from a file in the page cache.
    File,
    /// An upload of scattered pages.
    Gather,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mover {
    Stager,
    Pageable,
    Pinned,
}

/// The ends of copies of one size. Between measurements, all of them hold `data`.
struct Ends {
    stream: Stream,
    data: Vec<u8>,
    pageable: Vec<u8>,
    pinned: PinnedBuffer<u8>,
    file: File,
    /// The pages of `data`, shuffled, and where each one went.
    scattered: (Vec<u8>, Vec<usize>),
    gpu: DeviceBuffer<u8>,
}

impl Ends {
    fn new(device: &Device, bytes: usize, works: &[Work]) -> Result<Self> {
        let (mut rng, mut data) = (fastrand::Rng::with_seed(1), vec![0; bytes]);
        rng.fill(&mut data);
        let (mut file, mut pinned) = (tempfile::tempfile()?, PinnedBuffer::zeroed(device, bytes)?);
        pinned.copy_from_slice(&data);
        if works.contains(&Work::File) {
            file.write_all(&data)?;
        }
        let (mut pages, mut offsets) = (Vec::new(), Vec::new());
        if works.contains(&Work::Gather) {
            (pages, offsets) = (vec![0; bytes], (0..bytes).step_by(4096).collect());
            rng.shuffle(&mut offsets);
            for (page, &offset) in data.chunks(4096).zip(&offsets) {
                pages[offset..][..4096].copy_from_slice(page);
            }
        }
        Ok(Self {
            stream: Stream::new(device)?,
            pageable: data.clone(),
            gpu: DeviceBuffer::from_slice(device, &data)?,
            scattered: (pages, offsets),
            data,
            pinned,
            file,
        })
    }

    fn copy(&mut self, stager: &mut Stager, mover: Mover, work: Work) -> Result<()> {
        let (stream, gpu, (pages, offsets)) = (&self.stream, &mut self.gpu, &self.scattered);
        let host = match mover {
            Mover::Pinned => &mut self.pinned[..],
            Mover::Pageable | Mover::Stager => &mut self.pageable[..],
        };
        if mover == Mover::Stager {
            let pages = offsets.iter().map(|&offset| &pages[offset..][..4096]);
            return Ok(match work {
                Work::Upload => stager.upload(stream, host, gpu),
                Work::Download => stager.download(stream, &*gpu, host),
                Work::File => stager.upload_file(stream, &self.file, 0, gpu),
                Work::Gather => stager.upload_gathered(stream, pages, gpu),
            }?);
        }
        let (cu, raw, address) = (gpu.device().driver(), stream.as_raw(), gpu.address());
        let (len, host) = (host.len(), host.as_mut_ptr().cast());
        // SAFETY: both ends have `len` bytes, and stay borrowed until the stream is idle.
        gpu.device().with_context(|| unsafe {
            let status = match work {
                Work::Download => cu.cuMemcpyDtoHAsync_v2(host, address, len, raw),
                _ => cu.cuMemcpyHtoDAsync_v2(address, host, len, raw),
            };
            status?.result()?;
            Ok(cu.cuStreamSynchronize(raw)?.result()?)
        })?
    }

    /// Clears the destination, and checks that the stager fills it. This also warms the stager up.
    fn verify(&mut self, stager: &mut Stager, work: Work) -> Result<()> {
        self.pinned.fill(0);
        match work {
            Work::Download => self.pageable.fill(0),
            _ => self.copy(stager, Mover::Pinned, Work::Upload)?,
        }
        self.copy(stager, Mover::Stager, work)?;
        self.copy(stager, Mover::Pinned, Work::Download)?;
        let arrived = self.pinned[..] == self.data && self.pageable == self.data;
        ensure!(arrived, "{work:?} gave wrong bytes");
        Ok(())
    }

    /// The mean speeds of the stager and of `peer`, in GB/s.
    fn speeds(&mut self, stager: &mut Stager, peer: Mover, work: Work) -> Result<[f64; 2]> {
        let mut totals = [(Mover::Stager, 0, 0.0), (peer, 0, 0.0)];
        for _ in 0..TURNS {
            for (mover, bytes, seconds) in &mut totals {
                let start = Instant::now();
                while start.elapsed() < TURN {
                    self.copy(stager, *mover, work)?;
                    *bytes += self.data.len();
                }
                *seconds += start.elapsed().as_secs_f64();
            }
        }
        Ok(totals.map(|(_, bytes, seconds)| bytes as f64 / seconds / 1e9))
    }
}

fn report(device: &Device, host: &str, peer: Mover, bytes: usize, works: &[Work]) -> Result<()> {
    let (mut ends, mut stager) = (Ends::new(device, bytes, works)?, Stager::new(device));
    for &work in works {
        ends.verify(&mut stager, work)?;
        let [ours, theirs] = ends.speeds(&mut stager, peer, work)?;
        let (mib, work, ratio) = (bytes / MIB, format!("{work:?}"), ours / theirs);
        println!(
            "{host:8} {mib:4} MiB {work:8} Stager {ours:5.1} {peer:?} {theirs:5.1} GB/s {ratio:5.2}x"
        );
    }
    Ok(())
}

fn against_the_driver(device: &Device, host: &str) -> Result<()> {
    let both_ways = [Work::Upload, Work::Download];
    let report = |mib| report(device, host, Mover::Pageable, mib * MIB, &both_ways);
    [4, 16, 256].into_iter().try_for_each(report)
}

/// Runs `work` on a thread that, like any that it starts, may use only one core.
fn on_one_core(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let confined = || {
        // SAFETY: an empty set is all zeros, and the call is given the set's size.
        let status = unsafe {
            let mut set = mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu().try_into()?, &mut set);
            libc::sched_setaffinity(0, size_of_val(&set), &set)
        };
        ensure!(status == 0, "cannot confine a thread to one core");
        work()
    };
    thread::scope(|scope| scope.spawn(confined).join().expect("no panic"))
}

/// Runs `work` while `threads` others spin.
fn beside_busy_threads(threads: usize, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..threads {
            // A pause instruction would invite a hypervisor to take the core away.
            scope.spawn(|| while !hint::black_box(&over).load(Relaxed) {});
        }
        let outcome = scope.spawn(work).join();
        over.store(true, Relaxed);
        outcome.expect("no panic")
    })
}

fn main() -> Result<()> {
    let parts: Vec<_> = env::args().skip(1).filter(|it| it != "--bench").collect();
    let known = |part: &String| ["one-core", "busy", "idle"].contains(&part.as_str());
    ensure!(
        parts.iter().all(known),
        "the parts are one-core, busy and idle"
    );
    let wanted = |part| parts.is_empty() || parts.iter().any(|it| it == part);
    let (device, cores) = (&Device::new(0)?, thread::available_parallelism()?.get());
    println!("{}, {cores} cores", device.name());
    if wanted("one-core") {
        on_one_core(|| against_the_driver(device, "one-core"))?;
    }
    if wanted("busy") {
        beside_busy_threads(cores, || against_the_driver(device, "busy"))?;
    }
    if wanted("idle") {
        let works = [Work::Upload, Work::File, Work::Download];
        report(device, "idle", Mover::Pinned, 40_960_000, &[Work::Gather])?;
        report(device, "idle", Mover::Pinned, 64 * MIB, &works)?;
        report(device, "idle", Mover::Pinned, 1024 * MIB, &works)?;
    }
    Ok(())
}
