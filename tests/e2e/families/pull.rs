//! Downloads from a hub on loopback, and the cache that they share with the Python client.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use coli_checkpoint::Checkpoint;
use coli_testkit::hub::{Fault, MODEL, MockHub};
use serde_json::json;

use crate::cluster::harness::Lan;
use crate::support::{Outcome, Sandbox, bits, fixture, read_json};

const CACHE: &str = "hub/hub/models--test--model";

/// Lets a command reach `hub`.
pub fn online(mut command: Command, hub: &MockHub) -> Command {
    command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", hub.endpoint());
    command
}

/// A fixture on a hub, and a sandbox to download it into.
struct Setup {
    sandbox: Sandbox,
    model: PathBuf,
    hub: MockHub,
}

impl Setup {
    fn new(name: &str) -> Self {
        let model = fixture(name);
        Self { sandbox: Sandbox::new(), hub: MockHub::of_folder(&model).unwrap(), model }
    }

    fn coli(&self, args: &[&str]) -> Command {
        online(self.sandbox.coli(args), &self.hub)
    }

    fn pull(&self, flags: &[&str]) -> PathBuf {
        self.coli(&["pull", MODEL]).args(flags).succeeds().stdout.trim().into()
    }

    fn score(&self) -> Command {
        self.sandbox.score(Path::new(MODEL), &self.model.join("tokens.json"))
    }

    /// Asserts that the cache alone gives the fixture's logits.
    fn runs_offline(&self) {
        self.score().succeeds();
        assert!(
            bits(&self.sandbox.written_logits()) == bits(&self.sandbox.logits(&self.model, &[]))
        );
    }

    /// Does what the Python client does when it fetches one file after the model has changed.
    fn python_moves_main(&self) {
        let (cache, commit) = (self.sandbox.path(CACHE), "f".repeat(40));
        let config = fs::read(self.model.join("config.json")).unwrap();
        let snapshot = cache.join("snapshots").join(&commit);
        coli_host::write_atomic(&snapshot.join("config.json"), &config).unwrap();
        fs::write(cache.join("refs/main"), commit).unwrap();
    }
}

fn files_ending(folder: &Path, suffix: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.to_str().unwrap().ends_with(suffix)).collect();
    paths.sort();
    paths
}

fn size(path: &Path) -> usize {
    path.metadata().unwrap().len() as usize
}

fn weight_bytes(folder: &Path) -> usize {
    files_ending(folder, ".safetensors").iter().map(|path| size(path)).sum()
}

/// Flips a bit near the end of a file, and returns what the file held before.
pub fn damage(path: &Path) -> Vec<u8> {
    let sound = fs::read(path).unwrap();
    let mut damaged = sound.clone();
    damaged[sound.len() - 3] ^= 1;
    fs::write(path, damaged).unwrap();
    sound
}

fn copy_tree(from: &Path, to: &Path) {
    if from.is_file() {
        return coli_host::write_atomic(to, &fs::read(from).unwrap()).unwrap();
    }
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        copy_tree(&entry.path(), &to.join(entry.file_name()));
    }
}

