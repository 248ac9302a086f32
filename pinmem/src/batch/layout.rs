//! Which elements of its buffers one end of a batch stands for. Knows neither CUDA nor memory.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::memory::Span;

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
}

/// What the user has said about one end of a batch, apart from its buffers.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub shape: Shape,
    /// The bytes of the value for the elements that no piece covers.
    pub fill: Option<Vec<u8>>,
    pub copy_engines_only: bool,
}

impl Selection {
    pub const fn new(shape: Shape) -> Self {
        Self {
            shape,
            fill: None,
            copy_engines_only: false,
        }
    }
}

/// One end of a batch, with its buffers located. Public in name only, like [`Span`].
#[derive(Debug)]
pub struct Layout<'a> {
    pub(crate) buffers: Vec<Span>,
    pub(crate) selection: &'a Selection,
}

/// Consecutive elements of the buffer with that index.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub buffer: usize,
    pub start: usize,
    pub len: usize,
}

impl Layout<'_> {
    /// An ordinary end of a copy, opposite one in pieces.
    pub(crate) fn whole(span: Span) -> Self {
        static WHOLE: Selection = Selection::new(Shape::Whole);
        Self {
            buffers: vec![span],
            selection: &WHOLE,
        }
    }

    /// Checks that every piece lies in its buffer, and gives the number of elements in all.
    pub(super) fn checked_len(&self) -> Result<usize> {
        let total = match &self.selection.shape {
            Shape::Whole => self.buffers.iter().map(|span| span.len as u128).sum(),
            Shape::Ranges(ranges) => {
                let check = |(index, range)| self.check_range(range).map_err(|e| e.in_piece(index));
                ranges.iter().enumerate().try_for_each(check)?;
                ranges.iter().map(|(_, range)| range.len() as u128).sum()
            }
            &Shape::Blocks { len, ref numbers } => {
                let blocks = self.blocks_in_each(len)?;
                if let Some(index) = numbers.iter().position(|&number| number >= blocks) {
                    let number = numbers[index];
                    let message = format!(
                        "there is no block {number}: the shortest buffer has {blocks} whole blocks \
                         of {len} elements, numbered from 0"
                    );
                    return Err(Error::invalid(message).in_piece(index));
                }
                let runs = numbers.len() as u128 * self.buffers.len() as u128;
                runs.saturating_mul(len as u128)
            }
            &Shape::Rows { width, pitch } if width == 0 || pitch < width => {
                return Err(Error::invalid(format!(
                    "rows of {width} elements cannot be {pitch} apart; \
                     the width must be at least 1, and the pitch at least the width"
                )));
            }
            &Shape::Rows { width, .. } => self.run_count() as u128 * width as u128,
        };
        usize::try_from(total).map_err(|_| Error::invalid("the pieces overflow the address space"))
    }

    fn check_range(&self, (buffer, range): &(usize, Range<usize>)) -> Result<()> {
        let count = self.buffers.len();
        match self.buffers.get(*buffer) {
            Some(span) => crate::size::resolve(range.clone(), span.len).map(drop),
            None => Err(Error::invalid(format!(
                "there is no buffer {buffer}: {count} were given, numbered from 0"
            ))),
        }
    }

    /// How many whole blocks of `len` elements every buffer has.
    fn blocks_in_each(&self, len: usize) -> Result<usize> {
        let shortest = self.buffers.iter().map(|span| span.len).min();
        (shortest.unwrap_or(0).checked_div(len))
            .ok_or_else(|| Error::invalid("a block must have at least one element"))
    }

    /// Checks that no element is in two pieces, which [`checked_len`](Self::checked_len) has passed.
    /// Writable buffers are held exclusively, so only pieces of one buffer can overlap.
    pub(super) fn check_disjoint(&self) -> Result<()> {
        let overlap = match &self.selection.shape {
            Shape::Whole | Shape::Rows { .. } => None,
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

    pub(super) fn run_count(&self) -> usize {
        match &self.selection.shape {
            Shape::Whole => self.buffers.len(),
            Shape::Ranges(ranges) => ranges.len(),
            Shape::Blocks { numbers, .. } => numbers.len() * self.buffers.len(),
            // The last row needs no padding after it.
            &Shape::Rows { width, pitch } => {
                let spare = self.buffers[0].len.checked_sub(width);
                spare.map_or(0, |spare| spare / pitch + 1)
            }
        }
    }

    /// The length of its blocks and the number of its buffers, if it is made of blocks.
    fn block_geometry(&self) -> Option<(usize, usize)> {
        match self.selection.shape {
            Shape::Blocks { len, .. } => Some((len, self.buffers.len())),
            _ => None,
        }
    }
}

/// Walks the runs of one end in the order of their elements.
struct Cursor<'a> {
    layout: &'a Layout<'a>,
    /// Blocks come a buffer at a time instead, which pairs the same elements if the other end is
    /// walked so too.
    by_buffer: bool,
    runs_left: usize,
    /// The index of the next piece, and for blocks that of the next buffer.
    piece: usize,
    buffer: usize,
    /// What is left of the current run.
    rest: Run,
}

