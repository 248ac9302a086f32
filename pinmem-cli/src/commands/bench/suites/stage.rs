//! `bench stage`: ordinary memory and files through the stager, beside the copies it replaces.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Write};

use anyhow::Result;
use pinmem::{Stager, StagerOptions};

use super::copy::one_way;
use crate::commands::bench::timing::{Case, Sampler};
use crate::commands::bench::{buffers::BufferPair, pattern, plan::STAGER, session::Session};
use crate::os::limits;
use crate::report::id::{Direction, Id, MemoryKind::Pageable, MemoryKind::Pinned};
use crate::size::KIB;

/// `stage/gather` uploads up to [`PIECES`] pieces of this size, which is that of a page.
const PIECE: usize = 4 * KIB;
const PIECES: usize = 10_000;

pub(super) fn stager_options(session: &Session) -> StagerOptions {
    let mut options = StagerOptions::new();
    if session.plan.stager_bytes() < STAGER {
        options = options.max_bytes(session.plan.stager_bytes());
    }
    if let Some(threads) = session.plan.threads {
        options = options.threads(threads);
    }
    options
}

fn stager(session: &Session) -> Result<RefCell<Stager>> {
    Ok(RefCell::new(stager_options(session).build(session.device)?))
}

pub(crate) fn measure(session: &Session, bytes: usize, with_file: bool) -> Result<()> {
    let sampler = Sampler::new(session, bytes)?;
    let pageable = &BufferPair::new(session.device, Pageable, bytes)?;
    let pinned = &BufferPair::new(session.device, Pinned, bytes)?;
    let (stager, stream) = (&stager(session)?, &pageable.stream);
    let file = with_file.then(|| cached_file(session, &pageable.host.borrow()));
    let file = file.transpose().unwrap_or_else(|error| {
        let why = limits::explain(&error);
        let reason =
            format!("cannot write a temporary file in the folder that TMPDIR names: {why}");
        session.skip(Id::StageFile, reason);
        None
    });
    for direction in Direction::BOTH {
        let slice = Case::new(Id::Stage(direction), move || {
            let (mut host, gpu) = (pageable.host.borrow_mut(), &mut *pageable.gpu.borrow_mut());
            Ok(match direction {
                Direction::Up => stager.borrow_mut().upload(stream, &host[..], gpu),
                Direction::Down => stager.borrow_mut().download(stream, &*gpu, &mut host[..]),
            }?)
        });
        let file = file
            .as_ref()
            .filter(|_| direction == Direction::Up)
            .map(|file| {
                Case::new(Id::StageFile, move || {
                    let gpu = &mut *pageable.gpu.borrow_mut();
                    Ok(stager.borrow_mut().upload_file(stream, file, 0, gpu)?)
                })
            });
        let staged = [slice].into_iter().chain(file);
        let staged = staged.map(|case| {
            case.fills(pageable.destination(direction))
                .threads(session.threads())
        });
        sampler.measure(staged.chain([
            one_way(Id::Unstaged(direction, Pinned), pinned, direction),
            one_way(Id::Unstaged(direction, Pageable), pageable, direction),
        ]))?;
    }
    Ok(())
}

/// A file without a name, just written and so in the page cache.
fn cached_file(session: &Session, data: &[u8]) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    for part in data.chunks(16 << 20) {
        session.heartbeat("writing a temporary file");
        file.write_all(part)?;
    }
    Ok(file)
}

/// Shuffled pieces of ordinary memory as one upload, beside one copy each from pinned memory.
pub(crate) fn gather(session: &Session) -> Result<()> {
    let room = session
        .plan
        .size
        .unwrap_or(usize::MAX)
        .min(session.plan.budget / 4);
    let count = (room / PIECE).min(PIECES);
    if count == 0 {
        session.skip(Id::Gather, "--size is less than one piece of 4 KiB");
        return Ok(());
    }
    let mut offsets: Vec<_> = (0..count).map(|index| index * PIECE).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut offsets);
    let scattered = |kind| {
        let pair = BufferPair::new(session.device, kind, count * PIECE)?;
        for (index, &offset) in offsets.iter().enumerate() {
            pattern::write(
                &mut pair.host.borrow_mut()[offset..][..PIECE],
                index * PIECE,
            );
        }
        anyhow::Ok(pair)
    };
    let (pageable, pinned) = (scattered(Pageable)?, scattered(Pinned)?);
    let stager = stager(session)?;
    let gathered = Case::new(Id::Gather, || {
        let (host, gpu) = (pageable.host.borrow(), &mut *pageable.gpu.borrow_mut());
        let pieces = offsets.iter().map(|&offset| &host[offset..][..PIECE]);
        Ok(stager
            .borrow_mut()
            .upload_gathered(&pageable.stream, pieces, gpu)?)
    });
    let each = Case::new(Id::GatherEach, || pinned.upload_pieces(&offsets, PIECE));
    Sampler::new(session, count * PIECE)?.measure([
        gathered
            .fills(pageable.destination(Direction::Up))
            .threads(session.threads()),
        each.fills(pinned.destination(Direction::Up)),
    ])
}
