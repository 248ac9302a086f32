//! `bench pool`: the time and the memory that leases take.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use pinmem::{PinnedBuffer, Pool, PoolOptions, Stream};

use crate::commands::bench::timing::{interleave, seconds, timed};
use crate::commands::bench::{plan::pool_reserve, raw::HostPool, session::Session};
use crate::report::id::{Id, LIVE_LEASES};
use crate::size::{KIB, MIB, format_len};

/// How long the threads run for one sample. It is long beside the time that they take to start.
const SAMPLE: Duration = Duration::from_millis(10);
/// Reading the clock costs about as much as a lease, so it is read once in this many operations.
const BATCH: usize = 512;

/// A warm allocate and free, as each of `threads` sees it.
pub(crate) fn lease(session: &Session, bytes: usize, threads: usize) -> Result<()> {
    let (device, needed) = (session.device, 2 * pool_reserve(bytes, threads));
    if threads > 1 && needed > session.plan.budget {
        let reason = format!(
            "{threads} threads need --max-pinned {}M",
            needed.div_ceil(MIB)
        );
        session.skip(Id::Pool, reason);
        return Ok(());
    }
    let pool = PoolOptions::new()
        .reserve(pool_reserve(bytes, threads))
        .build(device)?;
    let leases = (0..threads).map(|_| pool.lease(bytes).map(Some));
    check(&leases.collect::<Result<Vec<_>, _>>()?, |_| bytes)?;

    let theirs = HostPool::new(&Stream::new(device)?, bytes).map_err(|error| {
        let reason = format!("the driver has no host memory pool: {error:#}");
        session.skip(Id::DriverPool, reason);
    });
    let mut sample = |index| match (index, &theirs) {
        (1, Ok(theirs)) => {
            let streams = (0..threads).map(|_| Stream::new(device));
            let streams = streams.collect::<Result<Vec<_>, _>>()?;
            let time = time_on_threads(session, threads, |thread| {
                Ok(theirs.cycle(&streams[thread], black_box(bytes))?)
            });
            streams.iter().try_for_each(Stream::synchronize)?;
            time.context(Id::DriverPool)
        }
        _ => time_on_threads(session, threads, |_| {
            black_box(&pool.lease::<u8>(black_box(bytes))?);
            Ok(())
        }),
    };
    let count = 1 + usize::from(theirs.is_ok());
    (0..count).try_for_each(|index| sample(index).map(drop))?;
    let samples = interleave(count, &mut sample)?;
    for (id, samples) in [Id::Pool, Id::DriverPool].into_iter().zip(samples) {
        session.record(id, bytes, threads, samples);
    }
    Ok(())
}

/// Repeats `operation` on all threads at once, and gives the mean of their nanoseconds for one.
fn time_on_threads(
    session: &Session,
    threads: usize,
    operation: impl Fn(usize) -> Result<()> + Sync,
) -> Result<f64> {
    session.heartbeat(format_args!("leasing on {threads} threads"));
    let (device, absent) = (session.device, AtomicUsize::new(threads));
    let arrive = || absent.fetch_sub(1, Ordering::Relaxed);
    let repeat = |thread| {
        let (start, mut done) = (Instant::now(), 0);
        while done == 0 || start.elapsed() < SAMPLE {
            for _ in 0..BATCH {
                operation(thread)?;
            }
            done += BATCH;
        }
        anyhow::Ok(seconds(start.elapsed()) * 1e9 / done as f64)
    };
    let work = |thread| {
        let warm = device.with_context(|| operation(thread));
        // A barrier wakes its threads one after another, and would wait for ever for one that could
        // not start. Spinning on a counter starts them together, and such a thread is counted off.
        arrive();
        while absent.load(Ordering::Relaxed) > 0 {
            thread::yield_now();
        }
        warm??;
        device.with_context(|| repeat(thread))?
    };
    thread::scope(|scope| {
        let spawn = |thread| {
            let started = thread::Builder::new().spawn_scoped(scope, move || work(thread));
            started.inspect_err(|_| _ = arrive())
        };
        let mut sum = 0.0;
        for handle in (0..threads).map(spawn).collect::<Vec<_>>() {
            let handle = handle.context("cannot start a thread; lower --threads")?;
            sum += handle.join().map_err(|_| anyhow!("a thread panicked"))??;
        }
        Ok(sum / threads as f64)
    })
}

/// Seeded sizes whose logarithms are uniform.
struct Sizes {
    rng: Rng,
    low: f64,
    span: f64,
}

impl Sizes {
    fn new(seed: u64, low: usize, high: usize) -> Self {
        let (rng, low) = (Rng::with_seed(seed), low as f64);
        let span = high as f64 / low;
        Self { rng, low, span }
    }

    fn next(&mut self) -> usize {
        (self.low * self.span.powf(self.rng.f64())) as usize
    }

    /// Which of `live` leases to replace, and with what size, `count` times.
    fn replacements(&mut self, live: usize, count: usize) -> Vec<(usize, usize)> {
        (0..count)
            .map(|_| (self.rng.usize(..live), self.next()))
            .collect()
    }
}

/// A pool with a fixed number of live leases.
struct LiveLeases {
    leases: Vec<Option<PinnedBuffer<u8>>>,
    pool: Pool,
}

impl LiveLeases {
    fn new(session: &Session, sizes: &[usize], cap: usize) -> Result<Self> {
        let pool = PoolOptions::new().max_bytes(cap).build(session.device)?;
        let leases = sizes.iter().map(|&size| pool.lease(size).map(Some));
        let leases = leases.collect::<Result<_, _>>()?;
        Ok(Self { leases, pool })
    }

