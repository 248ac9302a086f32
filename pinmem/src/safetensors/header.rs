//! The start of a safetensors file: eight bytes of length, and then that much JSON.
//!
//! The `safetensors` crate parses and validates the JSON. It wants a whole file in memory for the
//! rest, so the checks against the file's size are here.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError};
use serde_json::Value;

use crate::error::{Error, ErrorKind, Result};

/// The longest header that the `safetensors` crate reads or writes.
pub(super) const LONGEST: u64 = 100_000_000;

/// The one key of a header that is not a tensor's name.
pub(super) const METADATA_KEY: &str = "__metadata__";

const LENGTH_BYTES: usize = size_of::<u64>();

/// Says which file an error concerns.
pub(super) fn in_file(path: &Path, error: Error) -> Error {
    error.within(format_args!("{path:?}"))
}

/// Says which tensor an error concerns.
pub(super) fn in_tensor(name: &str, error: Error) -> Error {
    error.within(format_args!("tensor {name:?}"))
}

/// An error for a file's contents. A parser's message may quote them, so it is made printable.
pub(super) fn malformed(problem: impl Display) -> Error {
    let printable = |c: char| if c.is_control() { '\u{fffd}' } else { c };
    let message: String = problem.to_string().chars().map(printable).collect();
    Error::new(ErrorKind::InvalidData, message)
}

/// Opens a regular file, and gives its size. Opening a pipe could block for ever, so it looks first.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    let failed = |cause| Error::io("open", cause);
    if !fs::metadata(path).map_err(failed)?.is_file() {
        return Err(Error::invalid(
            "it is not a regular file; name a `.safetensors` file, or the `.index.json` of shards",
        ));
    }
    let file = File::open(path).map_err(failed)?;
    let size = file.metadata().map_err(failed)?.len();
    Ok((file, size))
}

/// Reads the header of a file of `size` bytes, and gives it with the offset of the data.
pub(super) fn read(mut file: &File, size: u64) -> Result<(Metadata, u64)> {
    const TRUNCATED: &str = "the file is truncated, so fetch it again";
    let mut read = |to: &mut [u8]| match file.read_exact(to) {
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(malformed(format_args!(
            "its {size} bytes end inside the header; {TRUNCATED}"
        ))),
        result => result.map_err(|cause| Error::io("read", cause)),
    };
    let mut len = [0; LENGTH_BYTES];
    read(&mut len)?;
    let len = u64::from_le_bytes(len);
    if len > LONGEST {
        return Err(malformed(format_args!(
            "it is no safetensors file, since its header would have {len} bytes; \
             it may be a pickle, or a Git LFS pointer to the real file"
        )));
    }
    let mut json = vec![0; len.min(size) as usize];
    read(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json).map_err(|cause| {
        let general = || malformed(format_args!("its header is not valid: {cause}"));
        find_culprit(&json).unwrap_or_else(general)
    })?;

    let start = LENGTH_BYTES as u64 + len;
    let (found, needed) = (size.saturating_sub(start), header.data_len() as u64);
    if found == needed {
        return Ok((header, start));
    }
    let end = |name: &String| header.info(name).map_or(0, |it| it.data_offsets.1 as u64);
    let sizes = format!("the header describes {needed} bytes of data and the file has {found}");
    Err(
        match header.offset_keys().iter().find(|it| end(it) > found) {
            Some(name) => in_tensor(name, malformed(format_args!("{sizes}; {TRUNCATED}"))),
            None => malformed(format_args!(
                "{sizes}, so there is more after the last tensor"
            )),
        },
    )
}

/// The bytes of a tensor, unless they overflow or are no whole number.
pub(super) fn bytes_of(dtype: Dtype, shape: &[usize]) -> Option<usize> {
    let elements = shape
        .iter()
        .try_fold(1usize, |n, &len| n.checked_mul(len))?;
    let bits = elements.checked_mul(dtype.bitsize())?;
    bits.is_multiple_of(8).then_some(bits / 8)
}

/// Most of the parser's errors name no tensor. This goes through a header that it refused one
/// tensor at a time, to find the one at fault.
fn find_culprit(json: &[u8]) -> Option<Error> {
    let mut entries: BTreeMap<String, Value> = serde_json::from_slice(json).ok()?;
    entries.remove(METADATA_KEY);
    let mut tensors = Vec::new();
    for (name, entry) in entries {
        let info: TensorInfo = match serde_json::from_value(entry) {
            Ok(info) => info,
            Err(cause) => return Some(in_tensor(&name, malformed(cause))),
        };
        let (dtype, shape, (start, end)) = (info.dtype, &info.shape, info.data_offsets);
        if bytes_of(dtype, shape).is_none_or(|bytes| end.checked_sub(start) != Some(bytes)) {
            let problem = format!("{dtype} {shape:?} does not fit bytes {start} to {end}");
            return Some(in_tensor(&name, malformed(problem)));
        }
        tensors.push((name, info));
    }
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let Err(SafeTensorError::InvalidOffset(name)) = Metadata::new(None, tensors) else {
        return None;
    };
    let problem = malformed("its data does not start where that of the tensor before it ends");
    Some(in_tensor(&name, problem))
}

/// The bytes that go before the data of these tensors, which are in the order of their offsets.
pub(super) fn encode(
    metadata: &HashMap<String, String>,
    tensors: Vec<(String, TensorInfo)>,
) -> Result<Vec<u8>> {
    let refused = |cause: &dyn Display| Error::invalid(format!("there can be no header: {cause}"));
    let metadata = (!metadata.is_empty()).then(|| metadata.clone());
    let header = Metadata::new(metadata, tensors).map_err(|cause| refused(&cause))?;
    let mut json = serde_json::to_vec(&header).map_err(|cause| refused(&cause))?;
    // Readers map the file and view tensors in place, so the data starts aligned for any type.
    json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
    if json.len() as u64 > LONGEST {
        return Err(refused(&"the names and metadata take over 100 MB"));
    }
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
