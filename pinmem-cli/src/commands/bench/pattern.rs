//! The test data, and the check that it arrived.
//!
//! It is one random block over and over, so that filling and checking run at the speed of memory.
//! The block's length is a prime, so that a page or chunk in the wrong place does not match.

use std::num::NonZero;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread;

use anyhow::bail;

/// What a destination holds before a checked copy. The data never has this byte, so any byte that
/// the copy misses fails the check.
pub(crate) const POISON: u8 = 0xA5;
/// The largest prime below 64 KiB, so that the block stays in a core's cache.
const PERIOD: usize = 65_521;
/// How much a thread takes at a time. Filling and checking in parallel are never timed.
const CHUNK: usize = 4 << 20;

/// Two periods of the data, so that a whole period can be sliced from any offset in the first.
static BLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(1);
    let bytes = std::iter::repeat_with(|| rng.u8(..)).filter(|&byte| byte != POISON);
    bytes.take(PERIOD).collect::<Vec<_>>().repeat(2)
});

/// Up to a period of the data, from `offset` on.
fn expected(offset: usize, len: usize) -> &'static [u8] {
    &BLOCK[offset % PERIOD..][..len]
}

/// Writes the data that belongs at `offset`, on this thread.
pub(crate) fn write(piece: &mut [u8], offset: usize) {
    for part in piece.chunks_mut(PERIOD) {
        part.copy_from_slice(expected(offset, part.len()));
    }
}

/// Checks the data that belongs at `offset`, on this thread.
pub(crate) fn read(piece: &[u8], offset: usize) -> anyhow::Result<()> {
    for (index, part) in piece.chunks(PERIOD).enumerate() {
        let right = expected(offset, part.len());
        if part != right {
            let at = part
                .iter()
                .zip(right)
                .position(|(a, b)| a != b)
                .unwrap_or(0);
            bail!(
                "the data check failed: byte {} is {:#04x} and should be {:#04x}",
                offset + index * PERIOD + at,
                part[at],
                right[at]
            );
        }
    }
    Ok(())
}

pub(crate) fn fill(bytes: &mut [u8]) {
    let pieces = bytes.chunks_mut(CHUNK).enumerate();
    in_parallel(pieces, |(index, piece)| write(piece, index * CHUNK));
}

pub(crate) fn poison(bytes: &mut [u8]) {
    in_parallel(bytes.chunks_mut(CHUNK), |piece| piece.fill(POISON));
}

pub(crate) fn verify(bytes: &[u8], offset: usize) -> anyhow::Result<()> {
    let chunks = bytes.chunks(CHUNK).enumerate();
    check_in_parallel(chunks, |(index, piece)| read(piece, offset + index * CHUNK))
}

/// Checks that `bytes` is poison but for pieces of `len` bytes. Each of `moves` is a piece's
/// offset here, and the offset of the data that it must hold.
pub(crate) fn verify_pieces(
    bytes: &[u8],
    mut moves: Vec<(usize, usize)>,
    len: usize,
) -> anyhow::Result<()> {
    static UNTOUCHED: [u8; 4096] = [POISON; 4096];
    moves.sort_unstable();
    // Each item is a piece and the gap before it, and the last is the gap after them all.
    check_in_parallel(0..moves.len() + 1, |index| {
        let start = index.checked_sub(1).map_or(0, |last| moves[last].0 + len);
        let gap = &bytes[start..moves.get(index).map_or(bytes.len(), |&(to, _)| to)];
        let is_untouched = |part: &[u8]| *part == UNTOUCHED[..part.len()];
        if !gap.chunks(UNTOUCHED.len()).all(is_untouched) {
            let at = start + gap.iter().take_while(|&&byte| byte == POISON).count();
            bail!("the data check failed: byte {at} was written, and is in no piece");
        }
        let piece = moves.get(index);
        piece.map_or(Ok(()), |&(to, from)| read(&bytes[to..][..len], from))
    })
}

fn check_in_parallel<I: ExactSizeIterator + Send>(
    items: I,
    check: impl Fn(I::Item) -> anyhow::Result<()> + Sync,
) -> anyhow::Result<()> {
    let outcome = Mutex::new(Ok(()));
    in_parallel(items, |item| {
        if let Err(error) = check(item) {
            *outcome.lock().unwrap_or_else(PoisonError::into_inner) = Err(error);
        }
    });
    outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    *CORES
}

fn in_parallel<I: ExactSizeIterator + Send>(items: I, work: impl Fn(I::Item) + Sync) {
    let threads = items.len().min(cores()).min(16);
    let items = Mutex::new(items);
    let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || std::iter::from_fn(next).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..threads {
            // Threads take work from a shared queue, so one that cannot start leaves none undone.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_is_found_in_a_piece_and_between_pieces() {
        let (moves, mut data) = (vec![(30, 1000), (5, 7), (15, 300)], [POISON; 47]);
        for &(to, from) in &moves {
            write(&mut data[to..][..10], from);
        }
        verify_pieces(&data, moves.clone(), 10).unwrap();
        for at in 0..data.len() {
            data[at] ^= 1;
            assert!(verify_pieces(&data, moves.clone(), 10).is_err(), "{at}");
            data[at] ^= 1;
        }
    }

    #[test]
    fn any_wrong_byte_and_any_misplaced_page_is_found() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut data = vec![0; 2 * CHUNK + 5];
        fill(&mut data);
        verify(&data, 0).unwrap();
        let last = data.len() - 1;
        for at in [0, PERIOD, CHUNK, last, rng.usize(..last), rng.usize(..last)] {
            let right = std::mem::replace(&mut data[at], POISON);
            let error = verify(&data, 0).unwrap_err().to_string();
            assert!(error.contains(&format!("byte {at} is 0xa5")), "{error}");
            data[at] = right;
        }
        for shift in (0..23).map(|power| 1 << power) {
            verify(&data[shift..][..4096], shift).unwrap();
            assert!(verify(&data[shift..][..4096], 0).is_err());
        }
    }
}
