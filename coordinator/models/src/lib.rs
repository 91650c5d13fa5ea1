//! Model families, the layers that they share, and their loading.

mod families;
mod layers;
pub mod model;
pub mod state;
