//! Which memory can be registered, and why the rest cannot.

use std::ops::Range;

use cuda_sys::driver::CUresult;

use crate::api::INVALID_VALUE;
use crate::api::pinned_ranges;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::flags::RegisterFlags;
use crate::os::mappings;
use crate::os::maps::Mapping;
use crate::size::Size;

const ALTERNATIVES: &str = "map it shared and read-only (memmap2's `Mmap::map`), \
    copy it into a `PinnedBuffer`, or upload it with a `Stager`";

/// The flags to give the driver for a read-only registration, and the mappings under it, or why it
/// must not be tried.
pub(super) fn check_read_only(
    device: &Device,
    range: &Range<usize>,
    flags: RegisterFlags,
) -> Result<(RegisterFlags, Vec<Mapping>)> {
    let mappings = mappings::overlapping(range).map_err(|cause| {
        Error::io("read", cause).note(
            "/proc/self/maps is needed to rule out a mapping that hangs the driver; mount /proc",
        )
    })?;
    // Such a GPU obeys the protection of the host's own pages, so it needs no flag for any memory.
    if device.context.device.uses_host_page_tables {
        return Ok((
            flags - RegisterFlags::READ_ONLY,
            mappings.unwrap_or_default(),
        ));
    }
    let supported = device.capabilities().read_only_registration;
    let flags = read_only_flags(mappings.as_deref(), supported, flags)?;
    Ok((flags, mappings.unwrap_or_default()))
}

fn read_only_flags(
    mappings: Option<&[Mapping]>,
    supported: bool,
    flags: RegisterFlags,
) -> Result<RegisterFlags> {
    let all = mappings.unwrap_or_default();
    let private_file = all.iter().find(|m| m.on_disk && !m.shared);
    let needs_flag = mappings.is_none() || all.iter().any(|m| !m.writable || m.is_page_cache());
    match (private_file, needs_flag) {
        (Some(Mapping { path, .. }), true) => Err(Error::invalid(format!(
            "the range is in a private read-only mapping of {path:?} (as constants in a program \
             are), and registering that hangs the driver; {ALTERNATIVES}"
        ))),
        (None, true) if !supported => Err(Error::unsupported(
            "this GPU cannot register read-only memory; \
             copy it into a `PinnedBuffer`, or upload it with a `Stager`",
        )),
        (None, true) => Ok(flags),
        // The driver refuses a read-only and a writable registration that share a page, as
        // neighbours on the heap do. Writable memory registers without the flag, and our types
        // still keep copies from writing it, so the flag is left out.
        (_, false) => Ok(flags - RegisterFlags::READ_ONLY),
    }
}

pub(super) fn note_size(error: Error, bytes: usize) -> Error {
    error.note(format_args!("asked to pin {}", Size::of(bytes)))
}

/// Replaces the advice to free memory where the size of a registration is what was refused.
pub(super) fn add_size_cause(error: Error, bytes: usize) -> Error {
    /// Driver 580 answers a registration of this size or more with "out of memory".
    const TOO_LARGE: u64 = 512 << 30;
    if error.kind() != ErrorKind::OutOfMemory || (bytes as u64) < TOO_LARGE {
        return error;
    }
    error
        .note("some drivers, 580 among them, refuse one registration of 512 GiB or more, whatever is free")
        .advise("pin it as several registrations, with `in_pieces(32 << 20)` on `AllocOptions` or `RegisterOptions`")
}

/// The statuses by which a GPU or a system forbids registration, however much memory is free.
/// A GPU can claim registration and still answer so, as under confidential computing.
pub const REGISTRATION_REFUSALS: [CUresult; 3] = [
    CUresult::CUDA_ERROR_NOT_SUPPORTED,
    CUresult::CUDA_ERROR_NOT_PERMITTED,
    CUresult::CUDA_ERROR_OPERATING_SYSTEM,
];

pub(super) fn is_registration_forbidden(error: &Error) -> bool {
    let registering = error.call().is_some_and(|call| call.contains("Register"));
    registering
        && REGISTRATION_REFUSALS
            .iter()
            .any(|s| error.code() == Some(s.0 as i32))
}

