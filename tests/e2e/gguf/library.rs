//! `coli list` and `coli rm`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use coli_testkit::hub::MODEL;
use serde_json::{Value, json};

use super::hub::{SINGLE, SPLIT, hub};
use super::{GRANITE, load};
use crate::families::pull::online;
use crate::support::{Outcome, Sandbox, fixture};

fn coli(sandbox: &Sandbox, args: &str) -> Command {
    let mut command = sandbox.coli(args.split(' '));
    command
        .env("HOME", sandbox.path("home"))
        .env("OLLAMA_MODELS", sandbox.path("home/.ollama/models"));
    command
}

/// One field of each row of `coli list`.
fn listed(sandbox: &Sandbox, field: &str) -> Value {
    coli(sandbox, "list --json")
        .json()
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].clone())
        .collect()
}

fn add_to_ollama(sandbox: &Sandbox, manifest: &str, digit: &str, bytes: &[u8]) -> PathBuf {
    let (root, digest) = ("home/.ollama/models", digit.repeat(64));
    let layer = json!({
        "mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{digest}"),
    });
    let layers = json!({ "layers": [layer] }).to_string();
    sandbox.save(&format!("{root}/manifests/registry.test/{manifest}"), layers.as_bytes());
    sandbox.save(&format!("{root}/blobs/sha256-{digest}"), bytes)
}

#[test]
#[cfg(unix)]
fn the_models_of_other_programs_are_listed_run_and_never_removed() {
    let (sandbox, granite) = (Sandbox::new(), fs::read(fixture(GRANITE)).unwrap());
    let mut dense = load(GRANITE);
    dense.keys["general.architecture"] = "gemma3".into();
    let files = [
        sandbox.save("home/.lmstudio/models/ibm/tiny-GGUF/tiny-Q4_K_M.gguf", &granite),
        add_to_ollama(&sandbox, "library/gemma/latest", "b", &dense.bytes()),
        add_to_ollama(&sandbox, "library/tiny/1b", "a", &granite),
    ];
    let names = ["lmstudio:ibm/tiny-GGUF:Q4_K_M", "ollama:gemma:latest", "ollama:tiny:1b"];
    assert_eq!(listed(&sandbox, "name"), json!(names));
    assert_eq!(listed(&sandbox, "runs"), json!([true, false, true]));
    let table = coli(&sandbox, "list").succeeds().stdout;
    assert!(table.contains("734.50 kB  GGUF bf16  Ollama"), "{table}");
    assert!(table.contains("no: the architecture \"gemma3\" is not supported"), "{table}");

    for name in [names[0], names[2], "tiny:1b", files[2].to_str().unwrap()] {
        sandbox.assert_is_granite(name, &[]);
        coli(&sandbox, "rm --yes").arg(name).fails_with(&["leaves it alone"]);
    }
    coli(&sandbox, "rm --yes home/.lmstudio/models/ibm/tiny-GGUF").fails_with(&["leaves it alone"]);
    assert!(files.iter().all(|file| file.exists()));
}

#[test]
fn rm_takes_one_quant_with_what_was_derived_and_keeps_its_copy() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    let pull =
        |id| PathBuf::from(online(sandbox.coli(["pull", id]), &hub).succeeds().stdout.trim());
    let (single, split) = (pull(SINGLE), pull(SPLIT));
    let (blob, bytes) = (single.canonicalize().unwrap(), single.metadata().unwrap().len());
    let fingerprint = coli_checkpoint::Checkpoint::open(&single).unwrap().fingerprint().unwrap();
    let answer = sandbox.answer(SINGLE, &["--quant", "int8"]);
    let copy = format!("granitemoe-{}-int8", &fingerprint[..8]);
    assert_eq!(listed(&sandbox, "name"), json!([SPLIT, SINGLE, copy]));

    let derived = [
        format!("state/heat/{fingerprint}.heat"),
        format!("state/prefixes/{fingerprint}-rounded-1/0.prefix"),
        format!("state/workers/0/experts-v1/{fingerprint}/0-0-0.record"),
    ];
    let others = ["state/chats/0.json", "state/prefixes/other/0.prefix"];
    let [derived, others] = [derived.each_ref().map(|name| &**name).to_vec(), others.to_vec()]
        .map(|names| names.iter().map(|name| sandbox.save(name, &[0; 1000])).collect::<Vec<_>>());
    let said = coli(&sandbox, "rm --dry-run").arg(SINGLE).succeeds().stdout;
    let freed: f64 = said.rsplit(' ').nth(1).unwrap().parse().unwrap();
    // The link to the blob takes a few bytes too.
    assert!((freed * 1e3 - (bytes + 3000) as f64).abs() < 200.0 && said.contains(&copy), "{said}");
    assert!(blob.exists() && derived.iter().all(|path| path.exists()));

    assert_eq!(coli(&sandbox, "rm").arg(SINGLE).succeeds().stdout, said);
    assert!(!blob.exists() && !derived.iter().any(|path| path.exists()));
    assert!(split.exists() && others.iter().all(|path| path.exists()));
    assert_eq!(sandbox.answer(&copy, &[]), answer);
    assert_eq!(sandbox.answer(SINGLE, &["--quant", "int8"]), answer);

    coli(&sandbox, "rm").args([MODEL, &copy]).succeeds();
    assert_eq!(listed(&sandbox, "name"), json!([]));
    assert!(!sandbox.path("hub/hub/models--test--model").exists());
    coli(&sandbox, "rm").arg(MODEL).fails_with(&["has no test/model"]);
}

#[test]
fn rm_leaves_a_users_file_in_a_conversion_and_a_running_workers_share() {
    let sandbox = Sandbox::new();
    coli(&sandbox, "convert --model out --repo").arg(fixture("granitemoe")).succeeds();
    assert_eq!(listed(&sandbox, "format"), json!(["coli int4"]));
    let notes = sandbox.save("out/notes.txt", b"mine");
    coli(&sandbox, "rm").arg(listed(&sandbox, "name")[0].as_str().unwrap()).succeeds();
    let left: Vec<_> =
        sandbox.path("out").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    assert_eq!(left, [notes]);

    let [idle, busy, prefix, chat] = [
        "workers/0/experts-v1/a/0.record",
        "workers/1/experts-v1/a/0.record",
        "prefixes/a/0.prefix",
        "chats/0.json",
    ]
    .map(|name| sandbox.save(&format!("state/{name}"), b"1"));
    let _worker = coli_service::Folder::open(&sandbox.path("state/workers/1")).unwrap();
    coli(&sandbox, "rm --prefixes --shares").succeeds();
    assert_eq!([idle, busy, prefix, chat].map(|path| path.exists()), [false, true, false, true]);
}
