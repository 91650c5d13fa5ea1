//! Images, from a user's file to the patches that a vision tower reads. It knows nothing of
//! weights, messages or HTTP.
//!
//! An [`Image`] is a file whose header has been checked, which is enough to count its tokens.
//! Only a model's [`Processor`] decodes it.

mod data_url;
mod decode;
mod file;
mod format;
mod jpeg;
mod limits;
mod memory;
mod patches;
mod processor;
mod resize;
mod settings;
mod size;
#[cfg(test)]
mod tests;

pub use file::{Image, check_together};
pub use limits::{DEFAULT_TOKENS, MAX_BYTES, MAX_IMAGES, MAX_PIXELS, MAX_TOTAL_PIXELS};
pub use memory::{Memory, Unlimited};
pub use processor::{Prepared, Processor, Span};
pub use size::Grid;
