//! Allocation: flags, arguments, and what the memory is like.

use super::{ARGUMENT, Case, KIB, LARGE, MIB, OWN_BLOCK, describe};
use crate::commands::compare::api::{AllocCall, MAPPED, PORTABLE, WRITE_COMBINED};
use crate::commands::compare::blocked::CaseResult;
use crate::commands::compare::fixture::Fixture;

const FLAGS: &str = "The same request gives different memory: read the flags back and ask for \
                     the device pointer instead of assuming them.";
const LAYOUT: &str = "Align the memory yourself instead of relying on what one API does.";
const CONTENTS: &str = "Clear new memory yourself instead of relying on what one API does.";

const fn flags<const FLAGS_ASKED: u32>(id: &'static str, title: &'static str) -> Case {
    Case::new(id, title, FLAGS, |fixture| {
        allocate(fixture, OWN_BLOCK, AllocCall::Flags(FLAGS_ASKED))
    })
}

pub(super) const CASES: &[Case] = &[
    Case::new(
        "alloc/plain",
        "cuMemAllocHost, cudaMallocHost",
        FLAGS,
        |fixture| allocate(fixture, OWN_BLOCK, AllocCall::Plain),
    ),
    flags::<0>(
        "alloc/default",
        "cuMemHostAlloc, cudaHostAlloc with no flags",
    ),
    flags::<MAPPED>("alloc/mapped", "allocate mapped"),
    flags::<PORTABLE>("alloc/portable", "allocate portable"),
    flags::<{ PORTABLE | MAPPED }>("alloc/portable+mapped", "allocate portable and mapped"),
    flags::<WRITE_COMBINED>("alloc/wc", "allocate write-combined"),
    flags::<{ MAPPED | WRITE_COMBINED }>("alloc/mapped+wc", "allocate mapped and write-combined"),
    flags::<{ PORTABLE | WRITE_COMBINED }>(
        "alloc/portable+wc",
        "allocate portable and write-combined",
    ),
    flags::<{ PORTABLE | MAPPED | WRITE_COMBINED }>(
        "alloc/portable+mapped+wc",
        "allocate portable, mapped and write-combined",
    ),
    Case::new("alloc/zero", "allocate 0 bytes", ARGUMENT, |fixture| {
        allocate(fixture, 0, AllocCall::Flags(0))
    }),
    Case::new(
        "alloc/plain-zero",
        "cuMemAllocHost, cudaMallocHost of 0 bytes",
        ARGUMENT,
        |fixture| allocate(fixture, 0, AllocCall::Plain),
    ),
    // Both sizes exceed any address space, so the driver refuses them without touching a page.
    Case::new("alloc/2^60", "allocate 2^60 bytes", ARGUMENT, |fixture| {
        allocate(fixture, 1 << 60, AllocCall::Flags(0))
    }),
    Case::new(
        "alloc/size-max",
        "allocate SIZE_MAX bytes",
        ARGUMENT,
        |fixture| allocate(fixture, usize::MAX, AllocCall::Flags(0)),
    ),
    Case::new(
        "alloc/flag-0x8",
        "allocate with registration's read-only flag",
        ARGUMENT,
        |fixture| allocate(fixture, 4 * KIB, AllocCall::Flags(0x8)),
    ),
    Case::new(
        "alloc/flag-0x100",
        "allocate with an unknown flag",
        ARGUMENT,
        |fixture| allocate(fixture, 4 * KIB, AllocCall::Flags(0x100)),
    ),
    Case::new(
        "alloc/portable-beside-default",
        "allocate 4 KiB portable beside a live default allocation",
        FLAGS,
        |fixture| {
            fixture.alloc(4 * KIB, AllocCall::Flags(0))?;
            allocate(fixture, 4 * KIB, AllocCall::Flags(PORTABLE))
        },
    ),
    Case::new(
        "query/interior",
        "ask about the middle of an allocation",
        FLAGS,
        |fixture| {
            let address = fixture.alloc(OWN_BLOCK, AllocCall::Flags(0))?;
            describe(fixture, address + 12_345)
        },
    ),
    Case::new(
        "query/pageable",
        "ask about ordinary memory",
        ARGUMENT,
        |fixture| {
            let address = fixture.pageable(4 * KIB);
            describe(fixture, address)
        },
    ),
    Case::new(
        "memory/granularity",
        "two allocations of 1 byte",
        LAYOUT,
        granularity,
    ),
    Case::new(
        "memory/alignment",
        "where small and large allocations start",
        LAYOUT,
        alignment,
    ),
    Case::new(
        "memory/reuse-small",
        "4 KiB freed and allocated again",
        CONTENTS,
        |fixture| {
            // The driver frees a block with its last small allocation. In a real program others
            // keep the block alive, so one is made here to do the same.
            fixture.alloc(4 * KIB, AllocCall::Flags(0))?;
            reuse(fixture, 4 * KIB)
        },
    ),
    Case::new(
        "memory/reuse-large",
        "64 MiB freed and allocated again",
        CONTENTS,
        |fixture| reuse(fixture, LARGE),
    ),
];

fn allocate(fixture: &mut Fixture, bytes: usize, call: AllocCall) -> CaseResult<String> {
    match fixture.try_alloc(bytes, call)? {
        (status, _) if !status.is_success() => Ok(status.to_string()),
        (_, 0) => Ok("success, null pointer".to_owned()),
        (_, address) => describe(fixture, address),
    }
}

fn granularity(fixture: &mut Fixture) -> CaseResult<String> {
    let first = fixture.alloc(1, AllocCall::Flags(0))?;
    let second = fixture.alloc(1, AllocCall::Flags(0))?;
    // Beyond a page the distance is the operating system's choice, and varies from run to run.
    Ok(match first.abs_diff(second) {
        near if near < 4 * KIB => format!("{near} bytes apart"),
        _ => "4 KiB or more apart".to_owned(),
    })
}

/// One address can be well aligned by luck, so this takes the worst of several. Alignment beyond
/// a page can vary from run to run, so it is recorded as a measurement and not compared.
fn alignment(fixture: &mut Fixture) -> CaseResult<String> {
    let mut worst = |bytes: usize| -> CaseResult<usize> {
        let mut bits = 2 * MIB;
        for _ in 0..8 {
            bits |= fixture.alloc(bytes, AllocCall::Flags(0))?;
        }
        Ok(1 << bits.trailing_zeros())
    };
    let (small, large) = (worst(1)?, worst(OWN_BLOCK)?);
    fixture.measure(
        "alignment of 4 MiB allocations",
        "KiB",
        large as f64 / KIB as f64,
    );
    let name = |alignment: usize| match alignment {
        bytes if bytes < 4 * KIB => format!("{bytes} bytes"),
        _ => "a page".to_owned(),
    };
    Ok(format!(
        "1 byte to {}, 4 MiB to {}",
        name(small),
        name(large)
    ))
}

fn reuse(fixture: &mut Fixture, bytes: usize) -> CaseResult<String> {
    let first = fixture.alloc(bytes, AllocCall::Flags(0))?;
    fixture.bytes(first)?.fill(0xab);
    fixture.free(first)?.or_blocked("freeing")?;
    let second = fixture.alloc(bytes, AllocCall::Flags(0))?;
    let zeroed = fixture
        .bytes(second)?
        .chunks(4 * KIB)
        .all(|page| page == [0; 4 * KIB]);
    Ok(if zeroed { "zeroed" } else { "holds old bytes" }.to_owned())
}
