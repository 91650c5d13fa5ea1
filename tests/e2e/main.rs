//! Tests of the `coli` binary, as its users run it.

mod bad_input;
mod bench;
mod cluster;
mod convert;
mod families;
mod fuzz;
mod gguf;
mod gpu;
mod observe;
mod plan;
mod score;
mod server;
mod streaming;
mod support;
mod text;
mod vision;
