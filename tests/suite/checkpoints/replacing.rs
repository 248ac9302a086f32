//! What a save does to the files that are in its folder already.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

use pinmem::ErrorKind;
use pinmem::safetensors::Checkpoint;
use serde_json::json;

use super::{INDEX, SINGLE, Store, model, on_host, reference, usual_names};
use crate::support::{Rig, refused};

#[test]
fn each_layout_replaces_each_other_under_the_usual_names_with_its_permissions() {
    let mut store = Store::on(Rig::new());
    store.write(SINGLE, reference(&model(0)));
    let earlier = Checkpoint::open(store.path(SINGLE)).unwrap();
    fs::set_permissions(store.path(SINGLE), fs::Permissions::from_mode(0o660)).unwrap();
    // Only root can give a file away, and for anyone else the owner stays the same anyway.
    let _ = chown(store.path(SINGLE), Some(1234), Some(5678));
    let owner = |path| fs::metadata(path).map(|it| (it.uid(), it.gid())).unwrap();
    let first_owner = owner(store.path(SINGLE));
    for (seed, shards) in (1..).zip([None, Some(3), Some(3), Some(3), Some(2), None, Some(1)]) {
        store.save(&model(seed), shards, |_| ()).unwrap();
        assert_eq!(store.names(), usual_names(shards));
        store.assert_gives(shards.map_or(SINGLE, |_| INDEX), &model(seed));
        for name in store.names() {
            let mode = fs::metadata(store.path(&name))
                .unwrap()
                .permissions()
                .mode();
            assert_eq!(mode & 0o777, 0o660, "{name}");
            assert_eq!(owner(store.path(&name)), first_owner);
        }
    }
    let tensors = earlier.load(&mut store.stager, &store.rig.stream).unwrap();
    assert!(on_host(&tensors) == model(0));
}

#[test]
fn files_of_other_names_are_never_touched() {
    let mut store = Store::on(Rig::new());
    // An index may name files that a saver would not have made, and those stay.
    let index = store.write_shards(&model(0)).to_string();
    for (name, shards) in [
        ("model-2.safetensors.index.json", Some(2)),
        ("model.safetensors.index.fp16.json", Some(2)),
        ("model.bf16.safetensors", None),
        ("my-model.safetensors", None),
        ("model-00001-of-00002.safetensors.old", None),
    ] {
        store.save_as(name, &model(9), shards, |_| ()).unwrap();
    }
    store.write("index.json", "not JSON");
    let others = store.files();
    store.write(INDEX, index);
    for shards in [Some(2), Some(2), None] {
        store.save(&model(1), shards, |_| ()).unwrap();
        let mut files = store.files();
        usual_names(shards)
            .iter()
            .for_each(|name| drop(files.remove(name).unwrap()));
        assert!(files == others, "{:?}", files.keys());
    }
}

#[test]
fn a_variant_has_the_names_that_transformers_gives_it() {
    let mut store = Store::on(Rig::new());
    let (single, index) = (
        "model.fp16.safetensors",
        "model.safetensors.index.fp16.json",
    );
    let (shard, other_index) = (
        "model.fp16-00001-of-00001.safetensors",
        "model.fp16.safetensors.index.json",
    );
    let saves = [
        (single, None),
        (index, Some(1)),
        (other_index, Some(1)),
        (index, Some(1)),
        (single, None),
    ];
    for (seed, (name, shards)) in (1..).zip(saves) {
        store.save_as(name, &model(seed), shards, |_| ()).unwrap();
        store.assert_gives(name, &model(seed));
        assert_eq!(
            store.names(),
            Vec::from_iter(shards.map(|_| shard).into_iter().chain([name]))
        );
    }
}

#[test]
fn numbered_shards_and_those_of_other_tools_open_and_are_replaced() {
    let (mut store, old) = (Store::on(Rig::new()), model(1));
    for shard in [
        "model-00001-of-00001.1.safetensors",
        "model-00001-of-00001.fp16.safetensors",
        "model.safetensors-00001-of-00001.safetensors",
    ] {
        store.write(shard, reference(&old));
        let map: serde_json::Map<_, _> = old.keys().map(|it| (it.clone(), json!(shard))).collect();
        store.write(INDEX, json!({ "weight_map": map }).to_string());
        store.assert_gives(INDEX, &old);
        store.save(&model(2), Some(1), |_| ()).unwrap();
        assert_eq!(store.names(), usual_names(Some(1)));
    }
}

#[test]
fn shards_that_the_target_of_a_link_or_a_copy_of_the_index_lists_stay_whole() {
    for (other, is_link) in [("v1.json", true), ("best.json", false)] {
        for shards in [Some(2), Some(3), None] {
            let mut store = Store::on(Rig::new());
            store.save(&model(1), Some(2), |_| ()).unwrap();
            fs::copy(store.path(INDEX), store.path(other)).unwrap();
            if is_link {
                fs::remove_file(store.path(INDEX)).unwrap();
                symlink(other, store.path(INDEX)).unwrap();
            }
            store.save(&model(2), shards, |_| ()).unwrap();
            store.assert_gives(other, &model(1));
            store.assert_gives(shards.map_or(SINGLE, |_| INDEX), &model(2));
            assert_eq!(store.names().len(), 3 + usual_names(shards).len());
        }
    }
}

#[test]
fn a_link_to_the_index_follows_the_model() {
    let (mut store, latest) = (Store::on(Rig::new()), "latest.safetensors.index.json");
    symlink(INDEX, store.path(latest)).unwrap();
    for seed in [1, 2] {
        store.save(&model(seed), Some(2), |_| ()).unwrap();
        store.assert_gives(latest, &model(seed));
        assert_eq!(store.names()[1..], usual_names(Some(2)));
    }
}

#[test]
fn a_save_into_a_folder_of_links_replaces_only_the_links() {
    let (mut blobs, mut store) = (Store::on(Rig::new()), Store::on(Rig::new()));
    blobs.save(&model(1), Some(2), |_| ()).unwrap();
    let before = blobs.files();
    for name in before.keys() {
        symlink(blobs.path(name), store.path(name)).unwrap();
    }
    store.save(&model(2), Some(2), |_| ()).unwrap();
    assert_eq!(store.names(), usual_names(Some(2)));
    store.assert_gives(INDEX, &model(2));
    assert!(blobs.files() == before);
}

#[test]
fn shards_are_refused_beside_a_single_file_that_another_index_needs() {
    let mut store = Store::on(Rig::new());
    store.save(&model(1), None, |_| ()).unwrap();
    let part = json!({ "weight_map": { "mask": SINGLE } });
    store.write("part.safetensors.index.json", part.to_string());
    let before = store.files();
    let result = store.save(&model(2), Some(2), |_| ());
    refused(
        result,
        ErrorKind::InvalidInput,
        "another index in the folder needs",
    );
    assert!(store.files() == before);
}

#[test]
fn a_name_may_be_as_long_as_the_file_system_allows() {
    let (mut store, name) = (Store::on(Rig::new()), "é".repeat(121) + ".safetensors");
    store.save_as(&name, &model(1), None, |_| ()).unwrap();
    assert_eq!(store.names(), [name]);
}
