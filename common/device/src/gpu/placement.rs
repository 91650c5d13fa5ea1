//! Deciding what goes on a card: scratch, then whole layers with their state, then the head, then
//! experts. This is arithmetic on plain figures, so the engine and `coli plan` agree.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::matmul::GEMV_TOKENS;
use super::queue::Sizes;

/// Scratch beyond this only lengthens steps that are long enough already.
const SCRATCH_SHARE: u64 = 6;
/// With less scratch than this, memory is reused so soon that operations cannot share a dispatch.
const ROOMY_SCRATCH: u64 = 4 << 20;
/// Layers need scratch for at least this many tokens.
const LEAST_STEP_TOKENS: usize = 4;
const PARCEL: u64 = 32 << 20;
/// The scratch for the constants that some formats need.
pub const TABLE_BYTES: u64 = 32 << 10;
/// The dispatches of a decode layer, and of a call to experts.
pub const LAYER_DISPATCHES: f64 = 16.0;
pub const EXPERT_DISPATCHES: f64 = 3.0;

/// What a model would like on a card, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// Each layer, and last the head with any drafter. A worker's parts have only experts.
    pub parts: Vec<Part>,
    /// The small vectors, and the logits of one token.
    pub scratch_fixed: u64,
    pub scratch_per_token: u64,
    /// The most tokens in a step.
    pub chunk: usize,
    pub largest_expert: u64,
    /// The bytes of the experts that one token uses in one layer.
    pub routed_bytes: u64,
    /// The largest sixteen rows of any dense matrix.
    pub largest_panel: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Part {
    pub weights: u64,
    /// The room for state without which the part does not go on the card, and the most that it can use.
    pub least_state: u64,
    pub most_state: u64,
    pub experts: u64,
}

/// How fast a card and this machine's CPU are, with int4 weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub card: Speeds,
    pub cpu: Speeds,
    pub upload_bytes_per_s: f64,
    pub dispatch_s: f64,
    pub round_trip_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speeds {
    pub decode_bytes_per_s: f64,
    pub prefill_multiply_adds_per_s: f64,
}

/// What a card is better at than the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    pub decodes: bool,
    pub caches_experts: bool,
    /// The fewest tokens for which weights are worth passing through it, unless it prefills slower.
    pub prefills_from: Option<usize>,
}

impl Tuning {
    /// For a card that was asked for by name.
    pub const ALWAYS: Self =
        Self { decodes: true, caches_experts: true, prefills_from: Some(GEMV_TOKENS + 1) };

    pub fn new(rates: &Rates, demand: &Demand) -> Self {
        let Rates { card, cpu, upload_bytes_per_s, dispatch_s, round_trip_s } = *rates;
        let saved = |bytes: f64| bytes / cpu.decode_bytes_per_s - bytes / card.decode_bytes_per_s;
        let layers = demand.parts.len().saturating_sub(1).max(1) as f64;
        let dense = demand.parts.iter().map(|part| part.weights).sum::<u64>() as f64 / layers;
        let of_experts = saved(demand.routed_bytes as f64) - EXPERT_DISPATCHES * dispatch_s;
        // Either kind of work pays for a layer's one round trip, and the other then has it for free.
        let of_dense = saved(dense) - LAYER_DISPATCHES * dispatch_s;
        let decodes =
            dense > 0.0 && of_dense > round_trip_s.min(round_trip_s - of_experts).max(0.0);
        // A weight is taken to be a byte, and attention on the host to double the cost of sending it.
        let per_token =
            1.0 / cpu.prefill_multiply_adds_per_s - 1.0 / card.prefill_multiply_adds_per_s;
        let tokens = (2.0 / upload_bytes_per_s / per_token) as usize;
        Self {
            decodes,
            caches_experts: of_experts > if decodes { 0.0 } else { round_trip_s },
            prefills_from: (per_token > 0.0).then_some(tokens.max(GEMV_TOKENS + 1)),
        }
    }
}

/// A buffer that neighbouring parts share for their state and their cached experts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedBank {
    pub parts: Range<usize>,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The scratch buffer and the parcels.
    pub(super) sizes: Sizes,
    /// This many parts, from the first, have their weights on the card.
    pub parts: usize,
    pub all_parts: usize,
    pub weight_bytes: u64,
    pub banks: Vec<SharedBank>,
    /// The room for experts while sequences are short.
    pub expert_bytes: u64,
    /// The most tokens that the scratch buffer holds.
    pub step_tokens: usize,
    /// From this many tokens on, the other parts' weights pass through the card.
    pub streams_from: Option<usize>,
    pub caches_experts: bool,
    pub streams_experts: bool,
    /// The card prefills slower than the CPU, so its weights stay in RAM too.
    pub decode_only: bool,
}

