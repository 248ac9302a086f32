//! Saves that are killed, or whose file system fails or lacks a call.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use libc::c_long;
use pinmem::safetensors::{Checkpoint, Dtype, Saver};
use pinmem::{ErrorKind, Stager, StagerOptions};

use super::{INDEX, Model, RENAMES, SINGLE, Store, files_in, model, on_host, usual_names};
use crate::faults::intercept::{self, Answer, intercepting};
use crate::support::{Rig, refused};

/// The layout before a save, and the one that it writes.
pub const CHANGES: [(Option<usize>, Option<usize>); 5] = [
    (None, None),
    (None, Some(2)),
    (Some(2), Some(2)),
    (Some(3), Some(2)),
    (Some(2), None),
];

/// The calls by which a save changes its folder.
pub fn changing_calls() -> Vec<c_long> {
    let others = [
        #[cfg(target_arch = "x86_64")]
        libc::SYS_unlink,
        libc::SYS_unlinkat,
        libc::SYS_linkat,
        libc::SYS_fsync,
        libc::SYS_write,
        libc::SYS_pwrite64,
    ];
    [RENAMES, &others].concat()
}

/// A model that takes few writes.
pub fn small_model(seed: u64) -> Model {
    let mut model = model(seed);
    model.remove("embedding");
    model
}

impl Store {
    /// Checks that the model can be opened, and gives one of `choices` by each name that it has.
    #[track_caller]
    pub fn assert_gives_one_of(&mut self, choices: &[Model]) {
        let names = [SINGLE, INDEX]
            .into_iter()
            .filter(|it| self.path(it).exists());
        let names = Vec::from_iter(names);
        assert!(!names.is_empty(), "the model is gone");
        // The empty name is the folder's.
        for name in names.into_iter().chain([""]) {
            assert!(
                choices.contains(&on_host(&self.load(name).unwrap())),
                "{name} gives other weights"
            );
        }
    }

    fn restore(&self, files: &BTreeMap<String, Vec<u8>>) {
        self.names()
            .iter()
            .for_each(|name| fs::remove_file(self.path(name)).unwrap());
        files
            .iter()
            .for_each(|(name, bytes)| drop(self.write(name, bytes)));
    }

    fn save_answering(
        &mut self,
        calls: &[c_long],
        answer: impl FnMut(c_long, [u64; 6]) -> Answer<'static>,
        shards: Option<usize>,
    ) -> pinmem::Result<()> {
        intercepting(calls, answer, || self.save(&small_model(2), shards, |_| ()))
    }
}

/// What the folder holds before each call of a save, which is what a kill there would leave.
fn moments(store: &mut Store, shards: Option<usize>) -> Vec<BTreeMap<String, Vec<u8>>> {
    let (folder, mut moments) = (store.folder.path().to_owned(), Vec::new());
    let look = |_, _| {
        moments.push(super::files_in(&folder));
        Answer::Proceed
    };
    store
        .save_answering(&changing_calls(), look, shards)
        .unwrap();
    moments.dedup();
    moments
}

#[test]
fn a_killed_save_leaves_nothing_unfinished_that_loads_and_the_next_cleans_up() {
    if !intercept::is_possible() {
        return;
    }
    let (mut store, models) = (
        Store::with_threads(Rig::simulated(""), 1),
        [1, 2].map(small_model),
    );
    for (before, after) in CHANGES {
        store.save(&models[0], before, |_| ()).unwrap();
        let moments = moments(&mut store, after);
        assert!(moments.len() > 4);
        for files in moments {
            store.restore(&files);
            store.assert_gives_one_of(&models);
            store
                .save_as("neighbour", &Model::new(), None, |_| ())
                .unwrap();
            store.assert_gives_one_of(&models);
            store.restore(&files);
            let opening = files
                .keys()
                .filter(|it| Checkpoint::open(store.path(it)).is_ok());
            for name in Vec::from_iter(opening) {
                let tensors = on_host(&store.load(name).unwrap());
                let is_part_of =
                    |model: &Model| tensors.iter().all(|(name, it)| model[name] == *it);
                assert!(
                    models.iter().any(is_part_of),
                    "{name} loads, but is unfinished"
                );
            }
            store.save(&models[0], after, |_| ()).unwrap();
            assert_eq!(store.names(), usual_names(after));
        }
    }
}

