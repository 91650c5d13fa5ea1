//! The vision tower stays with a model that is converted or downloaded in part.

use coli_checkpoint::Checkpoint;

use super::*;
use crate::cluster::harness::Lan;

const SEEING: &str = "qwen3.6-vision";
const SETTINGS: &str = "preprocessor_config.json";

fn score(sandbox: &Sandbox, model: &Path, flags: &[&str]) -> Command {
    let mut command = sandbox.score(model, &fixture(SEEING).join("tokens.json"));
    for name in ["a.png", "b.png"] {
        command.arg("--image").arg(fixture(SEEING).join(name));
    }
    command.arg("--exact").args(flags);
    command
}

fn seen(sandbox: &Sandbox, model: &Path, flags: &[&str]) -> Vec<f32> {
    score(sandbox, model, flags).succeeds();
    sandbox.written_logits()
}

/// Leaves a container as release 0.1.0 wrote it, but for its source's fingerprint.
fn remove_tower(container: &Path) {
    let mut manifest = read_json(&container.join("coli.json"));
    manifest.as_object_mut().unwrap().shift_remove("tower").unwrap();
    fs::write(container.join("coli.json"), manifest.to_string()).unwrap();
    for name in ["tower.safetensors", SETTINGS] {
        fs::remove_file(container.join(name)).unwrap();
    }
}

#[test]
fn a_container_keeps_the_tower_and_one_without_gains_it_in_place() {
    let (sandbox, source) = (Sandbox::new(), fixture(SEEING));
    let out = sandbox.path("out");
    let run = || convert(&sandbox, &source, "out").args(["--quant", "int8"]).succeeds();
    run();
    let (whole, expected) = (contents(&out), seen(&sandbox, &out, &[]));
    assert!(relative_error(&expected, SEEING) < INT8_ERROR);
    let fingerprint = || Checkpoint::open(&out).unwrap().fingerprint().unwrap();
    let before = fingerprint();

    remove_tower(&out);
    assert_eq!(fingerprint(), before);
    sandbox.score(&out, &fixture("qwen3.6/tokens.json")).succeeds();
    score(&sandbox, &out, &[]).fails_with(&["tower", "coli convert"]);
    run();
    assert!(contents(&out) == whole);

    let mut damaged = whole["tower.safetensors"].clone();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(out.join("tower.safetensors"), damaged).unwrap();
    score(&sandbox, &out, &[]).fails_with(&["tower.safetensors is damaged"]);

    let quantised = || bits(&seen(&sandbox, &source, &["--quant", "int8"]));
    assert_eq!(quantised(), bits(&expected));
    let copy = sandbox.path("state/converted").read_dir().unwrap().next().unwrap().unwrap().path();
    remove_tower(&copy);
    assert_eq!(quantised(), bits(&expected));

    sandbox.coli(["rm", "--yes", "out"]).succeeds();
    assert!(!out.exists());
}

#[test]
fn a_container_under_a_sampled_fingerprint_gains_the_tower_too() {
    let (sandbox, source) = (Sandbox::new(), fixture(SEEING));
    let out = sandbox.path("out");
    convert(&sandbox, &source, "out").succeeds();
    let expected = seen(&sandbox, &out, &[]);
    remove_tower(&out);
    let mut manifest = read_json(&out.join("coli.json"));
    manifest["source"] = json!(Checkpoint::open(&source).unwrap().sampled_fingerprint().unwrap());
    manifest.as_object_mut().unwrap().shift_remove("tensors");
    fs::write(out.join("coli.json"), manifest.to_string()).unwrap();
    convert(&sandbox, &source, "out").succeeds();
    assert_eq!(bits(&seen(&sandbox, &out, &[])), bits(&expected));
}

#[test]
fn a_download_brings_the_settings_and_runs_without_them() {
    let (sandbox, hub) = (Sandbox::new(), MockHub::of_folder(&fixture(SEEING)).unwrap());
    let pull = |args: &[&str]| online(&sandbox, &hub, args).succeeds().stdout.trim().to_owned();
    // Release 0.1.0 did not fetch the settings.
    fs::remove_file(Path::new(&pull(&["pull", MODEL])).join(SETTINGS)).unwrap();
    sandbox.score(Path::new(MODEL), &fixture("qwen3.6/tokens.json")).succeeds();
    score(&sandbox, Path::new(MODEL), &[]).fails_with(&[SETTINGS, "coli pull"]);
    pull(&["pull", MODEL]);
    assert!(relative_error(&seen(&sandbox, Path::new(MODEL), &[]), SEEING) < 1e-3);
}

#[test]
fn a_dense_only_coordinator_sees_with_workers_that_know_nothing_of_images() {
    let (lan, hub) = (Lan::new(fixture(SEEING)), MockHub::of_folder(&fixture(SEEING)).unwrap());
    let dense = online(&lan.sandbox, &hub, &["pull", "--dense-only", MODEL]).succeeds().stdout;
    let [a, b] = ["a.png", "b.png"].map(|name| fixture(SEEING).join(name).display().to_string());
    let (waits, images) = (["--min-workers", "1"], ["--image", &a, "--image", &b]);
    let coordinator = lan.listen_with(dense.trim().as_ref(), "127.0.0.1:0", &waits, &images);
    let _worker = lan.start(coordinator.worker("w").arg("--model").arg(&lan.model));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
}