    fn replace(&mut self, replacements: &[(usize, usize)]) -> Result<()> {
        for &(index, size) in replacements {
            let slot = &mut self.leases[index];
            *slot = None;
            *slot = Some(black_box(self.pool.lease(size)?));
        }
        Ok(())
    }
}

/// Live leases must have the sizes asked for, and share no byte.
fn check(leases: &[Option<PinnedBuffer<u8>>], size: impl Fn(usize) -> usize) -> Result<()> {
    let mut ranges = Vec::new();
    for (index, lease) in leases.iter().enumerate() {
        let lease = lease.as_deref().unwrap_or_default();
        ensure!(
            lease.len() == size(index),
            "the data check failed: a lease has the wrong length"
        );
        ranges.push(lease.as_ptr_range());
    }
    ranges.sort_unstable_by_key(|range| range.start);
    let apart = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
    ensure!(apart, "the data check failed: two live leases overlap");
    Ok(())
}

/// Applies `replacements` to `sizes`, and gives the largest sum that they reach.
fn peak_live_bytes(sizes: &mut [usize], replacements: &[(usize, usize)]) -> usize {
    let mut live: usize = sizes.iter().sum();
    replacements.iter().fold(live, |peak, &(index, size)| {
        live = live - std::mem::replace(&mut sizes[index], size) + size;
        peak.max(live)
    })
}

/// The time to replace one of many small leases, which should not grow with their number.
///
/// `replace` picks any lease, so with more of them it also misses the CPU's caches more often.
/// `recent` picks among a fixed few, which leaves only what the pool's own work adds.
pub(crate) fn replace(session: &Session) -> Result<()> {
    const RECENT: usize = 1000;
    const LARGEST: usize = 8 * KIB;
    // The mean size is about 1.6 KiB. Over twice that leaves room for rounding and the last slab.
    const CAP_EACH: usize = 4 * KIB;
    if LIVE_LEASES.iter().sum::<usize>() * CAP_EACH > session.plan.budget {
        session.skip(Id::AnyReplace, "so many leases need --max-pinned 512M");
        return Ok(());
    }
    let mut source = Sizes::new(1, 64, LARGEST);
    let mut sizes = LIVE_LEASES.map(|live| (0..live).map(|_| source.next()).collect::<Vec<_>>());
    let mut pools = Vec::new();
    for sizes in &sizes {
        pools.push(LiveLeases::new(session, sizes, sizes.len() * CAP_EACH)?);
    }
    let mut sample = |index: usize, among: usize, count| {
        session.heartbeat(Id::Replace(LIVE_LEASES[index]));
        let replacements = source.replacements(among.min(LIVE_LEASES[index]), count);
        let time = timed(|| pools[index].replace(&replacements))?.1;
        peak_live_bytes(&mut sizes[index], &replacements);
        anyhow::Ok(seconds(time) * 1e9 / count as f64)
    };
    for (index, live) in LIVE_LEASES.into_iter().enumerate() {
        sample(index, live, live)?;
    }
    let ids = [Id::Replace, Id::ReplaceRecent];
    for (id, among) in ids.into_iter().zip([usize::MAX, RECENT]) {
        let samples = interleave(LIVE_LEASES.len(), |index| sample(index, among, 50_000))?;
        for (live, samples) in LIVE_LEASES.into_iter().zip(samples) {
            session.record(id(live), LARGEST, 1, samples);
        }
    }
    let mut pairs = pools.iter().zip(&sizes);
    pairs.try_for_each(|(live, sizes)| check(&live.leases, |index| sizes[index]))
}

/// The most that the pool held over the most that was live, under leases of very mixed sizes.
pub(crate) fn overhead(session: &Session) -> Result<()> {
    const LIVE: usize = 500;
    const SMALLEST: usize = 4 * KIB;
    const SEEDS: [u64; 3] = [1, 2, 3];
    let workload = |seed, largest| {
        let mut source = Sizes::new(seed, SMALLEST, largest);
        let sizes: Vec<_> = (0..LIVE).map(|_| source.next()).collect();
        (sizes, source.replacements(LIVE, 100_000))
    };
    let budget = session.plan.budget;
    // A pool near its cap cannot waste memory, which would make its overhead look too good. So the
    // workload must fit the budget with half as much again to spare.
    let fits = |largest| {
        SEEDS.into_iter().all(|seed| {
            let (mut sizes, replacements) = workload(seed, largest);
            peak_live_bytes(&mut sizes, &replacements) / 2 * 3 <= budget
        })
    };
    let mut largest = session
        .plan
        .size
        .unwrap_or(usize::MAX)
        .clamp(SMALLEST, 64 * MIB);
    while largest >= 2 * SMALLEST && !fits(largest) {
        largest /= 2;
    }
    let mut samples = Vec::new();
    for seed in SEEDS {
        session.heartbeat(format_args!(
            "{} up to {}",
            Id::PoolOverhead,
            format_len(largest)
        ));
        let (mut sizes, replacements) = workload(seed, largest);
        let mut live = LiveLeases::new(session, &sizes, budget)?;
        live.replace(&replacements)?;
        let peak_live = peak_live_bytes(&mut sizes, &replacements);
        check(&live.leases, |index| sizes[index])?;
        samples.push(live.pool.stats().peak_held as f64 / peak_live as f64);
    }
    session.record(Id::PoolOverhead, largest, 1, samples);
    Ok(())
}
