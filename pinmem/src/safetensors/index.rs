//! The JSON file that says which shard holds each tensor, as Hugging Face's libraries write it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Component, Path};

use serde_json::{Value, json};

use super::header::{self, in_tensor, malformed};
use crate::error::{Error, Result};

/// Each tensor's name, and the path of its shard from the index's folder.
pub(super) type WeightMap = BTreeMap<String, String>;

pub(super) fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "json")
}

pub(super) fn read(file: &File) -> Result<WeightMap> {
    let not_an_index = |cause: serde_json::Error| match cause.is_io() {
        true => Error::io("read", cause.into()),
        false => malformed(format_args!(
            "it is no index of shards, whose \"weight_map\" gives each tensor's file: {cause}"
        )),
    };
    let file = BufReader::new(file.take(header::LONGEST));
    let mut index: BTreeMap<String, Value> = serde_json::from_reader(file).map_err(not_an_index)?;
    let map = index.remove("weight_map").unwrap_or_default();
    let map: WeightMap = serde_json::from_value(map).map_err(not_an_index)?;
    // An index may be a stranger's, so it does not get to choose among all the user's files.
    let is_within = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    for (name, shard) in &map {
        if !Path::new(shard).components().all(is_within) {
            let problem = format!("its shard {shard:?} is outside the index's folder");
            return Err(in_tensor(name, malformed(problem)));
        }
    }
    Ok(map)
}

pub(super) fn encode(map: &WeightMap, total_size: usize) -> Result<Vec<u8>> {
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": map });
    let text = format!("{index:#}\n");
    if text.len() as u64 > header::LONGEST {
        return Err(Error::invalid(
            "the index would take over 100 MB and could not be opened; save fewer tensors in it",
        ));
    }
    Ok(text.into_bytes())
}

/// How the shards of one index are named: `model-00001-of-00008.safetensors` for
/// `model.safetensors.index.json`.
pub(super) struct ShardNames<'a> {
    stem: &'a str,
}

impl<'a> ShardNames<'a> {
    pub fn of(index: &'a Path) -> Result<Self> {
        let name = index.file_name().and_then(|name| name.to_str());
        let stem = name.and_then(|name| name.strip_suffix(".safetensors.index.json"));
        stem.map(|stem| Self { stem }).ok_or_else(|| {
            Error::invalid("an index needs a UTF-8 name that ends in `.safetensors.index.json`")
        })
    }

    /// The name of shard `number`, from 1. A `variant` other than 0 makes it differ from the usual.
    pub fn name(&self, number: usize, count: usize, variant: usize) -> String {
        let usual = format!("{}-{number:05}-of-{count:05}", self.stem);
        match variant {
            0 => format!("{usual}.safetensors"),
            _ => format!("{usual}.{variant}.safetensors"),
        }
    }

    /// Whether [`name`](Self::name) gives this name for some numbers.
    pub fn includes(&self, name: &str) -> bool {
        let rest = name.strip_prefix(self.stem).unwrap_or_default();
        let digits = rest.split(|c: char| !c.is_ascii_digit());
        let mut numbers = digits.filter_map(|digits| digits.parse().ok());
        let [number, count, variant] = [(); 3].map(|()| numbers.next().unwrap_or(0));
        self.name(number, count, variant) == name
    }
}
