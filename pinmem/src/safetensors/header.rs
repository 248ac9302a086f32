//! The start of a safetensors file: eight bytes of length, and then that much JSON.
//!
//! The `safetensors` crate's own parser buffers the JSON at many times its size, names no tensor in
//! most errors, and writes metadata in a random order. So only its types are used here.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::de::{MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserializer, Serializer};

use super::errors::{in_tensor, malformed};
use crate::error::{Error, Result};

/// The longest header that the `safetensors` crate reads or writes. An index has the same limit.
pub(super) const LONGEST: u64 = 100_000_000;

/// The one key of a header that is not a tensor's name.
pub(super) const METADATA_KEY: &str = "__metadata__";

pub(super) const LENGTH_BYTES: usize = size_of::<u64>();

const TRUNCATED: &str = "the file is truncated, so fetch it again";

#[derive(Default)]
pub(super) struct Header {
    pub metadata: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, TensorInfo>,
}

/// Reads the JSON of a file of `size` bytes.
pub(super) fn read(mut file: impl Read, size: u64) -> Result<Vec<u8>> {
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
            "it is no safetensors file, since its header would have {len} bytes and the limit is \
             100 MB; it may be a pickle, or a Git LFS pointer to the real file"
        )));
    }
    let mut json = vec![0; len.min(size) as usize];
    read(&mut json).map(|()| json)
}

/// Parses a header, and checks that its tensors fill the `data_bytes` after it exactly.
pub(super) fn parse(json: &[u8], data_bytes: u64) -> Result<Header> {
    let invalid =
        |cause: &dyn fmt::Display| malformed(format_args!("its header is not valid: {cause}"));
    let json = str::from_utf8(json).map_err(|cause| invalid(&cause))?;
    let (mut parser, mut culprit) = (serde_json::Deserializer::from_str(json), None);
    let header = parser.deserialize_map(HeaderVisitor(&mut culprit));
    let header = header.and_then(|header| parser.end().map(|()| header));
    let header = header.map_err(|cause| match culprit {
        Some(name) => in_tensor(&name, invalid(&cause)),
        None => invalid(&cause),
    })?;
    check_offsets(&header.tensors, data_bytes).map(|()| header)
}

/// If a tensor's entry cannot be parsed, it leaves that tensor's name.
struct HeaderVisitor<'a>(&'a mut Option<String>);

impl<'de> Visitor<'de> for HeaderVisitor<'_> {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Header, M::Error> {
        let mut header = Header::default();
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                header.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
                continue;
            }
            let info = map
                .next_value()
                .inspect_err(|_| *self.0 = Some(name.clone()))?;
            header.tensors.insert(name, info);
        }
        Ok(header)
    }
}

fn check_offsets(tensors: &BTreeMap<String, TensorInfo>, found: u64) -> Result<()> {
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let mut needed = 0;
    for (name, info) in &tensors {
        let (dtype, shape, (start, end)) = (info.dtype, &info.shape, info.data_offsets);
        if bytes_of(dtype, shape).is_none_or(|bytes| end.checked_sub(start) != Some(bytes)) {
            let problem = malformed(format_args!(
                "bytes {start} to {end} do not fit {dtype} {shape:?}"
            ));
            return Err(in_tensor(name, problem));
        }
        if start as u64 != needed {
            let problem = "its data does not start where that of the tensor before it ends";
            return Err(in_tensor(name, malformed(problem)));
        }
        needed = end as u64;
    }
    if found == needed {
        return Ok(());
    }
    let sizes = format!("the header describes {needed} bytes of data and the file has {found}");
    let cut_short = tensors.iter().find(|it| it.1.data_offsets.1 as u64 > found);
    Err(match cut_short {
        Some((name, _)) => in_tensor(name, malformed(format_args!("{sizes}; {TRUNCATED}"))),
        None => malformed(format_args!(
            "{sizes}, so there is more after the last tensor"
        )),
    })
}

/// The bytes of a tensor, unless they overflow or are no whole number.
pub(super) fn bytes_of(dtype: Dtype, shape: &[usize]) -> Option<usize> {
    let elements = shape
        .iter()
        .try_fold(1usize, |n, &len| n.checked_mul(len))?;
    let bits = elements.checked_mul(dtype.bitsize())?;
    bits.is_multiple_of(8).then_some(bits / 8)
}

/// The bytes that go before the data of these tensors, which are in the order of their offsets.
pub(super) fn encode<'a>(
    metadata: &BTreeMap<String, String>,
    tensors: impl Iterator<Item = (&'a str, TensorInfo)>,
) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    let write = || {
        let mut serializer = serde_json::Serializer::new(&mut json);
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry(METADATA_KEY, metadata)?;
        for (name, info) in tensors {
            map.serialize_entry(name, &info)?;
        }
        map.end()
    };
    write().map_err(Error::other)?;
    // Readers map the file and view tensors in place, so the data starts aligned for any type.
    json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
    if json.len() as u64 > LONGEST {
        return Err(Error::invalid(
            "the names and metadata take over 100 MB, the limit of a header; save more shards",
        ));
    }
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
