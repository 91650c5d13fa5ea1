//! DeepSeek's n-gram memory (engram). No tensor holds its hash, which follows from the config and
//! the tokenizer.

use std::sync::Arc;

use anyhow::{Result, ensure};
use coli_device::Integers;
use coli_device::ops::Norm;
use serde::Deserialize;
use serde_json::Value;

use super::hash::{Hash, primes_from};
use super::numpy::DefaultRng;
use super::table::Table;
use super::{Addressing, MAX_HEADS, NgramMemory, token_map};
use crate::config::{REMEDY, parse, positive, within};
use crate::quant::Role;
use crate::scope::Scope;

/// A layer's multipliers are seeded with its number times this.
const SEED_STEP: u32 = 10_007;

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    engram_layer_ids: Vec<usize>,
    engram_num_embeddings: Vec<usize>,
    engram_max_ngram_size: usize,
    /// The least number of rows for a head.
    engram_vocab_size: usize,
    engram_n_heads: usize,
    engram_head_dim: usize,
    engram_pad_token_id: usize,
    engram_compressed_vocab_size: usize,
}

/// Declares a model's engrams.
pub struct Engrams {
    config: Config,
    token_map: Arc<Integers>,
}

impl Engrams {
    /// There are none if the config names no layer for one.
    pub fn parse(json: &Value, root: &Scope) -> Result<Option<Self>> {
        if json["engram_layer_ids"].is_null() || json["engram_layer_ids"] == Value::Array(vec![]) {
            return Ok(None);
        }
        let config: Config = parse(json)?;
        let (vocab, distinct) = (config.vocab_size, config.engram_compressed_vocab_size);
        positive(&[("vocab_size", vocab), ("engram_head_dim", config.engram_head_dim)])?;
        within("engram_compressed_vocab_size", distinct, 1..=vocab)?;
        within("engram_pad_token_id", config.engram_pad_token_id, 0..=vocab - 1)?;
        within("engram_max_ngram_size", config.engram_max_ngram_size, 2..=16)?;
        within("engram_vocab_size", config.engram_vocab_size, 1..=1 << 28)?;
        within("engram_n_heads", config.engram_n_heads, 1..=64)?;
        ensure!(
            config.engram_layer_ids.len() * config.heads() <= MAX_HEADS,
            "config.json's engram_layer_ids have over {MAX_HEADS} heads in all; {REMEDY}"
        );
        let token_map = root.derived(vocab, move |folder| token_map::read(folder, vocab, distinct));
        Ok(Some(Self { config, token_map: Arc::new(token_map) }))
    }

    /// The memory before a layer with so many streams, if it has one.
    pub fn of_layer(
        &self,
        scope: &Scope,
        layer: usize,
        streams: usize,
        epsilon: f32,
    ) -> Result<Option<NgramMemory>> {
        let config = &self.config;
        let Some(ordinal) = config.engram_layer_ids.iter().position(|&id| id == layer) else {
            return Ok(None);
        };
        let numbers = config.numbers(ordinal);
        let rows = numbers.moduli.iter().sum::<i64>() as usize;
        ensure!(
            config.engram_num_embeddings.get(ordinal) == Some(&rows),
            "config.json's engram_num_embeddings lack the {rows} rows that its engram_vocab_size implies for layer {layer}; {REMEDY}"
        );
        let (hidden, width) = (config.hidden_size, streams * config.hidden_size);
        let both =
            scope.slice("wkv.weight", width + hidden, config.heads() * config.engram_head_dim);
        let part = |first, rows| scope.matrix(both.clone().select(first, 1, rows), Role::Sensitive);
        let norm = |name| Norm {
            weight: Some(scope.vector(name, &[streams, hidden])),
            ..Norm::rms(hidden, epsilon)
        };
        let (token_map, padding) = (Arc::clone(&self.token_map), config.engram_pad_token_id);
        Ok(Some(NgramMemory {
            addressing: Box::new(SpelledHash { numbers, token_map, padding }),
            table: Arc::new(Table::scaled_by_row(&scope.at("embed"), rows, config.engram_head_dim)),
            key: part(0, width),
            value: part(width, hidden),
            key_norm: norm("k_weight"),
            query_norm: norm("q_weight"),
            conv: None,
        }))
    }
}

