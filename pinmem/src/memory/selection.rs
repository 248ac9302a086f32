//! What the caller of `Pieces` or `Rows` has picked from a list of buffers, and the checks of that.
#![cfg_attr(not(feature = "batch"), allow(dead_code))]

use std::ops::Range;

use crate::error::{Error, Result};
use crate::size::resolve;

/// A list of more would take over 32 GB, so such a count is a mistake, like `0..n` after `n` wrapped.
pub(crate) const MOST_PIECES: usize = u32::MAX as usize;

/// How pieces are picked from a list of buffers. Sizes are in elements.
#[derive(Clone, Debug)]
pub(crate) enum Shape {
    /// Each buffer is a piece.
    Whole,
    /// Each piece is a range of the buffer with that index.
    Ranges(Vec<(usize, Range<usize>)>),
    /// Each piece is the block with that number, in every buffer.
    Blocks { len: usize, numbers: Vec<usize> },
    /// Each piece is a row of the one buffer.
    Rows { width: usize, pitch: usize },
    /// A list was too long to be collected, which only a copy can report.
    TooMany,
}

/// What matters most in choosing a batch's method. Where ends differ, the last of these holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Preference {
    /// Speed, but not at much cost to the application's kernels.
    #[default]
    Balanced,
    Fastest,
    CopyEnginesOnly,
}

/// What the user has said about one end of a copy, apart from its buffers.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub shape: Shape,
    /// The bytes of the value for the elements that no piece covers.
    pub fill: Option<Vec<u8>>,
    pub preference: Preference,
}

impl Selection {
    pub const fn new(shape: Shape) -> Self {
        Self {
            shape,
            fill: None,
            preference: Preference::Balanced,
        }
    }

    /// Checks that every piece lies in its buffer, given the length of each, and counts the
    /// elements in all. Their bytes, at `item` each, can be counted too.
    pub fn count(&self, lens: &[usize], item: usize) -> Result<usize> {
        let total: u128 = match &self.shape {
            Shape::Whole => lens.iter().map(|&len| len as u128).sum(),
            Shape::Ranges(ranges) => {
                let check =
                    |(index, range)| check_range(lens, range).map_err(|e| e.in_piece(index));
                ranges.iter().enumerate().try_for_each(check)?;
                ranges.iter().map(|(_, range)| range.len() as u128).sum()
            }
            Shape::TooMany => {
                return Err(Error::invalid(format!(
                    "too many pieces: a copy takes no more than {MOST_PIECES} pieces; \
                     check the count, end the iterator, or make several copies"
                )));
            }
            Shape::Blocks { len: 0, .. } => {
                return Err(Error::invalid("a block must have at least one element"));
            }
            &Shape::Blocks { len, ref numbers } => {
                let blocks = lens.iter().min().map_or(0, |shortest| shortest / len);
                if let Some(index) = numbers.iter().position(|&number| number >= blocks) {
                    let number = numbers[index];
                    let message = format!(
                        "there is no block {number}: the shortest buffer has {blocks} whole blocks \
                         of {len} elements, numbered from 0"
                    );
                    return Err(Error::invalid(message).in_piece(index));
                }
                let pieces = numbers.len() as u128 * lens.len() as u128;
                pieces.saturating_mul(len as u128)
            }
            &Shape::Rows { width, pitch } if width == 0 || pitch < width => {
                return Err(Error::invalid(format!(
                    "rows of {width} elements cannot be {pitch} apart; \
                     the width must be at least 1, and the pitch at least the width"
                )));
            }
            // The last row needs no padding after it.
            &Shape::Rows { width, pitch } => {
                (lens[0].checked_sub(width)).map_or(0, |spare| (spare / pitch + 1) * width) as u128
            }
        };
        let fits = |len: &usize| len.checked_mul(item).is_some();
        (usize::try_from(total).ok().filter(fits))
            .ok_or_else(|| Error::invalid("the pieces overflow the address space"))
    }

    /// Checks that no element is in two pieces, which [`count`](Self::count) has passed.
    /// Writable buffers are held exclusively, so only pieces of one buffer can overlap.
    pub fn check_disjoint(&self) -> Result<()> {
        let overlap = match &self.shape {
            Shape::Whole | Shape::Rows { .. } | Shape::TooMany => None,
            Shape::Ranges(ranges) => find_overlap(ranges.iter().cloned()),
            Shape::Blocks { numbers, .. } if all_differ(numbers) => None,
            Shape::Blocks { numbers, .. } => find_overlap(numbers.iter().map(|&n| (0, n..n + 1))),
        };
        overlap.map_or(Ok(()), |(earlier, later)| {
            let message = format!(
                "it overlaps piece {earlier} of the destination, and pieces are copied in no \
                 fixed order; write each element once"
            );
            Err(Error::invalid(message).in_piece(later))
        })
    }
}

fn check_range(lens: &[usize], (buffer, range): &(usize, Range<usize>)) -> Result<()> {
    match lens.get(*buffer) {
        Some(&len) => resolve(range.clone(), len).map(drop),
        None => Err(Error::invalid(format!(
            "there is no buffer {buffer}: {} were given, numbered from 0",
            lens.len()
        ))),
    }
}

/// True only if no number repeats. It marks them in a bitmap, which is some ten times as fast as
/// sorting them, and gives up if they are so sparse that the bitmap would outweigh them.
fn all_differ(numbers: &[usize]) -> bool {
    let words = numbers.iter().max().map_or(0, |most| most / 64 + 1);
    if words > 16 * numbers.len() {
        return false;
    }
    let mut seen = vec![0u64; words];
    numbers.iter().all(|&number| {
        let (word, bit) = (&mut seen[number / 64], 1 << (number % 64));
        let new = *word & bit == 0;
        *word |= bit;
        new
    })
}

/// The indexes of two ranges of one buffer that overlap, the lower index first.
fn find_overlap(ranges: impl Iterator<Item = (usize, Range<usize>)>) -> Option<(usize, usize)> {
    let mut sorted: Vec<_> = (ranges.enumerate())
        .filter(|(_, (_, range))| !range.is_empty())
        .map(|(index, (buffer, range))| (buffer, range.start, range.end, index))
        .collect();
    sorted.sort_unstable();
    // Sorted by start, if any two overlap then so do two neighbours.
    sorted.windows(2).find_map(|neighbours| {
        let [(buffer, _, end, a), (next_buffer, start, _, b)] = *neighbours else {
            return None;
        };
        (buffer == next_buffer && start < end).then_some((a.min(b), a.max(b)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A quadratic check would need some 10^12 steps here, and never end.
    #[test]
    fn one_overlap_among_a_million_pieces_is_found_and_named() {
        let mut starts: Vec<usize> = (0..1_000_000).map(|n| n * 1100).collect();
        fastrand::Rng::with_seed(10).shuffle(&mut starts);
        starts[900_000] = starts[17];
        let ranges = Shape::Ranges(starts.iter().map(|&at| (0, at..at + 2)).collect());
        let blocks = Shape::Blocks {
            len: 1,
            numbers: starts,
        };
        for shape in [ranges, blocks] {
            let error = Selection::new(shape).check_disjoint().unwrap_err();
            assert_eq!(error.piece(), Some(900_000));
            assert!(error.to_string().contains("overlaps piece 17 "), "{error}");
        }
    }
}
