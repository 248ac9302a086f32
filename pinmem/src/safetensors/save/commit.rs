//! Puts drafts in the place of the earlier checkpoint. The [module](super) has the steps.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::draft::{self, Draft};
use super::earlier::Earlier;
use super::lock::Lock;
use crate::error::{Error, Result};
use crate::safetensors::errors::{failed, in_file};
use crate::safetensors::names::{self, Stem, folder_of};

/// One save, from taking its lock until it is dropped.
pub(super) struct Save<'a> {
    /// The single file, or the index.
    target: &'a Path,
    sync: bool,
    /// Open if it is to be synced.
    folder: Option<File>,
    /// The checkpoint that is replaced, whose owner and permissions new files get.
    replaced: Option<Metadata>,
    earlier: Earlier,
    lock: Lock,
}

/// Names for the new shards, and the draft of an index that lists them.
pub(super) struct Naming {
    pub shards: Vec<String>,
    pub index: Draft,
}

impl<'a> Save<'a> {
    /// Waits for other saves of the model, and finds what would stop this one before any work.
    /// `stem` is `None` for a single file whose name follows no pattern.
    pub fn begin(target: &'a Path, stem: Option<&Stem>, sync: bool) -> Result<Self> {
        // The rename would fail on a folder after all the work, and would do away with a device.
        let is_special = fs::metadata(target).is_ok_and(|it| !it.is_file());
        let Some(name) = target.file_name().filter(|_| !is_special) else {
            return Err(in_file(target, Error::invalid("it is not a regular file")));
        };
        let lock = Lock::take(target, stem.map_or(&name.to_string_lossy(), |it| &it.0))?;
        let folder = folder_of(target);
        let names = match names::list(folder) {
            // A single file can do without the list, unless it has shards to remove.
            Err(cause)
                if cannot_be_done(&cause) && stem.is_none_or(|it| !has_index(target, it)) =>
            {
                BTreeSet::new()
            }
            listed => listed.map_err(|cause| failed("readdir", folder, cause))?,
        };
        lock.clean_up(&names);
        let earlier = stem.map(|stem| Earlier::find(target, stem, &names));
        let earlier = earlier.transpose()?.unwrap_or_default();

        let others = earlier.entry_points.iter().map(|name| folder.join(name));
        let mut replaced = [target.to_owned()].into_iter().chain(others);
        // Only Unix can open a folder, which is how its entries are flushed there.
        let opened = (sync && cfg!(unix)).then(|| File::open(folder)).transpose();
        let save = Self {
            target,
            sync,
            folder: opened.map_err(|cause| failed("open", folder, cause))?,
            replaced: replaced.find_map(|it| fs::metadata(it).ok()),
            earlier,
            lock,
        };
        save.try_a_rename().map(|()| save)
    }

    /// Mounts of object stores may refuse to rename a file, or to do so over another.
    fn try_a_rename(&self) -> Result<()> {
        let paths = [(); 2].map(|()| self.lock.draft_path());
        let create = |path: &PathBuf| Draft::create(path.clone(), None).map(|(draft, _)| draft);
        let _drafts = paths
            .iter()
            .map(create)
            .collect::<io::Result<Vec<_>>>()
            .map_err(|cause| failed("open", self.target, cause))?;
        fs::rename(&paths[0], &paths[1]).map_err(|cause| {
            failed("rename", self.target, cause).advise(
                "a save needs to rename files; save on another file system, and copy the result here",
            )
        })
    }

    /// A new file, which errors know as `path`.
    pub fn draft(&self, path: &Path) -> Result<(Draft, File)> {
        let created = Draft::create(self.lock.draft_path(), self.replaced.as_ref());
        created.map_err(|cause| failed("open", path, cause))
    }

