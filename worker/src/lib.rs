//! The expert store, expert arithmetic and the worker service.
//!
//! This crate knows no model family, token or attention.

pub mod service;
pub mod store;
