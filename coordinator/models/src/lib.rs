//! Model families, the layers that they share, and their loading.
//!
//! Layers call named operations on a device. This crate does not know how those run, nor where the
//! routed experts are.

mod blueprint;
mod config;
mod families;
mod gguf;
pub mod image_tokens;
mod inventory;
mod layers;
mod on_disk;
mod quant;
mod scope;
mod transformer;
mod vision;

pub use blueprint::{Blueprint, Footprint, Stage};
pub use inventory::{MatrixPlan, TensorKind, TensorPlan};
pub use layers::router::{ChooseExperts, Chosen, Route, RouterLogits, WeightedExpert};
pub use quant::{Quant, Role};
pub use transformer::{Dimensions, ForwardPass, HeadOutput, Started, Transformer, Wanted};
pub use vision::{Design, Encoding, TOWER_PREFIX, Tower, has_tower};
