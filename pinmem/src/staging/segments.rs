//! Lays many ranges end to end, so that one job moves them as if they were one.
//!
//! A job sees only positions in its list of segments. The list knows which host memory or file,
//! and which device memory, each position stands for.

use std::collections::HashMap;
use std::ops::Range;

use super::copy::{DisjointSlice, Gather, Stores};
use super::file::OpenFile;
use super::io::Outcome;
use crate::api::Direction;
use crate::error::Error;
use crate::memory::Span;

/// The host's end of a range.
pub(super) enum Host<'a> {
    Slice(&'a [u8]),
    Slices(Gather<'a>),
    SliceMut(DisjointSlice<'a>),
    /// A file, and the offset in it.
    File(OpenFile<'a>, u64),
    /// A reader or writer, which the calling thread brings to the job itself.
    Caller,
}

/// One range to move, whose ends have been checked.
pub(super) struct Segment<'a> {
    /// Its number among the caller's ranges.
    pub index: usize,
    pub direction: Direction,
    pub host: Host<'a>,
    /// Its length is in bytes.
    pub device: Span,
    /// Its position, which the list sets.
    pub start: usize,
}

impl Segment<'_> {
    fn end(&self) -> usize {
        self.start + self.device.len
    }

    /// The block size of its file, if that is open for direct I/O.
    pub fn block(&self) -> Option<usize> {
        self.file()?.0.block
    }

    fn file(&self) -> Option<(&OpenFile<'_>, u64)> {
        match &self.host {
            Host::File(file, offset) => Some((file, *offset)),
            _ => None,
        }
    }
}

/// An error, and the number of the range that it concerns, if it concerns one.
pub(super) struct RangeError {
    pub index: Option<usize>,
    pub error: Error,
}

impl From<Error> for RangeError {
    fn from(error: Error) -> Self {
        Self { index: None, error }
    }
}

impl RangeError {
    pub fn new(index: usize, error: Error) -> Self {
        let index = Some(index);
        Self { index, error }
    }
}

/// Segments of one direction in the caller's order. There is at least one, and none is empty.
pub(super) struct SegmentList<'a> {
    segments: Vec<Segment<'a>>,
    /// Rises with each change of direction. An empty range changes it too but makes no list, so two
    /// neighbouring lists of one direction may still have to run in order.
    phase: usize,
}

