//! GGUF, the container of llama.cpp: a file's header, and which files make up a model.
//!
//! It knows nothing of what the keys mean, nor of how a tensor's blocks are decoded.

mod header;
mod local;
pub mod names;
mod value;

pub use header::{Header, TensorInfo};
pub use local::{
    KEYS_FILE, MMPROJ_FILE, files_under, is_gguf, keys_file, mmproj_beside, model_file,
};
pub use value::Value;

pub const ARCHITECTURE_KEY: &str = "general.architecture";
