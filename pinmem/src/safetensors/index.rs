//! The JSON file that says which shard holds each tensor, as Hugging Face's libraries write it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Read};
use std::path::{Component, Path};

use serde::Deserialize;
use serde_json::json;

use super::errors::{in_tensor, malformed};
use super::header::LONGEST;
use crate::error::{Error, Result};

/// Each tensor's name, and the path of its shard from the index's folder.
pub(super) type WeightMap = BTreeMap<String, String>;

/// All else in the file is skipped, and takes no memory.
#[derive(Deserialize)]
struct Index {
    weight_map: WeightMap,
}

pub(super) fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "json")
}

/// Reads an index of `size` bytes.
pub(super) fn read(file: impl Read, size: u64) -> Result<WeightMap> {
    let not_an_index = |cause: &dyn Display| {
        malformed(format_args!(
            "it is no index of shards, whose \"weight_map\" gives each tensor's file: {cause}"
        ))
    };
    if size > LONGEST {
        return Err(not_an_index(&format_args!(
            "it has {size} bytes, and the limit is 100 MB"
        )));
    }
    let text = io::read_to_string(file.take(size)).map_err(|cause| match cause.kind() {
        io::ErrorKind::InvalidData => not_an_index(&"it is not UTF-8, as JSON must be"),
        _ => Error::io("read", cause),
    })?;
    // Editors on Windows may begin a file with a byte order mark.
    let index = serde_json::from_str(text.trim_start_matches('\u{feff}'));
    let Index { weight_map } = index.map_err(|cause| not_an_index(&cause))?;
    // An index may be a stranger's, so it does not get to choose among all the user's files.
    let is_within = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    for (name, shard) in &weight_map {
        if !Path::new(shard).components().all(is_within) {
            let problem = malformed(format_args!(
                "its shard {shard:?} is outside the index's folder"
            ));
            return Err(in_tensor(name, problem));
        }
    }
    Ok(weight_map)
}

pub(super) fn encode(map: &BTreeMap<&str, &str>, total_size: usize) -> Result<Vec<u8>> {
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": map });
    let text = format!("{index:#}\n");
    if text.len() as u64 > LONGEST {
        return Err(Error::invalid(
            "the index would take over 100 MB and could not be opened; save fewer tensors in it",
        ));
    }
    Ok(text.into_bytes())
}
