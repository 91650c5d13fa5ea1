//! Kimi's `tiktoken.model` or Qwen's `*.tiktoken`, turned into an equivalent byte-level BPE.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rayon::prelude::*;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, Tokenizer};

use super::byte_alphabet;
use super::splitting::Splitting;
use crate::folder::Folder;

const KIMI_FILE: &str = "tiktoken.model";
/// This many special ids follow Kimi's ranks.
const KIMI_SPECIAL_IDS: u32 = 256;
/// Qwen has a few hundred at most.
const MAX_SPECIAL_IDS: u32 = 1 << 16;

/// The folder's file of ranks.
pub(super) fn find(folder: &Path) -> Option<PathBuf> {
    let files = std::fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let has_ranks = |path: &PathBuf| {
        // macOS leaves a hidden `._` twin of each file on other systems' disks.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name == KIMI_FILE || (name.ends_with(".tiktoken") && !name.starts_with('.'))
    };
    files.filter(has_ranks).min()
}

/// Reads the ranks at `path`. The folder's `tokenizer_config.json` names the special ids.
pub(super) fn read(path: &Path, folder: &Folder) -> Result<Tokenizer> {
    let text = coli_host::text::read(path)?;
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let ranks = lines.map(|(index, line)| {
        parse_rank(line).with_context(|| {
            let (file, line) = (path.display(), index + 1);
            format!("line {line} of {file} is not a token and its rank; fetch the file again")
        })
    });
    let ranks: HashMap<_, _> = ranks.collect::<Result<_>>()?;
    let (first, added) = (ranks.len() as u32, &folder.tokenizer_config["added_tokens_decoder"]);
    // A download has its pattern only in Python code.
    let (splitting, special) = if folder.model_type().starts_with("qwen4") {
        (Splitting::named("qwen35"), qwen_special_tokens(first, added, path)?)
    } else {
        let ids = first..first + KIMI_SPECIAL_IDS;
        let special = ids.map(|id| AddedToken::from(spelling(added, id), true));
        (path.ends_with(KIMI_FILE).then(Splitting::kimi), special.collect())
    };
    let splitting = splitting.with_context(|| {
        format!("{} does not say how words are cut; put a tokenizer.json beside it", path.display())
    })?;
    build(&ranks, splitting, special)
        .map_err(|error| anyhow!("{error}"))
        .with_context(|| format!("cannot use {}", path.display()))
}

fn spelling(added: &Value, id: u32) -> String {
    let name = added[id.to_string()]["content"].as_str();
    name.map_or_else(|| format!("<|reserved_token_{id}|>"), Into::into)
}

/// The tokens from id `first` to the last that `added` names.
fn qwen_special_tokens(first: u32, added: &Value, path: &Path) -> Result<Vec<AddedToken>> {
    let ids = added.as_object().into_iter().flat_map(|map| map.keys());
    let last = ids.filter_map(|id| id.parse::<u32>().ok()).max().unwrap_or_default();
    ensure!(
        (first..first + MAX_SPECIAL_IDS).contains(&last),
        "tokenizer_config.json does not name the special tokens that follow {}; fetch both again",
        path.display()
    );
    let token = |id: u32| {
        let is_hidden = added[id.to_string()]["special"] != false;
        AddedToken::from(spelling(added, id), is_hidden).normalized(false)
    };
    Ok((first..=last).map(token).collect())
}

fn parse_rank(line: &str) -> Option<(Vec<u8>, u32)> {
    let (token, rank) = line.trim().split_once(' ')?;
    Some((BASE64_STANDARD.decode(token).ok()?, rank.parse().ok()?))
}

fn build(
    ranks: &HashMap<Vec<u8>, u32>,
    splitting: Splitting,
    special: Vec<AddedToken>,
) -> tokenizers::Result<Tokenizer> {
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
    splitting.apply_to(&mut tokenizer)?;
    tokenizer.add_tokens(special)?;
    Ok(tokenizer)
}
