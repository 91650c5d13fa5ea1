//! The expert store, expert arithmetic and the worker service.
//!
//! This crate knows no model family, token or attention.

mod compute;
mod interface;
pub mod measure;
pub mod service;
pub mod store;

pub use compute::{Job, compute};
pub use interface::{ExpertCall, ExpertOutputs, ExpertStats, Experts, Group, Pending};
