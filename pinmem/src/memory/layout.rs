//! The one description of an end of a copy: which bytes it stands for, and where they are.
//!
//! Streams, batches, plans and the saver all work from it. It knows neither CUDA nor the memory.
#![cfg_attr(not(feature = "staging"), allow(dead_code))]

use std::fs::File;
use std::ops::Range;
use std::{ptr, slice};

use super::selection::{Preference, Selection, Shape};
use crate::api::Piece;
use crate::error::{Error, ErrorKind, Result};

/// What an address is an address in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Home {
    #[default]
    Host,
    /// A plain shared slice, which someone may have registered for a while.
    SharedHost,
    /// Device memory, with an address that only spans of its allocation have in common. CUDA refuses
    /// a copy that runs from one allocation into the next, so only such spans can be merged.
    Device(u64),
    /// The `File` at this exposed address.
    File(usize),
    /// A reader or a writer, which the caller of a stager brings to the job itself.
    Caller,
}

impl Home {
    pub fn file(file: &File) -> Self {
        Self::File(ptr::from_ref(file).expose_provenance())
    }
}

/// Consecutive bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Span {
    pub home: Home,
    pub address: u64,
    pub bytes: usize,
}

impl Span {
    pub fn addresses(self) -> Range<usize> {
        self.address as usize..self.address as usize + self.bytes
    }

    pub fn is_on_device(self) -> bool {
        matches!(self.home, Home::Device(_))
    }

    /// The `bytes` that start `skipped` bytes into it.
    #[inline(always)]
    pub fn part(mut self, skipped: usize, bytes: usize) -> Self {
        // Only an offset in a file can be this large, and the system refuses the largest.
        self.address = self.address.saturating_add(skipped as u64);
        Self { bytes, ..self }
    }

    /// A copy of it to `dest`.
    #[inline(always)]
    pub fn to(self, dest: Self) -> Piece {
        let (to, from, bytes) = (dest.address, self.address, self.bytes);
        Piece { to, from, bytes }
    }
}

/// One range, rows, or many ranges, all in bounds. They stand for their bytes laid end to end.
/// Public in name only, since the methods of a sealed trait return it.
#[derive(Debug)]
pub struct Layout<'a> {
    buffers: Buffers,
    /// The caller's list is not turned into spans ahead of time: that would keep the link idle.
    pub(crate) selection: &'a Selection,
    /// The size of an element, and how many there are. Only checks and messages need them.
    pub(crate) item: usize,
    pub(crate) len: usize,
}

#[derive(Debug)]
enum Buffers {
    One(Span),
    Many(Vec<Span>),
}

impl<'a> Layout<'a> {
    /// One range of `len` elements of `item` bytes.
    #[inline]
    pub(crate) fn range(home: Home, address: u64, len: usize, item: usize) -> Self {
        static WHOLE: Selection = Selection::new(Shape::Whole);
        let bytes = len * item;
        let buffers = Buffers::One(Span {
            home,
            address,
            bytes,
        });
        Self {
            buffers,
            selection: &WHOLE,
            item,
            len,
        }
    }

    /// One range of `len` elements of `T`.
    #[inline]
    pub(crate) fn of<T>(home: Home, address: u64, len: usize) -> Self {
        Self::range(home, address, len, size_of::<T>())
    }

    /// A slice that other references may lead to as well.
    pub(crate) fn of_shared<T>(slice: &[T]) -> Self {
        let address = slice.as_ptr().expose_provenance() as u64;
        Self::of::<T>(Home::SharedHost, address, slice.len())
    }

