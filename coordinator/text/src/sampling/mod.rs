//! Choosing the next token from a row of logits.
//!
//! The random number for a position depends on the seed and the position alone. A reply is
//! therefore the same whatever was batched with it, cached before it or drafted ahead of it.

mod blocks;
mod mask;
mod params;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use blocks::Blocks;

pub use blocks::Spread;
pub use mask::TokenMask;
pub use params::Params;

/// Tokens whose log-probability is this far below the best (odds of 2e-9) are never drawn,
/// which spares most of the vocabulary an `exp`.
const NEGLIGIBLE: f32 = -20.0;

/// A chosen token.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub token: u32,
    /// Present when [`Params::logprobs`] asks for it.
    pub logprobs: Option<Logprobs>,
}

/// The model's own log-probabilities, before any bias, penalty, mask or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest tokens with their log-probabilities, best first.
    pub top: Vec<(u32, f32)>,
}

/// A token with its logit or weight.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Scored {
    token: u32,
    score: f32,
}

/// Draws the tokens of one reply.
pub struct Sampler {
    params: Params,
    seed: u64,
    position: u64,
    /// The tokens of the prompt and the reply, kept only for a repetition penalty.
    seen: HashSet<u32>,
    reply_counts: HashMap<u32, u32>,
    /// This and `candidates` are scratch space, kept so that a token allocates nothing.
    blocks: Blocks,
    candidates: Vec<Scored>,
}

impl Sampler {
    pub fn new(params: Params, prompt: &[u32]) -> Self {
        let penalised = if params.repetition_penalty == 1.0 { &[] } else { prompt };
        Self {
            seed: params.seed.unwrap_or_else(rand::random),
            params,
            position: prompt.len() as u64,
            seen: penalised.iter().copied().collect(),
            reply_counts: HashMap::new(),
            blocks: Blocks::default(),
            candidates: Vec::new(),
        }
    }

    /// Shares the passes over the vocabulary between threads, which changes no choice.
    pub fn spread_by(mut self, spread: Spread) -> Self {
        self.blocks.spread = spread;
        self
    }

    /// Chooses the token at the next position, among those that `mask` allows, and records it.
    pub fn sample(&mut self, logits: &[f32], mask: Option<&TokenMask>) -> Result<Choice> {
        self.blocks.cover(logits.len());
        self.blocks.update(|block| {
            let own = block.part(logits);
            block.is_damaged =
                own.iter().fold(false, |bad, &logit| bad | logit.is_nan() | (logit > f32::MAX));
            own.clone_into(&mut block.scores);
            mask.inspect(|mask| mask.apply(block.first_token, &mut block.scores));
            block.best = maximum(&block.scores);
        });
        ensure!(
            !self.blocks.iter().any(|block| block.is_damaged),
            "the model produced logits that are not numbers; its weights are probably damaged, \
             so check them with `coli doctor`"
        );
        self.adjust();
        let best = self.blocks.best();
        ensure!(best.is_finite(), "no token is allowed here; loosen the bias or the format");
        let token = if self.params.temperature == 0.0 {
            let holders = self.blocks.iter().filter(|block| block.best == best);
            let mut all = holders.flat_map(|block| scored(block.first_token, &block.scores));
            all.find(|one| one.score == best).map_or(0, |one| one.token)
        } else {
            self.draw(best)
        };
        self.position += 1;
        if self.params.repetition_penalty != 1.0 {
            self.seen.insert(token);
        }
        if self.params.presence_penalty != 0.0 || self.params.frequency_penalty != 0.0 {
            *self.reply_counts.entry(token).or_default() += 1;
        }
        let logprobs = self.params.logprobs.map(|count| self.logprobs(logits, token, count));
        Ok(Choice { token, logprobs })
    }

    /// Applies penalties and biases. They are finite, so a masked token stays masked.
    fn adjust(&mut self) {
        let Self { params, blocks, .. } = self;
        if self.seen.is_empty() && self.reply_counts.is_empty() && params.logit_bias.is_empty() {
            return;
        }
        for &token in &self.seen {
            if let Some(score) = blocks.score(token) {
                let penalty = params.repetition_penalty;
                *score = if *score > 0.0 { *score / penalty } else { *score * penalty };
            }
        }
        let penalties = self.reply_counts.iter().map(|(&token, &count)| {
            (token, -(params.presence_penalty + params.frequency_penalty * count as f32))
        });
        for (token, change) in penalties.chain(params.logit_bias.iter().copied()) {
            if let Some(score) = blocks.score(token) {
                *score += change;
            }
        }
        blocks.update(|block| block.best = maximum(&block.scores));
    }

