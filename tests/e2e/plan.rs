//! `info` and `plan`.