/// Sorts segments into lists, in the order of each list's first segment.
///
/// The kernel lets one thread at a time write a file, so each file that is written gets a list of
/// its own. Anything else can be shared out among threads, so the rest make one list, until the
/// direction changes. A range may read what an earlier one wrote, so no list reaches across that.
pub(super) fn into_lists(segments: Vec<Segment<'_>>) -> Result<Vec<SegmentList<'_>>, RangeError> {
    let (mut lists, mut open) = (Vec::<SegmentList<'_>>::new(), HashMap::new());
    let (mut direction, mut phase) = (None, 0);
    for mut segment in segments {
        if direction.replace(segment.direction) != Some(segment.direction) {
            open.clear();
            phase += 1;
        }
        if segment.device.len == 0 {
            continue;
        }
        let file = segment.file();
        let written = file.filter(|_| segment.direction == Direction::Download);
        let key = written.map(|(file, _)| file.identity);
        let number = *open.entry(key).or_insert(lists.len());
        let mut start = lists.get(number).map_or(0, SegmentList::len);
        if let Some(((_, offset), block)) = file.zip(segment.block()) {
            // A list's positions are aligned as the ring is. This gap aligns them as the file is.
            start += (offset as usize).wrapping_sub(start) % block;
        }
        segment.start = start;
        match lists.get_mut(number) {
            Some(list) => list.segments.push(segment),
            None => lists.push(SegmentList {
                segments: vec![segment],
                phase,
            }),
        }
    }
    let written = lists.iter().filter(|list| list.writes_a_file());
    written
        .into_iter()
        .try_for_each(SegmentList::refuse_overlaps)?;
    Ok(lists)
}

impl<'a> SegmentList<'a> {
    /// The positions, gaps included.
    pub fn len(&self) -> usize {
        self.segments.last().map_or(0, Segment::end)
    }

    pub fn direction(&self) -> Direction {
        self.segments[0].direction
    }

    pub fn first_index(&self) -> usize {
        self.segments[0].index
    }

    pub fn writes_a_file(&self) -> bool {
        self.direction() == Direction::Download && self.segments[0].file().is_some()
    }

    /// Whether the two lists write separate files, and neither has to wait for the other.
    pub fn may_run_beside(&self, other: &Self) -> bool {
        self.phase == other.phase && self.writes_a_file() && other.writes_a_file()
    }

    pub fn has_a_file(&self) -> bool {
        self.segments.iter().any(|it| it.file().is_some())
    }

    /// The bytes of data at these positions.
    pub fn bytes_in(&self, positions: Range<usize>) -> usize {
        let runs = self.runs(positions, |_, _| true);
        runs.map(|(_, run)| run.len()).sum()
    }

    /// The copies that move these positions: each one's device address and its own positions.
    pub fn copies(&self, positions: Range<usize>) -> impl Iterator<Item = (u64, Range<usize>)> {
        let joined = |a: &Segment<'_>, b: &Segment<'_>| {
            let (a, b) = (a.device, b.device);
            a.allocation == b.allocation && a.address + a.len as u64 == b.address
        };
        self.runs(positions, joined)
            .map(|(first, run)| (first.device.address + (run.start - first.start) as u64, run))
    }

    /// Does the CPU's part for these positions, whose place in the ring is `ring`.
    ///
    /// # Safety
    /// No other call for any of these positions runs at the same time.
    #[allow(unsafe_code)]
    pub unsafe fn handle(
        &self,
        positions: Range<usize>,
        ring: &mut [u8],
        stores: Stores,
    ) -> Outcome {
        let joined = |a: &Segment<'_>, b: &Segment<'_>| match (a.file(), b.file()) {
            (Some((file, offset)), Some((next, next_offset))) => {
                std::ptr::eq(file.file, next.file)
                    && offset.checked_add(a.device.len as u64) == Some(next_offset)
            }
            _ => false,
        };
        for (first, run) in self.runs(positions.clone(), joined) {
            let (before, skipped) = (run.start - positions.start, run.start - first.start);
            let ring = &mut ring[before..before + run.len()];
            let range = skipped..skipped + run.len();
            match &first.host {
                Host::Slice(from) => stores.copy(ring, &from[range]),
                Host::Slices(gather) => gather.read(skipped, ring, stores),
                // SAFETY: each position stands for a byte of its own, so the caller's promise holds
                // for the slice too.
                Host::SliceMut(to) => unsafe { to.with(range, |to| stores.copy(to, ring)) },
                Host::File(file, offset) => {
                    // The system refuses an offset that is too far, and the largest is one.
                    let offset = offset.saturating_add(skipped as u64);
                    let outcome = match first.direction {
                        Direction::Upload => file.read(offset, ring, stores),
                        Direction::Download => file.write(offset, ring),
                    };
                    outcome.map_err(|failure| failure.after(before))?;
                }
                Host::Caller => unreachable!("the caller handles a reader or writer"),
            }
        }
        Ok(())
    }

    /// Says in which range, and how far into it, a job that stopped at `position` can be resumed.
    pub fn error_at(&self, position: usize, error: Error) -> RangeError {
        let segment = &self.segments[self.segments.partition_point(|it| it.end() <= position)];
        let offset = position.saturating_sub(segment.start);
        RangeError::new(segment.index, error.at(offset, segment.device.len))
    }

    /// Cuts `positions` into runs of segments that touch and are `joined`, and gives each run's
    /// first segment and its share of the positions.
    fn runs(
        &self,
        positions: Range<usize>,
        joined: impl Fn(&Segment<'a>, &Segment<'a>) -> bool,
    ) -> impl Iterator<Item = (&Segment<'a>, Range<usize>)> {
        let rest = &self.segments[self
            .segments
            .partition_point(|it| it.end() <= positions.start)..];
        let within = &rest[..rest.partition_point(|it| it.start < positions.end)];
        let runs = within.chunk_by(move |a, b| a.end() == b.start && joined(a, b));
        runs.map(move |run| {
            let (start, end) = (run[0].start, run[run.len() - 1].end());
            (&run[0], start.max(positions.start)..end.min(positions.end))
        })
    }

    /// The borrow checker keeps destinations in memory apart, but it cannot see into a file.
    fn refuse_overlaps(&self) -> Result<(), RangeError> {
        let place = |it: &Segment<'_>| Some((it.file()?.1, it.device.len as u64, it.index));
        let mut places: Vec<_> = self.segments.iter().filter_map(place).collect();
        places.sort_unstable();
        for (&(start, len, a), &(next, _, b)) in places.iter().zip(&places[1..]) {
            if next - start < len {
                let other = a.min(b);
                let message = format!("it overlaps piece {other} at byte {next} of their file");
                return Err(RangeError::new(a.max(b), Error::invalid(message)));
            }
        }
        Ok(())
    }
}
