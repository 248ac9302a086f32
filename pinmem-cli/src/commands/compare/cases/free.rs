//! Freeing: wrong pointers, and the other API's memory.

use super::{Case, KIB, MIB, OWN_BLOCK};
use crate::commands::compare::api::{AllocCall, Api};
use crate::commands::compare::blocked::CaseResult;
use crate::commands::compare::fixture::Fixture;

const ARGUMENT: &str = "Free only live allocations, by their first byte: error handling written \
                        for one API is wrong for the other.";
const MIXING: &str = "Free memory through the API that allocated it.";

pub(super) const CASES: &[Case] = &[
    Case::new("free/null", "free a null pointer", ARGUMENT, |fixture| {
        Ok(fixture.free(0)?.to_string())
    }),
    Case::new(
        "free/through-driver",
        "free this API's memory with cuMemFreeHost",
        MIXING,
        |fixture| across(fixture, fixture.api, Api::Driver(fixture.gpu.driver)),
    ),
    Case::new(
        "free/from-driver",
        "free cuMemHostAlloc's memory with this API",
        MIXING,
        |fixture| across(fixture, Api::Driver(fixture.gpu.driver), fixture.api),
    ),
    Case::new(
        "free/interior",
        "free from the middle of an allocation",
        ARGUMENT,
        |fixture| {
            let address = fixture.alloc(OWN_BLOCK, AllocCall::Flags(0))?;
            Ok(fixture.free(address + 4 * KIB)?.to_string())
        },
    ),
    Case::new(
        "free/pageable",
        "free ordinary memory",
        ARGUMENT,
        |fixture| {
            let address = fixture.pageable(4 * KIB);
            Ok(fixture.free(address)?.to_string())
        },
    ),
    Case::new(
        "free/registered",
        "free registered memory",
        ARGUMENT,
        |fixture| {
            let address = fixture.pageable(MIB);
            fixture.must_register(address, MIB)?;
            Ok(fixture.free(address)?.to_string())
        },
    ),
    Case::new("free/twice", "free a second time", ARGUMENT, |fixture| {
        let address = fixture.alloc(OWN_BLOCK, AllocCall::Flags(0))?;
        fixture.free(address)?.or_blocked("freeing")?;
        Ok(fixture.free(address)?.to_string())
    }),
];

fn across(fixture: &mut Fixture, allocator: Api, freer: Api) -> CaseResult<String> {
    let address = fixture.through(allocator, |fixture| {
        fixture.alloc(OWN_BLOCK, AllocCall::Flags(0))
    })?;
    Ok(fixture
        .through(freer, |fixture| fixture.free(address))?
        .to_string())
}
