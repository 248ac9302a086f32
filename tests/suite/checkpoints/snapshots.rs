//! Saving from host memory and from other threads, and while the tensors change.

use std::sync::Arc;
use std::{fs, thread};

use cuda_sim::Fault;
use pinmem::safetensors::{Dtype, Saver, Snapshot};
use pinmem::{DeviceBuffer, ErrorKind, Rows};

use super::{Model, SINGLE, Store, model, reference};
use crate::support::{Machine, Rig, assert_same, pattern, race_size, refused, wipe};

impl Store {
    /// The file that `saver` writes, from another thread.
    fn saved(&mut self, saver: Saver<'_>) -> Vec<u8> {
        let (path, stream) = (self.path(SINGLE), self.rig.new_stream());
        let save = || saver.save(&mut self.stager, &stream, &path);
        thread::scope(|threads| threads.spawn(save).join().unwrap().unwrap());
        fs::read(path).unwrap()
    }
}

/// A saver that owns the model's tensors, with every second one in pinned host memory.
fn mixed(rig: &Rig, model: &Model) -> Saver<'static> {
    let mut saver = Saver::new();
    for (number, (name, (dtype, shape, data))) in model.iter().enumerate() {
        match number % 2 {
            0 => saver.tensor(name, *dtype, shape, rig.uploaded(data)),
            _ => saver.tensor(name, *dtype, shape, rig.pinned(data)),
        };
    }
    saver
}

fn one_tensor(data: &[u8]) -> Vec<u8> {
    reference(&Model::from([(
        "a".into(),
        (Dtype::U8, vec![data.len()], data.to_vec()),
    )]))
}

#[test]
fn host_and_device_tensors_give_the_same_file_at_once_or_by_way_of_a_snapshot() {
    let (mut store, model) = (Store::on(Rig::new()), model(1));
    for sync in [true, false] {
        let mut saver = mixed(&store.rig, &model);
        saver.sync(sync);
        let mut snapshot = Snapshot::new();
        let saver = snapshot
            .take(&store.rig.stream, saver)
            .unwrap()
            .wait()
            .unwrap();
        assert_same(&store.saved(saver), &reference(&model));
        let copy = snapshot.saver().unwrap();
        assert!(format!("{copy:?}").contains(&format!("sync: {sync}")));
        assert_same(&store.saved(copy), &reference(&model));
    }
}