impl Config {
    fn heads(&self) -> usize {
        (self.engram_max_ngram_size - 1) * self.engram_n_heads
    }

    /// `ordinal` counts the model's engrams from 0.
    fn numbers(&self, ordinal: usize) -> Numbers {
        let mut random = DefaultRng::new(SEED_STEP * self.engram_layer_ids[ordinal] as u32);
        // No product with a token's number then overflows.
        let end = i64::MAX as u64 / (2 * self.engram_compressed_vocab_size as u64);
        let multipliers = (0..self.engram_max_ngram_size).map(|_| 2 * random.below(end) as i64 + 1);
        let primes = primes_from(self.engram_vocab_size).skip(ordinal * self.heads());
        let moduli: Vec<_> = primes.take(self.heads()).map(|prime| prime as i64).collect();
        let offsets = (0..moduli.len()).map(|head| moduli[..head].iter().sum()).collect();
        Numbers { multipliers: multipliers.collect(), moduli, offsets }
    }
}

/// What a [`Hash`] borrows.
struct Numbers {
    multipliers: Vec<i64>,
    moduli: Vec<i64>,
    offsets: Vec<i64>,
}

impl Numbers {
    fn rows(&self, token_map: &[i64], padding: usize, tokens: &[u32]) -> Vec<i64> {
        let Self { multipliers, moduli, offsets } = self;
        let latest_first = tokens.iter().rev().map(|&token| token_map[token as usize]);
        Hash { multipliers, moduli, offsets }.rows(latest_first, token_map[padding])
    }
}

struct SpelledHash {
    numbers: Numbers,
    token_map: Arc<Integers>,
    /// The token that stands for those before the first.
    padding: usize,
}

impl Addressing for SpelledHash {
    fn rows(&self, tokens: &[u32]) -> Vec<i64> {
        self.numbers.rows(&self.token_map, self.padding, tokens)
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use serde_json::json;

    use super::*;

    fn fixture() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/deepseek-v4.1-flash")
    }

    fn read(name: &str) -> Value {
        coli_host::json::read(&fixture().join(name)).unwrap()
    }

    fn config() -> Config {
        parse(&read("config.json")["text_config"]).unwrap()
    }

    #[test]
    fn every_step_of_the_hash_is_the_references() {
        let (config, expected) = (config(), read("engram.json"));
        let tokens: Vec<u32> = serde_json::from_value(read("tokens.json")).unwrap();
        let map = token_map::read(&fixture(), 304, 256).unwrap();
        assert_eq!(json!(map), expected["token_map"]);
        for table in 0..2 {
            let numbers = config.numbers(table);
            assert_eq!(json!(numbers.multipliers), expected["multipliers"][table]);
            assert_eq!(json!(numbers.moduli), expected["primes"][table]);
            for last in 0..tokens.len() {
                let rows = numbers.rows(&map, config.engram_pad_token_id, &tokens[..=last]);
                assert_eq!(json!(rows), expected["rows"][last][table]);
            }
        }
    }

    #[test]
    fn the_published_sizes_give_the_published_numbers() {
        let config = Config {
            engram_layer_ids: vec![1, 14],
            engram_vocab_size: 16_000_000,
            engram_n_heads: 8,
            engram_compressed_vocab_size: 99_092,
            ..config()
        };
        let ends = |numbers: Numbers| (numbers.multipliers[0], numbers.moduli.iter().sum::<i64>());
        assert_eq!(ends(config.numbers(0)), (76_632_096_046_245, 384_006_168));
        assert_eq!(ends(config.numbers(1)), (67_716_810_739_261, 384_016_682));
    }
}