    /// What `selection` picks from `buffers`, each of which is one range of `item`-sized elements.
    pub(crate) fn select(
        selection: &'a Selection,
        item: usize,
        buffers: impl ExactSizeIterator<Item = Result<Self>>,
    ) -> Result<Self> {
        let mut spans = Vec::with_capacity(buffers.len());
        let mut lens = Vec::with_capacity(buffers.len());
        for buffer in buffers {
            let buffer = buffer.map_err(|error| match selection.shape {
                Shape::Whole => error.in_piece(spans.len()),
                _ => error,
            })?;
            spans.push(buffer.span());
            lens.push(buffer.len);
        }
        let (buffers, len) = (Buffers::Many(spans), selection.count(&lens, item)?);
        Ok(Self {
            buffers,
            selection,
            item,
            len,
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * self.item
    }

    /// The whole buffers that its bytes lie in.
    #[inline]
    pub(crate) fn buffers(&self) -> &[Span] {
        match &self.buffers {
            Buffers::One(span) => slice::from_ref(span),
            Buffers::Many(spans) => spans,
        }
    }

    /// Its first buffer, which for one range is all of it.
    #[inline]
    pub(crate) fn span(&self) -> Span {
        self.buffers().first().copied().unwrap_or_default()
    }

    pub(crate) fn is_one_range(&self) -> bool {
        matches!(self.buffers, Buffers::One(_))
    }

    /// If it is rows, their width and their pitch in bytes.
    pub(crate) fn rows(&self) -> Option<(usize, usize)> {
        let bytes = |elements: usize| elements.saturating_mul(self.item);
        match self.selection.shape {
            Shape::Rows { width, pitch } => Some((bytes(width), bytes(pitch))),
            _ => None,
        }
    }

    /// Its spans in the order of their bytes, each with the index of its buffer. Some may be empty.
    /// With `by_buffer`, blocks come a buffer at a time instead.
    #[inline(always)]
    pub(crate) fn spans(&self, by_buffer: bool) -> impl Iterator<Item = (usize, Span)> {
        let (buffers, shape, item) = (self.buffers(), &self.selection.shape, self.item);
        let count = match shape {
            _ if item == 0 => 0,
            Shape::Whole | Shape::TooMany => buffers.len(),
            Shape::Ranges(ranges) => ranges.len(),
            Shape::Blocks { numbers, .. } => numbers.len() * buffers.len(),
            Shape::Rows { width, .. } => self.len / width,
        };
        // The next block's place in the list, and its buffer. A division for each would be too slow.
        let mut next = (0, 0);
        (0..count).map(
            #[inline(always)]
            move |piece| {
                let (buffer, start, len) = match shape {
                    Shape::Whole | Shape::TooMany => return (piece, buffers[piece]),
                    Shape::Ranges(ranges) => {
                        let (buffer, range) = &ranges[piece];
                        (*buffer, range.start, range.len())
                    }
                    &Shape::Blocks { len, ref numbers } => {
                        let (block, buffer) = next;
                        next = match by_buffer {
                            true if block + 1 == numbers.len() => (0, buffer + 1),
                            true => (block + 1, buffer),
                            false if buffer + 1 == buffers.len() => (block + 1, 0),
                            false => (block, buffer + 1),
                        };
                        (buffer, numbers[block] * len, len)
                    }
                    &Shape::Rows { width, pitch } => (0, piece * pitch, width),
                };
                (buffer, buffers[buffer].part(start * item, len * item))
            },
        )
    }

    /// Each buffer that is to be filled with a value first, and the bytes of that value.
    pub(crate) fn fills(&self) -> impl Iterator<Item = (Span, &[u8])> {
        let buffers = self.buffers().iter().filter(|span| span.bytes > 0);
        buffers.map_while(|&span| Some((span, self.selection.fill.as_deref()?)))
    }

    /// What a copy between it and `other` should prefer.
    pub(crate) fn preference_with(&self, other: &Layout<'_>) -> Preference {
        self.selection.preference.max(other.selection.preference)
    }

    /// One range of as many elements as it has, for an end that has no length of its own.
    pub(crate) fn as_many_at(&self, home: Home, address: u64) -> Self {
        Self::range(home, address, self.len, self.item)
    }

    /// Checks that it can be copied to `dest`.
    #[inline]
    pub(crate) fn check_fits(&self, dest: &Layout<'_>) -> Result<()> {
        let (from, to) = (self.len, dest.len);
        // Elements of no size must be as many too. Those of a checkpoint's two ends differ in type.
        if self.bytes() == dest.bytes() && (from == to || self.item != dest.item) {
            return Ok(());
        }
        let in_pieces = !self.is_one_range() || !dest.is_one_range();
        let in_all = if in_pieces { " in all" } else { "" };
        let message = format!(
            "the source has {from} elements{in_all} but the destination has {to}; \
             narrow the longer one with `Part::new`, by slicing it or by leaving out pieces"
        );
        Err(Error::new(ErrorKind::LengthMismatch, message))
    }
}

/// Cuts two ends of the same length into pairs of spans of equal length, none of them empty. Each
/// comes with the index of its buffer.
///
/// The host has about 80 ns for each piece of 4 KiB if it is to stay ahead of the link. So this is
/// one flat loop, with everything that it calls inlined.
#[inline(always)]
pub(crate) fn for_each_pair(
    a: &Layout<'_>,
    b: &Layout<'_>,
    mut visit: impl FnMut([Span; 2], [usize; 2]) -> Result<()>,
) -> Result<()> {
    // Blocks with consecutive numbers are neighbours within each buffer, so they can be merged only
    // if they come one after the other. That pairs the same bytes if both ends are cut alike.
    let geometry = |end: &Layout<'_>| match end.selection.shape {
        Shape::Blocks { len, .. } => Some((len, end.buffers().len())),
        _ => None,
    };
    let by_buffer = geometry(a).is_some() && geometry(a) == geometry(b);
    let (mut others, mut other, mut other_buffer) = (b.spans(by_buffer), Span::default(), 0);
    for (buffer, mut rest) in a.spans(by_buffer) {
        while rest.bytes > 0 {
            while other.bytes == 0 {
                (other_buffer, other) = others.next().expect("the ends have the same length");
            }
            let bytes = rest.bytes.min(other.bytes);
            let pair = [rest.part(0, bytes), other.part(0, bytes)];
            visit(pair, [buffer, other_buffer])?;
            rest = rest.part(bytes, rest.bytes - bytes);
            other = other.part(bytes, other.bytes - bytes);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lengths of some buffers, and what to pick from them.
    fn random(rng: &mut fastrand::Rng) -> (Vec<usize>, Selection) {
        let kind = rng.u8(..4);
        let count = if kind == 3 { 1 } else { rng.usize(..4) };
        let lens = (0..count).map(|_| rng.usize(..40)).collect();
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
        (lens, Selection::new(shape))
    }

    /// The (buffer, index) of each element, worked out from the documented meaning of the shape.
    fn model((lens, selection): &(Vec<usize>, Selection)) -> Option<Vec<(usize, usize)>> {
        let ranges: Vec<_> = match selection.shape.clone() {
            Shape::Whole => lens.iter().map(|&len| 0..len).enumerate().collect(),
            Shape::Ranges(ranges) => ranges,
            Shape::Blocks { len: 0, .. } | Shape::TooMany => return None,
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

    /// With elements of two bytes, in buffers that all start at address 0.
    fn select((lens, selection): &(Vec<usize>, Selection)) -> Option<Layout<'_>> {
        let buffer = |&len| Ok(Layout::range(Home::Host, 0, len, 2));
        Layout::select(selection, 2, lens.iter().map(buffer)).ok()
    }

    #[test]
    fn checks_and_pairs_agree_with_a_list_of_elements() {
        let (mut rng, mut paired) = (fastrand::Rng::with_seed(9), 0);
        for _ in 0..60_000 {
            let ends = [(); 2].map(|()| random(&mut rng));
            let ([a, b], [left, right]) = (ends.each_ref().map(select), ends.each_ref().map(model));
            assert_eq!(
                a.as_ref().map(|a| a.len),
                left.as_ref().map(Vec::len),
                "{ends:?}"
            );
            let Some((a, left)) = a.zip(left) else {
                continue;
            };
            let distinct = std::collections::BTreeSet::from_iter(&left).len();
            assert_eq!(
                a.selection.check_disjoint().is_ok(),
                distinct == left.len(),
                "{a:?}"
            );

            let Some((b, right)) = b.zip(right).filter(|(b, _)| b.len == a.len) else {
                continue;
            };
            let mut found = Vec::new();
            let visit = |spans: [Span; 2], buffers: [usize; 2]| {
                let [x, y] = [0, 1].map(|end| (buffers[end], spans[end]));
                assert!(x.1.bytes == y.1.bytes && x.1.bytes > 0);
                let element =
                    |(buffer, span): (usize, Span), i| (buffer, span.address as usize / 2 + i);
                found.extend((0..x.1.bytes / 2).map(|i| (element(x, i), element(y, i))));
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
}
