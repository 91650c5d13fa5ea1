//! Running the binary in a folder of its own.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn read_f32(path: &Path) -> Vec<f32> {
    fs::read(path).unwrap().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The bit patterns of `values`, by which results are compared exactly.
pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// A temporary folder that is the commands' working, state and cache folder.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `coli` with these arguments, cut off from the hub and from the caller's settings.
    pub fn coli<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_coli"));
        let system = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "SystemRoot");
        command.args(args).current_dir(self.0.path()).stdin(Stdio::null()).env_clear().envs(system);
        command
            .env("COLI_STATE_DIR", self.path("state"))
            .env("COLI_GPU", "off")
            .env("HF_HOME", self.path("hub"))
            .env("HF_HUB_OFFLINE", "1");
        command
    }

    /// Copies the files of these fixtures into one folder that a test may change.
    pub fn copy(&self, fixtures: &[&str], name: &str) -> PathBuf {
        let copy = self.path(name);
        fs::create_dir_all(&copy).unwrap();
        for entry in fixtures.iter().flat_map(|name| fs::read_dir(fixture(name)).unwrap()) {
            let source = entry.unwrap().path();
            fs::write(copy.join(source.file_name().unwrap()), fs::read(&source).unwrap()).unwrap();
        }
        copy
    }

    /// `coli score --json` of the ids in `tokens`, with the logits going to `logits.f32`.
    pub fn score(&self, model: &Path, tokens: &Path) -> Command {
        let mut command = self.coli(["score", "--json", "--logits", "logits.f32", "--model"]);
        command.arg(model).arg("--tokens").arg(tokens);
        command
    }

    /// What the last [`Self::score`] wrote.
    pub fn written_logits(&self) -> Vec<f32> {
        read_f32(&self.path("logits.f32"))
    }

    /// A model's logits for the `tokens.json` beside it.
    pub fn logits(&self, model: &Path, flags: &[&str]) -> Vec<f32> {
        self.score(model, &model.join("tokens.json")).args(flags).succeeds();
        self.written_logits()
    }
}

pub struct Finished {
    pub stdout: String,
    pub stderr: String,
}

pub trait Outcome {
    fn exits_with(&mut self, code: i32) -> Finished;

    #[track_caller]
    fn succeeds(&mut self) -> Finished {
        self.exits_with(0)
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    /// Expects exit 1, no result, and an error that holds each phrase.
    #[track_caller]
    fn fails_with(&mut self, phrases: &[&str]) {
        let Finished { stdout, stderr } = self.exits_with(1);
        assert_eq!(stdout, "");
        for phrase in phrases {
            assert!(stderr.contains(phrase), "no {phrase:?} in:\n{stderr}");
        }
    }
}

impl Outcome for Command {
    #[track_caller]
    fn exits_with(&mut self, code: i32) -> Finished {
        let output = self.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(
            output.status.code() == Some(code) && !stderr.contains("panicked"),
            "{self:?}: {}\n{stderr}",
            output.status
        );
        Finished { stdout, stderr }
    }
}
