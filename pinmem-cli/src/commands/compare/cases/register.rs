//! Pinning memory that the program already has.

use super::{ARGUMENT, Case, KIB, MIB, OWN_BLOCK, describe};
use crate::commands::compare::api::{AllocCall, MAPPED, PORTABLE, READ_ONLY};
use crate::commands::compare::blocked::CaseResult;
use crate::commands::compare::fixture::Fixture;

const FLAGS: &str = "The same registration gives different memory: read the flags back and ask \
                     for the device pointer instead of assuming them.";
const RANGES: &str = "Register whole pages, once each, and keep every copy inside one \
                      registration: the APIs track ranges differently.";

/// Where the unaligned registration of [`unaligned`] starts in its page, and its length.
const OFFSET: usize = 100;
const LENGTH: usize = 1000;

const fn flags<const FLAGS_ASKED: u32>(id: &'static str, title: &'static str) -> Case {
    Case::new(id, title, FLAGS, |fixture| {
        register_with(fixture, FLAGS_ASKED)
    })
}

pub(super) const CASES: &[Case] = &[
    flags::<0>(
        "register/default",
        "cuMemHostRegister, cudaHostRegister with no flags",
    ),
    flags::<MAPPED>("register/mapped", "register mapped"),
    flags::<READ_ONLY>("register/read-only", "register read-only"),
    flags::<PORTABLE>("register/portable", "register portable"),
    flags::<{ PORTABLE | MAPPED }>("register/portable+mapped", "register portable and mapped"),
    Case::new(
        "register/unaligned",
        "register 1000 bytes inside a page",
        RANGES,
        |fixture| {
            let page = fixture.pageable(4 * KIB);
            register(fixture, page + OFFSET, LENGTH, 0)
        },
    ),
    Case::new(
        "register/same-page",
        "register other bytes of a registered page",
        RANGES,
        |fixture| second(fixture, 2 * KIB, LENGTH),
    ),
    Case::new(
        "register/twice",
        "register the same range twice",
        RANGES,
        |fixture| second(fixture, OFFSET, LENGTH),
    ),
    Case::new(
        "register/overlapping",
        "register a range that overlaps another",
        RANGES,
        |fixture| second(fixture, OFFSET + LENGTH / 2, LENGTH),
    ),
    Case::new(
        "register/enclosing",
        "register a range around another",
        RANGES,
        |fixture| second(fixture, 0, 4 * KIB),
    ),
    Case::new(
        "register/flag-0x100",
        "register with an unknown flag",
        ARGUMENT,
        |fixture| register_with(fixture, 0x100),
    ),
    Case::new(
        "register/null",
        "register a null pointer",
        ARGUMENT,
        |fixture| register(fixture, 0, 4 * KIB, 0),
    ),
    Case::new("register/zero", "register 0 bytes", ARGUMENT, |fixture| {
        let address = fixture.pageable(4 * KIB);
        register(fixture, address, 0, 0)
    }),
    Case::new(
        "register/allocated",
        "register memory that CUDA allocated",
        ARGUMENT,
        |fixture| {
            let address = fixture.alloc(OWN_BLOCK, AllocCall::Flags(0))?;
            register(fixture, address, OWN_BLOCK, 0)
        },
    ),
    Case::new(
        "query/same-page",
        "ask about the byte before a registration",
        RANGES,
        |fixture| {
            let page = unaligned(fixture)?;
            describe(fixture, page + OFFSET - 1)
        },
    ),
    Case::new("unregister/registered", "unregister", ARGUMENT, |fixture| {
        let page = unaligned(fixture)?;
        Ok(fixture.unregister(page + OFFSET)?.to_string())
    }),
    Case::new(
        "unregister/interior",
        "unregister from the middle",
        ARGUMENT,
        |fixture| {
            let page = unaligned(fixture)?;
            Ok(fixture.unregister(page + OFFSET + LENGTH / 2)?.to_string())
        },
    ),
    Case::new(
        "unregister/allocated",
        "unregister memory that CUDA allocated",
        ARGUMENT,
        |fixture| {
            let address = fixture.alloc(OWN_BLOCK, AllocCall::Flags(0))?;
            Ok(fixture.unregister(address)?.to_string())
        },
    ),
    Case::new(
        "unregister/pageable",
        "unregister ordinary memory",
        ARGUMENT,
        |fixture| {
            let address = fixture.pageable(4 * KIB);
            Ok(fixture.unregister(address)?.to_string())
        },
    ),
    Case::new(
        "copy/same-page",
        "copy other bytes of a registered page",
        RANGES,
        |fixture| {
            let page = unaligned(fixture)?;
            upload(fixture, page + 2 * KIB, LENGTH)
        },
    ),
    Case::new(
        "copy/past-registration",
        "copy past the end of a registration",
        RANGES,
        |fixture| {
            let address = fixture.pageable(2 * MIB);
            fixture.must_register(address, MIB)?;
            upload(fixture, address, 2 * MIB)
        },
    ),
    Case::new(
        "copy/two-registrations",
        "copy across two registrations",
        RANGES,
        |fixture| {
            let address = fixture.pageable(2 * MIB);
            fixture.must_register(address, MIB)?;
            fixture.must_register(address + MIB, MIB)?;
            upload(fixture, address, 2 * MIB)
        },
    ),
];

fn register(fixture: &mut Fixture, address: usize, bytes: usize, flags: u32) -> CaseResult<String> {
    match fixture.register(address, bytes, flags)? {
        status if status.is_success() => describe(fixture, address),
        status => Ok(status.to_string()),
    }
}

fn register_with(fixture: &mut Fixture, flags: u32) -> CaseResult<String> {
    let address = fixture.pageable(MIB);
    register(fixture, address, MIB, flags)
}

/// Registers part of a page, and returns the page.
fn unaligned(fixture: &mut Fixture) -> CaseResult<usize> {
    let page = fixture.pageable(4 * KIB);
    fixture.must_register(page + OFFSET, LENGTH)?;
    Ok(page)
}

fn second(fixture: &mut Fixture, offset: usize, bytes: usize) -> CaseResult<String> {
    let page = unaligned(fixture)?;
    Ok(fixture.register(page + offset, bytes, 0)?.to_string())
}

fn upload(fixture: &mut Fixture, address: usize, bytes: usize) -> CaseResult<String> {
    let target = fixture.gpu.device_memory(bytes)?;
    Ok(fixture.upload(&target, address)?.to_string())
}
