//! Finds the checkpoint in a model's folder.

use std::path::{Path, PathBuf};

use super::errors::{excerpt, failed, in_file};
use super::names::{self, Stem};
use super::{file, index};
use crate::error::{Error, Result};

/// The index or single file of the model named `model`, which transformers would load, or else of
/// the only model there is. Where that leaves a choice, it is the user's.
pub(super) fn entry_point(folder: &Path) -> Result<PathBuf> {
    let listed = names::list(folder).map_err(|cause| failed("readdir", folder, cause))?;
    let stem_of = |name: &str| match name.starts_with('.') || Stem::of_shard(name).is_some() {
        true => None,
        false => Stem::of_index(name).or_else(|| Stem::of_single_file(name)),
    };
    let mut found = Vec::from_iter(listed.iter().filter(|name| stem_of(name).is_some()));
    let is_usual = |name: &&String| stem_of(name).is_some_and(|stem| stem.0 == "model");
    if found.iter().any(is_usual) {
        found.retain(is_usual);
    }
    // A shard may have any name, so a file that an index lists is no checkpoint of its own.
    let mut indexes = found.iter().filter(|it| index::is_index(it.as_ref()));
    if let (Some(index), None, 2..) = (indexes.next(), indexes.next(), found.len()) {
        let shards = file::shards_among(&folder.join(index), folder, &listed)?;
        found.retain(|name| !shards.contains(name));
    }
    // A save that changes a model's layout removes the old one last. If it is under way or was
    // killed, both are whole and the newer one is its own.
    if let [a, b] = found[..]
        && let Some(stem) = stem_of(a).filter(|stem| stem_of(b).as_ref() == Some(stem))
        && listed.contains(&names::lock_file(&stem.0))
    {
        let modified = |name| {
            folder
                .join(name)
                .metadata()
                .and_then(|it| it.modified())
                .ok()
        };
        found = vec![if modified(a) > modified(b) { a } else { b }];
    }
    let problem = match found[..] {
        [only] => return Ok(folder.join(only)),
        [] => "the folder has no index of shards, and no `.safetensors` file but perhaps shards"
            .into(),
        _ => format!(
            "the folder has several checkpoints, so name one: {}",
            excerpt(format_args!("{found:?}"))
        ),
    };
    Err(in_file(folder, Error::invalid(problem)))
}
