//! The host ranges that pinmem registers in pieces. CUDA knows each piece as a range of its own and
//! refuses a copy from one into the next, so such a copy has to be cut where the pieces meet.

use std::iter;
use std::ops::Range;

use crate::sync::{Mutex, lock};

/// A range, cut at every `piece` bytes from `origin`, which is at or before its start.
#[derive(Clone, Debug, PartialEq)]
struct Grid {
    range: Range<usize>,
    origin: usize,
    piece: usize,
}

impl Grid {
    /// Where the piece that holds `address` ends.
    fn end_of_piece(&self, address: usize) -> usize {
        let rest = self.piece - (address - self.origin) % self.piece;
        address.saturating_add(rest).min(self.range.end)
    }
}

static GRIDS: Mutex<Vec<Grid>> = Mutex::new(Vec::new());

/// Keeps a range listed as one that is in pieces, until it is dropped. Copies of a shared slice can
/// start at any time, so it must outlast every piece, at both ends.
pub(crate) struct Piecewise(Grid);

impl Piecewise {
    /// Pieces have `piece` bytes (not zero), rounded up to a whole number of pages. They meet
    /// between pages, so that no page is pinned twice.
    pub fn new(range: Range<usize>, piece: usize, page: usize) -> Self {
        let grid = Grid {
            origin: range.start - range.start % page,
            piece: piece.checked_next_multiple_of(page).unwrap_or(usize::MAX),
            range,
        };
        lock(&GRIDS).push(grid.clone());
        Self(grid)
    }

    /// Where the piece that holds `address` ends.
    pub fn end_of_piece(&self, address: usize) -> usize {
        self.0.end_of_piece(address)
    }
}

impl Drop for Piecewise {
    fn drop(&mut self) {
        let mut grids = lock(&GRIDS);
        let index = grids.iter().position(|grid| *grid == self.0);
        index.map(|index| grids.swap_remove(index));
    }
}

/// Cuts `range` where pieces meet, if all of it lies in memory that is in pieces and it has a part
/// in more than one of them.
pub(crate) fn cut_at_pieces(range: Range<usize>) -> Option<impl Iterator<Item = Range<usize>>> {
    let covers = |grid: &&Grid| grid.range.start <= range.start && range.end <= grid.range.end;
    // Two threads can try to register one shared slice. Until CUDA has refused one of them, there
    // is no telling whose pieces are pinned, so the range is cut for both.
    let grids: Vec<Grid> = lock(&GRIDS).iter().filter(covers).cloned().collect();
    let Range { start, end } = range;
    let part_from = move |at: usize| {
        let ends = grids.iter().map(|grid| grid.end_of_piece(at));
        (at < end).then(|| at..ends.fold(end, usize::min))
    };
    let first = part_from(start).filter(|first| first.end < end)?;
    Some(iter::successors(Some(first), move |last| {
        part_from(last.end)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_cut_exactly_where_its_pieces_meet() {
        const PAGE: usize = 8;
        let mut rng = fastrand::Rng::with_seed(11);
        for _ in 0..3000 {
            let (start, len, piece) = (rng.usize(..40), rng.usize(1..200), rng.usize(1..60));
            let listed = Piecewise::new(start..start + len, piece, PAGE);
            let (from, to) = (rng.usize(..240), rng.usize(..240));
            let found = cut_at_pieces(from..to).map(Vec::from_iter);

            let (origin, piece) = (start / PAGE * PAGE, piece.div_ceil(PAGE) * PAGE);
            let mut edges = vec![from];
            edges.extend((origin..to).step_by(piece).filter(|&edge| edge > from));
            edges.push(to);
            let inside = start <= from && to <= start + len;
            let parts = edges.windows(2).map(|pair| pair[0]..pair[1]).collect();
            assert_eq!(found, (inside && edges.len() > 2).then_some(parts));

            drop(listed);
            assert!(cut_at_pieces(from..to).is_none());
        }
        let whole = Piecewise::new(3..100, usize::MAX, PAGE);
        assert_eq!(whole.end_of_piece(3), 100);
    }
}
