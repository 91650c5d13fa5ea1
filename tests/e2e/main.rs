//! Tests of the `coli` binary, as its users run it.

#![cfg_attr(windows, allow(unused, reason = "the helpers of the tests that need Unix"))]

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
