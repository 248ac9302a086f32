//! File names and paths in which a `*` stands for any text within a name.

use std::fs;
use std::path::{Path, PathBuf};

/// Whether anything is at `path`. A broken link counts, so that the user is told about it.
pub(super) fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Those of `paths` whose file name matches `pattern`.
pub(super) fn with_file_name(paths: Vec<&str>, pattern: &str) -> Vec<PathBuf> {
    let wanted = |path: &&str| matches(pattern, path.rsplit('/').next().unwrap_or(path));
    paths
        .into_iter()
        .filter(wanted)
        .map(PathBuf::from)
        .collect()
}

/// What exists under `base` and matches `pattern`, sorted by name.
pub(super) fn expand(base: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut found = vec![base.to_path_buf()];
    for part in pattern.split('/').filter(|part| !part.is_empty()) {
        for folder in std::mem::take(&mut found) {
            if !part.contains('*') {
                found.extend(Some(folder.join(part)).filter(|path| exists(path)));
                continue;
            }
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                if matches(part, &entry.file_name().to_string_lossy()) {
                    found.push(entry.path());
                }
            }
        }
    }
    found.sort();
    found
}

/// Whether the whole of `name` matches `pattern`.
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    name.strip_prefix(prefix).is_some_and(|tail| {
        (0..=tail.len()).any(|skip| tail.get(skip..).is_some_and(|tail| matches(rest, tail)))
    })
}