impl Placement {
    /// `binding` is the size of the largest buffer.
    pub fn new(demand: &Demand, vram: u64, binding: u64, tuning: Tuning) -> Self {
        let mut placement = Self { all_parts: demand.parts.len(), ..Self::default() };
        let whole = |bytes: u64| bytes / 256 * 256;
        let per_token = 3 * demand.scratch_per_token.max(1);
        let wanted = (demand.scratch_fixed + per_token * demand.chunk as u64).max(ROOMY_SCRATCH);
        let least = demand.scratch_fixed + per_token * LEAST_STEP_TOKENS as u64;
        let scratch = whole(wanted.min((vram / SCRATCH_SHARE).max(least + 256)).min(binding));
        let takes_experts = demand.largest_expert <= (vram / 16).min(binding);
        let largest =
            demand.largest_panel.max(if takes_experts { demand.largest_expert } else { 0 });
        let parcel = (vram / 64).min(PARCEL).min(binding).max(largest).max(1).next_multiple_of(256);
        let sizes = Sizes {
            scratch,
            parcel,
            parcels: if parcel * 64 <= vram { 4 } else { 2 },
            banks: Vec::new(),
        };
        let is_useful = tuning.decodes || tuning.caches_experts || tuning.prefills_from.is_some();
        let Some(mut left) =
            vram.checked_sub(sizes.card_bytes()).filter(|_| is_useful && scratch >= least)
        else {
            return placement;
        };
        placement.sizes = sizes;
        placement.step_tokens = ((scratch - demand.scratch_fixed) / per_token) as usize;

        let has_dense = demand.parts.iter().any(|part| part.weights > 0);
        let mut rooms = vec![0; demand.parts.len()];
        for (part, room) in
            demand.parts.iter().zip(&mut rooms).filter(|_| tuning.decodes && has_dense)
        {
            let state = whole(part.least_state.min(binding) + 255);
            let Some(rest) = left.checked_sub(part.weights + state) else { break };
            (left, *room) = (rest, state);
            placement.parts += 1;
            placement.weight_bytes += part.weights;
        }
        placement.caches_experts = takes_experts && tuning.caches_experts;
        let experts =
            demand.parts.iter().map(|part| if placement.caches_experts { part.experts } else { 0 });
        placement.expert_bytes = share_out(left, experts.collect(), &mut rooms, binding);
        let states = demand.parts[..placement.parts]
            .iter()
            .map(|part| part.most_state.saturating_sub(part.least_state));
        share_out(
            (left - placement.expert_bytes).min(vram / 4),
            states.collect(),
            &mut rooms,
            binding,
        );
        for (index, &room) in rooms.iter().enumerate() {
            match placement.banks.last_mut() {
                Some(bank) if bank.bytes + room <= binding => {
                    *bank =
                        SharedBank { parts: bank.parts.start..index + 1, bytes: bank.bytes + room }
                }
                _ => placement.banks.push(SharedBank { parts: index..index + 1, bytes: room }),
            }
        }
        Self {
            streams_from: tuning.prefills_from.filter(|_| has_dense),
            streams_experts: takes_experts && tuning.prefills_from.is_some(),
            decode_only: tuning.prefills_from.is_none(),
            ..placement
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sizes.scratch == 0
    }

    /// The part of a layer. A drafter's layers go with the head.
    pub fn part(&self, layer: usize) -> usize {
        layer.min(self.all_parts.saturating_sub(1))
    }

    pub fn bank_of(&self, part: usize) -> Option<usize> {
        self.banks.iter().position(|bank| bank.parts.contains(&part))
    }

    /// Whether a step of this many tokens runs a part on the card.
    pub fn runs(&self, part: usize, tokens: usize) -> bool {
        match part < self.parts {
            true => !self.decode_only || tokens <= GEMV_TOKENS,
            false => self.streams_from.is_some_and(|least| tokens.min(self.step_tokens) >= least),
        }
    }

    /// The most rows of logits that the scratch buffer holds beside a step.
    pub fn logit_rows(&self, vocab: usize) -> usize {
        (self.sizes.scratch as usize / (16 * vocab)).max(1)
    }

    /// Whether an expert with this many tokens is worth sending through the card.
    pub fn streams(&self, rows: usize) -> bool {
        self.streams_experts && rows > GEMV_TOKENS
    }

    /// Everything with the shared banks, and then one bank of all the weights.
    pub(super) fn all_sizes(&self) -> Sizes {
        let banks = self.banks.iter().map(|bank| bank.bytes).chain([self.weight_bytes]);
        Sizes { banks: banks.collect(), ..self.sizes.clone() }
    }

    /// All that is allocated on the card.
    pub fn card_bytes(&self) -> u64 {
        if self.is_empty() { 0 } else { self.all_sizes().card_bytes() }
    }

    /// The RAM that goes with that. Unified memory is all RAM.
    pub fn ram_bytes(&self, unified: bool) -> u64 {
        if self.is_empty() { 0 } else { self.all_sizes().ram_bytes(unified) }
    }
}

/// Adds to each room the same share of its wish, within `bytes` in all, and returns what was given.
fn share_out(bytes: u64, wishes: Vec<u64>, rooms: &mut [u64], binding: u64) -> u64 {
    let (all, mut given) = (wishes.iter().sum::<u64>().max(1), 0);
    for (wish, room) in wishes.into_iter().zip(rooms) {
        let share = (u128::from(wish) * u128::from(bytes.min(all)) / u128::from(all)) as u64;
        let share = share.min(binding.saturating_sub(*room)) / 256 * 256;
        (*room, given) = (*room + share, given + share);
    }
    given
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    const MB: u64 = 1_000_000;
    const BINDING: u64 = 2047 << 20;

    /// Forty layers of 30 MB with 400 MB of experts each, and a head of 300 MB.
    fn model() -> Demand {
        let layer =
            Part { weights: 30 * MB, least_state: 4 * MB, most_state: 64 * MB, experts: 400 * MB };
        let parts = [vec![layer; 40], vec![Part { weights: 300 * MB, ..Part::default() }]].concat();
        let (largest_expert, routed_bytes) = (2 * MB, 16 * MB);
        Demand {
            parts,
            scratch_fixed: 4 * MB,
            scratch_per_token: 200_000,
            chunk: 512,
            largest_expert,
            routed_bytes,
            largest_panel: 70_000,
        }
    }

    #[test]
    fn layers_come_first_then_the_head_then_experts() {
        let [none, some, all, roomy] = [MB, 1000 * MB, 8000 * MB, 80_000 * MB]
            .map(|vram| Placement::new(&model(), vram, BINDING, Tuning::ALWAYS));
        assert!(none.is_empty() && !none.runs(0, 512));
        assert!((15..25).contains(&some.parts) && some.expert_bytes < 34 * MB);
        assert!(some.runs(0, 1) && !some.runs(30, 1) && some.runs(30, 512));
        assert!(all.parts == 41 && (5000 * MB..6400 * MB).contains(&all.expert_bytes));
        assert!(roomy.expert_bytes > 15_999 * MB && roomy.card_bytes() < 21_000 * MB);
    }

    #[test]
    fn no_placement_exceeds_the_card_or_a_binding() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for _ in 0..2000 {
            let (vram, binding) =
                (rng.random::<u64>() >> rng.random_range(26..50), 256 << rng.random_range(14..23));
            let placement = Placement::new(&model(), vram, binding, Tuning::ALWAYS);
            assert!(placement.card_bytes() <= vram && placement.sizes.scratch <= binding);
            assert!(placement.banks.iter().all(|bank| bank.bytes <= binding));
            assert!((0..placement.parts).all(|part| placement.bank_of(part).is_some()));
        }
    }