    /// The names under which `count` shards are committed, and the usual ones if they are to get
    /// those afterwards. The earlier checkpoint must stay whole until the commit, so the first names
    /// are ones that no file has. `encode` gives the index for a list of names.
    pub fn name_shards(
        &self,
        stem: &Stem,
        count: usize,
        encode: impl Fn(&[String]) -> Result<Vec<u8>>,
    ) -> Result<(Naming, Option<Naming>)> {
        let Earlier { shards, in_use, .. } = &self.earlier;
        let names = |spare| (1..=count).map(move |number| stem.shard(number, count, spare));
        let naming = |spare| {
            let shards = Vec::from_iter(names(spare));
            let text = encode(&shards).map_err(|error| in_file(self.target, error))?;
            let (index, file) = self.draft(self.target)?;
            draft::write_start(&file, self.target, &text)?;
            draft::finish(file, self.target, self.sync).map(|()| Naming { shards, index })
        };
        let mut spare = 0;
        while names(spare).any(|name| shards.contains(&name) || in_use.contains(&name)) {
            spare += 1;
        }
        let renames = spare > 0 && !names(0).any(|name| in_use.contains(&name));
        Ok((naming(spare)?, renames.then(|| naming(0)).transpose()?))
    }

    pub fn commit_file(self, mut file: Draft) -> Result<()> {
        file.rename(self.target)?;
        file.keep();
        let removed = self.remove(&self.earlier.entry_points);
        removed
            .and_then(|()| self.remove(&self.earlier.shards))
            .map_err(is_in_place)
    }

    /// `first` and `usual` are from [`name_shards`](Self::name_shards).
    pub fn commit_shards(
        mut self,
        mut shards: Vec<Draft>,
        mut first: Naming,
        usual: Option<Naming>,
    ) -> Result<()> {
        for (shard, name) in shards.iter_mut().zip(&first.shards) {
            shard.rename(&self.path(name))?;
        }
        self.sync_folder()?;
        let committed = first.index.rename(self.target);
        // NFS can report a rename as failed that took place, and the index then needs its shards.
        if committed.is_ok() || !first.index.exists() {
            shards.into_iter().for_each(Draft::keep);
        }
        committed?;
        first.index.keep();

        let tidy = || {
            self.remove(&self.earlier.entry_points)?;
            if let Some(mut usual) = usual {
                for (from, to) in first.shards.iter().zip(&usual.shards) {
                    self.duplicate(&self.path(from), &self.path(to))?;
                    self.earlier.shards.remove(to);
                }
                self.sync_folder()?;
                usual.index.rename(self.target)?;
                usual.index.keep();
                self.earlier.shards.extend(first.shards);
            }
            self.remove(&self.earlier.shards)
        };
        tidy().map_err(is_in_place)
    }

    /// Has `to` give what `from` does. The index still lists `from`, so that cannot just be renamed.
    fn duplicate(&self, from: &Path, to: &Path) -> Result<()> {
        // FAT and many FUSE mounts have no hard links.
        let mut duplicate = Draft::link(from, self.lock.draft_path()).or_else(|_| {
            let (copy, mut file) = self.draft(to)?;
            let copied = File::open(from).and_then(|mut from| io::copy(&mut from, &mut file));
            copied.map_err(|cause| failed("copy", to, cause))?;
            draft::finish(file, to, self.sync).map(|()| copy)
        })?;
        duplicate.rename(to).map(|()| duplicate.keep())
    }

    /// Removes files that the renames so far have made obsolete. The disk may store changes in any
    /// order, so those renames are synced first.
    fn remove<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Result<()> {
        self.sync_folder()?;
        for path in names.into_iter().map(|name| self.path(name)) {
            match fs::remove_file(&path) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    return Err(failed("unlink", &path, cause));
                }
                _ => {}
            }
        }
        self.sync_folder()
    }

    fn sync_folder(&self) -> Result<()> {
        match self.folder.as_ref().map(File::sync_all) {
            // Some network file systems have no such call, since their renames are synchronous.
            Some(Err(cause)) if !cannot_be_done(&cause) => Err(failed("fsync", self.target, cause)),
            _ => Ok(()),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.target.with_file_name(name)
    }
}

/// Whether the file system lacks the call, rather than failed in it.
fn cannot_be_done(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::Unsupported | ErrorKind::InvalidInput
    )
}

/// Whether the model has an index, or is getting one at `target`.
fn has_index(target: &Path, stem: &Stem) -> bool {
    let mut indexes = stem
        .entry_points()
        .skip(1)
        .map(|it| target.with_file_name(it));
    indexes.any(|path| path == target || path.exists())
}

fn is_in_place(error: Error) -> Error {
    error.note(
        "the new checkpoint is in place, but may not be on the disk, and files of the earlier one \
         may remain; save again",
    )
}
