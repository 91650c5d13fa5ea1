//! `coli serve` over HTTP, on the tiny model.

mod access;
mod anthropic;
mod fuzz;
pub mod harness;
mod openai;
mod prefixes;
mod soak;
mod waits;
