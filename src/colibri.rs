//! Flags and variables that people bring from colibri.

use std::ffi::OsString;

/// The command line as clap should see it, and notes to log.
pub fn adapt(arguments: Vec<OsString>, _cli: &clap::Command) -> (Vec<OsString>, Vec<String>) {
    (arguments, Vec::new())
}
