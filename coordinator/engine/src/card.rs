//! The engine's card: sharing the model between it and RAM, and going on without it if it fails.

use std::sync::Arc;

use anyhow::{Result, ensure};
use coli_device::gpu::{Counts, Gpu, RamChange, Settings, Workload};
use coli_kernels::ThreadPool;
use coli_models::{Blueprint, Tower};
use coli_store::budget::{Budget, Limits, Needs};
use indicatif::DecimalBytes;

/// Each prefill step sends the uncached experts over the bus once, so steps should be this long.
pub const CARD_CHUNK: usize = 4096;
/// A card may take RAM from the context only beyond this many tokens.
const KEPT_CONTEXT: usize = 32_768;

/// A card, and what it does to the RAM budget.
#[derive(Clone)]
pub struct Card {
    pub gpu: Arc<Gpu>,
    pub ram: RamChange,
}

/// The `gpu` object of `--json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct CardStats {
    pub device: &'static str,
    /// The dense weights and the experts that are on the card.
    pub weight_bytes: u64,
    /// The card has failed, and the CPU has taken over.
    pub failed: bool,
    #[serde(flatten)]
    pub counts: Counts,
}

/// All that a model asks of a card.
fn workload(blueprint: &Blueprint, needs: &Needs, limits: Limits) -> Workload {
    let context = limits.context.unwrap_or(needs.model_context);
    let mut workload =
        blueprint.workload(None, context, limits.chunk.unwrap_or(CARD_CHUNK).min(context));
    coli_store::add_experts(
        &mut workload,
        &blueprint.running_catalog(),
        blueprint.dimensions.experts_per_token,
        &[blueprint.exact],
    );
    workload
}

/// Whether the model still runs, with as useful a context, when a card changes its needs.
fn fits_ram(needs: &Needs, limits: Limits, change: RamChange) -> bool {
    let least = Budget::new(needs, limits).map_or(0, |alone| alone.context.min(KEPT_CONTEXT));
    Budget::new(&needs.with_card(change), limits).is_ok_and(|budget| budget.context >= least)
}

impl Card {
    pub fn start(
        settings: &Settings,
        blueprint: &Blueprint,
        tower: Option<&Tower>,
        needs: &Needs,
        limits: Limits,
        threads: &Arc<ThreadPool>,
    ) -> Result<Option<Self>> {
        let mut workload = workload(blueprint, needs, limits);
        tower.inspect(|tower| tower.add_to(&mut workload));
        let gpu = settings.start(&workload, threads, |change| fits_ram(needs, limits, change))?;
        Ok(gpu.map(|gpu| Self {
            ram: workload.ram_change(gpu.placement(), gpu.description().is_unified()),
            gpu,
        }))
    }

    /// The budget beside this card, with long steps if experts pass through it.
    pub fn budget(&self, needs: &Needs, limits: Limits) -> Result<Budget> {
        let needs = needs.with_card(self.ram);
        let plain = Budget::new(&needs, limits)?;
        let streams = self.gpu.placement().streams_experts && needs.all_experts > 0;
        let long =
            Budget::new(&needs, Limits { chunk: limits.chunk.or(Some(CARD_CHUNK)), ..limits }).ok();
        let is_better =
            |long: &Budget| streams && long.chunk > plain.chunk && long.context >= plain.context;
        Ok(long.filter(is_better).unwrap_or(plain))
    }

    /// The RAM that the weights on the card take back when it fails, less what it gives up.
    pub fn returning_bytes(&self) -> u64 {
        let is_unified = self.gpu.description().is_unified();
        self.ram.freed.saturating_sub(if is_unified {
            self.gpu.placement().weight_bytes
        } else {
            0
        })
    }

    pub fn ensure_weights_can_return(&self, spare: u64) -> Result<()> {
        let (name, reason) = (&self.gpu.description().name, self.gpu.failure().unwrap_or_default());
        ensure!(
            self.returning_bytes() <= spare,
            "{name} failed ({reason}), and its {} of weights do not fit in RAM; start coli again, or allow more --ram",
            DecimalBytes(self.ram.freed)
        );
        Ok(())
    }
}
