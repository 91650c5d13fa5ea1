//! How well a model predicts a text, and how far it is from another model.

pub(crate) mod encoder;
pub(crate) mod input;

use anyhow::{Result, ensure};
use coli_host::progress::Progress;
use coli_kernels::{Rows, vector};
use coli_models::image_tokens::is_image;

use crate::{Audience, Engine, Entry, Logits};

pub use input::Tokens;

/// How a text is cut up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Windows {
    /// Each this many tokens are scored as a text of their own.
    pub length: Option<usize>,
    /// Positions at the start of each window whose predictions do not count.
    pub skip: usize,
}

/// Sums over the predictions that count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// All tokens that were computed, whether their predictions count or not.
    pub tokens: usize,
    pub predictions: usize,
    /// The negative log-likelihood.
    nll: f64,
    reference_nll: f64,
    divergence: f64,
    agreements: usize,
}

impl Score {
    fn mean(&self, sum: f64) -> Option<f64> {
        (self.predictions > 0).then(|| sum / self.predictions as f64)
    }

    pub fn perplexity(&self) -> Option<f64> {
        self.mean(self.nll).map(f64::exp)
    }

    pub fn reference_perplexity(&self) -> Option<f64> {
        self.mean(self.reference_nll).map(f64::exp)
    }

    /// The mean of KL(reference ‖ model), in nats.
    pub fn kl_divergence(&self) -> Option<f64> {
        self.mean(self.divergence)
    }

    /// The share of positions at which both models put the same token first.
    pub fn top_agreement(&self) -> Option<f64> {
        self.mean(self.agreements as f64)
    }

    fn add(&mut self, next: u32, logits: &[f32], reference: Option<&[f32]>) {
        let ours = Distribution::new(logits);
        self.predictions += 1;
        self.nll -= ours.log_probability(next as usize);
        if let Some(theirs) = reference.map(Distribution::new) {
            self.reference_nll -= theirs.log_probability(next as usize);
            let term = |token| {
                let expected = theirs.log_probability(token);
                expected.exp() * (expected - ours.log_probability(token))
            };
            self.divergence += (0..logits.len()).map(term).sum::<f64>();
            self.agreements += usize::from(ours.top() == theirs.top());
        }
    }
}

/// The softmax of one row of logits.
pub(crate) struct Distribution<'a> {
    logits: &'a [f32],
    log_total: f64,
}

impl<'a> Distribution<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        let largest = vector::max(logits);
        let total = vector::exponentiate(&mut logits.to_vec(), largest);
        Self { logits, log_total: f64::from(largest) + f64::from(total).ln() }
    }

    pub fn log_probability(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - self.log_total
    }

    fn top(&self) -> Option<usize> {
        let largest = vector::max(self.logits);
        self.logits.iter().position(|&logit| logit == largest)
    }
}

/// Scores `tokens` in steps of the engine's chunk, and shows each step's logits to `observe`.
pub fn score(
    engine: &Engine,
    reference: Option<&Engine>,
    mut tokens: Tokens,
    windows: Windows,
    mut observe: impl FnMut(&Rows) -> Result<()>,
) -> Result<Score> {
    let engines: Vec<_> = [Some(engine), reference].into_iter().flatten().collect();
    let context = engine.context();
    let (length, images) =
        (windows.length.unwrap_or(usize::MAX), std::mem::take(&mut tokens.images));
    ensure!(
        images.is_empty() || windows.length.is_none(),
        "a text with images is scored whole; leave out --window"
    );
    ensure!(
        tokens.read_past(if length <= context { usize::MAX } else { context })?,
        "the text's tokens do not fit the context of {context}; give a --window that does, or raise --ctx and --ram"
    );
    let length = length.clamp(1, tokens.count().max(1));
    for other in &engines {
        let (ours, theirs) = (engine.vocab(), other.vocab());
        ensure!(
            ours == theirs,
            "the models have {ours} and {theirs} tokens; compare models of one vocabulary"
        );
        other.check_tokens(&[tokens.largest()], length)?;
    }
    let chunk = engines.iter().map(|engine| engine.chunk()).min().unwrap_or(1);
    let total = tokens.count() + engine.shown_len(&vec![0; images.len()], &images)? - images.len();
    let progress = Progress::items("scoring tokens", total as u64);
    let mut score = Score::default();
    for window in tokens.windows(length)? {
        let window = window?;
        let mut shown = Vec::new();
        for other in &engines {
            other.check_tokens(&window, other.shown_len(&window, &images)?)?;
            shown.push(other.show(window.clone(), &images, Audience::Private)?);
        }
        let window = &shown[0].0;
        ensure!(
            shown.iter().all(|(theirs, _)| theirs.len() == window.len()),
            "the models make different numbers of tokens of an image; compare models of one family"
        );
        score.tokens += window.len();
        let mut sequences: Vec<_> = engines.iter().map(|engine| engine.new_sequence()).collect();
        for (index, tokens) in window.chunks(chunk).enumerate() {
            let steps = engines.iter().zip(sequences).zip(&shown).map(
                |((engine, sequence), (all, images))| {
                    let (tokens, images) =
                        (all[index * chunk..][..tokens.len()].to_vec(), images.clone());
                    Ok(engine
                        .forward(vec![Entry { sequence, tokens, logits: Logits::All, images }])?
                        .remove(0))
                },
            );
            let outputs = steps.collect::<Result<Vec<_>>>()?;
            observe(&outputs[0].logits)?;
            let next_tokens = window[index * chunk + 1..].iter().take(tokens.len()).enumerate();
            // An image's tokens are given, and not predicted.
            let counts = |&(row, &next): &(usize, &u32)| {
                index * chunk + row >= windows.skip && !is_image(next)
            };
            for (row, &next) in next_tokens.filter(counts) {
                score.add(
                    next,
                    &outputs[0].logits[row],
                    outputs.get(1).map(|theirs| &theirs.logits[row]),
                );
            }
            sequences = outputs.into_iter().map(|output| output.sequence).collect();
            progress.add(tokens.len() as u64);
        }
    }
    Ok(score)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_match_a_calculation_by_hand() {
        let logits = |probabilities: [f32; 2]| probabilities.map(|p| p.ln() + 7.0);
        let mut score = Score::default();
        score.add(0, &logits([0.25, 0.75]), Some(&logits([0.8, 0.2])));
        score.add(1, &logits([0.75, 0.25]), Some(&logits([0.75, 0.25])));
        let divergence = (0.8 * 3.2_f64.ln() + 0.2 * (0.2_f64 / 0.75).ln()) / 2.0;
        assert!((score.perplexity().unwrap() - 4.0).abs() < 1e-5);
        assert!((score.reference_perplexity().unwrap() - 5.0_f64.sqrt()).abs() < 1e-5);
        assert!((score.kl_divergence().unwrap() - divergence).abs() < 1e-5);
        assert_eq!(score.top_agreement(), Some(0.5));
    }
}
