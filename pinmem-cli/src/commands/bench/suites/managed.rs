//! Copies of managed memory that cross the link.
//!
//! Managed pages move to whichever side used them last, so a copy that is merely repeated stays
//! within the GPU. Here each timed copy starts with the pages at the far end from its destination.

use std::hint::black_box;

use anyhow::Result;

use crate::commands::bench::{buffers::BufferPair, timing::Case};
use crate::report::id::{Direction, Id, MemoryKind};

/// Managed memory moves in pages of at least this size, so one write to each moves it all.
const PAGE: usize = 4096;

pub(crate) fn one_way(pair: &BufferPair, direction: Direction) -> Case<'_> {
    let id = Id::Copy(direction, MemoryKind::Managed);
    let copy = move || {
        pair.copy(direction)?;
        if direction == Direction::Down {
            move_to_host(pair);
        }
        Ok(())
    };
    Case::prepared(id, move || place(pair, direction), copy).fills(pair.destination(direction))
}

/// `concurrent` says whether the host may use managed memory while the GPU is busy.
pub(crate) fn both<'a>(up: &'a BufferPair, down: &'a BufferPair, concurrent: bool) -> Case<'a> {
    let prepare = || place(up, Direction::Up).and_then(|()| place(down, Direction::Down));
    Case::prepared(Id::CopyBoth(MemoryKind::Managed), prepare, move || {
        if concurrent {
            return up.exchange(down, || move_to_host(down));
        }
        up.exchange(down, || ())?;
        move_to_host(down);
        Ok(())
    })
}

/// Puts the pages where a copy in this direction finds them when it has the whole way to go.
fn place(pair: &BufferPair, direction: Direction) -> Result<()> {
    match direction {
        Direction::Up => move_to_host(pair),
        // A download first takes the pages that it overwrites to the GPU. That is no part of the
        // download's cost, so an untimed copy does it beforehand.
        Direction::Down => pair.copy(Direction::Down)?,
    }
    Ok(())
}

/// Writes to each page, which moves it to the host and leaves the GPU no copy.
fn move_to_host(pair: &BufferPair) {
    for byte in pair.host.borrow_mut().iter_mut().step_by(PAGE) {
        *byte = black_box(*byte);
    }
}
