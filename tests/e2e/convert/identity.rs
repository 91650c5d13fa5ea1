//! Which weights answer: fingerprints, fine-tunes, damaged copies and data of version 1.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use coli_checkpoint::{Changed, Checkpoint, Digest, Extent};
use coli_testkit::hub::{MODEL, MockHub};
use serde_json::{Value, json};

use super::{JOURNAL, contents, convert, online};
use crate::support::{Outcome, Sandbox, bits, fixture, read_json};

/// The fingerprint that version-1 data gives the fixture `granitemoe`, and its `--quant` copy.
const SAMPLED: &str = "30d38cf5ad7073ab46dbe3cf98a0c1fe";
const OLD_COPY: &str = "state/converted/granitemoe-30d38cf5ad7073ab46dbe3cf98a0c1fe-int4";
const CONTAINER: &str = "b5e7e9ae1a71c5d66af8c859d40baf84";

const NORM: &str = "model.norm.weight";
const HEAD: &str = "model.embed_tokens.weight";
const EXPERTS: &str = "model.layers.1.block_sparse_moe.output_linear.weight";

fn fingerprint(folder: &Path) -> String {
    Checkpoint::open(folder).unwrap().fingerprint().unwrap()
}

/// Negates a tensor's first 16 values if they are BF16, and leaves the file's size and time as they were.
fn edit(folder: &Path, tensor: &str) {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let extent = checkpoint.require(tensor).unwrap().extent;
    let path = checkpoint.path(extent.file);
    let (mut bytes, time) =
        (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    for value in bytes[extent.offset as usize..].chunks_mut(2).take(16) {
        value[1] ^= 0x80;
    }
    fs::write(&path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

/// A copy of `granitemoe` with a few other values, which the sampled fingerprint misses.
fn fine_tune(sandbox: &Sandbox, tensor: &str) -> PathBuf {
    let tuned = sandbox.copy(&["granitemoe"], "tuned");
    edit(&tuned, tensor);
    assert_eq!(Checkpoint::open(&tuned).unwrap().sampled_fingerprint().unwrap(), SAMPLED);
    tuned
}

struct Scored {
    logits: Vec<u32>,
    log: String,
}

fn score(sandbox: &Sandbox, model: &Path, flags: &[&str]) -> Scored {
    let mut command = sandbox.score(model, &fixture("granitemoe/tokens.json"));
    let log = command.args(flags).succeeds().stderr;
    Scored { logits: bits(&sandbox.written_logits()), log }
}

fn quant(sandbox: &Sandbox, model: &Path) -> Scored {
    score(sandbox, model, &["--quant", "int4"])
}

fn copies(sandbox: &Sandbox) -> Vec<PathBuf> {
    let entries = fs::read_dir(sandbox.path("state/converted")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// The message of doctor's last finding, which is about checksums.
fn deep(sandbox: &Sandbox, model: &Path, exit: i32) -> String {
    let mut doctor = sandbox.coli(["doctor", "--deep", "--json", "--model"]);
    let report: Value = serde_json::from_str(&doctor.arg(model).exits_with(exit).stdout).unwrap();
    report["findings"].as_array().unwrap().last().unwrap()["message"].to_string()
}

#[test]
fn fingerprints_never_change() {
    let model = Checkpoint::open(&fixture("granitemoe")).unwrap();
    // This is what `sha256sum` prints.
    assert_eq!(
        model.digest(0).unwrap().to_string(),
        "a813f2bc3419d93d18afdfb26680ff02634137ae7ecc4ea2b81f2a905ec6632e"
    );
    assert_eq!(model.fingerprint().unwrap(), "ae3c4d8c8da82235a4163fc3909c0648");
    assert_eq!(model.sampled_fingerprint().unwrap(), SAMPLED);
    assert_eq!(fingerprint(&fixture("container-v1")), CONTAINER);
}

#[test]
fn every_view_of_a_hub_model_has_the_fingerprint_of_its_files() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    let (hub, expected) = (MockHub::of_folder(&model).unwrap(), fingerprint(&model));
    let out = sandbox.copy(&["container-v1"], "out");
    online(&sandbox, &hub, &["convert", "--repo", MODEL, "--model", "out"]).succeeds();
    assert_eq!(read_json(&out.join("coli.json"))["checked_source"], expected);
    for pull in [&["pull", "--dense-only", MODEL][..], &["pull", MODEL]] {
        let folder = online(&sandbox, &hub, pull).succeeds().stdout;
        assert_eq!(fingerprint(Path::new(folder.trim())), expected);
    }
}

#[test]
fn doctor_names_the_blob_of_a_damaged_download_and_the_command_that_repairs_it() {
    let sandbox = Sandbox::new();
    let hub = MockHub::of_folder(&fixture("granitemoe")).unwrap();
    let pull = || online(&sandbox, &hub, &["pull", MODEL]).succeeds().stdout;
    let snapshot = PathBuf::from(pull().trim());
    edit(&snapshot, NORM);
    let blob = snapshot.join("model.safetensors").canonicalize().unwrap();
    let message = deep(&sandbox, Path::new(MODEL), 1);
    assert!(message.contains(&format!("coli pull {MODEL}")), "{message}");
    assert!(message.contains(blob.file_name().unwrap().to_str().unwrap()), "{message}");
    pull();
    assert!(deep(&sandbox, Path::new(MODEL), 0).contains("match the hub"));
}

#[test]
fn quant_and_convert_follow_an_edit_that_keeps_the_size_and_the_time() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["granitemoe"], "model");
    let base = quant(&sandbox, &model).logits;
    convert(&sandbox, &model, "out").succeeds();
    edit(&model, NORM);
    let tuned = quant(&sandbox, &model).logits;
    assert!(tuned != base && tuned == quant(&Sandbox::new(), &model).logits);
    convert(&sandbox, &model, "out").fails_with(&["another model"]);
    edit(&model, NORM);
    let again = quant(&sandbox, &model);
    assert!(again.logits == base && !again.log.contains("converting"));
}

#[test]
fn an_unchanged_file_is_hashed_once_and_doctor_holds_it_to_that_hash() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    score(&sandbox, &model, &[]);
    assert!(deep(&sandbox, &model, 0).contains("as they were"));
    // A failing drive makes the bytes and the digest disagree in the same way.
    let entry = fs::read_dir(sandbox.path("state/digests")).unwrap().next().unwrap().unwrap();
    let mut remembered = read_json(&entry.path());
    remembered["sha256"] = json!(Digest::of(b"other bytes"));
    fs::write(entry.path(), remembered.to_string()).unwrap();
    assert!(!quant(&sandbox, &model).log.contains(&fingerprint(&model)));
    assert!(deep(&sandbox, &model, 1).contains("model.safetensors has other bytes"));

    fs::write(entry.path(), "{\"stamp\":").unwrap();
    assert!(quant(&sandbox, &model).log.contains(&fingerprint(&model)));
}

#[cfg(unix)]
#[test]
fn a_blobs_name_stands_for_its_hash_until_the_blob_is_touched() {
    let sandbox = Sandbox::new();
    let (snapshot, name) = (sandbox.copy(&["granitemoe"], "snapshots/a"), Digest::of(b"named"));
    let (shard, blob) = (snapshot.join("model.safetensors"), format!("../../blobs/{name}"));
    fs::create_dir(sandbox.path("blobs")).unwrap();
    fs::rename(&shard, snapshot.join(&blob)).unwrap();
    std::os::unix::fs::symlink(&blob, &shard).unwrap();
    let digest = || Checkpoint::open(&snapshot).unwrap().digest(0).unwrap();
    assert_eq!(digest(), name);
    let opened = Checkpoint::open(&snapshot).unwrap();
    std::thread::sleep(opened.weight_file(0).unwrap().stamp().tick());
    edit(&snapshot, NORM);
    assert_eq!(digest(), Digest::of(&fs::read(&shard).unwrap()));
}

#[test]
fn an_open_checkpoint_gives_its_own_bytes_or_fails() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["granitemoe"], "model");
    let (checkpoint, shard) = (Checkpoint::open(&model).unwrap(), model.join("model.safetensors"));
    checkpoint.fingerprint().unwrap();
    let read = || checkpoint.read(Extent { file: 0, offset: 0, len: 64 });
    let (bytes, opened) = (read().unwrap(), File::open(&shard).unwrap());
    let verify = || checkpoint.weight_file(0).unwrap().verify(&opened);

    fs::hard_link(&shard, sandbox.path("backup")).unwrap();
    assert_eq!(read().unwrap(), bytes);
    fs::rename(fine_tune(&sandbox, NORM).join("model.safetensors"), &shard).unwrap();
    assert!(read().unwrap_err().is::<Changed>());
    verify().unwrap();

    fs::rename(sandbox.path("backup"), &shard).unwrap();
    assert_eq!(read().unwrap(), bytes);
    edit(&model, EXPERTS);
    assert!(read().unwrap_err().is::<Changed>() && verify().unwrap_err().is::<Changed>());
    fs::write(&shard, "cut").unwrap();
    assert!(read().unwrap_err().is::<Changed>());
}

