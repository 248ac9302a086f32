//! Puts new files in the place of earlier ones, so that a failure leaves the earlier ones whole.
//!
//! One rename is the only step that changes what a path gives. For a single file it is that file's.
//! Shards get names that no file has yet, and the rename is their index's.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::path::Path;

use tempfile::{Builder, NamedTempFile};

use super::header::{self, in_file};
use super::index::{self, ShardNames, WeightMap};
use crate::error::{Error, Result};

fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Creates a file beside `target` that is removed on drop. It gets the permissions of the file that
/// it is to replace, or else those of any new file.
fn create(name: &Builder<'_, '_>, target: &Path) -> io::Result<NamedTempFile> {
    let new = name.make_in(folder_of(target), |path| File::create_new(path))?;
    if let Some(earlier) = fs::metadata(target).ok().filter(|it| it.is_file()) {
        new.as_file().set_permissions(earlier.permissions())?;
    }
    Ok(new)
}

/// The files of one save. Dropping it removes them.
pub(super) struct Replacement<'a> {
    target: &'a Path,
    /// What becomes `target`: the single file, or the index.
    main: NamedTempFile,
    shards: Vec<NamedTempFile>,
}

impl<'a> Replacement<'a> {
    pub fn new(target: &'a Path) -> Result<Self> {
        // The rename would fail on a folder after all the work, and would do away with a device.
        if fs::metadata(target).is_ok_and(|it| !it.is_file()) {
            let error = Error::invalid("it exists, and is not a regular file");
            return Err(in_file(target, error));
        }
        let main = create(Builder::new().prefix(".pinmem-").suffix(".tmp"), target);
        Ok(Self {
            target,
            main: main.map_err(|cause| in_file(target, Error::io("open", cause)))?,
            shards: Vec::new(),
        })
    }

    pub fn main(&self) -> &File {
        self.main.as_file()
    }

    pub fn shards(&self) -> &[NamedTempFile] {
        &self.shards
    }

    /// Creates `count` shards, under the first variant of their names that is wholly free.
    pub fn create_shards(&mut self, names: &ShardNames<'_>, count: usize) -> Result<Vec<String>> {
        let mut variant = 0;
        while self.shards.len() < count {
            let name = names.name(self.shards.len() + 1, count, variant);
            match create(Builder::new().prefix(&name).rand_bytes(0), self.target) {
                Ok(shard) => self.shards.push(shard),
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                    self.shards.clear();
                    variant += 1;
                }
                Err(cause) => {
                    let path = self.target.with_file_name(name);
                    return Err(in_file(&path, Error::io("open", cause)));
                }
            }
        }
        Ok((1..=count)
            .map(|it| names.name(it, count, variant))
            .collect())
    }

    /// Makes the new files the checkpoint. With `sync`, they are on the disk before that.
    pub fn commit(self, sync: bool) -> Result<()> {
        let failed = |call, cause| in_file(self.target, Error::io(call, cause));
        // Only Unix can open a folder, which is how its entries are flushed there.
        let sync_folder = || match sync && cfg!(unix) {
            true => File::open(folder_of(self.target)).and_then(|it| it.sync_all()),
            false => Ok(()),
        };
        let files = self.shards.iter().chain([&self.main]).filter(|_| sync);
        let synced = files.into_iter().try_for_each(|it| it.as_file().sync_all());
        synced
            .and_then(|()| sync_folder())
            .map_err(|cause| failed("fsync", cause))?;

        let displaced = match index::is_index(self.target) {
            true => swap(self.main, self.target),
            false => self
                .main
                .persist(self.target)
                .map(|_| WeightMap::new())
                .map_err(Into::into),
        };
        let displaced = displaced.map_err(|cause| failed("rename", cause))?;
        let outdated = outdated_shards(self.target, displaced, &self.shards);
        for mut shard in self.shards {
            shard.disable_cleanup(true);
        }
        sync_folder().map_err(|cause| {
            failed("fsync", cause)
                .note("the new checkpoint is in place, but may not be on the disk")
        })?;
        // The save has succeeded, and a shard that cannot be removed only takes up room.
        for name in outdated {
            let _ = fs::remove_file(self.target.with_file_name(name));
        }
        Ok(())
    }
}

/// What the index at `path` lists, or nothing if there is no readable index.
fn listed_at(path: &Path) -> WeightMap {
    let map = header::open(path).and_then(|(file, _)| index::read(&file));
    map.unwrap_or_default()
}

/// Puts the index `new` at `target`, and returns what the index that it displaced had listed.
///
/// Exchanging the two names gives each earlier index to just one of several saves at once. If two
/// saves removed its shards, the later could remove those of a third, which had taken their names.
fn swap(new: NamedTempFile, target: &Path) -> io::Result<WeightMap> {
    #[cfg(target_os = "linux")]
    loop {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        use rustix::io::Errno;

        let put = |flags| renameat_with(CWD, new.path(), CWD, target, flags);
        match put(RenameFlags::EXCHANGE) {
            Err(Errno::NOENT) => match put(RenameFlags::NOREPLACE) {
                Ok(()) => {}
                Err(Errno::EXIST) => continue,
                Err(_) => break,
            },
            Ok(()) => {}
            Err(_) => break,
        }
        // The displaced index, if there was one, now has the temporary name and goes with it.
        return Ok(listed_at(new.path()));
    }
    // Other systems, and file systems such as NFS, cannot exchange names.
    let earlier = listed_at(target);
    new.persist(target)?;
    Ok(earlier)
}

/// Whether `path` no longer leads to `file`. While a file is open, no other can get its identity.
pub(super) fn was_replaced(file: &File, path: &Path) -> bool {
    #[cfg(unix)]
    let identity = |it: Metadata| {
        use std::os::unix::fs::MetadataExt;
        (it.dev(), it.ino())
    };
    #[cfg(not(unix))]
    let identity = |it: Metadata| it.modified().ok();
    file.metadata().map(identity).ok() != fs::metadata(path).map(identity).ok()
}

/// The shards to remove, of those that the `displaced` index listed. An index can name any file, so
/// only those that are named after it count. If one was lost, a new shard may have taken its name.
fn outdated_shards(target: &Path, displaced: WeightMap, new: &[NamedTempFile]) -> BTreeSet<String> {
    let Ok(names) = ShardNames::of(target) else {
        return BTreeSet::new();
    };
    let mut shards: BTreeSet<_> = displaced.into_values().collect();
    shards.retain(|name| names.includes(name) && !new.iter().any(|it| it.path().ends_with(name)));
    shards
}

/// Takes the room for a new file at once. That finds a full disk before any work, and spares the
/// file system reserving each page: on an H200 host's ext4, one file took 4.5 GB/s and not 3.2.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub(super) fn reserve(file: &File, bytes: u64) -> Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{FallocateFlags, fallocate};
        use rustix::io::Errno;

        // Not every file system can do it, and any other trouble shows in the writes.
        let reserved = fallocate(file, FallocateFlags::empty(), 0, bytes);
        if let Err(cause @ (Errno::NOSPC | Errno::DQUOT)) = reserved {
            let error = Error::io("fallocate", cause.into());
            return Err(error.note(format_args!("the new file needs {bytes} bytes")));
        }
    }
    Ok(())
}

/// Writes a header or an index into a new file.
pub(super) fn write_start(mut file: &File, bytes: &[u8]) -> Result<()> {
    let written = file.write_all(bytes);
    written.map_err(|cause| Error::io("write", cause))
}