#[test]
fn a_hub_id_is_downloaded_once_and_then_needs_no_network() {
    let setup = Setup::new("olmoe");
    setup.hub.state().files.insert("consolidated.safetensors".into(), vec![0; 100]);
    let folder = setup.pull(&[]);
    assert_eq!(setup.hub.state().weight_bytes, weight_bytes(&setup.model));
    assert!(!folder.join("logits.f32").exists());

    setup.hub.state().requests = 0;
    setup.coli(&["info", MODEL]).succeeds();
    setup.runs_offline();
    // Older versions of the Python client keep no file list.
    fs::remove_dir_all(folder.join("../../trees")).unwrap();
    fs::write(folder.join("tokenizer.json"), "{}").unwrap();
    setup.coli(&["info", MODEL]).succeeds();
    assert_eq!(setup.hub.state().requests, 0);
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_are_fetched() {
    let setup = Setup::new("olmoe");
    let config = json!({ "model_type": "llama" }).to_string();
    setup.hub.state().files.insert("config.json".into(), config.into());
    setup.coli(&["pull", MODEL]).fails_with(&["llama", "not supported"]);
    setup.hub.state().files.retain(|name, _| name == "config.json");
    setup
        .coli(&["pull", MODEL])
        .fails_with(&["neither config.json with safetensors weights nor a GGUF"]);
    assert_eq!(setup.hub.state().weight_bytes, 0);
}

#[test]
fn a_gated_model_or_an_expired_token_is_not_taken_for_a_mistyped_folder() {
    let setup = Setup::new("granitemoe");
    setup.hub.state().token = Some("valid".into());
    for (token, cause) in [("", "the model is gated"), ("old", "token as invalid or expired")] {
        let log = setup.coli(&["info", MODEL]).env("HF_TOKEN", token).exits_with(1).stderr;
        assert!(log.contains(cause) && !log.contains("no folder"), "{log}");
    }
    setup.coli(&["info", MODEL]).env("HF_TOKEN", "valid").succeeds();
}

#[test]
fn info_on_a_hub_id_fetches_headers_alone() {
    let setup = Setup::new("olmoe");
    let info = setup.coli(&["info", "--json", MODEL]).json();
    let index = read_json(&setup.model.join("model.safetensors.index.json"));
    assert_eq!(info["tensors"], index["weight_map"].as_object().unwrap().len());
    assert_eq!(info["tensor_bytes"], index["metadata"]["total_size"]);
    assert_eq!(info["file_bytes"], weight_bytes(&setup.model));
    let headers = weight_bytes(&setup.model) - info["tensor_bytes"].as_u64().unwrap() as usize;
    assert!(setup.hub.state().weight_bytes < headers + 1000);
    let shards = files_ending(&setup.model, ".safetensors").len();
    assert_eq!(setup.hub.state().resolves, shards + 1, "one for each shard, and the config");
}

#[test]
fn pull_repairs_a_damaged_download_and_fetches_nothing_else() {
    let setup = Setup::new("olmoe");
    let shard = files_ending(&setup.pull(&[]), ".safetensors").remove(1);
    damage(&shard);
    let real = coli_host::canonical(&shard).unwrap();
    setup.sandbox.coli(["pull", MODEL]).fails_with(&["damaged", real.to_str().unwrap()]);
    setup.hub.state().weight_bytes = 0;
    setup.pull(&[]);
    assert_eq!(setup.hub.state().weight_bytes, size(&shard));
    setup.runs_offline();
}

#[test]
#[cfg(unix)]
fn shards_in_the_shared_blob_store_are_judged_by_the_hubs_hash() {
    let setup = Setup::new("granitemoe");
    let folder = setup.pull(&[]);
    let blob = folder.join("model.safetensors").canonicalize().unwrap();
    let shared = setup.sandbox.path("hub/hub/blobs/ab").join("ab".repeat(32));
    copy_tree(&blob, &shared);
    fs::remove_file(&blob).unwrap();
    std::os::unix::fs::symlink(&shared, &blob).unwrap();
    let damaged = || coli_convert::source::verify_download(&folder).unwrap().unwrap().damaged;
    assert!(damaged().is_empty());

    // Without the file list, the first link gives the hash.
    fs::remove_dir_all(folder.join("../../trees")).unwrap();
    assert!(damaged().is_empty());
    damage(&shared);
    assert_eq!(damaged(), [shared.canonicalize().unwrap()]);
    setup.pull(&[]);
    assert!(damaged().is_empty());
    setup.runs_offline();
}

#[test]
fn a_download_outlives_pythons_move_of_the_branch() {
    for flags in [&[][..], &["--dense-only"]] {
        let setup = Setup::new("granitemoe");
        setup.pull(flags);
        setup.python_moves_main();
        setup.hub.state().requests = 0;
        let mut score = online(setup.score(), &setup.hub);
        match flags.is_empty() {
            true => drop(score.succeeds()),
            false => score.fails_with(&["coli pull"]),
        }
        assert_eq!(setup.hub.state().requests, 0);
        let info = setup.sandbox.coli(["info", "--json", MODEL]).json();
        assert_eq!(info["holds_experts"], flags.is_empty());
    }
}

#[test]
fn a_dense_only_pull_has_the_whole_models_identity_and_no_experts() {
    let setup = Setup::new("olmoe");
    // After the headers, the download breaks off.
    let faults = [Fault::None; 12].into_iter().chain([Fault::IgnoreRange; 3]);
    setup.hub.state().faults.extend(faults);
    setup.coli(&["pull", "--dense-only", MODEL]).fails_with(&["ignores byte ranges"]);
    setup.hub.state().faults.clear();
    let folder = setup.pull(&["--dense-only"]);
    assert_eq!(weight_bytes(&folder), 0);

    let [partial, whole] = [&folder, &setup.model].map(|folder| Checkpoint::open(folder).unwrap());
    assert_eq!(partial.fingerprint().unwrap(), whole.fingerprint().unwrap());
    for (name, tensor) in whole.tensors() {
        let expected = (!name.contains(".experts.")).then(|| whole.read(tensor.extent).unwrap());
        assert_eq!(partial.holds(tensor.extent), expected.is_some(), "{name}");
        assert_eq!(partial.read(tensor.extent).ok(), expected, "{name}");
    }
    let mut convert = setup.sandbox.coli(["convert", "--model", "out", "--repo"]);
    convert.arg(&folder).fails_with(&["dense-only"]);
    setup.score().fails_with(&["fetch the whole model with `coli pull`"]);

    setup.pull(&[]);
    setup.runs_offline();
}

#[test]
fn a_damaged_dense_only_download_is_refused_and_then_repaired() {
    let setup = Setup::new("olmoe");
    let ranges = files_ending(&setup.pull(&["--dense-only"]), ".ranges").remove(0);
    let info = || setup.sandbox.coli(["info", MODEL]);
    let sound = damage(&ranges);
    info().fails_with(&["fails its checksum", "coli pull --dense-only test/model@"]);
    setup.pull(&["--dense-only"]);
    assert!(fs::read(&ranges).unwrap() == sound);
    info().succeeds();
    fs::write(&ranges, "cut").unwrap();
    info().fails_with(&["truncated", "--dense-only"]);
}

#[test]
fn a_dense_only_download_of_the_first_release_runs_with_a_worker() {
    let lan = Lan::new(fixture("granitemoe"));
    copy_tree(&fixture("hub-cache-v1"), &lan.sandbox.path("hub/hub"));
    let flags = ["--min-workers", "1"];
    let coordinator = lan.listen_with(Path::new(MODEL), "127.0.0.1:0", &flags, &[]);
    let _worker = lan.start(coordinator.worker("w").arg("--model").arg(&lan.model));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
}

#[test]
fn a_dense_only_download_of_the_first_release_is_checked_by_fetching_it_again() {
    let setup = Setup::new("granitemoe");
    copy_tree(&fixture("hub-cache-v1"), &setup.sandbox.path("hub/hub"));
    setup.python_moves_main();
    let folder =
        PathBuf::from(setup.sandbox.coli(["pull", "--dense-only", MODEL]).succeeds().stdout.trim());
    copy_tree(&folder, &setup.sandbox.path("moved"));
    assert_eq!(setup.sandbox.coli(["info", "--json", "moved"]).json()["holds_experts"], false);

    let unchecked = || coli_convert::source::verify_download(&folder).unwrap().unwrap().unchecked;
    let ranges = coli_host::canonical(&folder.join("model.safetensors.ranges")).unwrap();
    assert_eq!(unchecked(), std::slice::from_ref(&ranges));
    let sound = damage(&ranges);
    assert_eq!(setup.pull(&["--dense-only"]), folder);
    assert!(unchecked().is_empty() && fs::read(&ranges).unwrap() == sound);
}