#[test]
fn a_flipped_dense_byte_in_a_container_is_caught_and_repaired() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    convert(&sandbox, &model, "out").succeeds();
    let (out, sound) = (sandbox.path("out"), contents(&sandbox.path("out")));
    for tensor in [NORM, HEAD] {
        edit(&out, tensor);
        sandbox.score(&out, &model.join("tokens.json")).fails_with(&["checksum", "convert"]);
        assert!(deep(&sandbox, &out, 1).contains(tensor));
        convert(&sandbox, &out, &format!("from {tensor}")).fails_with(&["checksum"]);
        convert(&sandbox, &model, "out").succeeds();
        assert!(contents(&out) == sound);
    }
}

#[test]
fn a_damaged_quant_copy_is_rebuilt() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    let expected = quant(&sandbox, &model).logits;
    let copy = copies(&sandbox).remove(0);
    let sound = contents(&copy);
    let replace = |name: &str, from: &str, to: &str| {
        let text = fs::read_to_string(copy.join(name)).unwrap();
        assert!(text.contains(from));
        fs::write(copy.join(name), text.replacen(from, to, 1)).unwrap();
    };
    let damages: [&dyn Fn(); 9] = [
        &|| edit(&copy, NORM),
        &|| edit(&copy, HEAD),
        &|| edit(&copy, "experts.1"),
        &|| fs::remove_file(copy.join("experts-000.safetensors")).unwrap(),
        &|| fs::write(copy.join("dense.safetensors"), "cut").unwrap(),
        &|| fs::write(copy.join("coli.json"), [0xff; 9]).unwrap(),
        &|| replace("coli.json", "\"rows\":", "\"rows\":1"),
        &|| replace("coli.json", "\"source\":\"", "\"source\":\"0"),
        &|| replace("config.json", "\"rope_theta\": ", "\"rope_theta\": 1"),
    ];
    for (index, damage) in damages.iter().enumerate() {
        damage();
        assert!(quant(&sandbox, &model).logits == expected, "damage {index}");
        assert!(contents(&copy) == sound, "damage {index}");
    }
}

