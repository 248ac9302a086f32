//! The names of a model's files, as Hugging Face's libraries choose them.
//!
//! | Stem | Single file | Index | Shards |
//! |---|---|---|---|
//! | `model` | `model.safetensors` | `model.safetensors.index.json` | `model-00001-of-00008.safetensors` |
//! | `model.fp16` | `model.fp16.safetensors` | `model.safetensors.index.fp16.json`, or as above | `model.fp16-00001-of-00008.safetensors` |

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::Path;

pub(super) const LOCK_ENDING: &str = ".pinmem-lock";

/// What all the file names of one model are made from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stem(pub String);

impl Stem {
    pub fn of_single_file(name: &str) -> Option<Self> {
        name.strip_suffix(".safetensors").map(|it| Self(it.into()))
    }

    pub fn of_index(name: &str) -> Option<Self> {
        let (base, variant) = name
            .strip_suffix(".json")?
            .rsplit_once(".safetensors.index")?;
        (variant.is_empty() || variant.starts_with('.')).then(|| Self(format!("{base}{variant}")))
    }

    pub fn of_shard(name: &str) -> Option<Self> {
        let (front, back) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, number) = front.rsplit_once('-')?;
        let (count, spare) = back.split_once('.').unwrap_or((back, "0"));
        let stem = Self(stem.into());
        let exact = stem.shard(
            number.parse().ok()?,
            count.parse().ok()?,
            spare.parse().ok()?,
        );
        (exact == name).then_some(stem)
    }

    pub fn single_file(&self) -> String {
        format!("{}.safetensors", self.0)
    }

    /// Every name by which a reader can open the model: the single file's, and each of an index.
    pub fn entry_points(&self) -> impl Iterator<Item = String> {
        let cuts = self.0.match_indices('.').map(|(at, _)| at);
        let indexes = cuts.chain([self.0.len()]).map(|at| {
            let (base, variant) = self.0.split_at(at);
            format!("{base}.safetensors.index{variant}.json")
        });
        [self.single_file()].into_iter().chain(indexes)
    }

    /// The name of shard `number`, from 1. It is the usual one if `spare` is 0, and otherwise
    /// numbered, as `model-00001-of-00008.1.safetensors` is.
    pub fn shard(&self, number: usize, count: usize, spare: usize) -> String {
        let usual = format!("{}-{number:05}-of-{count:05}", self.0);
        match spare {
            0 => format!("{usual}.safetensors"),
            _ => format!("{usual}.{spare}.safetensors"),
        }
    }
}

/// The hidden file that a save of the model `stem` locks, and which is there until that save ends.
/// A name may have 255 bytes, so models whose stems agree in the first 200 share one.
pub(super) fn lock_file(stem: &str) -> String {
    let fitting = stem.char_indices().take_while(|(at, _)| *at < 200);
    format!(
        ".{}{LOCK_ENDING}",
        String::from_iter(fitting.map(|(_, c)| c))
    )
}

pub(super) fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// The names in a folder, but for those that are not UTF-8 and so follow none of these patterns.
pub(super) fn list(folder: &Path) -> io::Result<BTreeSet<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().into_string().ok()));
    names.filter_map(Result::transpose).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_leads_back_to_its_stem_and_a_changed_one_does_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        let parts = ["model", ".", "-", "fp16", "1", "-of-", "00002", "é"];
        for _ in 0..2000 {
            let stem = Stem(
                (0..rng.usize(1..5))
                    .map(|_| parts[rng.usize(..parts.len())])
                    .collect(),
            );
            let is_ours = |found: Option<Stem>| found.as_ref() == Some(&stem);
            let mut names = stem.entry_points();
            assert!(is_ours(Stem::of_single_file(&names.next().unwrap())));
            assert!(names.all(|name| is_ours(Stem::of_index(&name))));
            let shard = stem.shard(rng.usize(1..200_000), rng.usize(1..200_000), rng.usize(..3));
            assert!(is_ours(Stem::of_shard(&shard)));
            for changed in [
                format!("x{shard}"),
                format!("{shard}.bak"),
                shard.replace("-of-", "-of-0"),
            ] {
                assert!(!is_ours(Stem::of_shard(&changed)), "{changed}");
            }
        }
    }
}
