//! What a family is to the engine: a description of its tensors, and its arithmetic in stages.

mod blueprint;
mod config;
mod family;
mod load;
mod role;
mod scope;
mod weights;

pub use blueprint::Stage;
pub use blueprint::{Blueprint, Dimensions, MatrixPlan, TensorKind, TensorPlan};
pub use config::{parse, positive};
pub use family::{Batch, Chooser, Compute, Family, Part, Routed, Routes};
pub use family::{Pass, Program};
pub use role::{Quant, Role};
pub use scope::{ExpertShape, Scope};
pub use weights::{Integers, Linear, OnDisk, Vector};