#[test]
fn a_quant_copy_of_version_1_is_checked_once_and_adopted() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    let copy = sandbox.copy(&["container-v1"], OLD_COPY);
    let first = quant(&sandbox, &model);
    assert!(first.log.contains("checking once") && !first.log.contains("converting"));
    assert!(first.logits == score(&sandbox, &fixture("container-v1"), &[]).logits);
    assert!(!quant(&sandbox, &model).log.contains("checking once"));

    edit(&copy, NORM);
    assert!(quant(&sandbox, &model).logits == first.logits);
    assert_eq!(fingerprint(&copy), CONTAINER);
    assert_eq!(copies(&sandbox), [copy]);
    assert!(quant(&sandbox, &fine_tune(&sandbox, NORM)).logits != first.logits);
}

#[test]
fn a_container_of_version_1_without_the_draft_layer_is_adopted_as_it_is() {
    let (sandbox, model) = (Sandbox::new(), fixture("qwen3.6-mtp"));
    let sampled = Checkpoint::open(&model).unwrap().sampled_fingerprint().unwrap();
    let name = format!("state/converted/qwen3_5_moe-{sampled}-int4");
    // Release 0.1.0 skipped the layer, as a config that announces none does.
    let (source, copy) = (sandbox.copy(&["qwen3.6-mtp"], "source"), sandbox.path(&name));
    let mut config = read_json(&model.join("config.json"));
    config["text_config"]["mtp_num_hidden_layers"] = json!(0);
    fs::write(source.join("config.json"), config.to_string()).unwrap();
    convert(&sandbox, &source, &name).succeeds();
    fs::write(copy.join("config.json"), fs::read(model.join("config.json")).unwrap()).unwrap();
    let mut manifest = read_json(&copy.join("coli.json"));
    manifest["source"] = json!(sampled);
    manifest.as_object_mut().unwrap().shift_remove("tensors");
    fs::write(copy.join("coli.json"), manifest.to_string()).unwrap();
    let before = fingerprint(&copy);

    let mut run = sandbox.score(&model, &model.join("tokens.json"));
    let log = run.args(["--quant", "int4"]).succeeds().stderr;
    assert!(log.contains("checking once") && !log.contains("converting"), "{log}");
    fs::write(copy.join("coli.json"), manifest.to_string()).unwrap();
    let log = convert(&sandbox, &model, &name).succeeds().stderr;
    assert!(log.contains("converted 0 B"), "{log}");
    assert_eq!(fingerprint(&copy), before);
    assert_eq!(copies(&sandbox), [copy]);
}

