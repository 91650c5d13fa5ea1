//! Numbering tokens by their spelling, so that ` The` and `the` make the same n-grams.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use tokenizers::normalizers::{Lowercase, NFD, NFKC, Sequence, StripAccents};
use tokenizers::{NormalizedString, Normalizer, Tokenizer};

/// The number of each of `vocab` ids. Their spellings must make `distinct` numbers.
pub(super) fn read(folder: &Path, vocab: usize, distinct: usize) -> Result<Vec<i64>> {
    let path = folder.join("tokenizer.json");
    let unusable = || {
        format!(
            "this model looks tokens up by their spelling, so it needs {}; fetch the publisher's",
            path.display()
        )
    };
    let keys = keys(&path, vocab).with_context(unusable)?;
    let mut numbers = HashMap::new();
    let number = |key| {
        let next = numbers.len() as i64;
        *numbers.entry(key).or_insert(next)
    };
    let mut map: Vec<i64> = keys.into_iter().map(number).collect();
    ensure!(
        numbers.len() == distinct,
        "{} has {} distinct spellings, but config.json's engram_compressed_vocab_size is {distinct}; fetch both from the same revision",
        path.display(),
        numbers.len()
    );
    // The embedding may be padded with ids that no text has.
    map.resize(vocab, 0);
    Ok(map)
}

fn keys(path: &Path, vocab: usize) -> Result<Vec<String>> {
    let tokenizer: Tokenizer =
        coli_host::text::read(path)?.parse().map_err(|it| anyhow!("{it}"))?;
    let folding =
        Sequence::new(vec![NFKC.into(), NFD.into(), StripAccents.into(), Lowercase.into()]);
    let key = |id| -> tokenizers::Result<String> {
        let text = tokenizer.decode(&[id], false)?;
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Ok(tokenizer.id_to_token(id).unwrap_or(text));
        }
        let mut folded = NormalizedString::from(text.as_str());
        folding.normalize(&mut folded)?;
        Ok(Some(tidy_spaces(folded.get())).filter(|key| !key.is_empty()).unwrap_or(text))
    };
    let ids = 0..tokenizer.get_vocab_size(true).min(vocab) as u32;
    ids.into_par_iter().map(|id| key(id).map_err(|it| anyhow!("{it}"))).collect()
}

/// Makes one space of each run of blanks, and trims the text unless that space is all of it.
fn tidy_spaces(text: &str) -> String {
    let words: Vec<_> = text.split([' ', '\t', '\r', '\n']).filter(|it| !it.is_empty()).collect();
    if words.is_empty() && !text.is_empty() { " ".into() } else { words.join(" ").trim().into() }
}
