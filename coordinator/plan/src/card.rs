//! What a card does to a plan. It is placed by the engine's own rules.

use coli_device::gpu::{
    self, DRIVER_BYTES, Demand, EXPERT_DISPATCHES, LAYER_DISPATCHES, Placement, RamChange, Speeds,
    Tuning,
};
use serde::Serialize;

use crate::speed::{LAYER_SECONDS, Member, Model, Outlook};

/// The rated bandwidth of a card of which only the size is given.
const USUAL_SPEED: f64 = 450e9;
/// The share of a card's rated bandwidth that decode is taken to reach.
const EFFICIENCY: f64 = 0.7;
/// Cards' int8 arithmetic grows with their bandwidth. This many multiply-adds go with a byte.
const MULTIPLY_ADDS_PER_BYTE: f64 = 20.0;
/// Attention is in f32, which a card multiplies at about this share of its int8 speed.
const FLOAT_SHARE: f64 = 0.25;
const USUAL_BINDING: u64 = 2047 << 20;

/// A card, as it was timed here or as it is described.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card {
    pub vram: u64,
    pub binding: u64,
    pub is_unified: bool,
    pub timed: Option<gpu::Rates>,
    /// Its rated bandwidth, in bytes a second.
    pub rated: Option<f64>,
}

/// What goes on a card, in bytes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct OnCard {
    pub vram: u64,
    pub layers: usize,
    pub head: bool,
    pub dense: u64,
    pub experts: u64,
    /// The bytes a second at which it decodes, and whether that was measured.
    pub speed: f64,
    pub is_timed: bool,
}

pub(super) struct CardPlan {
    card: Card,
    rates: gpu::Rates,
    placement: Placement,
    /// The share of the dense weights that lie on the card.
    pub dense_share: f64,
}

impl Card {
    pub fn described(vram: u64, rated: Option<f64>) -> Self {
        Self { vram, binding: USUAL_BINDING, is_unified: false, timed: None, rated }
    }

    /// `cpu` is that of the machine that has the card.
    pub(super) fn plan(self, demand: &Demand, cpu: Speeds) -> CardPlan {
        let rated = self.rated.unwrap_or(USUAL_SPEED);
        let card = Speeds {
            decode_bytes_per_s: rated * EFFICIENCY,
            prefill_multiply_adds_per_s: rated * MULTIPLY_ADDS_PER_BYTE,
        };
        let assumed = gpu::Rates {
            card,
            cpu,
            upload_bytes_per_s: 12e9,
            dispatch_s: 5e-6,
            round_trip_s: 150e-6,
        };
        let rates = self.timed.unwrap_or(assumed);
        let placement =
            Placement::new(demand, self.vram, self.binding, Tuning::new(&rates, demand));
        let dense: u64 = demand.parts.iter().map(|part| part.weights).sum();
        CardPlan {
            card: self,
            rates,
            dense_share: placement.weight_bytes as f64 / dense.max(1) as f64,
            placement,
        }
    }
}

impl CardPlan {
    pub fn summary(&self) -> OnCard {
        let Placement { parts, all_parts, weight_bytes, expert_bytes, .. } = self.placement;
        OnCard {
            vram: self.card.vram,
            layers: parts.min(all_parts - 1),
            head: parts == all_parts,
            dense: weight_bytes,
            experts: expert_bytes,
            speed: self.rates.card.decode_bytes_per_s,
            is_timed: self.card.timed.is_some(),
        }
    }

    pub fn ram_change(&self) -> RamChange {
        let placement = &self.placement;
        RamChange {
            taken: if placement.is_empty() {
                0
            } else {
                DRIVER_BYTES + placement.ram_bytes(self.card.is_unified)
            },
            freed: if placement.decode_only { 0 } else { placement.weight_bytes },
            passing: 0,
            experts: placement.expert_bytes,
        }
    }

    /// The multiply-adds a second of a prompt's attention, if that runs on the card.
    pub fn attention_products(&self) -> Option<f64> {
        self.placement
            .streams_from
            .map(|_| FLOAT_SHARE * self.rates.card.prefill_multiply_adds_per_s)
    }

    /// The coordinator's dense times, given the bytes and the weights of its matrices.
    pub fn dense(&self, cpu: Model, bytes: f64, weights: f64) -> Model {
        let (gpu::Rates { card, dispatch_s, round_trip_s, .. }, share) =
            (self.rates, self.dense_share);
        let layers = self.placement.parts.min(cpu.layers) as f64;
        let overhead = layers * (LAYER_DISPATCHES * dispatch_s + round_trip_s - LAYER_SECONDS);
        let prefills = self.placement.streams_from.is_some();
        Model {
            dense_seconds: cpu.dense_seconds * (1.0 - share)
                + share * bytes / card.decode_bytes_per_s
                + overhead,
            dense_batched_seconds: if prefills {
                weights / card.prefill_multiply_adds_per_s
            } else {
                cpu.dense_batched_seconds
            },
            ..cpu
        }
    }

    /// A machine's times for one expert of these bytes and weights, which has `tokens` in a prefill.
    /// `all` is the bytes of the experts that it serves.
    pub fn member(
        &self,
        cpu: Member,
        bytes: f64,
        weights: f64,
        tokens: f64,
        all: f64,
        outlook: Outlook,
    ) -> Member {
        let gpu::Rates { card, upload_bytes_per_s, dispatch_s, .. } = self.rates;
        let held = (self.placement.expert_bytes as f64 / all).min(1.0);
        let hits = outlook.hit_rate_of(held);
        let on_card = bytes / card.decode_bytes_per_s + EXPERT_DISPATCHES * dispatch_s / 8.0;
        // The card and the CPU share a prefill's experts, so their speeds add up.
        let passing = weights / card.prefill_multiply_adds_per_s
            + (1.0 - held) * bytes / upload_bytes_per_s / tokens.max(1.0);
        let together = (cpu.batched_compute.recip() + passing.recip()).recip();
        Member {
            compute: (hits * on_card).max((1.0 - hits) * cpu.compute),
            batched_compute: if self.placement.streams_experts {
                together
            } else {
                cpu.batched_compute
            },
            ..cpu
        }
    }
}
