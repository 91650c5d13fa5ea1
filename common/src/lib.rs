//! Weight formats, kernels, checkpoint reading, the thread team and host limits.
//!
//! This crate knows no model family and opens no socket.

pub mod host;
pub mod json;
pub mod progress;
