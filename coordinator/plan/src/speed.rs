//! The cost of a token, from the costs of its parts. Nothing here does I/O.
//!
//! A layer waits for its busiest member, and which member that is changes from token to token, so
//! decoding is simulated. Prefill touches nearly every expert, so its averages are enough.

use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const SIMULATED_LAYERS: usize = 2000;
/// What a layer costs beside its matmuls in decoding: norms, routing, attention to a short
/// context, and threads waiting for each other. Fitted to Granite.
pub(super) const LAYER_SECONDS: f64 = 120e-6;
/// The share of prefill that the matmuls take; the rest is attention and rounding.
const PREFILL_EFFICIENCY: f64 = 0.75;

/// The coordinator's part of a token.
#[derive(Clone, Copy)]
pub(super) struct Model {
    pub dense_seconds: f64,
    /// The dense time for each token of a large batch.
    pub dense_batched_seconds: f64,
    /// What workers' slices take off the dense time of a decoded token, and of a prefill's chunk.
    pub decode_saving: f64,
    pub prefill_saving: f64,
    pub layers: usize,
    pub expert_layers: usize,
    pub experts_per_layer: f64,
    pub experts_per_token: usize,
    pub replicas: usize,
}

/// A machine that runs experts. Times are seconds for one expert.
#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    /// The share of the experts that it serves, and the share of those that it caches.
    pub share: f64,
    pub cached: f64,
    pub compute: f64,
    pub batched_compute: f64,
    pub read: f64,
    /// The time to send one output row, which is 0 on the coordinator.
    pub reply: f64,
    /// The round trip, including the input row's time on the wire.
    pub round_trip: f64,
}

/// One set of guesses about what cannot be known before the model runs.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    /// The hit rate of a cache that holds a given share of the experts.
    hit_rate: fn(f64) -> f64,
    /// How much of the dense work the disk spends reading ahead usefully.
    overlap: f64,
    /// A factor on the time, for a busy or a quiet machine.
    slowness: f64,
}

impl Outlook {
    /// The worst, the likeliest and the best.
    pub fn range(flat_routing: bool) -> [Self; 3] {
        let flat: fn(f64) -> f64 = |cached| cached;
        // Fitted to a trace of Granite, and to the figures published for Kimi K3.
        let skewed: fn(f64) -> f64 = |cached| 1.0 - (1.0 - cached).powf(2.4);
        let bursty: fn(f64) -> f64 = |cached| cached.powf(0.25).max(1.0 - (1.0 - cached).powf(3.5));
        let (likely, best) = if flat_routing { (flat, skewed) } else { (skewed, bursty) };
        [
            Self { hit_rate: flat, overlap: 0.0, slowness: 1.2 },
            Self { hit_rate: likely, overlap: 0.6, slowness: 1.0 },
            Self { hit_rate: best, overlap: 1.0, slowness: 0.9 },
        ]
    }

    pub fn hit_rate_of(&self, cached: f64) -> f64 {
        (self.hit_rate)(cached)
    }

    pub fn hit_rate(&self, members: &[Member]) -> f64 {
        members.iter().map(|member| member.share * (self.hit_rate)(member.cached.min(1.0))).sum()
    }
}

/// Seconds of a token, by what is waited for.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Split {
    pub dense: f64,
    pub experts: f64,
    pub disk: f64,
    pub network: f64,
}

impl Split {
    pub fn total(&self) -> f64 {
        self.dense + self.experts + self.disk + self.network
    }

    fn plus(self, other: Self, factor: f64) -> Self {
        Self {
            dense: self.dense + other.dense * factor,
            experts: self.experts + other.experts * factor,
            disk: self.disk + other.disk * factor,
            network: self.network + other.network * factor,
        }
    }
}

/// What one member is asked for in one layer.
#[derive(Clone, Copy, Default)]
struct Asked {
    hits: f64,
    misses: f64,
}

