//! Mirrors and shelves.

use std::fs;

use super::model::flip_byte;
use super::*;

fn mirrored(model: &Model) -> Arc<Store> {
    model.store(StoreOptions { mirrors: vec![model.path("mirror")], ..capped(0) })
}

fn copy_layer(model: &Model, layer: u32) -> PathBuf {
    let copy = model.path("mirror").join(model.file(layer).file_name().unwrap());
    coli_host::write_atomic(&copy, &fs::read(model.file(layer)).unwrap()).unwrap();
    copy
}

fn shelf(model: &Model) -> Shelf {
    let fingerprint = model.checkpoint.fingerprint().unwrap();
    Shelf::open(&model.path("mirror"), &fingerprint, model.catalog.clone()).unwrap()
}

#[test]
fn either_copy_covers_for_the_other() {
    let model = Model::container();
    let copy = copy_layer(&model, 2);
    let store = mirrored(&model);
    model.flip_byte(id(2, 4));
    flip_byte(&copy, 4096);
    for _ in 0..5 {
        LAYERS.into_iter().for_each(|layer| run(&model, &store, layer, &ALL).unwrap());
    }
    fs::remove_file(copy).unwrap();
    run(&model, &store, 2, &[0, 1]).unwrap();
    let error = run(&model, &store, 2, &[4]).unwrap_err().to_string();
    assert!(error.contains("fails its checksum") && error.contains("mirror"), "{error}");
}

#[test]
fn a_file_of_the_same_shape_with_other_weights_is_not_used() {
    let model = Model::publishers();
    let copy = copy_layer(&model, 1);
    let mut bytes = fs::read(&copy).unwrap();
    let data = model.checkpoint.files()[0].data_start as usize;
    bytes[data..].rotate_left(4);
    fs::write(copy, bytes).unwrap();
    let store = mirrored(&model);
    assert_eq!(store.shared.sources.len(), 1);
    run(&model, &store, 1, &ALL).unwrap();
}

#[test]
fn staged_records_stand_in_for_a_publishers_tensors() {
    let model = Model::publishers();
    shelf(&model).put(id(1, 3), model.record(id(1, 3))).unwrap();
    let store = mirrored(&model);
    fs::remove_file(model.file(1)).unwrap();
    run(&model, &store, 1, &[3]).unwrap();
    assert!(run(&model, &store, 1, &[2]).is_err());
}

#[test]
fn a_shelf_forgets_damaged_records_and_sweeps_only_its_own_leftovers() {
    let model = Model::container();
    let first = shelf(&model);
    for id in [id(1, 0), id(2, 1), id(2, 2)] {
        first.put(id, model.record(id)).unwrap();
    }
    assert!(first.put(id(2, 3), model.record(id(1, 0))).is_err());
    first.remove(id(2, 1)).unwrap();
    let names = || {
        let entries = fs::read_dir(first.folder()).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect::<std::collections::BTreeSet<_>>()
    };
    flip_byte(names().first().unwrap(), 7);
    for stray in ["2-5-00.record.1-0.tmp", "notes.txt"] {
        fs::write(first.folder().join(stray), "").unwrap();
    }

    let again = shelf(&model);
    assert_eq!(again.held(), [id(1, 0), id(2, 2)]);
    let mut record = Buffer::zeroed(model.record(id(1, 0)).len()).unwrap();
    let error = again.read(id(1, 0), &mut record, &mut Reader::default()).unwrap_err();
    assert!(error.to_string().contains("expert 0 of layer 1 fails its checksum"));
    again.remove_leftovers().unwrap();
    assert_eq!((again.held(), names().len()), (vec![id(2, 2)], 2));
    assert!(Shelf::open(model.root.path(), "../escape", model.catalog.clone()).is_err());
}

#[test]
fn the_committed_version_1_shelf_opens() {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("src/samples");
    let shelf = Shelf::open(&root, "sample", Model::container().catalog).unwrap();
    let mut record = Buffer::zeroed(shelf.bytes() as usize).unwrap();
    shelf.read(id(1, 6), &mut record, &mut Reader::default()).unwrap();
    assert!(record.iter().enumerate().all(|(index, &byte)| byte == index as u8));
}

#[test]
fn a_fuzzed_record_is_served_whole_or_not_at_all() {
    let (model, root) = (Model::container(), tempfile::tempdir().unwrap());
    let id = id(LAYERS[0], 3);
    let record = model.catalog.layers[0].read(&model.checkpoint, id.expert).unwrap();
    let open = || Shelf::open(root.path(), "model", model.catalog.clone()).unwrap();
    open().put(id, &record).unwrap();
    let folder = open().folder().to_owned();
    let name = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().file_name();
    let serves = |name: &str, contents: &[u8]| {
        fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();
        let is_written =
            !name.contains(['/', '\\', ':']) && fs::write(folder.join(name), contents).is_ok();
        let (shelf, mut read) = (open(), Buffer::zeroed(record.len()).unwrap());
        shelf.remove_leftovers().unwrap();
        let is_read = |&id: &ExpertId| shelf.read(id, &mut read, &mut Reader::default()).is_ok();
        let is_served = is_written && shelf.held().iter().any(is_read);
        assert!(!is_served || *read == *record);
        is_served
    };
    let name = name.to_str().unwrap();
    coli_testkit::fuzz::run(100, [name], |name| serves(&String::from_utf8_lossy(name), &record));
    coli_testkit::fuzz::run(100, [&record], |contents| serves(name, contents));
}
