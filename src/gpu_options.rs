//! The flags that choose a GPU, and the line that says what went there.

use std::path::PathBuf;

use coli_device::gpu::{Choice, Gpu, Placement, Settings};
use indicatif::DecimalBytes;

use crate::quantity::amount;

#[derive(Clone, clap::Args)]
pub struct GpuArgs {
    /// The GPU to use: auto, off, a device's number or a part of its name
    #[arg(long, env = "COLI_GPU", value_name = "DEVICE", default_value = "auto")]
    pub gpu: Choice,
    /// A cap on all of coli's memory on the GPU; 0 is 90% of what is free
    #[arg(long, value_name = "GB", value_parser = amount)]
    vram: Option<f64>,
}

impl GpuArgs {
    pub fn settings(&self, state_dir: PathBuf) -> Settings {
        Settings {
            choice: self.gpu.clone(),
            vram: self
                .vram
                .filter(|gigabytes| *gigabytes > 0.0)
                .map(|gigabytes| (gigabytes * 1e9) as u64),
            state_dir: Some(state_dir),
            tester: std::env::current_exe().ok(),
        }
    }
}

/// What a card has been given, for a model whose experts take `experts` bytes.
pub fn summary(gpu: &Gpu, experts: u64) -> String {
    let (placement @ Placement { parts, all_parts, .. }, mut what) = (gpu.placement(), Vec::new());
    let (layers, weights) = (all_parts - 1, DecimalBytes(placement.weight_bytes));
    match parts {
        0 => {}
        _ if parts == all_parts => {
            what.push(format!("all {layers} layers and the head ({weights})"))
        }
        _ => what.push(format!("{parts} of {layers} layers ({weights})")),
    }
    if placement.expert_bytes > 0 {
        what.push(format!(
            "a cache for {} of {} of experts",
            DecimalBytes(placement.expert_bytes),
            DecimalBytes(experts)
        ));
    }
    match (what.is_empty(), placement.streams_experts || placement.streams_from.is_some()) {
        (true, false) => what.push("nothing fits; raise --vram".into()),
        (false, false) => what.push("for decode only".into()),
        (_, true) => what.push("prefill".into()),
    }
    format!(
        "GPU {}, {} in use: {}",
        gpu.description(),
        DecimalBytes(placement.card_bytes()),
        what.join(", ")
    )
}
