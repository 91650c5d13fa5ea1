//! `coli serve` over HTTP, on the tiny model.

mod access;
mod anthropic;
mod fields;
mod fuzz;
pub mod harness;
#[cfg(target_os = "linux")]
mod memory;
mod openai;
mod prefixes;
mod restart;
mod soak;
mod unavailable;
mod waits;
