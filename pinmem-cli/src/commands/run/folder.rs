//! The folder that goes first on the program's library path, for as long as the program runs.
//!
//! Its name stays on the path of a process that outlives the run, or that a launcher starts on
//! another host. Whoever can make a folder of that name then chooses that process's libraries. So it
//! lies where no other user can write to any folder above it, which rules out /tmp.

use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::{env, io, thread};

use anyhow::{Context, bail};
use pinmem_preload::DRIVER_LINK;
use pinmem_preload::ledger::{self, Ledger};
use rustix::fs::{FlockOperation, flock};
use tempfile::TempDir;

const PREFIX: &str = ".pinmem-run-";

/// Fields drop in order, and NFS cannot remove a folder while one of its files is open.
pub(super) struct Folder {
    ledger: Ledger,
    /// The ledger's file. Its lock tells a running folder from one that a killed run has left.
    _lock: File,
    folder: TempDir,
}

impl Folder {
    pub fn create(observes: bool) -> anyhow::Result<Self> {
        let named = |variable| fs::canonicalize(env::var_os(variable)?).ok();
        let [runtime, temporary, home] = ["XDG_RUNTIME_DIR", "TMPDIR", "HOME"].map(named);
        let safest = [
            runtime.clone(),
            temporary,
            Some("/run".into()),
            home.clone(),
        ];
        let safest = safest
            .into_iter()
            .flatten()
            .filter(|it| is_private(it, false));
        // A container may have only /tmp to write to. Whoever keeps one of these two there relies on
        // its staying theirs already.
        let last = [runtime, home]
            .into_iter()
            .flatten()
            .filter(|it| is_private(it, true));
        let mut causes = String::new();
        for place in safest.chain(last) {
            match Self::create_in(&place, observes) {
                Ok(folder) => return Ok(folder),
                Err(error) => causes += &format!("\n{}: {error}", place.display()),
            }
        }
        bail!(
            "`run` needs a folder that you can write to and no other user can. Set XDG_RUNTIME_DIR to \
             one that outlasts all the program's processes.{causes}"
        )
    }

    fn create_in(place: &Path, observes: bool) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(0o700));
        let folder = builder.tempdir_in(place)?;
        let lock = File::create_new(folder.path().join(ledger::FILE_NAME))?;
        flock(&lock, FlockOperation::LockExclusive)?;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let ledger = Ledger::create(&lock, observes, cores)?;
        remove_abandoned(place);
        Ok(Self {
            ledger,
            _lock: lock,
            folder,
        })
    }

    /// Runtimes open the driver by the first name, and cudarc by the second.
    pub fn link(&self, library: &Path, driver: &Path) -> anyhow::Result<()> {
        let links = [
            (library, "libcuda.so.1"),
            (library, "libcuda.so"),
            (driver, DRIVER_LINK),
        ];
        let link = |(target, name)| symlink(target, self.path().join(name));
        let linked = links.into_iter().try_for_each(link);
        linked.with_context(|| format!("cannot make links in {}", self.path().display()))
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }
}

/// Whether only this user and root can add to `place` or replace it, and the loader takes its name as
/// it is. In a sticky folder such as /tmp, others cannot replace it, but can remake it once it has gone.
fn is_private(place: &Path, may_be_in_tmp: bool) -> bool {
    let user = rustix::process::geteuid().as_raw();
    let is_safe = |folder: &Path| {
        fs::metadata(folder).is_ok_and(|it| {
            let (is_open, is_sticky) = (it.mode() & 0o022 != 0, it.mode() & 0o1000 != 0);
            [0, user].contains(&it.uid())
                && (!is_open || may_be_in_tmp && is_sticky && folder != place)
        })
    };
    let is_plain = !(place.as_os_str().as_bytes().iter()).any(|byte| b":;$".contains(byte));
    is_plain && place.ancestors().all(is_safe)
}

/// Removes the folders of runs that were killed with all their processes. A ledger is written only
/// once it is locked, so one that has contents and no lock has been abandoned.
fn remove_abandoned(place: &Path) {
    let is_abandoned = |folder: &Path| -> io::Result<bool> {
        let file = File::options()
            .write(true)
            .open(folder.join(ledger::FILE_NAME))?;
        Ok(file.metadata()?.len() > 0
            && flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok())
    };
    for entry in fs::read_dir(place).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().as_bytes().starts_with(PREFIX.as_bytes());
        if is_ours && is_abandoned(&entry.path()).unwrap_or(false) {
            // Another run may be removing it too.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
