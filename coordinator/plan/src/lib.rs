//! What a model will need and how fast it will run, known before it is downloaded.
//!
//! This crate reads no weight and runs no model, apart from writing synthetic ones to time.

mod card;
mod forecast;
mod machine;
mod probe;
mod shapes;
mod slices;
mod space;
mod speed;
mod subject;
mod survey;
mod synthetic;
#[cfg(test)]
mod tests;
mod workload;

use anyhow::{Result, ensure};
use coli_store::budget::{Budget, Limits, Needs};
use serde::Serialize;

use self::card::CardPlan;
use self::forecast::{card_plan, own_cache};

pub use self::card::{Card, OnCard};
pub use self::forecast::{Forecast, LONG_PROMPT_TOKENS, PROMPT_TOKENS, Placed, Range};
pub use self::machine::{Machine, Workers};
pub use self::probe::{DiskProbe, Effort, Rates};
pub use self::shapes::Shape;
pub use self::space::{Shortfall, Space};
pub use self::speed::Split;
pub use self::subject::Subject;
pub use self::survey::{Verdict, Way};
pub use self::workload::Workload;

/// Rounding the weights is advised only if it decodes this much faster.
const WORTHWHILE_GAIN: f64 = 1.2;

/// The machines and the flags that a plan is for.
pub struct Setup {
    pub coordinator: Machine,
    /// The ceiling of a machine that gives none.
    pub default_ram: u64,
    pub workers: Vec<Workers>,
    pub replicas: usize,
    pub local_experts: bool,
    pub dense_slices: bool,
    pub context: Option<usize>,
    pub cap: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct Plan {
    pub family: String,
    pub routed_parameters: u64,
    /// The size of the weights that one decoded token passes through.
    pub bytes_per_token: u64,
    pub ram: Ram,
    pub disk: Disk,
    /// What goes on the coordinator's card.
    pub gpu: Option<OnCard>,
    /// Why the model cannot start; then there is no forecast.
    pub refusal: Option<String>,
    #[serde(flatten)]
    pub forecast: Option<Forecast>,
}

/// Bytes of RAM on a single machine.
#[derive(Debug, Serialize)]
pub struct Ram {
    pub ceiling: u64,
    /// The least ceiling that starts, with every expert read from disk.
    pub least: u64,
    /// The ceiling that keeps every expert in RAM.
    pub resident: u64,
    pub dense: u64,
    pub experts: u64,
    pub per_context_token: u64,
}

/// The bytes that a model takes on disk.
#[derive(Debug, Serialize)]
pub struct Disk {
    pub model: u64,
    pub dense_only: u64,
    /// What `--quant` writes to the state folder.
    pub converted: u64,
}

impl Setup {
    fn limits(&self, ceiling: u64) -> Limits {
        Limits { ceiling, context: self.context, chunk: None }
    }

    pub fn ceiling(&self) -> u64 {
        self.coordinator.ram.unwrap_or(self.default_ram)
    }

    /// The coordinator's card, and what the model needs of the RAM beside it.
    fn place(&self, workload: &Workload, rates: &Rates) -> (Option<CardPlan>, Needs) {
        let card = card_plan(&self.coordinator, &workload.demand, workload, rates);
        let change = card.as_ref().map(CardPlan::ram_change).unwrap_or_default();
        (card, workload.needs.with_card(change))
    }

    fn least_ram(&self, needs: &Needs) -> u64 {
        Budget::new(needs, self.limits(0)).err().map_or(0, |refusal| refusal.needed)
    }
}

impl Plan {
    /// `own_disk` times this machine's disk, and is called only if that matters.
    pub fn new(
        workload: &Workload,
        setup: &Setup,
        rates: &Rates,
        own_disk: impl FnOnce() -> Result<f64>,
    ) -> Result<Self> {
        let (card, needs) = &setup.place(workload, rates);
        ensure!(
            setup.context.is_none_or(|context| context <= needs.model_context),
            "this model supports a context of {} tokens; lower --ctx",
            needs.model_context
        );
        let (ceiling, least) = (setup.ceiling(), setup.least_ram(needs));
        let budget = |ceiling| Budget::new(needs, setup.limits(ceiling));
        let (refusal, forecast) = match budget(ceiling) {
            Ok(budget) => (None, Some(Forecast::new(workload, setup, &budget, rates, own_disk)?)),
            Err(refusal) => (Some(refusal.to_string()), None),
        };
        let holds_all = |ceiling| {
            budget(ceiling)
                .is_ok_and(|budget| own_cache(workload, setup, &budget) >= needs.all_experts)
        };
        let step = (least + needs.all_experts).div_ceil(500) as usize;
        let resident =
            (least + needs.all_experts..).step_by(step).find(|&ceiling| holds_all(ceiling));
        Ok(Self {
            family: workload.family.clone(),
            routed_parameters: workload.routed_parameters(),
            bytes_per_token: workload.bytes_per_token(),
            ram: Ram {
                ceiling,
                least,
                resident: resident.unwrap_or(u64::MAX),
                dense: workload.needs.dense,
                experts: workload.needs.all_experts,
                per_context_token: needs.state_per_token,
            },
            disk: Disk {
                model: workload.download_bytes,
                dense_only: workload.dense_download_bytes,
                converted: workload.converted_bytes,
            },
            gpu: card.as_ref().map(CardPlan::summary),
            refusal,
            forecast,
        })
    }

    /// The likeliest tokens a second in decode, or 0 if the model cannot start.
    pub fn decode_speed(&self) -> f64 {
        self.forecast.as_ref().map_or(0.0, |forecast| forecast.decode_tok_s.expected)
    }

    /// Whether this plan, with its rounded weights, is worth advising in place of `other`.
    pub fn is_worth_rounding(&self, other: &Self) -> bool {
        self.decode_speed() > WORTHWHILE_GAIN * other.decode_speed()
    }
}
