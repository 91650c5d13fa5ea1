//! The engine on a card. The ignored tests need one: the software device, or the one that
//! `COLI_TEST_GPU` names. `tests/system/test_gpu.py` runs them under the validation layers.
#![cfg(unix)]

mod commands;
mod engine;
mod faults;
mod vision;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::{Outcome, Sandbox, bits};

fn device() -> String {
    std::env::var("COLI_TEST_GPU").unwrap_or("llvmpipe".into())
}

/// All tests share what the self-test found, as a user's runs do.
fn shared_state() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu-state");
    std::fs::create_dir_all(folder.join("gpu")).unwrap();
    folder
}

fn share_self_test(sandbox: &Sandbox) {
    std::fs::create_dir_all(sandbox.path("state")).unwrap();
    std::os::unix::fs::symlink(shared_state().join("gpu"), sandbox.path("state/gpu")).unwrap();
}

/// Lets a command find the drivers, and choose a device by itself.
fn with_drivers(command: &mut Command) -> &mut Command {
    let is_drivers = |name: &str| {
        ["VK_", "MESA_", "GALLIVM_", "LD_LIBRARY_PATH"].iter().any(|start| name.starts_with(start))
    };
    command.env_remove("COLI_GPU").envs(std::env::vars().filter(|(name, _)| is_drivers(name)))
}

/// Scores a model on the card with an injected `fault`, compares the logits with the CPU's, and returns
/// the `stats` and the log.
#[track_caller]
fn scores_as_the_cpu(model: &Path, fault: &str, flags: &[&str]) -> (Value, String) {
    let sandbox = Sandbox::new();
    share_self_test(&sandbox);
    let expected = bits(&sandbox.logits(model, flags));
    let mut score = sandbox.score(model, &model.join("tokens.json"));
    let finished = with_drivers(&mut score)
        .env("COLI_GPU", device())
        .env("COLI_FAULT_GPU", fault)
        .args(flags)
        .succeeds();
    assert!(bits(&sandbox.written_logits()) == expected, "{fault} {flags:?}");
    (serde_json::from_str::<Value>(&finished.stdout).unwrap()["stats"].take(), finished.stderr)
}
