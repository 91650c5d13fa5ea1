//! Qwen's n-gram memory (PLE), whose hash is stored with the weights.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_device::Integers;
use coli_device::ops::{ConvOutput, ConvShape, Norm};
use serde::Deserialize;
use serde_json::Value;

use super::hash::{Hash, primes_from};
use super::table::Table;
use super::{Addressing, MAX_HEADS, NgramMemory};
use crate::config::within;
use crate::layers::conv1d::{conv_shape, conv1d};
use crate::layers::norm::zero_centred_norm;
use crate::quant::Role;
use crate::scope::Scope;

#[derive(Deserialize)]
pub struct NgramConfig {
    hidden_size: usize,
    hc_count: usize,
    eos_token_id: Value,
    ple_embed_dim: Option<usize>,
    ple_conv_kernel_size: Option<usize>,
    ngram_size: usize,
    heads_per_ngram: usize,
    ngram_vocab_size_base: usize,
    make_ngram_vocab_size_divisible_by: Option<usize>,
    split_ngram_parts: Option<usize>,
}

impl NgramMemory {
    /// `ordinal` counts the model's memories from 0.
    pub fn new(scope: &Scope, config: &NgramConfig, ordinal: usize, epsilon: f32) -> Result<Self> {
        let hidden = config.hidden_size;
        let width = within("hc_count", config.hc_count, 1..=64)? * hidden;
        let longest = within("ngram_size", config.ngram_size, 2..=16)?;
        let heads = (longest - 1) * within("heads_per_ngram", config.heads_per_ngram, 1..=64)?;
        let embedded = config.ple_embed_dim.unwrap_or(hidden);
        ensure!(
            embedded.is_multiple_of(heads) && (ordinal + 1) * heads <= MAX_HEADS,
            "config.json's ple_embed_dim must be a multiple of its n-gram heads, of which there may be {MAX_HEADS} in all"
        );
        let boundary = config.eos_token_id.get(0).unwrap_or(&config.eos_token_id).as_u64();
        let boundary = boundary.and_then(|id| u32::try_from(id).ok());

        let base = within("ngram_vocab_size_base", config.ngram_vocab_size_base, 1..=1 << 28)?;
        let rows: usize = primes_from(base).skip(ordinal * heads).take(heads).sum();
        let multiple = config.make_ngram_vocab_size_divisible_by.unwrap_or(128);
        let rows = rows.next_multiple_of(within(
            "make_ngram_vocab_size_divisible_by",
            multiple,
            1..=1 << 20,
        )?);
        let shards =
            within("split_ngram_parts", config.split_ngram_parts.unwrap_or(512), 1..=4096)?;
        let hash = scope.at("ple_embedding");
        let taps = config.ple_conv_kernel_size.unwrap_or(4);
        let conv = conv_shape("ple_conv_kernel_size", taps, ConvOutput::Silu)?;
        let norm = |name| Norm { group: hidden, ..zero_centred_norm(scope, name, width, epsilon) };
        let addressing = StoredHash {
            multipliers: hash.integers("layer_multipliers", &[longest]),
            moduli: hash.integers("ngram_heads_vocab_sizes", &[heads]),
            offsets: hash.integers("ngram_heads_offsets", &[heads]),
            boundary: boundary.context(
                "config.json's text_config lacks an eos_token_id, at which n-grams are cut",
            )?,
        };
        let table = Table::sharded(&hash.at("ngram_embedding"), rows, embedded / heads, shards)?;
        let conv = ConvShape { dilation: longest, ..conv };
        Ok(Self {
            addressing: Box::new(addressing),
            table: Arc::new(table),
            key: scope.linear("key_proj", width, embedded, Role::Sensitive),
            value: scope.linear("value_proj", hidden, embedded, Role::Sensitive),
            key_norm: norm("norm_key"),
            query_norm: norm("norm_query"),
            conv: Some((norm("norm_conv"), conv1d(scope, "conv1d", width, conv))),
        })
    }
}

struct StoredHash {
    multipliers: Integers,
    moduli: Integers,
    offsets: Integers,
    boundary: u32,
}

impl Addressing for StoredHash {
    fn rows(&self, tokens: &[u32]) -> Vec<i64> {
        let Self { multipliers, moduli, offsets, boundary } = self;
        rows_within(&Hash { multipliers, moduli, offsets }, *boundary, tokens)
    }
}

/// No n-gram reaches back past the token `boundary`.
fn rows_within(hash: &Hash, boundary: u32, tokens: &[u32]) -> Vec<i64> {
    let latest_first = tokens.iter().rev().copied().enumerate();
    let uncut = latest_first.take_while(|&(age, token)| age == 0 || token != boundary);
    hash.rows(uncut.map(|(_, token)| token.into()), boundary.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_hash_finds_the_published_rows() {
        let moduli: Vec<i64> = primes_from(20_000_000).take(16).map(|prime| prime as i64).collect();
        let offsets: Vec<i64> = (0..16).map(|head| moduli[..head].iter().sum()).collect();
        let multipliers = &[23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071];
        let hash = Hash { multipliers, moduli: &moduli, offsets: &offsets };
        let ends = |tokens: &[u32]| {
            let rows = rows_within(&hash, 248_044, tokens);
            (rows[0], rows[15])
        };
        assert_eq!(ends(&[100]), (5_727_835, 305_180_972));
        assert_eq!(ends(&[100, 200, 300]), (6_129_193, 311_036_336));
        assert_eq!(ends(&[7, 248_044, 100]), ends(&[100]));
    }
}