impl Member {
    /// `head_start` is how long its disk has been reading ahead.
    fn time(&self, Asked { hits, misses }: Asked, head_start: f64) -> Split {
        let calls = hits + misses;
        let experts = calls * self.compute;
        // Experts compute while others load, but for the last to arrive.
        let last_arrival = (misses * self.read - head_start).max(0.0);
        let disk =
            if misses > 0.0 { (last_arrival + self.compute - experts).max(0.0) } else { 0.0 };
        let network = if calls > 0.0 { self.round_trip + calls * self.reply } else { 0.0 };
        Split { dense: 0.0, experts, disk, network }
    }
}

pub(super) fn decode(model: &Model, members: &[Member], outlook: Outlook) -> Split {
    let dense = model.dense_seconds - model.decode_saving + model.layers as f64 * LAYER_SECONDS;
    let head_start = outlook.overlap * dense / model.layers as f64;
    let mut token = Split { dense, ..Split::default() };
    if let Ok(owner) = WeightedIndex::new(members.iter().map(|member| member.share)) {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for _ in 0..SIMULATED_LAYERS {
            let asked = route(model, members, outlook, &owner, &mut random);
            let times =
                members.iter().zip(&asked).map(|(member, &asked)| member.time(asked, head_start));
            let mut layer =
                times.max_by(|a, b| a.total().total_cmp(&b.total())).unwrap_or_default();
            // All replies pass through the coordinator's port, taken to be as fast as any worker's.
            let remote = members.iter().zip(&asked).filter(|(member, _)| member.reply > 0.0);
            let rows: f64 = remote.map(|(_, asked)| asked.hits + asked.misses).sum();
            layer.network += (rows * fastest_reply(members) - layer.total()).max(0.0);
            token = token.plus(layer, model.expert_layers as f64 / SIMULATED_LAYERS as f64);
        }
    }
    Split::default().plus(token, outlook.slowness)
}

/// Sends each of a token's experts to whichever of its copies would finish first.
fn route(
    model: &Model,
    members: &[Member],
    outlook: Outlook,
    owner: &WeightedIndex<f64>,
    random: &mut ChaCha8Rng,
) -> Vec<Asked> {
    let mut asked = vec![Asked::default(); members.len()];
    let copies = model.replicas.min(members.len());
    for _ in 0..model.experts_per_token {
        let mut candidates: Vec<(usize, Asked)> = Vec::with_capacity(copies);
        // The draws are bounded, since a member with no share is never drawn.
        for _ in 0..8 * copies {
            let index = owner.sample(random);
            if candidates.len() == copies {
                break;
            } else if candidates.iter().any(|&(other, _)| other == index) {
                continue;
            }
            // RAM goes to a member's own experts first, and to copies of others' after that.
            let (cached, Asked { hits, misses }) = (members[index].cached, asked[index]);
            let hit_rate = match candidates.is_empty() {
                true => (outlook.hit_rate)(cached.min(1.0)),
                false => (cached - 1.0) / (copies - 1) as f64,
            };
            let hit = f64::from(u8::from(random.random::<f64>() < hit_rate));
            candidates.push((index, Asked { hits: hits + hit, misses: misses + 1.0 - hit }));
        }
        let finish = |&(index, asked): &(usize, Asked)| members[index].time(asked, 0.0).total();
        if let Some((index, with_it)) =
            candidates.into_iter().min_by(|a, b| finish(a).total_cmp(&finish(b)))
        {
            asked[index] = with_it;
        }
    }
    asked
}

fn fastest_reply(members: &[Member]) -> f64 {
    members
        .iter()
        .map(|member| member.reply)
        .filter(|&reply| reply > 0.0)
        .reduce(f64::min)
        .unwrap_or(0.0)
}