    /// Applies temperature, top-k, top-p and min-p, in that order, and draws from what is left.
    fn draw(&mut self, best: f32) -> u32 {
        let Self { params, blocks, candidates, .. } = self;
        let floor = (best + NEGLIGIBLE * params.temperature).max(f32::MIN);
        let narrow = |candidates: &mut Vec<Scored>| {
            let kept = sort_best(candidates, params.top_k);
            candidates.truncate(kept);
        };
        let weigh = |candidates: &mut [Scored]| {
            for Scored { score, .. } in candidates {
                *score = ((*score - best) / params.temperature).exp();
            }
        };
        blocks.update(|block| {
            let all = scored(block.first_token, &block.scores);
            block.candidates.clear();
            block.candidates.extend(all.filter(|candidate| candidate.score >= floor));
            if params.top_k > 0 {
                narrow(&mut block.candidates)
            } else {
                weigh(&mut block.candidates)
            }
        });
        blocks.gather(candidates);
        if params.top_k > 0 {
            narrow(candidates);
            weigh(candidates);
        }
        if params.top_p < 1.0 {
            keep_nucleus(candidates, params.top_p);
        }
        // The best token's weight is 1, so min-p is a plain threshold and always leaves it.
        candidates.retain(|candidate| candidate.score >= params.min_p);

        let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
        generator.set_stream(self.position);
        let mut left = generator.random::<f64>() * total_weight(candidates);
        let drawn = candidates.iter().find(|candidate| {
            left -= f64::from(candidate.score);
            left < 0.0
        });
        drawn.unwrap_or(&candidates[0]).token
    }

    /// The log-probabilities of `token` and of the `count` likeliest. It changes no later choice.
    pub fn logprobs(&mut self, logits: &[f32], token: u32, count: usize) -> Logprobs {
        self.blocks.cover(logits.len());
        self.blocks.update(|block| block.best = maximum(block.part(logits)));
        let best = self.blocks.best();
        self.blocks.update(|block| {
            let own = block.part(logits);
            block.total_weight = own.iter().map(|&logit| f64::from((logit - best).exp())).sum();
            block.candidates.clear();
            block.candidates.extend(scored(block.first_token, own));
            let kept = sort_best(&mut block.candidates, count);
            block.candidates.truncate(kept);
        });
        let sum: f64 = self.blocks.iter().map(|block| block.total_weight).sum();
        let normaliser = best + sum.ln() as f32;
        self.blocks.gather(&mut self.candidates);
        let kept = sort_best(&mut self.candidates, count);
        let top = self.candidates[..kept].iter().map(|one| (one.token, one.score - normaliser));
        Logprobs { chosen: logits[token as usize] - normaliser, top: top.collect() }
    }
}

fn scored(first_token: usize, scores: &[f32]) -> impl Iterator<Item = Scored> {
    (first_token as u32..).zip(scores).map(|(token, &score)| Scored { token, score })
}

/// The largest value, found in independent lanes so that the loop vectorises.
fn maximum(values: &[f32]) -> f32 {
    let (blocks, rest) = values.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane = if value > *lane { value } else { *lane };
        }
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

fn total_weight(candidates: &[Scored]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
}

/// Moves the best `count` to the front, in order, and returns how many those are.
fn sort_best(candidates: &mut [Scored], count: usize) -> usize {
    fn best_first(a: &Scored, b: &Scored) -> Ordering {
        b.score.total_cmp(&a.score).then(a.token.cmp(&b.token))
    }
    let count = count.min(candidates.len());
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, best_first);
    }
    candidates[..count].sort_unstable_by(best_first);
    count
}

/// Keeps the fewest best candidates that hold `share` of the weight, sorting only as far as needed.
fn keep_nucleus(candidates: &mut Vec<Scored>, share: f32) {
    let mut missing = f64::from(share) * total_weight(candidates);
    let mut sorted = 0;
    for index in 0..candidates.len() {
        if index == sorted {
            sorted += sort_best(&mut candidates[index..], (8 * index).max(64));
        }
        missing -= f64::from(candidates[index].score);
        if missing <= 0.0 {
            return candidates.truncate(index + 1);
        }
    }
}