#[test]
fn rows_are_saved_end_to_end_and_metadata_is_kept() {
    let mut store = Store::on(Rig::new());
    let (gpu, mut saver, mut snapshot) = (
        store.rig.uploaded(b"ab..cd.."),
        Saver::new(),
        Snapshot::new(),
    );
    saver.tensor("a", Dtype::U8, &[2, 2], Rows::new(&gpu, 2, 4));
    saver
        .tensor("b", Dtype::U8, &[3], Rows::new(b"1.2.3", 1, 2))
        .metadata([("step", "7")]);
    (store.rig.stream.scope(|s| snapshot.take_scoped(s, &saver))).unwrap();
    let file = store.saved(saver);
    assert!(file.ends_with(b"abcd123") && String::from_utf8_lossy(&file).contains(r#""step":"7""#));
    assert_same(&store.saved(snapshot.saver().unwrap()), &file);
}

#[test]
fn a_snapshot_has_the_state_at_its_place_in_the_stream_and_is_saved_only_once_whole() {
    let mut store = Store::on(Rig::new());
    let (before, mut on_host) = (pattern(race_size(), 1), pattern(1000, 2));
    let (input, gpu) = (store.rig.pinned(&before), store.rig.gpu::<u8>(before.len()));
    let (side, mut snapshot) = (store.rig.new_stream(), Snapshot::new());

    // The upload has not run when the snapshot is taken, nor either of them when it is saved.
    store.rig.delay(&store.rig.stream);
    let (_input, gpu) = store.rig.stream.upload(input, gpu).unwrap().split();
    let mut saver = Saver::new();
    saver.tensor("a", Dtype::U8, &[before.len()], gpu);
    let _copying = snapshot.take(&side, saver).unwrap();
    assert_same(
        &store.saved(snapshot.saver().unwrap()),
        &one_tensor(&before),
    );

    // A host tensor may change as soon as its borrow ends.
    let (expected, mut saver) = (one_tensor(&on_host), Saver::new());
    saver.tensor("a", Dtype::U8, &[1000], &on_host);
    side.scope(|s| snapshot.take_scoped(s, &saver)).unwrap();
    drop(saver);
    wipe(&mut on_host);
    assert_same(&store.saved(snapshot.saver().unwrap()), &expected);
}

#[test]
fn a_repeated_snapshot_pins_nothing_and_does_not_wait_for_its_stream() {
    let rig = Rig::simulated("");
    let (gpu, on_host) = (
        Arc::new(rig.gpu::<u8>(1 << 20)),
        Arc::new(rig.host::<u8>(100)),
    );
    let state = |bytes| {
        let mut saver = Saver::new();
        saver.tensor(
            "a",
            Dtype::U8,
            &[bytes],
            pinmem::Part::new(gpu.clone(), ..bytes),
        );
        saver.tensor("b", Dtype::U8, &[100], on_host.clone());
        saver
    };
    let pins = || rig.sim().calls("cuMemHostAlloc") + rig.sim().calls("cuMemHostRegister");
    let mut snapshot = Snapshot::new();
    snapshot.take(&rig.stream, state(1000)).unwrap();
    let first = pins();
    for bytes in [1000, 10] {
        let copying = rig.stalled(&rig.stream, || snapshot.take(&rig.stream, state(bytes)));
        copying.unwrap().wait().unwrap();
    }
    assert_eq!((pins(), rig.sim().calls("cuLaunchKernel")), (first, 0));
    snapshot.take(&rig.stream, state(1 << 20)).unwrap();
    assert_eq!(pins(), first + 1);
}

#[test]
fn a_snapshot_that_is_dropped_or_forgotten_under_its_copy_frees_nothing_early() {
    let rig = Rig::simulated("");
    let (mut snapshot, mut saver) = (Snapshot::new(), Saver::new());
    let gpu: Arc<DeviceBuffer<u8>> = Arc::new(rig.gpu(64));
    saver.tensor("a", Dtype::U8, &[64], gpu.clone());
    let copying = snapshot.take(&rig.stream, saver).unwrap();
    assert!(rig.sim().pending() > 0 && Arc::strong_count(&gpu) == 2);
    drop(snapshot);
    assert_eq!(rig.sim().pending(), 0);
    drop(copying);
    assert_eq!(Arc::strong_count(&gpu), 1);
}

#[test]
fn a_snapshot_of_nothing_or_of_a_mixture_is_never_saved() {
    let (mut store, mut snapshot) = (Store::on(Rig::simulated("")), Snapshot::new());
    refused(snapshot.saver(), ErrorKind::InvalidInput, "of nothing");
    let (first, second) = (model(1), model(2));
    snapshot
        .take(&store.rig.stream, mixed(&store.rig, &first))
        .unwrap();

    let mut wrong = mixed(&store.rig, &second);
    wrong.tensor("short", Dtype::U8, &[2], &[0u8]);
    refused(
        snapshot.take(&store.rig.stream, wrong),
        ErrorKind::LengthMismatch,
        "\"short\"",
    );
    assert_same(&store.saved(snapshot.saver().unwrap()), &reference(&first));

    // By now the host's tensors of the second model have been copied over those of the first.
    let saver = mixed(&store.rig, &second);
    store.rig.sim().fail(Fault::call("cuMemcpyBatchAsync"));
    refused(
        snapshot.take(&store.rig.stream, saver),
        ErrorKind::Cuda,
        "cuMemcpyBatchAsync",
    );
    assert_eq!(store.rig.sim().pending(), 0);
    refused(snapshot.saver(), ErrorKind::InvalidInput, "of nothing");
}

#[test]
fn a_finished_snapshot_is_saved_beside_a_busy_stream_and_after_a_fault() {
    let mut store = Store::on(Rig::on(Machine::simulated("").allow_leaks()));
    let (data, path) = (pattern(3 << 20, 3), store.path(SINGLE));
    let (Store { rig, stager, .. }, mut snapshot) = (&mut store, Snapshot::new());
    let mut saver = Saver::new();
    saver.tensor("a", Dtype::U8, &[data.len()], rig.uploaded(&data));
    let mut saver = snapshot.take(&rig.stream, saver).unwrap().wait().unwrap();

    let mut save = |saver: Saver<'_>| {
        _ = fs::remove_file(&path);
        saver.save(stager, &rig.stream, &path)?;
        assert_same(&fs::read(&path).unwrap(), &one_tensor(&data));
        Ok::<_, pinmem::Error>(())
    };
    let saved = rig.stalled(&rig.stream, || save(snapshot.saver().unwrap()));
    saved.unwrap();

    // Nobody sees this one's copy end, so it may be incomplete.
    let mut unfinished = Snapshot::new();
    saver.sync(false);
    let _copying = unfinished.take(&rig.stream, saver).unwrap();
    rig.sim().kill_contexts(700);
    save(snapshot.saver().unwrap()).unwrap();
    refused(unfinished.saver(), ErrorKind::ContextLost, "700");

    // Work that the fault ended may have been writing any other tensor.
    let mut with_more = snapshot.saver().unwrap();
    with_more.tensor("b", Dtype::U8, &[1], b"b");
    refused(save(with_more), ErrorKind::ContextLost, "700");
}
