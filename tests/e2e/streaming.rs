//! Streaming from disk: the cache, heat, mirrors, faults, `doctor` and colibri's habits.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use coli_checkpoint::Checkpoint;
use serde_json::Value;

use crate::support::{Outcome, Sandbox, bits, fixture};

/// The tiny OLMoE, which has 2 layers of 8 experts, as our container.
struct Setup {
    sandbox: Sandbox,
    model: PathBuf,
}

impl Setup {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        sandbox.coli(["convert", "--model", "model", "--repo"]).arg(fixture("olmoe")).succeeds();
        Self { model: sandbox.path("model"), sandbox }
    }

    /// Flags are separated by spaces.
    fn score(&self, flags: &str) -> Command {
        let mut command = self.sandbox.score(&self.model, &fixture("olmoe").join("tokens.json"));
        command.args(flags.split_whitespace());
        command
    }

    fn logits(&self, flags: &str) -> Vec<u32> {
        self.score(flags).succeeds();
        bits(&self.sandbox.written_logits())
    }

    fn coli(&self, line: &str) -> Command {
        let mut command = self.sandbox.coli(line.split(' '));
        command.env("COLI_MODEL", &self.model);
        command
    }

    fn copy_to(&self, name: &str) {
        fs::create_dir(self.sandbox.path(name)).unwrap();
        for file in files_under(&self.model) {
            fs::copy(&file, self.sandbox.path(name).join(file.file_name().unwrap())).unwrap();
        }
    }

    /// Damages the first `count` experts of a layer, and returns the file.
    fn damage_experts(&self, layer: u32, count: u64) -> PathBuf {
        let checkpoint = Checkpoint::open(&self.model).unwrap();
        let tensor = &checkpoint.manifest().unwrap().experts[&layer].tensor;
        let records = checkpoint.tensor(tensor).unwrap().extent;
        let path = checkpoint.path(records.file);
        (0..count).for_each(|expert| flip(&path, records.offset + expert * records.len / 8 + 99));
        path
    }
}

fn flip(path: &Path, position: u64) {
    let mut bytes = fs::read(path).unwrap();
    bytes[position as usize] ^= 4;
    fs::write(path, bytes).unwrap();
}

pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn ending_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files = files_under(folder);
    files.retain(|path| path.extension().is_some_and(|found| found == extension));
    files
}

fn finding<'a>(report: &'a Value, check: &str) -> (&'a str, &'a str) {
    let findings = report["findings"].as_array().unwrap();
    let found = findings.iter().find(|finding| finding["check"] == check).unwrap();
    (found["status"].as_str().unwrap(), found["message"].as_str().unwrap())
}

#[test]
fn logits_are_identical_at_every_cache_size() {
    let converted = Setup::new();
    let in_place = Setup { sandbox: Sandbox::new(), model: fixture("olmoe") };
    for setup in [converted, in_place] {
        let resident = setup.logits("");
        for flags in [
            "--cap 0 --chunk 1",
            "--cap 0 --direct off",
            "--cap 1 --chunk 7 --disk-limit 500",
            "--cap 3 --chunk 1 --no-lookahead",
        ] {
            assert!(setup.logits(flags) == resident, "{flags}");
        }
    }
}

#[test]
fn a_ceiling_below_the_dense_part_is_refused_with_figures() {
    let setup = Setup { sandbox: Sandbox::new(), model: fixture("olmoe") };
    setup.score("--ram 0.001").fails_with(&["ceiling is 0.001 GB", "dense weights", "allow --ram"]);
}

#[test]
fn heat_is_shared_between_processes_and_set_aside_when_damaged() {
    let setup = Setup::new();
    let hit_rate = || setup.score("--cap 0").json()["stats"]["hit_rate"].as_f64();
    assert_eq!(hit_rate(), Some(0.0));
    let heat = ending_in(&setup.sandbox.path("state"), "heat").remove(0);
    let total = || {
        let bytes = fs::read(&heat).unwrap();
        bytes[16..bytes.len() - 8]
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(f32::from_le_bytes)
            .sum::<f32>()
    };
    let once = total();
    let start = |_| setup.score("").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    for mut child in [0, 1].map(start) {
        assert!(child.wait().unwrap().success());
    }
    assert!(once > 0.0 && total() == 3.0 * once);

    flip(&heat, 20);
    assert_eq!(setup.score("").succeeds().stderr.matches("was set aside").count(), 1);
    assert!(total() == once && heat.with_extension("damaged").exists());
}

#[test]
fn a_state_folder_that_cannot_be_written_costs_only_the_heat() {
    let setup = Setup::new();
    fs::write(setup.sandbox.path("occupied"), "").unwrap();
    assert!(setup.score("--state-dir occupied").succeeds().stderr.contains("heat is not saved"));
}

#[test]
fn a_flipped_byte_is_named_and_a_mirror_covers_for_it_with_one_warning() {
    let setup = Setup::new();
    let expected = setup.logits("");
    setup.copy_to("mirror");
    let file = setup.damage_experts(1, 8);
    let name = file.file_name().unwrap().to_str().unwrap();
    setup.score("").fails_with(&[name, "of layer 1 fails its checksum", "doctor --deep"]);

    // Only the very first read is sure to try the model's own folder; the rest follow speed.
    setup.damage_experts(0, 8);
    let mut mirrored = setup.score("--cap 0 --chunk 1");
    let log = mirrored.env("COLI_MODEL_MIRROR", "mirror").succeeds().stderr;
    assert_eq!(log.matches("using the copy in mirror").count(), 1, "{log}");
    assert!(bits(&setup.sandbox.written_logits()) == expected);
}

