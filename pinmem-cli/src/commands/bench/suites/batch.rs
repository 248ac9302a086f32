//! `bench batch`: scattered pieces and strided rows, beside the driver's ways to move them.

use std::time::Duration;

use anyhow::{Context, Result};
use cuda_sys::Version;

use crate::commands::bench::scatter::{COPIES_PER_CALL, Placement, Scatter};
use crate::commands::bench::session::Session;
use crate::commands::bench::timing::{gb_per_s, interleave, timed};
use crate::report::id::{BatchMethod, Direction, Id};
use crate::size::{MIB, format_len};

/// The most that one batch moves.
const TOTAL: usize = 256 * MIB;
const ROWS: usize = 4096;
/// In each round, a method takes samples until it has had this long, or has [`MOST_PER_TURN`]. The
/// slow baselines empty the CPU's caches, so one sample a turn would show only a cold start.
const TURN: Duration = Duration::from_millis(15);
const MOST_PER_TURN: usize = 5;

/// Pieces of `len` bytes at random places in buffers of `buffer` bytes.
pub(crate) fn pieces(session: &Session, len: usize, buffer: usize) -> Result<()> {
    // In a buffer that is mostly pieces, many would be neighbours. So they take a quarter at most.
    let count = (TOTAL.min(buffer / 4) / len).clamp(1, COPIES_PER_CALL);
    let mut methods = BatchMethod::OF_PIECES.to_vec();
    if let Some(reason) = why_no_batch_call(session) {
        methods.retain(|&method| method != BatchMethod::Driver);
        for direction in Direction::BOTH {
            session.skip(Id::Batch(direction, BatchMethod::Driver), &reason);
        }
    }
    measure(
        session,
        len,
        buffer,
        Placement::random(len, count, buffer),
        &methods,
    )
}

/// Padded rows of `len` bytes, as many of [`ROWS`] as fit in `buffer` bytes.
pub(crate) fn rows(session: &Session, len: usize, buffer: usize) -> Result<()> {
    let count = (buffer / (4 * len)).min(ROWS);
    if count == 0 {
        for direction in Direction::BOTH {
            let reason = "--size is too large for a padded row to fit the buffers";
            session.skip(Id::Batch(direction, BatchMethod::Rows), reason);
        }
        return Ok(());
    }
    let rows = Placement::rows(len, count);
    measure(session, len, count * 4 * len, rows, &BatchMethod::OF_ROWS)
}

fn why_no_batch_call(session: &Session) -> Option<String> {
    let driver = session.device.driver();
    if driver.version() < Version::new(12, 8) || !driver.has("cuMemcpyBatchAsync") {
        let version = driver.version();
        return Some(format!(
            "cuMemcpyBatchAsync came with CUDA 12.8, and driver {version} lacks it"
        ));
    }
    let has_uva = session.device.capabilities().unified_addressing;
    (!has_uva).then(|| "cuMemcpyBatchAsync needs unified addressing".into())
}

fn measure(
    session: &Session,
    len: usize,
    buffer: usize,
    placement: Placement,
    methods: &[BatchMethod],
) -> Result<()> {
    let mut scatter = Scatter::new(session.device, buffer, placement)?;
    for direction in Direction::BOTH {
        let id = |method| Id::Batch(direction, method);
        let heartbeat =
            |method| session.heartbeat(format_args!("{} {}", id(method), format_len(len)));
        let wanted = methods.iter().filter(|&&method| session.wants(id(method)));
        let wanted: Vec<_> = wanted.copied().collect();
        // The checked pass is also the warm-up.
        for &method in &wanted {
            heartbeat(method);
            scatter.verify(method, direction).context(id(method))?;
        }
        let turns = interleave(wanted.len(), |index| {
            let method = wanted[index];
            let bytes = match method {
                BatchMethod::Contiguous => buffer,
                _ => scatter.pieces.bytes(),
            };
            let (mut samples, mut spent) = (Vec::new(), Duration::ZERO);
            while samples.len() < MOST_PER_TURN && spent < TURN {
                heartbeat(method);
                let ((), time) = timed(|| scatter.copy(method, direction).context(id(method)))?;
                samples.push(gb_per_s(bytes, time));
                spent += time;
            }
            Ok(samples)
        })?;
        for (method, turns) in wanted.into_iter().zip(turns) {
            session.record(id(method), len, 1, turns.concat());
        }
    }
    Ok(())
}
