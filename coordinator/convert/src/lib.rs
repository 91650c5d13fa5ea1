//! Getting a model onto this machine, and writing coli's own container of it: quantised dense
//! matrices, and one kernel-ready record for each expert.
//!
//! It reads a model's blueprint, but runs no model and knows nothing of the engine or the cluster.

mod conversion;
mod layout;
mod output;
mod quant_copy;
mod recipe;
pub mod safetensors;
pub mod source;
mod staging;
mod work;

pub use self::conversion::{Summary, convert};
pub use self::quant_copy::{existing, quantised};
pub use self::recipe::{as_records, holds_experts, rewrites_experts};
