//! Times several ways of doing one job. A machine's speed drifts, so they take turns, and the
//! drift affects them all alike.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::buffers::{Destination, Readback};
use super::session::Session;
use crate::report::id::{Id, Unit};
use crate::size::format_len;

/// One quick copy is too short to time well, so it is repeated until a sample takes this long.
const SAMPLE: Duration = Duration::from_millis(1);
/// Buffers up to this size can stay in a CPU's caches from one run to the next.
const CACHED: usize = 32 << 20;
/// Five samples are the fewest whose quartiles, and so whose spread, ignore one outlier.
const FEWEST_ROUNDS: usize = 5;

// The next three bound the time of a run. They keep the default `bench` under a minute.
const MOST_ROUNDS: usize = 15;
/// Once the cases have taken this long each, on average, only the fewest rounds are finished.
const TIME_PER_CASE: Duration = Duration::from_millis(150);
/// A case that has taken this long in all gets no more than three samples.
const SLOW: Duration = Duration::from_millis(300);

/// Runs `sample` for each of `count` cases in each round, and returns each one's samples.
pub(crate) fn interleave<T>(
    count: usize,
    mut sample: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut samples: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    let (start, mut spent) = (Instant::now(), vec![Duration::ZERO; count]);
    for round in 0..MOST_ROUNDS {
        if round >= FEWEST_ROUNDS && start.elapsed() > TIME_PER_CASE * count as u32 {
            break;
        }
        for turn in 0..count {
            // A case can be affected by the one before it, so every other round runs backwards.
            let index = [turn, count - 1 - turn][round % 2];
            if round < 3 || spent[index] < SLOW {
                let (sample, time) = timed(|| sample(index))?;
                samples[index].push(sample);
                spent[index] += time;
            }
        }
    }
    Ok(samples)
}

/// The result of `work`, and how long it took.
pub(crate) fn timed<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(T, Duration), E> {
    let start = Instant::now();
    let value = work()?;
    Ok((value, start.elapsed()))
}

/// A time in seconds. A coarse clock can give zero, and rates divide by this, so it is at least 1
/// ns.
pub(crate) fn seconds(time: Duration) -> f64 {
    time.as_secs_f64().max(1e-9)
}

/// The rate at which `bytes` were moved, if that took `time`.
pub(crate) fn gb_per_s(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / seconds(time) / 1e9
}

/// One way to move the test data.
pub(crate) struct Case<'a> {
    id: Id,
    /// Moves it so many times, and gives the time for all.
    run: Box<dyn FnMut(usize) -> Result<Duration> + 'a>,
    destinations: Vec<Destination<'a>>,
    /// How many times the size counts in one run.
    passes: usize,
    threads: usize,
}

impl<'a> Case<'a> {
    /// `work` ends when the data has arrived, and is timed by the wall clock.
    pub fn new(id: Id, mut work: impl FnMut() -> Result<()> + 'a) -> Self {
        Self::self_timed(id, move |times| {
            Ok(timed(|| (0..times).try_for_each(|_| work()))?.1)
        })
    }

    /// Like [`Self::new`], but each run follows a call of `prepare`, which is not timed.
    pub fn prepared(
        id: Id,
        mut prepare: impl FnMut() -> Result<()> + 'a,
        mut work: impl FnMut() -> Result<()> + 'a,
    ) -> Self {
        let mut once = move |_| prepare().and_then(|()| Ok(timed(&mut work)?.1));
        Self::self_timed(id, move |times| (0..times).map(&mut once).sum())
    }

    pub fn self_timed(id: Id, run: impl FnMut(usize) -> Result<Duration> + 'a) -> Self {
        Self {
            id,
            run: Box::new(run),
            destinations: Vec::new(),
            passes: 1,
            threads: 1,
        }
    }

    /// Names memory that must hold the test data after a run.
    pub fn fills(mut self, destination: Destination<'a>) -> Self {
        self.destinations.push(destination);
        self
    }

    /// Counts the size twice, for work that moves it two ways.
    pub fn twice(self) -> Self {
        Self { passes: 2, ..self }
    }

    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Warms up, and finds how many runs make a sample.
    fn calibrate(&mut self) -> Result<usize> {
        let mut once = (self.run)(1)?;
        // The first run may include set-up, so quick work is timed again. Slow work needs no
        // repeats.
        if once < 50 * SAMPLE {
            once = once.min((self.run)(1)?);
        }
        Ok(((seconds(SAMPLE) / seconds(once)) as usize).clamp(1, 200))
    }

    fn verify(&mut self, readback: &Readback) -> Result<()> {
        self.destinations.iter().try_for_each(Destination::poison)?;
        (self.run)(1)?;
        let mut ends = self.destinations.iter();
        ends.try_for_each(|end| end.verify(readback))
    }
}

/// Measures and checks cases of one size.
pub(crate) struct Sampler<'a> {
    session: &'a Session<'a>,
    readback: Readback,
    pub bytes: usize,
}

impl<'a> Sampler<'a> {
    pub fn new(session: &'a Session<'a>, bytes: usize) -> Result<Self> {
        Ok(Self {
            session,
            readback: Readback::new(session.device, bytes)?,
            bytes,
        })
    }

    /// Records the bandwidth or the time of each case, once all have delivered the right bytes.
    pub fn measure<'c>(&self, cases: impl IntoIterator<Item = Case<'c>>) -> Result<()> {
        let bytes = self.bytes;
        let wanted = |case: &Case| self.session.wants(case.id);
        let mut cases: Vec<_> = cases.into_iter().filter(wanted).collect();
        let size = format_len(bytes);
        let heartbeat = |case: &Case| self.session.heartbeat(format_args!("{} {size}", case.id));
        let mut repeats = Vec::new();
        for case in &mut cases {
            heartbeat(case);
            repeats.push(case.calibrate().context(case.id)?);
        }
        let samples = interleave(cases.len(), |index| {
            let (case, times) = (&mut cases[index], repeats[index]);
            heartbeat(case);
            let mut run = |times| (case.run)(times).context(case.id);
            if bytes <= CACHED {
                // The previous case has filled the caches with its own buffers. An untimed run puts
                // this case's back, so that the order of the cases does not count.
                run(1)?;
            }
            let time = run(times)?;
            Ok(match case.id.unit() {
                Unit::Microseconds => seconds(time) * 1e6 / times as f64,
                _ => gb_per_s(bytes * case.passes * times, time),
            })
        })?;
        for case in &mut cases {
            heartbeat(case);
            case.verify(&self.readback).context(case.id)?;
        }
        for (case, samples) in cases.iter().zip(samples) {
            self.session.record(case.id, bytes, case.threads, samples);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn every_run_is_prepared_anew_and_off_the_clock() {
        const PAUSE: Duration = Duration::from_millis(10);
        let calls = RefCell::new(String::new());
        let call = |name, pause| {
            calls.borrow_mut().push(name);
            std::thread::sleep(pause);
            Ok(())
        };
        let mut case = Case::prepared(Id::Pool, || call('p', PAUSE), || call('w', Duration::ZERO));
        let (counted, all) = timed(|| (case.run)(3)).unwrap();
        assert_eq!(*calls.borrow(), "pwpwpw");
        assert!(counted + 3 * PAUSE <= all);
    }
}