    #[test]
    fn the_card_gets_only_what_it_is_faster_at() {
        let speeds = |bytes: f64, adds: f64| Speeds {
            decode_bytes_per_s: bytes * 1e9,
            prefill_multiply_adds_per_s: adds * 1e12,
        };
        let tuning = |card, dispatch_s| {
            Tuning::new(
                &Rates {
                    card,
                    cpu: speeds(60.0, 1.0),
                    upload_bytes_per_s: 2e10,
                    dispatch_s,
                    round_trip_s: 1e-4,
                },
                &model(),
            )
        };
        let fast = tuning(speeds(700.0, 20.0), 5e-6);
        assert_eq!(fast, Tuning { decodes: true, caches_experts: true, prefills_from: Some(105) });
        let integrated = tuning(speeds(60.0, 3.0), 5e-6);
        assert!(
            !integrated.decodes && !integrated.caches_experts && integrated.prefills_from.is_some()
        );
        assert!(!tuning(speeds(700.0, 20.0), 7e-5).decodes);
        let placed = |tuning| Placement::new(&model(), 8000 * MB, BINDING, tuning);
        let weak = placed(tuning(speeds(300.0, 0.5), 5e-6));
        assert!(weak.runs(0, 1) && !weak.runs(0, 512) && !weak.streams(512));
        assert!(placed(tuning(speeds(20.0, 0.5), 5e-6)).is_empty());
    }
}
