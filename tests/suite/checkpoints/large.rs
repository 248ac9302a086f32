//! Huge headers and indexes, and checkpoints of very many shards.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::sync::mpsc;

use pinmem::safetensors::{Checkpoint, Dtype, Saver};
use pinmem::{ErrorKind, Stager, StagerOptions};
use tempfile::TempDir;

use super::damaged::file_with;
use super::{INDEX, Model, SINGLE, Store, on_host, reference, usual_names};
use crate::support::{Rig, assert_linear, in_subprocess, pattern, peak_memory_of, refused};

fn tiny_tensors(count: usize, value: u8) -> Model {
    let tensor = |number| (format!("t{number}"), (Dtype::U8, vec![1], vec![value]));
    (0..count).map(tensor).collect()
}

/// Sets how many descriptors the process may have.
fn limit_descriptors(count: usize) {
    // SAFETY: zeros are a valid `rlimit`, and both calls get a pointer to one.
    unsafe {
        let mut limit: libc::rlimit = std::mem::zeroed();
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        limit.rlim_cur = count as _;
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
}

#[test]
fn an_index_or_a_header_past_the_limit_is_refused_unread() {
    let store = Store::on(Rig::new());
    for (name, start) in [
        (INDEX, &b"{\"a\":[0,"[..]),
        (SINGLE, &109_000_000u64.to_le_bytes()),
    ] {
        let path = store.write(name, start);
        File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_len(109_000_008)
            .unwrap();
        refused(
            Checkpoint::open(path),
            ErrorKind::InvalidData,
            "the limit is 100 MB",
        );
    }
}

#[test]
fn hostile_json_takes_memory_in_proportion_and_gives_a_short_error() {
    in_subprocess(|| {
        let store = Store::on(Rig::simulated(""));
        let (lists, zeros, text) = (
            "{\"\":0},".repeat(500_000),
            "0,".repeat(2_000_000),
            "x".repeat(4_000_000),
        );
        let headers = [
            format!(r#"{{"a":{{"other":[{lists}0]}}}}"#),
            format!(r#"{{"a":{{"dtype":"U8","shape":[{zeros}0],"data_offsets":[0,1]}}}}"#),
            format!(r#"{{"a":{{"dtype":"{text}"}}}}"#),
            format!(r#"{{"{text}":0}}"#),
        ];
        let indexes = [
            format!(r#"{{"other":[{lists}0]}}"#),
            format!(r#"{{"weight_map":"{text}"}}"#),
            format!(r#"{{"weight_map":{{"a":"{text}"}}}}"#),
            format!(r#"{{"weight_map":{{"a":"../{text}"}}}}"#),
            format!(r#"{{"weight_map":{{"{text}":"absent"}}}}"#),
        ];
        let headers = headers.map(|json| (SINGLE, file_with(&json, 1)));
        for (name, bytes) in headers
            .into_iter()
            .chain(indexes.map(|it| (INDEX, it.into())))
        {
            let (path, mut error) = (store.write(name, &bytes), String::new());
            let peak = peak_memory_of(|| error = Checkpoint::open(path).unwrap_err().to_string());
            assert!(error.len() < 2000, "the error has {} bytes", error.len());
            assert!(peak < 16 * bytes.len(), "{peak} bytes for {error}");
        }
    });
}

#[test]
fn the_length_of_a_folders_path_does_not_multiply_the_memory_for_its_index() {
    in_subprocess(|| {
        let store = Store::on(Rig::simulated(""));
        let folder = store.path(&["x".repeat(250).as_str(); 8].join("/"));
        let entries = Vec::from_iter((0..100_000).map(|n| format!(r#""tensor {n}":"shard {n}""#)));
        let index = format!(r#"{{"weight_map":{{{}}}}}"#, entries.join(","));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(INDEX), &index).unwrap();
        fs::write(folder.join(SINGLE), "").unwrap();
        let peak = peak_memory_of(|| drop(Checkpoint::open(&folder).unwrap_err()));
        assert!(peak < 16 * index.len(), "{peak} bytes");
    });
}

#[test]
fn saving_over_many_shards_takes_time_in_proportion() {
    let rig = Rig::simulated("");
    let gpu = rig.gpu::<u8>(0);
    assert_linear(500, |count| {
        // In memory, so that the time is ours and not the disk's.
        let (folder, mut saver) = (TempDir::new_in("/dev/shm").unwrap(), Saver::new());
        for number in 0..count {
            saver
                .sync(false)
                .tensor(number.to_string(), Dtype::U8, &[0], &gpu);
        }
        let (mut stager, stream) = (Stager::new(&rig.device), &rig.stream);
        let mut save = move || {
            saver
                .save_shards(&mut stager, stream, folder.path().join(INDEX), count)
                .unwrap()
        };
        save();
        save
    });
}

#[test]
fn an_open_checkpoint_of_600_shards_is_saved_again_within_1024_descriptors() {
    in_subprocess(|| {
        let mut store = Store::on(Rig::simulated(""));
        store.sync = false;
        limit_descriptors(1024);
        store
            .save(&tiny_tensors(600, 1), Some(600), |_| ())
            .unwrap();
        let open = Checkpoint::open(store.path(INDEX)).unwrap();
        store
            .save(&tiny_tensors(600, 2), Some(600), |_| ())
            .unwrap();
        assert_eq!(store.names(), usual_names(Some(600)));
        refused(store.load(INDEX), ErrorKind::Io, "raise `ulimit -n`");
        let earlier = open.load(&mut store.stager, &store.rig.stream).unwrap();
        assert!(on_host(&earlier) == tiny_tensors(600, 1));
        drop(open);
        store.assert_gives(INDEX, &tiny_tensors(600, 2));
    });
}

#[test]
fn at_the_descriptor_limit_a_save_fails_whole_or_leaves_nothing_behind() {
    in_subprocess(|| {
        let mut store = Store::on(Rig::simulated(""));
        store.save(&tiny_tensors(3, 1), Some(3), |_| ()).unwrap();
        let (before, in_use) = (
            store.files(),
            fs::read_dir("/proc/self/fd").unwrap().count(),
        );
        for limit in in_use - 1.. {
            let result = store.save(&tiny_tensors(3, 2), Some(2), |_| limit_descriptors(limit));
            limit_descriptors(1024);
            if result.is_ok() {
                assert!(limit > in_use);
                return assert_eq!(store.names(), usual_names(Some(2)));
            }
            refused(result, ErrorKind::Io, "raise `ulimit -n`");
            assert!(store.files() == before);
        }
    });
}

#[test]
fn thousands_of_padded_tensors_arrive_in_a_few_copies_and_their_padding_is_not_progress() {
    let (rig, folder) = (Rig::simulated(""), TempDir::new().unwrap());
    let tensor = |len: usize| {
        (
            format!("t{len}"),
            (Dtype::U8, vec![len], pattern(len, len as u64)),
        )
    };
    let (model, path) = (
        Model::from_iter((0..2000).map(tensor)),
        folder.path().join(SINGLE),
    );
    fs::write(&path, reference(&model)).unwrap();
    let (sender, reports) = mpsc::channel();
    let options = StagerOptions::new().on_progress(move |it| sender.send(it).unwrap());
    let mut stager = options.build(&rig.device).unwrap();
    let loaded = Checkpoint::open(path)
        .unwrap()
        .load(&mut stager, &rig.stream);
    assert_eq!(rig.sim().calls("cuLaunchKernel"), 0);
    assert!(rig.sim().calls("cuMemcpyHtoDAsync") < 20);
    assert_eq!(
        reports.try_iter().last().unwrap().done,
        (0..2000).sum::<usize>()
    );
    for (name, tensor) in loaded.unwrap() {
        assert_eq!(tensor.data.to_vec().unwrap(), model[&name].2);
    }
}
