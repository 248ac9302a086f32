//! Saves and loads of one sharded checkpoint from several threads.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, thread};

use pinmem::Stager;
use pinmem::safetensors::{Checkpoint, Dtype, Saver};
use tempfile::{NamedTempFile, TempDir};

use super::INDEX;
use crate::support::Rig;

const SHARDS: usize = 8;

/// Saves once for each of `numbers`, which is then the one byte of every tensor.
fn save_each(rig: &Rig, index: &Path, numbers: impl IntoIterator<Item = u8>) {
    let (mut stager, stream) = (Stager::new(&rig.device), rig.new_stream());
    for number in numbers {
        let (gpu, mut saver) = (rig.uploaded(&[number]), Saver::new());
        for shard in 0..SHARDS {
            saver.tensor(format!("t{shard}"), Dtype::U8, &[1], &gpu);
        }
        saver
            .save_shards(&mut stager, &stream, index, SHARDS)
            .unwrap();
    }
}

#[track_caller]
fn assert_from_one_save(rig: &Rig, stager: &mut Stager, index: &Path) {
    let tensors = Checkpoint::open(index)
        .unwrap()
        .load(stager, &rig.stream)
        .unwrap();
    let bytes = Vec::from_iter(tensors.values().flat_map(|it| it.data.to_vec().unwrap()));
    assert_eq!(bytes, [bytes[0]; SHARDS]);
}

#[test]
fn a_load_during_saves_gets_all_its_tensors_from_one_of_them() {
    let (rig, folder) = (Rig::simulated(""), TempDir::new().unwrap());
    let (index, mut stager) = (folder.path().join(INDEX), Stager::new(&rig.device));
    save_each(&rig, &index, [0]);
    thread::scope(|threads| {
        let saves = threads.spawn(|| save_each(&rig, &index, 1..=u8::MAX));
        while !saves.is_finished() {
            // Opening is what races with a save, so most of the time goes to that.
            (0..10).for_each(|_| drop(Checkpoint::open(&index).unwrap()));
            assert_from_one_save(&rig, &mut stager, &index);
        }
    });
}

/// Whether the file system of `TMPDIR` has what the manual requires for saves at once.
#[allow(unsafe_code)]
fn can_exchange_names() -> bool {
    let files = [(); 2].map(|()| NamedTempFile::new().unwrap());
    let [a, b] = files
        .each_ref()
        .map(|it| CString::new(it.path().as_os_str().as_bytes()).unwrap());
    let (here, flag) = (libc::AT_FDCWD, libc::RENAME_EXCHANGE);
    // SAFETY: both paths end in NUL.
    unsafe {
        libc::syscall(
            libc::SYS_renameat2,
            here,
            a.as_ptr(),
            here,
            b.as_ptr(),
            flag,
        ) == 0
    }
}

#[test]
fn saves_at_once_leave_one_whole_checkpoint_and_no_other_file() {
    if !can_exchange_names() {
        return eprintln!("skipped: the file system of TMPDIR cannot exchange two names");
    }
    let (rig, folder) = (Rig::simulated(""), TempDir::new().unwrap());
    let (index, mut stager) = (folder.path().join(INDEX), Stager::new(&rig.device));
    thread::scope(|threads| {
        for first in [0, 80, 160] {
            let (rig, index) = (&rig, &index);
            threads.spawn(move || save_each(rig, index, first..first + 80));
        }
    });
    assert_from_one_save(&rig, &mut stager, &index);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1 + SHARDS);
}
