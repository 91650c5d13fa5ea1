//! Model families, the engine, text handling, conversion, placement and the HTTP API.
//!
//! This crate does not know how an expert is cached or computed.

pub mod budget;
pub mod cluster;
pub mod convert;
pub mod draft;
pub mod engine;
mod families;
#[cfg(test)]
mod fuzz;
mod layers;
pub mod model;
pub mod observe;
pub mod plan;
pub mod quiz;
pub mod sampling;
pub mod scheduler;
pub mod score;
pub mod server;
pub mod source;
pub mod state;
pub mod text;
