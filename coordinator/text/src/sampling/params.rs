//! Sampling settings and their limits.

use anyhow::{Result, ensure};

/// How to choose tokens. The default is for a model that recommends nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Params {
    /// 0 always takes the best token.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Scales down the logits of tokens in the prompt or the reply; 1 is off.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each token already in the reply.
    pub presence_penalty: f32,
    /// Subtracted once for each time that a token is in the reply.
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// `None` takes a fresh seed for each reply.
    pub seed: Option<u64>,
    /// Report the chosen token's log-probability and this many alternatives.
    pub logprobs: Option<usize>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            temperature: 0.7,
            top_k: 0,
            top_p: 0.9,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
            logprobs: None,
        }
    }
}

impl Params {
    /// Refuses values out of range, for a model with `vocab` logits.
    pub fn check(&self, vocab: usize) -> Result<()> {
        let ranges = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
        ];
        let biases = self.logit_bias.iter().map(|&(_, bias)| ("logit_bias", bias, -100.0, 100.0));
        for (name, value, low, high) in ranges.into_iter().chain(biases) {
            ensure!((low..=high).contains(&value), "{name} is {value}; use {low} to {high}");
        }
        for &(token, _) in &self.logit_bias {
            ensure!(
                (token as usize) < vocab,
                "logit_bias names token {token}; this model's ids are below {vocab}"
            );
        }
        Ok(())
    }
}
