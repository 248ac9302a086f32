//! The questions that `compare` asks. Each is written once, against whichever API the fixture
//! holds.
//!
//! A case returns its outcome as text that holds only what is the same on every run: statuses,
//! flags and verdicts. Times and other noisy figures go to [`Fixture::measure`] and are not
//! compared.

mod alloc;
mod context;
mod cost;
mod free;
mod register;
mod start;
mod wait;

use super::api::{MAPPED, PORTABLE, WRITE_COMBINED};
use super::blocked::CaseResult;
use super::fixture::Fixture;
use crate::size::{GIB, KIB, MIB};

/// The driver packs allocations under 2 MiB into shared blocks, and each then reports its block's
/// flags. One of this size gets a block of its own, and so reports the flags that were asked for.
const OWN_BLOCK: usize = 4 * MIB;
/// What a difference means for the cases that pass a bad argument.
const ARGUMENT: &str =
    "Check this argument yourself: error handling written for one API is wrong for the other.";
/// The most that any case needs pinned at once.
pub(super) const LARGE: usize = 64 * MIB;

#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub id: &'static str,
    /// The call or question, to be read before the outcome.
    pub title: &'static str,
    /// What it means for a program when the columns disagree.
    pub meaning: &'static str,
    /// Must be the first to call CUDA in its process. All others start in the primary context.
    pub first_in_process: bool,
    pub run: fn(&mut Fixture) -> CaseResult<String>,
}

impl Case {
    const fn new(
        id: &'static str,
        title: &'static str,
        meaning: &'static str,
        run: fn(&mut Fixture) -> CaseResult<String>,
    ) -> Self {
        Self {
            id,
            title,
            meaning,
            first_in_process: false,
            run,
        }
    }

    const fn first_in_process(mut self) -> Self {
        self.first_in_process = true;
        self
    }

    pub fn group(&self) -> &'static str {
        self.id.split_once('/').map_or(self.id, |(group, _)| group)
    }
}

/// Every case, in the order in which each column runs them.
pub(super) fn all() -> Vec<Case> {
    [
        start::CASES,
        alloc::CASES,
        register::CASES,
        free::CASES,
        context::CASES,
        wait::CASES,
        cost::CASES,
    ]
    .concat()
}

/// What the API says of an address: its flags, and the address a kernel would use.
fn describe(fixture: &Fixture, address: usize) -> CaseResult<String> {
    let (flags_status, flags) = fixture.api.flags(address)?;
    let (pointer_status, pointer) = fixture.api.device_pointer(address)?;
    if !flags_status.is_success() && flags_status == pointer_status {
        return Ok(format!("not pinned: {flags_status}"));
    }
    let flags = match flags_status.is_success() {
        true => flag_names(flags),
        false => format!("flags: {flags_status}"),
    };
    let pointer = match pointer_status.is_success() {
        true if pointer == address as u64 => "same address on GPU".to_owned(),
        true => "another address on GPU".to_owned(),
        false => format!("device pointer: {pointer_status}"),
    };
    Ok(format!("{flags}, {pointer}"))
}

fn flag_names(flags: u32) -> String {
    let known = [
        (PORTABLE, "portable"),
        (MAPPED, "mapped"),
        (WRITE_COMBINED, "wc"),
    ];
    let mut names: Vec<String> = known
        .iter()
        .filter(|(bit, _)| flags & bit != 0)
        .map(|&(_, name)| name.into())
        .collect();
    match flags & !(PORTABLE | MAPPED | WRITE_COMBINED) {
        0 if names.is_empty() => return "no flags".to_owned(),
        0 => {}
        rest => names.push(format!("{rest:#x}")),
    }
    names.join("+")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ids_are_unique() {
        let ids: HashSet<_> = all().iter().map(|case| case.id).collect();
        assert_eq!(ids.len(), all().len());
    }

    #[test]
    fn no_flag_is_lost_in_naming() {
        assert_eq!(flag_names(0), "no flags");
        assert_eq!(flag_names(7), "portable+mapped+wc");
        assert_eq!(flag_names(0x1a), "mapped+0x18");
    }
}
