//! `coli serve` over HTTP, on the tiny model.

mod access;
mod anthropic;
mod fields;
mod fuzz;
pub mod harness;
mod history;
mod images;
#[cfg(target_os = "linux")]
mod memory;
mod ollama;
mod openai;
mod prefixes;
mod responses;
mod restart;
mod soak;
mod tokens;
mod unavailable;
mod waits;