#[test]
fn a_mirror_that_is_absent_is_a_warning() {
    assert!(Setup::new().score("--mirror unplugged").succeeds().stderr.contains("holds nothing"));
}

#[test]
fn staging_takes_the_hottest_within_the_budget_resumes_and_repairs() {
    let setup = Setup::new();
    fs::write(setup.model.join(".coli_usage"), "1 6 90\n0 2 8\n0 5 2\n").unwrap();
    let mirror =
        |line: &str| setup.coli(&format!("mirror {line} --mirror second --reserve-gib 0 --json"));
    let record = mirror("plan").json()["bytes"].as_u64().unwrap() / 16;
    assert!(!setup.sandbox.path("second").exists());
    mirror("verify").fails_with(&["holds nothing"]);

    let two =
        mirror(&format!("stage --budget-gib {}", 2.5 * record as f64 / f64::from(1 << 30))).json();
    assert_eq!((two["experts"].as_u64(), two["heat_share"].as_f64()), (Some(2), Some(0.98)));
    assert_eq!(mirror("stage").json()["copy_bytes"], 14 * record);
    assert_eq!(mirror("verify").json()["experts"], 16);

    flip(&ending_in(&setup.sandbox.path("second"), "record")[0], 5);
    mirror("verify").fails_with(&["fails its checksum", "mirror stage"]);
    assert_eq!(mirror("stage").json()["copy_bytes"], record);

    let expected = setup.logits("");
    setup.damage_experts(1, 8);
    assert!(setup.logits("--cap 0 --mirror second") == expected);
    setup.coli("mirror stage --mirror third --reserve-gib 1e9").fails_with(&["--reserve-gib"]);
    setup.coli("mirror stage --mirror model").fails_with(&["own folder"]);
}

#[test]
fn verify_finds_a_byte_that_differs_in_a_copy_without_checksums() {
    let sandbox = Sandbox::new();
    let copy = Checkpoint::open(&sandbox.copy(&["olmoe"], "copy")).unwrap();
    let verify = || {
        let mut command = sandbox.coli(["mirror", "verify", "--mirror", "copy", "--model"]);
        command.arg(fixture("olmoe"));
        command
    };
    assert!(verify().succeeds().stdout.starts_with("16 experts"));
    let extent = copy.tensor("model.layers.0.mlp.experts.3.up_proj.weight").unwrap().extent;
    flip(&copy.path(extent.file), extent.offset + 1);
    verify().fails_with(&[&format!("{} is not a copy", copy.files()[extent.file].name)]);
}

#[test]
fn doctor_finds_damage_only_when_deep_and_says_what_to_do() {
    let setup = Setup::new();
    assert_eq!(finding(&setup.coli("doctor --deep --json").json(), "checksums").0, "ok");
    let file = setup.damage_experts(1, 1);
    assert_eq!(setup.coli("doctor --json").json()["ok"], true);
    let failing =
        |line| serde_json::from_str::<Value>(&setup.coli(line).exits_with(1).stdout).unwrap();
    let report = failing("doctor --deep --json");
    let (status, message) = finding(&report, "checksums");
    assert!(status == "problem" && message.contains("expert 0 of layer 1"), "{message}");
    assert!(finding(&failing("doctor --ram 0.001 --json"), "fit").1.contains("allow --ram"));

    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    let name = file.file_name().unwrap().to_str().unwrap();
    assert!(setup.coli("doctor").exits_with(1).stdout.contains(name));
}

#[test]
fn doctor_neither_downloads_nor_converts() {
    let sandbox = Sandbox::new();
    let report = sandbox.coli(["doctor", "--json"]).json();
    assert!(finding(&report, "model").1.contains("coli pull"));
    let flags = ["doctor", "--json", "--deep", "--quant", "int4", "--model"];
    let report = sandbox.coli(flags).arg(fixture("olmoe")).json();
    assert!(finding(&report, "checksums").1.contains("3 have no checksum"));
    assert!(files_under(&sandbox.path("")).is_empty());
}

#[test]
fn bench_disk_reads_a_models_files_or_a_temporary_one() {
    let setup = Setup::new();
    fs::create_dir(setup.sandbox.path("drive")).unwrap();
    let of_model = setup.coli("bench disk --json").json();
    let of_folder = setup.coli("bench disk --json --dir drive --read-mb 0.05").json();
    assert_eq!(
        (&of_model["read_bytes"], &of_folder["read_bytes"]),
        (&12_288.into(), &50_000.into())
    );
    assert!(
        [of_model, of_folder].iter().all(|result| result["buffered_mb_s"].as_f64() > Some(0.0))
    );
    assert!(files_under(&setup.sandbox.path("drive")).is_empty());
}

#[test]
fn colibris_habits_are_honoured_or_answered() {
    let setup = Setup { sandbox: Sandbox::new(), model: fixture("olmoe") };
    let variables =
        [("OMP_NUM_THREADS", "3"), ("RAM_GB", "1.5"), ("PIN_GB", "all"), ("DIRECT", "1")];
    let log = setup.score("--gpu none --topp 0.7 --vram 8").envs(variables).succeeds().stderr;
    for phrase in [
        "3 threads",
        "ceiling 1.50 GB",
        "PIN_GB=all is not needed",
        "--topp 0.7 is taken as --expert-top-p 0.7",
    ] {
        assert_eq!(log.matches(phrase).count(), 1, "{phrase:?} in:\n{log}");
    }
    assert!(!log.contains("--gpu") && !log.contains("--vram"));
}
