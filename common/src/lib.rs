//! Weight formats, kernels, checkpoint reading, the thread team and host limits.
//!
//! This crate knows no model family and opens no socket.

mod activations;
mod buffer;
pub mod checkpoint;
pub mod expert;
pub mod format;
pub mod host;
pub mod json;
pub mod kernels;
mod matrix;
pub mod progress;
mod rows;
mod scratch;
mod team;
pub mod trace;
pub mod vector;

pub use activations::{Activations, Form, Precision};
pub use buffer::Buffer;
pub use matrix::Matrix;
pub use rows::Rows;
pub use scratch::Scratch;
pub use team::Team;

/// Rises whenever the bits of any result change, so that machines and saved state of different
/// releases are never mixed.
pub const NUMERICS_VERSION: u32 = 1;

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    pub fn seeded(cases: u32) -> Config {
        Config {
            cases,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        }
    }
}