#[test]
fn a_fine_tune_neither_uses_nor_harms_its_base_models_containers_of_version_1() {
    for tensor in [NORM, HEAD, EXPERTS] {
        let sandbox = Sandbox::new();
        let (copy, tuned) =
            (sandbox.copy(&["container-v1"], OLD_COPY), fine_tune(&sandbox, tensor));
        assert!(quant(&sandbox, &tuned).logits == quant(&Sandbox::new(), &tuned).logits);
        assert_eq!(copies(&sandbox).len(), 2);
        convert(&sandbox, &tuned, OLD_COPY).fails_with(&["does not follow from these weights"]);
        assert!(contents(&copy) == contents(&fixture("container-v1")));
    }
}

#[test]
fn converting_again_gives_a_container_of_version_1_the_checksums_it_lacks() {
    let sandbox = Sandbox::new();
    let out = sandbox.copy(&["container-v1"], "out");
    assert!(deep(&sandbox, &out, 0).contains("norms have none"));
    let log = convert(&sandbox, &fixture("granitemoe"), "out").succeeds().stderr;
    assert!(log.contains("converted 0 B"), "{log}");
    assert_eq!(fingerprint(&out), CONTAINER);
    edit(&out, NORM);
    assert!(deep(&sandbox, &out, 1).contains(NORM));
}

#[test]
fn an_unfinished_conversion_of_version_1_resumes_only_from_its_own_weights() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    let out = sandbox.copy(&["container-v1"], "out");
    let checksum = &read_json(&out.join("coli.json"))["matrices"][HEAD]["checksum"];
    let identity = json!({ "coli_container": 1, "quant": "int4", "source": SAMPLED });
    fs::write(out.join(JOURNAL), format!("{identity}\n{}\n", json!([HEAD, checksum]))).unwrap();
    for name in ["coli.json", "config.json"] {
        fs::remove_file(out.join(name)).unwrap();
    }
    convert(&sandbox, &fine_tune(&sandbox, HEAD), "out").fails_with(&[HEAD, "does not follow"]);
    convert(&sandbox, &model, "out").succeeds();
    convert(&sandbox, &model, "fresh").succeeds();
    assert!(contents(&out) == contents(&sandbox.path("fresh")));
}