/// Adds the cause to the driver's bare refusal to register `range`.
pub(super) fn add_cause(
    error: Error,
    device: &Device,
    range: &Range<usize>,
    flags: RegisterFlags,
) -> Error {
    if is_registration_forbidden(&error) {
        return error.note(
            "this GPU or system does not allow the memory to be registered; \
             copy it into a `PinnedBuffer`, or upload it with a `Stager`",
        );
    }
    if error.code() != Some(INVALID_VALUE) && error.kind() != ErrorKind::AlreadyPinned {
        return error;
    }
    let pinned = |at| {
        device
            .pointer_info(at as *const u8)
            .is_ok_and(|info| info.is_pinned())
    };
    let overlap = match pinned_ranges::overlapping(range) {
        Some((held, origin)) => Some(format!(
            "{:#x}..{:#x}, which pinmem holds ({origin:?})",
            held.start, held.end
        )),
        None if error.kind() == ErrorKind::AlreadyPinned
            || pinned(range.start)
            || pinned(range.end - 1) =>
        {
            // A range is listed only after CUDA has pinned it, and may be released again by now.
            let owners = "another library has pinned, or that another thread held for a moment";
            Some(format!("memory that {owners}"))
        }
        None => None,
    };
    if let Some(overlap) = overlap {
        return error.with_kind(ErrorKind::AlreadyPinned).note(format_args!(
            "the range overlaps {overlap}; use it as it is, or release that first"
        ));
    }
    let mappings = mappings::overlapping(range).ok().flatten();
    match mappings.and_then(|mappings| mapping_problem(&mappings, range, flags)) {
        Some(cause) => error.note(cause),
        None => error,
    }
}

/// What in `mappings` keeps `range` from being registered with `flags`, if anything does.
fn mapping_problem(
    mappings: &[Mapping],
    range: &Range<usize>,
    flags: RegisterFlags,
) -> Option<String> {
    let mut covered = range.start;
    for mapping in mappings {
        if mapping.range.start > covered || !mapping.readable {
            break;
        }
        covered = mapping.range.end;
        if flags.contains(RegisterFlags::READ_ONLY) {
            continue;
        }
        if !mapping.writable {
            return Some("the memory is mapped read-only; register it as read-only".to_owned());
        }
        if mapping.is_page_cache() {
            let path = &mapping.path;
            return Some(format!(
                "Linux does not pin a shared writable mapping of a disk file ({path:?}); \
                 map it copy-on-write, put it on tmpfs, {ALTERNATIVES}"
            ));
        }
    }
    (covered < range.end).then(|| {
        format!("nothing readable is mapped at {covered:#x}; check the pointer and length")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ_ONLY: RegisterFlags = RegisterFlags::READ_ONLY;

    fn mapping(access: &str, file: bool) -> Mapping {
        Mapping {
            range: 0x1000..0x2000,
            readable: true,
            writable: access.contains('w'),
            shared: access.contains('s'),
            on_disk: file,
            path: "/data/w".to_owned(),
            ..Mapping::default()
        }
    }

    #[test]
    fn a_private_file_mapping_never_meets_the_read_only_flag() {
        let vet = |all: &[Mapping], supported| {
            read_only_flags(Some(all), supported, READ_ONLY).map_err(|e| e.kind())
        };
        assert_eq!(
            vet(&[mapping("rp", true)], true),
            Err(ErrorKind::InvalidInput)
        );
        assert_eq!(
            vet(&[mapping("rwp", true), mapping("rp", false)], true),
            Err(ErrorKind::InvalidInput)
        );
        assert_eq!(
            vet(&[mapping("rwp", true)], true),
            Ok(RegisterFlags::empty())
        );
        assert_eq!(
            vet(&[mapping("rwp", false)], true),
            Ok(RegisterFlags::empty())
        );
        assert_eq!(vet(&[mapping("rs", true)], true), Ok(READ_ONLY));
        assert_eq!(vet(&[mapping("rp", false)], true), Ok(READ_ONLY));
        assert_eq!(
            vet(&[mapping("rs", true)], false),
            Err(ErrorKind::Unsupported)
        );
        assert_eq!(
            vet(&[mapping("rwp", false)], false),
            Ok(RegisterFlags::empty())
        );
    }

    #[test]
    fn each_refused_mapping_has_its_own_cause() {
        let cause = |access, end| {
            mapping_problem(
                &[mapping(access, true)],
                &(0x1000..end),
                RegisterFlags::empty(),
            )
        };
        assert!(
            cause("rs", 0x2000)
                .unwrap()
                .contains("register it as read-only")
        );
        assert!(cause("rws", 0x2000).unwrap().contains("shared writable"));
        assert!(cause("rwp", 0x2001).unwrap().contains("mapped at 0x2000"));
        assert_eq!(cause("rwp", 0x2000), None);
    }
}