#[test]
fn a_save_of_another_model_removes_the_drafts_of_a_killed_one_from_this_host() {
    if !intercept::is_possible() {
        return;
    }
    let mut store = Store::with_threads(Rig::simulated(""), 1);
    let killed = moments(&mut store, None)
        .into_iter()
        .rfind(|it| !it.contains_key(SINGLE))
        .unwrap();
    store.restore(&killed);
    store
        .save_as("next", &small_model(3), None, |_| ())
        .unwrap();
    assert_eq!(store.names(), ["next"]);

    // That host's lock may be invisible here, so its save may still be running.
    store.restore(&killed);
    store.write(".model.pinmem-lock", "another host");
    store
        .save_as("next", &small_model(3), None, |_| ())
        .unwrap();
    assert_eq!(store.names().len(), killed.len() + 1);
}

#[test]
fn whichever_call_fails_the_result_says_which_checkpoint_there_is() {
    if !intercept::is_possible() {
        return;
    }
    let (mut store, models) = (
        Store::with_threads(Rig::simulated(""), 1),
        [1, 2].map(small_model),
    );
    let calls = [&changing_calls()[..], &[libc::SYS_openat, libc::SYS_flock]].concat();
    let visible = |mut files: BTreeMap<String, _>| {
        files.retain(|name, _| !name.starts_with('.'));
        files
    };
    for (before, after) in CHANGES {
        store.save(&models[0], before, |_| ()).unwrap();
        let earlier = store.files();
        for nth in 1.. {
            store.restore(&earlier);
            let mut seen = 0;
            let fail_one = |_, _| {
                seen += 1;
                if seen == nth {
                    Answer::Fail(libc::EIO)
                } else {
                    Answer::Proceed
                }
            };
            match store.save_answering(&calls, fail_one, after) {
                Err(error) if !error.to_string().contains("the new checkpoint is in place") => {
                    assert!(store.files() == earlier, "{error}");
                }
                Err(_) => store.assert_gives(after.map_or(SINGLE, |_| INDEX), &models[1]),
                Ok(()) => {
                    assert!(visible(store.files()).into_keys().eq(usual_names(after)));
                    store.assert_gives_one_of(&models[1..]);
                }
            }
            if seen < nth {
                break;
            }
        }
    }
}

#[test]
fn an_error_that_shows_only_at_the_end_leaves_the_earlier_checkpoint() {
    if !intercept::is_possible() {
        return;
    }
    let mut store = Store::with_threads(Rig::simulated(""), 1);
    for (call, name, sync) in [
        (libc::SYS_fsync, "fsync", true),
        (libc::SYS_close, "close", false),
    ] {
        for shards in [None, Some(2)] {
            store.save(&small_model(1), shards, |_| ()).unwrap();
            let before = store.files();
            let over_quota =
                |_, args: [u64; 6]| match fs::metadata(format!("/proc/self/fd/{}", args[0])) {
                    Ok(file) if file.is_file() && file.len() > 8192 => Answer::Fail(libc::EDQUOT),
                    _ => Answer::Proceed,
                };
            store.sync = sync;
            let error = refused(
                store.save_answering(&[call], over_quota, shards),
                ErrorKind::Io,
                name,
            );
            assert!(error.code() == Some(libc::EDQUOT) && store.files() == before);
        }
    }
}