impl<'a> Cursor<'a> {
    fn new(layout: &'a Layout<'a>, by_buffer: bool) -> Self {
        Self {
            layout,
            by_buffer,
            runs_left: layout.run_count(),
            piece: 0,
            buffer: 0,
            rest: Run::default(),
        }
    }

    /// Moves on until `rest` has elements, and says whether there are any more.
    #[inline(always)]
    fn refill(&mut self) -> bool {
        while self.rest.len == 0 && self.runs_left > 0 {
            let (Layout { buffers, selection }, piece) = (self.layout, self.piece);
            self.runs_left -= 1;
            self.piece += 1;
            let (buffer, start, len) = match &selection.shape {
                Shape::Whole => (piece, 0, buffers[piece].len),
                Shape::Ranges(ranges) => {
                    let (buffer, range) = &ranges[piece];
                    (*buffer, range.start, range.len())
                }
                &Shape::Blocks { len, ref numbers } => {
                    let buffer = self.buffer;
                    (self.piece, self.buffer) = match self.by_buffer {
                        true if piece + 1 == numbers.len() => (0, buffer + 1),
                        true => (piece + 1, buffer),
                        false if buffer + 1 == buffers.len() => (piece + 1, 0),
                        false => (piece, buffer + 1),
                    };
                    (buffer, numbers[piece] * len, len)
                }
                &Shape::Rows { width, pitch } => (0, piece * pitch, width),
            };
            self.rest = Run { buffer, start, len };
        }
        self.rest.len > 0
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> Run {
        let front = Run { len, ..self.rest };
        self.rest.start += len;
        self.rest.len -= len;
        front
    }
}

/// Cuts two ends of the same length into pairs of runs of equal length, none of them empty.
///
/// The host has about 80 ns for each piece of 4 KiB if it is to stay ahead of the link. So this is
/// one flat loop, with everything that it calls inlined.
#[inline(always)]
pub(super) fn for_each_pair(
    a: &Layout<'_>,
    b: &Layout<'_>,
    mut visit: impl FnMut(Run, Run) -> Result<()>,
) -> Result<()> {
    // Blocks with consecutive numbers are neighbours within each buffer, so they can be merged
    // only if they come one after the other.
    let by_buffer = a.block_geometry().is_some() && a.block_geometry() == b.block_geometry();
    let (mut a, mut b) = (Cursor::new(a, by_buffer), Cursor::new(b, by_buffer));
    while a.refill() && b.refill() {
        let len = a.rest.len.min(b.rest.len);
        visit(a.take(len), b.take(len))?;
    }
    Ok(())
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

    fn random(rng: &mut fastrand::Rng) -> (Vec<Span>, Selection) {
        let kind = rng.u8(..4);
        let count = if kind == 3 { 1 } else { rng.usize(..4) };
        let spans = (0..count).map(|_| Span::new(0, rng.usize(..40))).collect();
        let pieces = 0..rng.usize(..5);
        let range = |rng: &mut fastrand::Rng| {
            let start = rng.usize(..20);
            (
                rng.usize(..3),
                start..(start + rng.usize(..8)).saturating_sub(1),
            )
        };
        let shape = match kind {
            0 => Shape::Whole,
            1 => Shape::Ranges(pieces.map(|_| range(rng)).collect()),
            2 => Shape::Blocks {
                len: rng.usize(..4),
                numbers: pieces.map(|_| rng.usize(..6)).collect(),
            },
            _ => Shape::Rows {
                width: rng.usize(..4),
                pitch: rng.usize(..7),
            },
        };
        (spans, Selection::new(shape))
    }

    /// The (buffer, index) of each element, worked out from the documented meaning of the shape.
    fn model(layout: &Layout<'_>) -> Option<Vec<(usize, usize)>> {
        let lens: Vec<_> = layout.buffers.iter().map(|span| span.len).collect();
        let ranges: Vec<_> = match layout.selection.shape.clone() {
            Shape::Whole => lens.iter().map(|&len| 0..len).enumerate().collect(),
            Shape::Ranges(ranges) => ranges,
            Shape::Blocks { len: 0, .. } => return None,
            Shape::Blocks { numbers, .. } if lens.is_empty() && !numbers.is_empty() => return None,
            Shape::Blocks { len, numbers } => (numbers.iter())
                .flat_map(|n| (0..lens.len()).map(move |b| (b, n * len..(n + 1) * len)))
                .collect(),
            Shape::Rows { width, pitch } if width == 0 || pitch < width => return None,
            Shape::Rows { width, pitch } => (0..lens[0])
                .step_by(pitch)
                .map(|start| (0, start..start + width))
                .filter(|(_, row)| row.end <= lens[0])
                .collect(),
        };
        let fits =
            |(b, r): &(usize, Range<usize>)| r.start <= r.end && Some(&r.end) <= lens.get(*b);
        let elements = |(buffer, range): (usize, Range<usize>)| range.map(move |at| (buffer, at));
        (ranges.iter().all(fits)).then(|| ranges.into_iter().flat_map(elements).collect())
    }

    #[test]
    fn checks_and_pairs_agree_with_a_list_of_elements() {
        let (mut rng, mut paired) = (fastrand::Rng::with_seed(9), 0);
        for _ in 0..60_000 {
            let [(a, of_a), (b, of_b)] = [(); 2].map(|()| random(&mut rng));
            let [a, b] =
                [(a, &of_a), (b, &of_b)].map(|(buffers, selection)| Layout { buffers, selection });
            let (left, right) = (model(&a), model(&b));
            assert_eq!(a.checked_len().ok(), left.as_ref().map(Vec::len), "{a:?}");
            let Some(left) = left else { continue };
            let distinct = std::collections::BTreeSet::from_iter(&left).len();
            assert_eq!(a.check_disjoint().is_ok(), distinct == left.len(), "{a:?}");

            let Some(right) = right.filter(|right| right.len() == left.len()) else {
                continue;
            };
            let mut found = Vec::new();
            let visit = |x: Run, y: Run| {
                assert!(x.len == y.len && x.len > 0);
                let pair = |i| ((x.buffer, x.start + i), (y.buffer, y.start + i));
                found.extend((0..x.len).map(pair));
                Ok(())
            };
            for_each_pair(&a, &b, visit).unwrap();
            let mut expected: Vec<_> = left.into_iter().zip(right).collect();
            found.sort_unstable();
            expected.sort_unstable();
            assert_eq!(found, expected, "{a:?} {b:?}");
            paired += usize::from(!found.is_empty());
        }
        assert!(paired > 100, "{paired}");
    }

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
            let (buffers, selection) = (vec![Span::new(0, 1 << 31)], &Selection::new(shape));
            let error = Layout { buffers, selection }.check_disjoint().unwrap_err();
            assert_eq!(error.piece(), Some(900_000));
            assert!(error.to_string().contains("overlaps piece 17 "), "{error}");
        }
    }
}
