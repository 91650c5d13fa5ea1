//! Experts streamed from disk.