/// Seconds for each token of a chunk of `tokens`.
pub(super) fn prefill(model: &Model, members: &[Member], tokens: usize, outlook: Outlook) -> f64 {
    let (tokens, layers) = (tokens as f64, model.expert_layers as f64);
    let rows = tokens * model.experts_per_token as f64;
    let unused =
        (1.0 - model.experts_per_token as f64 / model.experts_per_layer).max(0.0).powf(tokens);
    let distinct = model.experts_per_layer * (1.0 - unused);
    let dense = (tokens * model.dense_batched_seconds / PREFILL_EFFICIENCY)
        .max(model.dense_seconds)
        - model.prefill_saving;
    let time = |member: &Member| {
        let compute =
            (rows * member.batched_compute / PREFILL_EFFICIENCY).max(distinct * member.compute);
        let disk = distinct * (1.0 - member.cached).max(0.0) * member.read;
        member.share * (compute.max(disk) + rows * member.reply)
    };
    let remote_share: f64 =
        members.iter().filter(|member| member.reply > 0.0).map(|member| member.share).sum();
    let port = remote_share * rows * fastest_reply(members);
    let layer = members.iter().map(time).fold(port, f64::max);
    (dense + layers * layer) / tokens * outlook.slowness.powi(2)
}

/// Seconds for a prompt of `tokens`, to which its attention adds `attention` seconds.
pub(super) fn long_prompt(
    model: &Model,
    members: &[Member],
    tokens: usize,
    chunk: usize,
    attention: f64,
    outlook: Outlook,
) -> f64 {
    let even_chunk = tokens.div_ceil(tokens.div_ceil(chunk));
    tokens as f64 * prefill(model, members, even_chunk, outlook)
        + attention / PREFILL_EFFICIENCY * outlook.slowness.powi(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: Model = Model {
        dense_seconds: 0.0,
        dense_batched_seconds: 0.0,
        decode_saving: 0.0,
        prefill_saving: 0.0,
        layers: 1,
        expert_layers: 1,
        experts_per_layer: 256.0,
        experts_per_token: 8,
        replicas: 1,
    };
    const RESIDENT: Member = Member {
        share: 1.0,
        cached: 2.0,
        compute: 1.0,
        batched_compute: 0.0,
        read: 100.0,
        reply: 0.0,
        round_trip: 0.0,
    };

    fn seconds(model: &Model, members: &[Member]) -> f64 {
        decode(model, members, Outlook::range(true)[1]).total()
    }

    #[track_caller]
    fn assert_near(found: f64, expected: f64) {
        assert!((found / expected - 1.0).abs() < 0.04, "{found} is not {expected}");
    }

    #[test]
    fn one_machine_pays_for_its_arithmetic_or_for_its_misses() {
        assert_near(seconds(&MODEL, &[RESIDENT]), 8.0);
        assert_near(seconds(&MODEL, &[Member { cached: 0.0, ..RESIDENT }]), 801.0);
        assert_near(seconds(&MODEL, &[Member { cached: 0.5, ..RESIDENT }]), 401.0);
    }

    /// The fullest of four bins that eight balls fall into holds 3.54 on average, and about 2.6 if
    /// each ball takes the emptier of two.
    #[test]
    fn a_layer_waits_for_its_busiest_worker() {
        let workers = [Member { share: 0.25, ..RESIDENT }; 4];
        assert_near(seconds(&MODEL, &workers), 3.54);
        assert_near(seconds(&Model { replicas: 2, ..MODEL }, &workers), 2.6);
    }

    /// A token of GLM-5.2 brings back 75 x 8 rows of 12,288 bytes: 17 tokens a second on gigabit.
    #[test]
    fn replies_cap_prefill_however_many_workers_there_are() {
        let worker =
            Member { share: 1.0 / 16.0, compute: 0.0, reply: 12_288.0 / 125e6, ..RESIDENT };
        let model = Model { expert_layers: 75, ..MODEL };
        assert_near(prefill(&model, &[worker; 16], 512, Outlook::range(true)[1]).recip(), 16.95);
    }
}
