//! Kimi's `tiktoken.model`, turned into an equivalent byte-level BPE.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use rayon::prelude::*;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, Tokenizer};

use super::byte_alphabet;
use super::splitting::Splitting;

/// This many special ids follow the ranks.
const SPECIAL_IDS: u32 = 256;

/// Reads the ranks at `path`; `settings` is `tokenizer_config.json`, which names the special ids.
pub(super) fn read(path: &Path, settings: &Value) -> Result<Tokenizer> {
    let text = coli_host::text::read(path)?;
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let ranks = lines.map(|(index, line)| {
        parse_rank(line).with_context(|| {
            let (file, line) = (path.display(), index + 1);
            format!("line {line} of {file} is not a token and its rank; fetch the file again")
        })
    });
    build(&ranks.collect::<Result<_>>()?, settings)
        .map_err(|error| anyhow!("{error}"))
        .with_context(|| format!("cannot use {}", path.display()))
}

fn parse_rank(line: &str) -> Option<(Vec<u8>, u32)> {
    let (token, rank) = line.trim().split_once(' ')?;
    Some((BASE64_STANDARD.decode(token).ok()?, rank.parse().ok()?))
}

fn build(ranks: &HashMap<Vec<u8>, u32>, settings: &Value) -> tokenizers::Result<Tokenizer> {
    // tiktoken joins any two tokens that make a third, so every split of a token is a merge.
    let mut merges: Vec<_> = ranks
        .par_iter()
        .flat_map_iter(|(token, &whole)| {
            (1..token.len()).filter_map(move |at| {
                let (left, right) = token.split_at(at);
                Some(((whole, *ranks.get(left)?, *ranks.get(right)?), left, right))
            })
        })
        .collect();
    merges.par_sort_unstable_by_key(|&(order, ..)| order);
    let merges = merges
        .into_par_iter()
        .map(|(_, left, right)| (byte_alphabet::encode(left), byte_alphabet::encode(right)));
    let vocab: Vocab =
        ranks.iter().map(|(token, &rank)| (byte_alphabet::encode(token), rank)).collect();
    let model = BPE::builder().vocab_and_merges(vocab, merges.collect()).ignore_merges(true);

    let mut tokenizer = Tokenizer::new(model.build()?);
    // The download has its pattern only in Python code.
    Splitting::kimi().apply_to(&mut tokenizer)?;
    let first = ranks.len() as u32;
    tokenizer.add_special_tokens((first..first + SPECIAL_IDS).map(|id| {
        let name = settings["added_tokens_decoder"][id.to_string()]["content"].as_str();
        AddedToken::from(name.map_or_else(|| format!("<|reserved_token_{id}|>"), Into::into), true)
    }))?;
    Ok(tokenizer)
}