#[test]
fn a_mount_may_lack_permissions_links_locks_or_direct_writes() {
    if !intercept::is_possible() {
        return;
    }
    let mut store = Store::with_threads(Rig::simulated(""), 1);
    for (call, errno) in [
        (libc::SYS_fchmod, libc::EPERM),
        (libc::SYS_linkat, libc::EPERM),
        (libc::SYS_flock, libc::ENOSYS),
        (libc::SYS_fcntl, libc::EINVAL),
    ] {
        let lacking = move |call, args: [u64; 6]| match call {
            libc::SYS_fcntl if args[1] as i32 != libc::F_SETFL => Answer::Proceed,
            _ => Answer::Fail(errno),
        };
        for (before, after) in CHANGES {
            store.save(&small_model(1), before, |_| ()).unwrap();
            store.save_answering(&[call], lacking, after).unwrap();
            assert_eq!(store.names(), usual_names(after));
            store.assert_gives_one_of(&[small_model(2)]);
        }
    }
    // Without locks, nothing tells a killed save from a running one.
    store.write(".model.pinmem-lock", "");
    let result = store.save_answering(&[libc::SYS_flock], |_, _| Answer::Fail(libc::ENOSYS), None);
    refused(
        result,
        ErrorKind::Io,
        "once none is running, remove this file",
    );
}

#[test]
fn a_mount_that_cannot_rename_is_refused_before_any_copy() {
    if !intercept::is_possible() {
        return;
    }
    let mut store = Store::with_threads(Rig::simulated(""), 1);
    for shards in [None, Some(2)] {
        let result = store.save_answering(RENAMES, |_, _| Answer::Fail(libc::ENOSYS), shards);
        refused(result, ErrorKind::Io, "save on another file system");
        assert!(store.names().is_empty() && store.rig.sim().calls("cuMemcpyDtoHAsync") == 0);
    }
}

#[test]
#[allow(unsafe_code)]
fn another_user_can_take_the_lock_that_a_killed_save_left() {
    if !intercept::is_possible() {
        return;
    }
    let mut store = Store::with_threads(Rig::simulated(""), 1);
    let lock = store.path(".model.pinmem-lock");
    let mut modes = Vec::new();
    let look = |_, _| {
        modes.push(fs::metadata(&lock).unwrap().permissions().mode() & 0o777);
        Answer::Proceed
    };
    store
        .save_answering(&[libc::SYS_fallocate], look, None)
        .unwrap();
    assert_eq!(modes, [0o666]);

    // As where the mount gives every file one mode, under which only its owner may write.
    fs::write(&lock, "").unwrap();
    let only_reading = |_, args: [u64; 6]| {
        // SAFETY: the call is still waiting for its answer.
        let is_lock = unsafe { intercept::opened_path(args) }.ends_with(b"-lock");
        match args[2] as i32 & (libc::O_RDWR | libc::O_CREAT) {
            libc::O_RDWR if is_lock => Answer::Fail(libc::EACCES),
            _ => Answer::Proceed,
        }
    };
    store
        .save_answering(&[libc::SYS_openat], only_reading, None)
        .unwrap();
    assert_eq!(store.names(), [SINGLE]);
}

#[test]
fn a_cancelled_save_or_load_stops_early_and_leaves_the_earlier_checkpoint() {
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let (flag, moved) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicUsize::new(0)),
    );
    let (stop, done) = (flag.clone(), moved.clone());
    let options = StagerOptions::new()
        .max_bytes(64 << 10)
        .cancel_on(flag.clone());
    let options = options.on_progress(move |progress| {
        done.store(progress.done, SeqCst);
        stop.store(true, SeqCst);
    });
    let (stager, path) = (
        &mut options.build(&rig.device).unwrap(),
        folder.path().join(SINGLE),
    );
    let (gpu, mut saver) = (rig.gpu::<u8>(4 << 20), Saver::new());
    saver.tensor("a", Dtype::U8, &[gpu.len()], &gpu);
    saver
        .save(&mut Stager::new(&rig.device), &rig.stream, &path)
        .unwrap();
    let before = files_in(folder.path());
    saver.metadata([("run", "2")]);
    for saves in [true, false] {
        flag.store(false, SeqCst);
        let outcome = match saves {
            true => saver.save(stager, &rig.stream, &path),
            false => Checkpoint::open(&path)
                .unwrap()
                .load(stager, &rig.stream)
                .map(drop),
        };
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
        assert!(moved.load(SeqCst) < 1 << 20 && rig.stream.is_done().unwrap());
    }
    assert!(files_in(folder.path()) == before);
}
