//! A graphics card as a device, through Vulkan or Metal, with the CPU's bits.
//!
//! [`Settings::start`] chooses a card, tests its driver and decides a [`Placement`]. The [`Gpu`] that it
//! returns records operations, which `schedule.rs` puts into few dispatches of the kernels in
//! `shaders/`. A failure of any kind is kept by the driver and reported by the next read.

mod adapter;
mod attention;
pub(crate) mod card;
mod codes;
mod device;
mod driver;
mod experts;
mod fault;
mod instructions;
mod kernel;
pub(crate) mod key_order;
pub(crate) mod matmul;
pub(crate) mod memory;
mod paging;
mod placement;
mod profile;
mod queue;
mod recurrent;
mod report;
mod schedule;
mod self_test;
mod shader;
mod speed;
mod start;
mod stateless;
mod tensors;
#[cfg(test)]
mod tests;
mod unmasked_attention;

pub use adapter::{Choice, Description, Kind};
pub use card::Counts;
pub use device::Gpu;
pub use experts::{CardOutputs, ExpertJob, ExpertShape, ExpertWork, ReadRows, Term};
pub use placement::{
    Demand, EXPERT_DISPATCHES, LAYER_DISPATCHES, Part, Placement, Rates, Speeds, TABLE_BYTES,
    Tuning,
};
pub use profile::{Profile, SELF_TEST_COMMAND, serve_self_test};
pub use report::Report;
pub use self_test::Check;
pub use start::{DRIVER_BYTES, DenseWeight, RamChange, Settings, Workload};
