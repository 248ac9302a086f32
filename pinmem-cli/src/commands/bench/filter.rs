//! `--only` and `--skip`: which results a run is to give.

use serde::{Deserialize, Serialize};

use crate::args::bench::{Args, Suite};
use crate::exit::Exit;
use crate::report::id::{
    BatchMethod, Direction, Id, LIVE_LEASES, Load, MemoryKind, PinMethod, Style,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Filter {
    only: Vec<String>,
    skip: Vec<String>,
}

impl Filter {
    /// Refuses a pattern that matches no result of `suites`, since it is probably misspelt.
    pub fn new(args: &Args, suites: &[Suite]) -> anyhow::Result<Self> {
        let known: Vec<_> = suites.iter().flat_map(|&suite| ids_of(suite)).collect();
        for pattern in args.only.iter().chain(&args.skip) {
            if !known.iter().any(|&id| matches(pattern, id)) {
                return Err(Exit::Usage.because(format_args!(
                    "{pattern:?} matches no result of these suites; give an id such as {}, or \
                     its start, with * for any one part",
                    known[0]
                )));
            }
        }
        Ok(Self {
            only: args.only.clone(),
            skip: args.skip.clone(),
        })
    }

    pub fn wants(&self, id: Id) -> bool {
        let any = |patterns: &[String]| patterns.iter().any(|pattern| matches(pattern, id));
        match id {
            Id::AnyCopy(kind) => self.wants_any(copies_of(kind)),
            Id::AnyReplace => self.wants_any(replacements()),
            _ => (self.only.is_empty() || any(&self.only)) && !any(&self.skip),
        }
    }

    pub fn wants_any(&self, ids: impl IntoIterator<Item = Id>) -> bool {
        ids.into_iter().any(|id| self.wants(id))
    }
}

/// Whether the id starts with the pattern's parts, of which `*` stands for any one.
fn matches(pattern: &str, id: Id) -> bool {
    let id = id.to_string();
    let mut parts = id.split('/');
    let mut wanted = pattern.trim_end_matches('/').split('/');
    wanted.all(|wanted| {
        parts
            .next()
            .is_some_and(|part| wanted == "*" || wanted == part)
    })
}

/// Every result that a suite can give.
pub(crate) fn ids_of(suite: Suite) -> Vec<Id> {
    use MemoryKind::*;
    match suite {
        Suite::Copy => MemoryKind::COMPARED.map(copies_of).concat(),
        Suite::Pin => [pinnings(), ids_of(Suite::Stall)].concat(),
        Suite::Stall => vec![Id::Stall, Id::StallInPieces],
        Suite::Pool => [
            vec![Id::Pool, Id::DriverPool, Id::PoolOverhead],
            replacements(),
        ]
        .concat(),
        Suite::Stage => [stagings(), vec![Id::Gather, Id::GatherEach]].concat(),
        Suite::Load => Load::ALL.map(Id::Load).into(),
        Suite::Batch => both_ways(
            Id::Batch,
            &[&BatchMethod::OF_PIECES[..], &BatchMethod::OF_ROWS].concat(),
        ),
        Suite::Latency => {
            let copies = both_ways(Id::Latency, &[Pageable, Pinned, ZeroCopy]);
            [copies, vec![Id::KernelLatency]].concat()
        }
    }
}

/// The results that `bench copy` gets in its turn for one kind of memory.
pub(crate) fn copies_of(kind: MemoryKind) -> Vec<Id> {
    use MemoryKind::*;
    let mut ids = both_ways(Id::Copy, &[kind]);
    match kind {
        ZeroCopy => ids.extend(both_ways(Id::Styled, &[Style::Lent])),
        _ => ids.push(Id::CopyBoth(kind)),
    }
    if matches!(kind, Pinned | Pageable | WriteCombined) {
        ids.extend([Id::CpuRead(kind), Id::CpuWrite(kind)]);
    }
    if kind == Pinned {
        ids.extend(both_ways(Id::Copy, &[Raw]));
        ids.extend(both_ways(Id::Styled, &Style::OF_COPIES));
        ids.extend(copies_of(ZeroCopy));
    }
    ids
}

pub(crate) fn pinnings() -> Vec<Id> {
    [PinMethod::ALL.map(Id::Pin), PinMethod::ALL.map(Id::Release)].concat()
}

pub(crate) fn replacements() -> Vec<Id> {
    [
        LIVE_LEASES.map(Id::Replace),
        LIVE_LEASES.map(Id::ReplaceRecent),
    ]
    .concat()
}

pub(crate) fn stagings() -> Vec<Id> {
    let mut ids = both_ways(Id::Unstaged, &[MemoryKind::Pinned, MemoryKind::Pageable]);
    ids.extend(Direction::BOTH.map(Id::Stage));
    ids.push(Id::StageFile);
    ids
}

pub(crate) fn both_ways<T: Copy>(id: fn(Direction, T) -> Id, of: &[T]) -> Vec<Id> {
    let both = |&each| Direction::BOTH.map(|direction| id(direction, each));
    of.iter().flat_map(both).collect()
}
