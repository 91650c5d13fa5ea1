//! A memory addressed by the latest few token ids. Its table stays on disk, and its rows are read
//! while the layers below run.

mod table;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use anyhow::{Context as _, Result, ensure};
use coli_device::ops::{Conv1d, ConvOutput, ConvShape, Norm};
use coli_device::{Batch, Integers, Tensor, Weight};
use coli_kernels::Rows;
use serde::Deserialize;
use serde_json::Value;

use super::conv1d::{conv_shape, conv1d};
use super::mixer::Context;
use super::norm::zero_centred_norm;
use crate::config::within;
use crate::quant::Role;
use crate::scope::Scope;
use table::Table;

const MAX_HEADS: usize = 1024;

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

/// Rows that are being read.
pub struct Lookup(Receiver<Result<Rows>>);

pub struct NgramMemory {
    multipliers: Integers,
    moduli: Integers,
    offsets: Integers,
    /// No n-gram reaches back past this token.
    boundary: u32,
    table: Arc<Table>,
    key: Weight,
    value: Weight,
    key_norm: Norm,
    query_norm: Norm,
    conv_norm: Norm,
    conv: Conv1d,
    scratch_values: usize,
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

        // Each head of each memory has its own prime number of rows.
        let base = within("ngram_vocab_size_base", config.ngram_vocab_size_base, 1..=1 << 28)?;
        let rows: usize = (base..).filter(|&n| is_prime(n)).skip(ordinal * heads).take(heads).sum();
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
        Ok(Self {
            multipliers: hash.integers("layer_multipliers", &[longest]),
            moduli: hash.integers("ngram_heads_vocab_sizes", &[heads]),
            offsets: hash.integers("ngram_heads_offsets", &[heads]),
            boundary: boundary.context(
                "config.json's text_config lacks an eos_token_id, at which n-grams are cut",
            )?,
            table: Arc::new(Table::new(
                &hash.at("ngram_embedding"),
                rows,
                embedded / heads,
                shards,
            )?),
            key: scope.linear("key_proj", width, embedded, Role::Sensitive),
            value: scope.linear("value_proj", hidden, embedded, Role::Sensitive),
            key_norm: norm("norm_key"),
            query_norm: norm("norm_query"),
            conv_norm: norm("norm_conv"),
            conv: conv1d(scope, "conv1d", width, ConvShape { dilation: longest, ..conv }),
            scratch_values: 2 * embedded + hidden + 2 * width,
        })
    }

    pub fn scratch_values(&self) -> usize {
        self.scratch_values
    }

    pub fn start_lookup(&self, batch: &Batch) -> Lookup {
        let hash = Hash {
            multipliers: &self.multipliers,
            moduli: &self.moduli,
            offsets: &self.offsets,
            boundary: self.boundary,
        };
        let histories = batch.sequences().into_iter().zip(batch.positions);
        let rows: Vec<_> = histories
            .flat_map(|(sequence, &position)| hash.rows(&sequence.tokens()[..=position]))
            .collect();
        let (table, heads, (sender, receiver)) =
            (Arc::clone(&self.table), self.moduli.len(), channel());
        // Sending fails only when the step has been cancelled.
        rayon::spawn(move || drop(sender.send(table.read(&rows, heads))));
        Lookup(receiver)
    }

    /// Adds what was looked up to each stream, as far as it agrees with that stream.
    pub fn add_to(&self, ctx: &mut Context, lookup: Lookup, streams: &mut Tensor) -> Result<()> {
        let (device, embedded) = (ctx.device, lookup.0.recv()??);
        let [mut gated, values] = device.linears([&self.key, &self.value], &device.write(embedded));
        device.norm(&self.key_norm, &mut gated);
        device.gate_by_agreement(&mut gated, &device.normed(&self.query_norm, streams), &values);
        device.add(streams, &gated);
        device.norm(&self.conv_norm, &mut gated);
        device.conv1d(&self.conv, ctx.batch, &mut gated);
        device.add(streams, &gated);
        Ok(())
    }
}

fn is_prime(number: usize) -> bool {
    number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

struct Hash<'a> {
    /// There is one for each token of the longest n-gram, the latest first.
    multipliers: &'a [i64],
    /// There is one for each head; the heads of bigrams come first.
    moduli: &'a [i64],
    offsets: &'a [i64],
    boundary: u32,
}

impl Hash<'_> {
    /// Each head's row for the last of `tokens`; -1 where the numbers are damaged.
    fn rows(&self, tokens: &[u32]) -> Vec<i64> {
        let latest_first = tokens.iter().rev().copied().enumerate();
        let uncut = latest_first.take_while(|&(age, token)| age == 0 || token != self.boundary);
        let padded = uncut.map(|(_, token)| token).chain(std::iter::repeat(self.boundary));
        let hashes = padded.zip(self.multipliers).scan(0, |hash, (token, &multiplier)| {
            *hash ^= i64::from(token).wrapping_mul(multiplier);
            Some(*hash)
        });
        let heads_per_length = self.moduli.len() / (self.multipliers.len() - 1);
        let of_heads = hashes.skip(1).flat_map(|hash| std::iter::repeat_n(hash, heads_per_length));
        let row = |(hash, (&modulus, &offset)): (i64, (&i64, &i64))| {
            hash.checked_rem_euclid(modulus).and_then(|row| row.checked_add(offset)).unwrap_or(-1)
        };
        of_heads.zip(self.moduli.iter().zip(self.offsets)).map(row).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_hash_finds_the_published_rows() {
        let primes = (20_000_000..).filter(|&n| is_prime(n)).take(16);
        let moduli: Vec<i64> = primes.map(|prime| prime as i64).collect();
        let offsets: Vec<i64> = (0..16).map(|head| moduli[..head].iter().sum()).collect();
        let multipliers = &[23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071];
        let hash = Hash { multipliers, moduli: &moduli, offsets: &offsets, boundary: 248_044 };
        let ends = |tokens: &[u32]| (hash.rows(tokens)[0], hash.rows(tokens)[15]);
        assert_eq!(ends(&[100]), (5_727_835, 305_180_972));
        assert_eq!(ends(&[100, 200, 300]), (6_129_193, 311_036_336));
        assert_eq!(ends(&[7, 248_044, 100]), ends(&[100]));
    }
}
