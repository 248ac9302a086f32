//! Power cuts during and after a save, on an image of ext4. A copy of the image holds just what the
//! disk would, and mounting it replays its journal as a restart does. It needs root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::interrupted::{CHANGES, changing_calls, small_model};
use super::{Store, usual_names};
use crate::faults::intercept::{self, Answer, intercepting};
use crate::support::{Rig, in_subprocess, skip};

fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

struct Mounted(PathBuf);

impl Mounted {
    fn new(image: &Path, at: &Path) -> Option<Self> {
        let mounted = succeeds(Command::new("mount").arg("-oloop").args([image, at]));
        mounted.then(|| Self(at.to_owned()))
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        succeeds(Command::new("umount").arg("--lazy").arg(&self.0));
    }
}

/// Keeps this thread's mounts from the rest of the machine, and ends them with the process.
#[allow(unsafe_code)]
fn mount_privately() -> bool {
    // SAFETY: the call takes no pointers, and changes only this thread's view of the mounts.
    let unshared = unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0;
    unshared && succeeds(Command::new("mount").args(["--make-rprivate", "/"]))
}

#[test]
fn a_power_cut_leaves_the_old_checkpoint_or_the_new_and_after_the_save_the_new() {
    if !intercept::is_possible() {
        return;
    }
    in_subprocess(|| {
        let images = TempDir::new().unwrap();
        let (image, cut) = (
            images.path().join("disk"),
            images.path().join("after the cut"),
        );
        let [mut store, mut restarted] =
            [(); 2].map(|()| Store::with_threads(Rig::simulated(""), 1));
        let folder = store.folder.path().to_owned();
        let mkfs = ["-q", "-b4096", "-Elazy_itable_init=0,lazy_journal_init=0"];
        if !mount_privately() {
            return skip("root", "only root can have mounts of its own");
        }
        let made = succeeds(
            Command::new("/sbin/mkfs.ext4")
                .args(mkfs)
                .arg(&image)
                .arg("12M"),
        );
        let Some(_disk) = made.then(|| Mounted::new(&image, &folder)).flatten() else {
            return skip("ext4", "no image of ext4 can be made and mounted");
        };
        fs::remove_dir(store.path("lost+found")).unwrap();
        let models = [1, 2].map(small_model);
        let mut restart = |disk: &[u8], choices| {
            fs::write(&cut, disk).unwrap();
            let _mounted = Mounted::new(&cut, restarted.folder.path()).unwrap();
            restarted.assert_gives_one_of(choices);
            restarted.names()
        };
        // The journal is committed every few seconds, whatever data has reached the disk by then.
        let commit_journal = || {
            let other = folder.join("other");
            File::create(&other).unwrap().sync_all().unwrap();
            fs::remove_file(other).unwrap();
        };

        for (before, after) in CHANGES {
            for eager_journal in [false, true] {
                store.save(&models[0], before, |_| ()).unwrap();
                assert!(succeeds(Command::new("sync").arg("-f").arg(&folder)));
                let mut disks = Vec::new();
                let mut cut_power = || {
                    eager_journal.then(commit_journal);
                    disks.push(fs::read(&image).unwrap());
                    disks.dedup();
                };
                let at_each_step = |call, _| {
                    (call != libc::SYS_write && call != libc::SYS_pwrite64).then(&mut cut_power);
                    Answer::Proceed
                };
                let save = || store.save(&models[1], after, |_| ());
                intercepting(&changing_calls(), at_each_step, save).unwrap();
                cut_power();
                let mut names = restart(&disks.pop().unwrap(), &models[1..]);
                names.retain(|name| !name.starts_with('.') && name != "other");
                assert_eq!(names, usual_names(after));
                disks.iter().for_each(|disk| drop(restart(disk, &models)));
            }
        }
    });
}
