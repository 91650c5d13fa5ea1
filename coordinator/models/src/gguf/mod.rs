//! What lets a family run from a GGUF: reading its keys, and finding the publisher's tensors
//! under llama.cpp's names.

mod keys;
mod names;

use anyhow::{Error, anyhow};
use coli_checkpoint::CONFIG_FILE;

pub use keys::Keys;
pub use names::{Constant, NameTable, Names};

use crate::config::REMEDY;

/// Families speak of the publisher's config, which the user of a GGUF does not have.
pub fn reworded(error: Error) -> Error {
    let message = format!("{error:#}").replace(REMEDY, "download the file again");
    anyhow!(message.replace(CONFIG_FILE, "the GGUF header"))
}
