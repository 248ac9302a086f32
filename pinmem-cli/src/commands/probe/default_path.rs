//! Tries the library's default buffer at a size where it takes its tuned path. Runs in a child.

use anyhow::Result;
use pinmem::{Device, DeviceBuffer, Origin, PinnedBuffer, PinnedMemory};

use crate::commands::bench::{buffers::ensure_pinned, pattern};
use crate::report::probe::{DefaultPath, Test};
use crate::size::MIB;

/// The size from which the library maps and registers pages itself.
const BYTES: usize = 2 * MIB;

/// `register` is the outcome of the test of registration, which can explain a fallback.
pub(super) fn test(index: u32, register: &Test) -> DefaultPath {
    round_trip(index, register).unwrap_or_else(|error| DefaultPath::Failed(format!("{error:#}")))
}

fn round_trip(index: u32, register: &Test) -> Result<DefaultPath> {
    let device = Device::new(index as usize)?;
    let mut host = PinnedBuffer::zeroed(&device, BYTES)?;
    ensure_pinned(&device, &host[BYTES - 1])?;
    pattern::fill(&mut host);
    pattern::verify(&DeviceBuffer::from_slice(&device, &host)?.to_vec()?, 0)?;

    let can = device.capabilities();
    let why = match register {
        _ if host.origin() == Some(Origin::Pages) => return Ok(DefaultPath::Tuned),
        _ if !can.registration => "this GPU cannot register memory",
        _ if can.unified_addressing && !can.host_pointer_for_registered => {
            "registered memory has another address on this GPU"
        }
        Test::Failed(why) => why,
        _ => "the driver refused to register the pages",
    };
    Ok(DefaultPath::Fallback(why.into()))
}
