//! Answering in a terminal: what `coli run` and `coli chat` have in common.

pub mod interrupt;
pub mod local;
pub mod printer;
pub mod settings;
pub mod typed;
