//! Saves and loads of one sharded checkpoint from several threads.

use std::path::Path;
use std::{fs, thread};

use pinmem::Stager;
use pinmem::safetensors::{Checkpoint, Dtype, Saver};
use tempfile::TempDir;

use super::INDEX;
use crate::faults::intercept::{self, Answer, intercepting};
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
            .sync(false)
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

#[test]
fn saves_at_once_leave_one_whole_checkpoint_and_no_other_file() {
    let (rig, folder) = (Rig::simulated(""), TempDir::new().unwrap());
    let (index, mut stager) = (folder.path().join(INDEX), Stager::new(&rig.device));
    let save_at_once = || {
        thread::scope(|threads| {
            for first in [0, 80, 160] {
                let (rig, index) = (&rig, &index);
                threads.spawn(move || save_each(rig, index, first..first + 80));
            }
        })
    };
    // NFS refuses every flag of `renameat2`, such as the one that exchanges two names.
    let as_nfs = |_, args: [u64; 6]| match args[4] as u32 {
        0 => Answer::Proceed,
        _ => Answer::Fail(libc::EINVAL),
    };
    match intercept::is_possible() {
        true => intercepting(&[libc::SYS_renameat2], as_nfs, save_at_once),
        false => save_at_once(),
    }
    assert_from_one_save(&rig, &mut stager, &index);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1 + SHARDS);
}

#[test]
fn saves_of_several_models_in_one_folder_leave_each_other_alone() {
    let (rig, folder) = (Rig::simulated(""), TempDir::new().unwrap());
    let indexes = ["a", "b", "c"].map(|stem| folder.path().join(INDEX.replace("model", stem)));
    thread::scope(|threads| {
        for index in &indexes {
            threads.spawn(|| save_each(&rig, index, 0..40));
        }
    });
    for index in &indexes {
        assert_from_one_save(&rig, &mut Stager::new(&rig.device), index);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3 * (1 + SHARDS));
}
