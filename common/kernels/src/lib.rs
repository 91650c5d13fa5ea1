//! The CPU's arithmetic: weight formats, matmul kernels, vector operations and the thread pool.
//!
//! Every result has the same bits on any CPU, with any number of threads and in any batch. This
//! crate knows no model family or tensor name, and opens no file or socket.

mod activations;
pub mod cpu;
pub mod format;
mod glu;
mod matrix;
#[cfg(all(windows, target_env = "gnu"))]
mod mingw;
mod rate;
mod rows;
mod scratch;
pub mod simd;
mod thread_pool;
pub mod top_k;
pub mod vector;

pub use activations::Activations;
pub use format::{Form, Precision};
pub use glu::Activation;
pub use matrix::{Matrix, Product};
pub use rate::MatmulRate;
pub use rows::Rows;
pub use scratch::{AlignedScratch, Scratch};
pub use thread_pool::{
    Load, Recorded, Region, SiteTime, ThreadPool, Throttled, Trace, TunedThreads,
};

/// Rises whenever the bits of any result change, so that machines and saved state of different
/// releases are never mixed.
pub const NUMERICS_VERSION: u32 = 2;
