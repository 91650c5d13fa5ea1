//! Kimi's `tiktoken.model`, turned into an equivalent byte-level BPE.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use rayon::prelude::*;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

use super::byte_alphabet;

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
    let pattern = SplitPattern::Regex(split_pattern());
    let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?;
    let bytes = ByteLevel::new(false, false, false);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
    let first = ranks.len() as u32;
    tokenizer.add_special_tokens((first..first + SPECIAL_IDS).map(|id| {
        let name = settings["added_tokens_decoder"][id.to_string()]["content"].as_str();
        AddedToken::from(name.map_or_else(|| format!("<|reserved_token_{id}|>"), Into::into), true)
    }))?;
    Ok(tokenizer)
}

/// The pattern that cuts text into words. The download has it only in Python code.
fn split_pattern() -> String {
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    [
        r"[\p{Han}]+",
        &format!("{lead}{upper}*{lower}+{contraction}"),
        &format!("{lead}{upper}+{lower}*{contraction}"),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    .join("|")
}
