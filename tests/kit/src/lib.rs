//! What the tests of several crates share.

pub mod checkpoints;
pub mod fuzz;
pub mod gguf;
#[cfg(feature = "hub")]
pub mod hub;

use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed};

/// A file or folder in `tests/fixtures`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

/// Settings that make a property test try the same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
