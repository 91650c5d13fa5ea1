//! Mirrors and folders of records.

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

fn keys(model: &Model) -> Arc<Keys> {
    Arc::new(Keys::new(model.catalog.clone()))
}

fn held(folder: &RecordFolder) -> Vec<ExpertId> {
    folder.held().iter().map(|record| record.id).collect()
}

fn staged(model: &Model) -> RecordFolder {
    let fingerprint = model.checkpoint.fingerprint().unwrap();
    RecordFolder::open(&model.path("mirror"), &fingerprint, keys(model)).unwrap()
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
fn a_file_of_the_same_shape_with_one_other_byte_is_not_used() {
    let model = Model::publishers();
    let copy = copy_layer(&model, 1);
    flip_byte(&copy, model.checkpoint.files()[0].data_start as usize + 1);
    let store = mirrored(&model);
    assert_eq!(store.loader.sources.len(), 1);
    run(&model, &store, 1, &ALL).unwrap();
}

#[test]
fn staged_records_stand_in_for_a_publishers_tensors() {
    let model = Model::publishers();
    staged(&model).put(id(1, 3), model.record(id(1, 3))).unwrap();
    let store = mirrored(&model);
    fs::remove_file(model.file(1)).unwrap();
    run(&model, &store, 1, &[3]).unwrap();
    assert!(run(&model, &store, 1, &[2]).is_err());
}

#[test]
fn a_folder_forgets_damaged_records_and_sweeps_only_its_own_leftovers() {
    let model = Model::container();
    let first = staged(&model);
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

    let again = staged(&model);
    assert_eq!(held(&again), [id(1, 0), id(2, 2)]);
    let mut record = Buffer::zeroed(model.record(id(1, 0)).len()).unwrap();
    let error = again.read(id(1, 0), &mut record, &mut Reader::default()).unwrap_err();
    assert!(error.to_string().contains("expert 0 of layer 1 fails its checksum"));
    again.remove_leftovers().unwrap();
    assert_eq!((held(&again), names().len()), (vec![id(2, 2)], 2));
    assert!(RecordFolder::open(model.root.path(), "../escape", keys(&model)).is_err());
}

#[cfg(unix)]
#[test]
fn a_record_that_cannot_be_read_is_kept_and_served_again() {
    let (model, id) = (Model::container(), id(1, 3));
    let first = staged(&model);
    first.put(id, model.record(id)).unwrap();
    // A link to itself can be neither opened nor measured, and can be deleted.
    let (path, aside) = (first.get(id).unwrap().path, model.path("aside"));
    fs::rename(&path, &aside).unwrap();
    std::os::unix::fs::symlink(&path, &path).unwrap();
    let (again, mut record) = (staged(&model), Buffer::zeroed(model.record(id).len()).unwrap());
    again.remove_leftovers().unwrap();
    let error = again.read(id, &mut record, &mut Reader::default()).unwrap_err();
    assert!(error.to_string().starts_with("cannot read") && path.is_symlink(), "{error}");
    fs::rename(&aside, &path).unwrap();
    again.read(id, &mut record, &mut Reader::default()).unwrap();
    assert!(*record == *model.record(id));
}

#[test]
fn a_run_without_a_layer_leaves_its_records_alone() {
    let (model, draft) = (Model::container(), id(2, 3));
    staged(&model).put(draft, model.record(draft)).unwrap();
    let keys = Keys::new(Arc::new(Catalog { layers: model.catalog.layers[..1].to_vec() }));
    let fingerprint = model.checkpoint.fingerprint().unwrap();
    let without = RecordFolder::open(&model.path("mirror"), &fingerprint, Arc::new(keys)).unwrap();
    without.remove_leftovers().unwrap();
    assert_eq!((held(&without), held(&staged(&model))), (vec![], vec![draft]));
}

#[test]
fn a_fuzzed_record_is_served_whole_or_not_at_all() {
    let (model, root) = (Model::container(), tempfile::tempdir().unwrap());
    let id = id(LAYERS[0], 3);
    let record = model.catalog.layers[0].read(&model.checkpoint, id.expert).unwrap();
    let open = || RecordFolder::open(root.path(), "model", keys(&model)).unwrap();
    open().put(id, &record).unwrap();
    let folder = open().folder().to_owned();
    let name = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().file_name();
    let serves = |name: &str, contents: &[u8]| {
        fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();
        let is_written =
            !name.contains(['/', '\\', ':']) && fs::write(folder.join(name), contents).is_ok();
        let (records, mut read) = (open(), Buffer::zeroed(record.len()).unwrap());
        records.remove_leftovers().unwrap();
        let is_read = |&id: &ExpertId| records.read(id, &mut read, &mut Reader::default()).is_ok();
        let is_served = is_written && held(&records).iter().any(is_read);
        assert!(!is_served || *read == *record);
        is_served
    };
    let name = name.to_str().unwrap();
    coli_testkit::fuzz::run(100, [name], |name| serves(&String::from_utf8_lossy(name), &record));
    coli_testkit::fuzz::run(100, [&record], |contents| serves(name, contents));
}
