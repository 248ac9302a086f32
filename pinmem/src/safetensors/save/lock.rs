//! Lets one save of a model run at a time, and finds the drafts of saves that were killed.
//!
//! The lock is on a hidden file beside the model, which a save removes when it ends. The system
//! releases the lock of a killed process, so drafts whose lock can be taken belong to nobody.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use fs4::FileExt;

use crate::error::{Error, Result};
use crate::os::files::host_name;
use crate::safetensors::errors::failed;
use crate::safetensors::file::is_at;
use crate::safetensors::names::{self, LOCK_ENDING, Stem, folder_of};

const DRAFT_ENDING: &str = ".tmp";

/// Each attempt but the last means that another save has ended. The limit only keeps a file system
/// whose files have no lasting identity from making the call go on for ever.
const ATTEMPTS: usize = 10_000;

pub(super) struct Lock {
    file: File,
    folder: PathBuf,
    /// The lock file's name, with which those of all its drafts begin.
    name: String,
}

impl Lock {
    /// Waits until no other save of the model `stem`, which is to be saved at `target`, is running.
    pub fn take(target: &Path, stem: &str) -> Result<Self> {
        let (folder, name) = (folder_of(target).to_owned(), names::lock_file(stem));
        let path = folder.join(&name);
        for _ in 0..ATTEMPTS {
            let (mut file, created) = match create(&path) {
                Ok(file) => (file, true),
                Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                    let need = format!("a save needs to make files in the folder {folder:?}");
                    return Err(failed("open", target, cause).note(need));
                }
                Err(_) => match open(&path) {
                    Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                    opened => (opened.map_err(|cause| held("open", &path, cause))?, false),
                },
            };
            let locked = loop {
                match FileExt::lock(&file) {
                    Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                    outcome => break outcome,
                }
            };
            match locked {
                // The save that held it has removed the file, and the next may have made another.
                _ if !is_at(&file, &path) => continue,
                // On a mount without locks, the one who made the file holds it.
                Err(cause) if !created => return Err(held("flock", &path, cause)),
                _ => {}
            }
            // Without the name, only another save of this model will clean up after a kill.
            let host = host_name().unwrap_or_default();
            let _ = file.set_len(0).and_then(|()| file.write_all(&host));
            return Ok(Self { file, folder, name });
        }
        Err(held("flock", &path, ErrorKind::ResourceBusy.into()))
    }

    /// A path for a new draft.
    pub fn draft_path(&self) -> PathBuf {
        let (name, random) = (&self.name, RandomState::new().hash_one(()));
        self.folder
            .join(format!("{name}-{random:016x}{DRAFT_ENDING}"))
    }

    /// Removes what killed saves left among `names`, the folder's. A file that cannot be removed
    /// does this save no harm.
    pub fn clean_up(&self, names: &BTreeSet<String>) {
        self.remove_drafts(names);
        for name in names.iter().filter(|it| **it != self.name) {
            let Some(stem) = name
                .strip_prefix('.')
                .and_then(|it| it.strip_suffix(LOCK_ENDING))
            else {
                continue;
            };
            // Such a model was caught between two layouts, which only its lock file tells a reader.
            let has_both = Stem(stem.into())
                .entry_points()
                .filter(|it| names.contains(it))
                .count()
                > 1;
            if let Some(abandoned) = (!has_both).then(|| self.take_abandoned(name)).flatten() {
                abandoned.remove_drafts(names);
            }
        }
    }

    /// The lock of another model, if a killed save left it. Some network mounts show a lock only to
    /// the host that holds it, so that is certain only for a save on this host.
    fn take_abandoned(&self, name: &str) -> Option<Self> {
        let (path, ours) = (self.folder.join(name), host_name()?);
        let (file, mut host) = (open(&path).ok()?, Vec::new());
        FileExt::try_lock(&file).ok()?;
        (&file)
            .take(ours.len() as u64 + 1)
            .read_to_end(&mut host)
            .ok()?;
        let (folder, name) = (self.folder.clone(), name.to_owned());
        (host == ours && is_at(&file, &path)).then(|| Self { file, folder, name })
    }

    fn remove_drafts(&self, names: &BTreeSet<String>) {
        let ours = names
            .range(self.name.clone()..)
            .take_while(|it| it.starts_with(&self.name));
        for name in ours.filter(|name| name.ends_with(DRAFT_ENDING)) {
            let _ = fs::remove_file(self.folder.join(name));
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.folder.join(&self.name));
        // Closing the file would not release it if a child was forked meanwhile.
        let _ = FileExt::unlock(&self.file);
    }
}

/// Whoever may save in the folder must be able to take the lock, so all may write the file.
fn create(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    #[cfg(unix)]
    let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    Ok(file)
}

/// The file is written to, so a link or a pipe in its place is not followed or waited for. NFS locks
/// only a file that is open for writing, but elsewhere reading will do.
fn open(path: &Path) -> io::Result<File> {
    if !fs::symlink_metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::options()
        .read(true)
        .write(true)
        .open(path)
        .or_else(|_| File::open(path))
}

fn held(call: &'static str, path: &Path, cause: io::Error) -> Error {
    failed(call, path, cause).advise(
        "another save of this model is running or was killed; once none is running, remove this file",
    )
}
