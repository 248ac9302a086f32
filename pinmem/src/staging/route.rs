//! Sorts the entries of a plan into routes. A job sees only the positions of its route.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::ptr;

use super::file::{FileFacts, OpenFile};
use super::track::Track;
use super::tuning::{ALIGN, ALIGNED_FROM};
use crate::api::Direction;
use crate::batch::VECTOR;
use crate::error::{Error, Result};
use crate::memory::layout::for_each_pair;
use crate::memory::selection::Preference;
use crate::memory::{Home, Layout, Span};

/// Says in an error which entry it concerns.
pub(crate) type Name<'a> = &'a dyn Fn(Error, usize) -> Error;

/// Entries of one direction in the caller's order. There is at least one, and none is empty.
#[derive(Default)]
pub(super) struct Route {
    pub direction: Direction,
    pub writes_a_file: bool,
    /// Rises with each change of direction. An empty entry changes it too but makes no route, so two
    /// neighbouring routes of one direction may still have to run in order.
    phase: usize,
    pub near: Track,
    pub far: Track,
    /// Whether any near end is a file, and whether one is a reader or a writer.
    pub reaches_a_file: bool,
    pub reaches_caller: bool,
    /// Whether any far end is host memory.
    pub reaches_host: bool,
    /// Whether a far end is `Pieces` or `Rows`.
    pub scattered: bool,
    /// The number and the positions of each entry.
    entries: Vec<(usize, Range<usize>)>,
}

impl Route {
    /// The positions, gaps included.
    pub fn len(&self) -> usize {
        self.entries
            .last()
            .map_or(0, |(_, positions)| positions.end)
    }

    /// The entry that has `position`, or follows the gap that has it.
    pub fn entry_at(&self, position: usize) -> &(usize, Range<usize>) {
        &self.entries[self.entries.partition_point(|it| it.1.end <= position)]
    }

    /// Whether the two write separate files, and neither has to wait for the other.
    pub fn may_run_beside(&self, other: &Self) -> bool {
        self.phase == other.phase && self.writes_a_file && other.writes_a_file
    }
}

/// A plan's routes, in the order of each one's first entry, and what else running them needs.
///
/// The kernel lets one thread at a time write a file, so each file that is written gets a route of
/// its own. Anything else can be shared out among threads, so the rest make one route, until the
/// direction changes. An entry may read what an earlier one wrote, so no route reaches across that.
#[derive(Default)]
pub(crate) struct Routes<'a> {
    pub(super) routes: Vec<Route>,
    /// By the address of the `File`.
    pub(super) files: BTreeMap<usize, OpenFile<'a>>,
    /// Device memory to fill with a value before any route starts.
    pub(super) fills: Vec<(Span, Vec<u8>)>,
    /// The copies within the GPU, each from one span to another. They need no ring.
    pub(super) within: Vec<[Span; 2]>,
    /// What any end has asked for holds for the whole plan.
    pub(super) preference: Preference,
    pub(super) has_direct_file: bool,
    /// As for the plan.
    pub(super) at_rest: bool,
    /// The bytes of all entries.
    pub(super) bytes: usize,
    /// The number by which errors know the copies that are added next. It must never fall.
    pub entry: usize,
    /// Device memory that nobody will read. A far end that starts where this ends takes it along, and
    /// so joins the end before it. Thousands of small tensors then need no batch.
    pub padding: Span,
    direction: Option<Direction>,
    phase: usize,
    /// The routes of this phase, by the identity of the file that they write.
    open: BTreeMap<Option<(u64, u64)>, usize>,
}

impl<'a> Routes<'a> {
    /// Checks and adds a copy. Its ends are those of endpoints that the plan holds.
    pub fn add(&mut self, from: &Layout<'_>, to: &Layout<'_>, direction: Direction) -> Result<()> {
        from.check_fits(to)?;
        let (near, far) = (direction.host_end(from, to), direction.host_end(to, from));
        self.bytes = (self.bytes.checked_add(to.bytes()))
            .filter(|&bytes| bytes <= isize::MAX as usize)
            .ok_or_else(|| Error::invalid("the plan's pieces overflow the address space"))?;
        (self.fills).extend(to.fills().map(|(span, value)| (span, value.to_vec())));
        self.preference = self.preference.max(from.preference_with(to));
        if direction == Direction::Within {
            return for_each_pair(from, to, |pair, _| {
                self.within.push(pair);
                Ok(())
            });
        }
        if self.direction.replace(direction) != Some(direction) {
            self.open.clear();
            self.phase += 1;
        }
        let file = self.inspect(near.buffers(), direction)?;
        if far.bytes() == 0 {
            return Ok(());
        }
        let written = file.filter(|_| direction == Direction::Download);
        let number = self.open.entry(written.map(|file| file.identity));
        let number = *number.or_insert(self.routes.len());
        if number == self.routes.len() {
            self.routes.push(Route {
                direction,
                writes_a_file: written.is_some(),
                phase: self.phase,
                ..Route::default()
            });
        }
        let route = &mut self.routes[number];
        let mut start = route.len();
        if let Some(block) = file.and_then(|file| file.block) {
            // A route's positions are aligned as the ring is. This gap aligns them as the file is.
            start += (near.span().address as usize).wrapping_sub(start) % block;
        } else if start > 0
            && self.padding.part(self.padding.bytes, far.bytes()) == far.span()
            && far.is_one_range()
            && far.span().is_on_device()
        {
            route.far.push_span(start, self.padding);
            start += self.padding.bytes;
        } else if start > 0 && far.bytes() >= ALIGNED_FROM && far.span().is_on_device() {
            start += (far.span().address as usize).wrapping_sub(start) % VECTOR;
        }
        route.near.push(start, near);
        route.far.push(start, far);
        route.reaches_a_file |= file.is_some();
        route.reaches_caller |= near.span().home == Home::Caller;
        route.reaches_host |= !far.span().is_on_device();
        route.scattered |= !far.is_one_range();
        route.entries.push((self.entry, start..start + far.bytes()));
        Ok(())
    }

    /// Adds an upload of `len` elements of host memory that is laid already, as the only copy.
    pub(super) fn add_gathered(&mut self, near: Track, len: usize, to: &Layout<'_>) -> Result<()> {
        let stand_in = Layout::range(Home::SharedHost, 0, len, to.item);
        self.add(&stand_in, to, Direction::Upload)?;
        if let [route] = &mut self.routes[..] {
            route.near = near;
        }
        Ok(())
    }

    /// Looks at those of a near end's buffers that are files, once each, and gives the first.
    fn inspect(&mut self, buffers: &[Span], direction: Direction) -> Result<Option<FileFacts>> {
        let mut first = None;
        for span in buffers {
            // The buffers of one end are all files or none.
            let Home::File(address) = span.home else {
                break;
            };
            // SAFETY: the endpoint borrows the file, and the plan holds it for `'a`.
            let file = unsafe { &*ptr::with_exposed_provenance(address) };
            let file = match self.files.entry(address) {
                Entry::Occupied(known) => known.get().facts,
                Entry::Vacant(new) => new.insert(OpenFile::inspect(file)?).facts,
            };
            self.has_direct_file |= file.block.is_some();
            if file.appends && direction == Direction::Download {
                return Err(Error::invalid(
                    "a file open for appending takes no write at an offset; use `download_writer`",
                ));
            }
            first = first.or(Some(file));
        }
        Ok(first)
    }

    /// What the ring must be aligned to, so that it suits every file.
    pub(super) fn align(&self) -> usize {
        (self.files.values().filter_map(|file| file.facts.block)).fold(ALIGN, usize::max)
    }

    /// The borrow checker keeps destinations in memory apart, but it cannot see into a file.
    pub(super) fn refuse_overlaps(&self, name: Name<'_>) -> Result<()> {
        let mut places = Vec::new();
        for route in self.routes.iter().filter(|route| route.writes_a_file) {
            for (position, span) in route.near.spans(0..route.len()) {
                let file = (route.phase, self.file(span).map(|file| file.facts.identity));
                places.push((file, span.address, span.bytes as u64, position, route));
            }
        }
        places.sort_unstable_by_key(|&(file, start, ..)| (file, start));
        for pair in places.windows(2) {
            let ((file, start, len, at, a), (next_file, next, _, next_at, b)) = (pair[0], pair[1]);
            if file == next_file && next - start < len {
                let a = a.entry_at(at + (next - start) as usize).0;
                let b = b.entry_at(next_at).0;
                let message = match a.min(b) {
                    _ if a == b => format!("it would write byte {next} of its file twice"),
                    other => format!("it overlaps piece {other} at byte {next} of their file"),
                };
                return Err(name(Error::invalid(message), a.max(b)));
            }
        }
        Ok(())
    }

    /// The file that `span` is in, if it is in one.
    pub(super) fn file(&self, span: Span) -> Option<&OpenFile<'a>> {
        match span.home {
            Home::File(address) => self.files.get(&address),
            _ => None,
        }
    }
}
