//! The tokenizer in a GGUF's keys: BPE over bytes or characters, or SentencePiece turned into BPE.

use anyhow::{Context, Result, anyhow, bail, ensure};
use coli_gguf::{ARCHITECTURE_KEY, Header};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{Prepend, Replace, Sequence};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, Tokenizer};

use super::splitting::Splitting;
use crate::gguf_settings::{adds_bos, special_id, switch, tokenizer_list};

/// The largest real vocabularies have a quarter of this.
const MAX_TOKENS: usize = 1 << 20;
const MAX_MERGES: usize = 1 << 22;
const MAX_TOKEN_BYTES: usize = 4096;
const SPACE: &str = "▁";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal,
    Unknown,
    Control,
    /// It is matched whole as a control token is, but a reader sees it.
    Added,
    Padding,
    Byte,
}

struct Token<'a> {
    id: u32,
    text: &'a str,
    kind: Kind,
}

/// The tokenizer, and one more than its largest id.
pub(super) fn read(header: &Header) -> Result<(Tokenizer, u32)> {
    let model = header.text("tokenizer.ggml.model").unwrap_or("none");
    let tokens = tokens(header)?;
    let last = tokens.last().context("it has no tokenizer; use a file that has one")?;
    let vocab: Vocab = tokens.iter().map(|token| (token.text.to_owned(), token.id)).collect();
    let tokenizer = match model {
        "gpt2" => {
            let name = header.text("tokenizer.ggml.pre").unwrap_or("default");
            // Ollama's gpt-oss names another way than its own.
            let name =
                if header.text(ARCHITECTURE_KEY) == Some("gptoss") { "gpt-4o" } else { name };
            let splitting = Splitting::named(name).with_context(|| {
                format!(
                    "its tokenizer cuts words in the way named {name:?}, which coli does not \
                     know; use a newer upload of the model, or the publisher's safetensors"
                )
            })?;
            let merges = listed_merges(header, &vocab)?;
            byte_level(vocab, merges, splitting)
        }
        "llama" => {
            let prefixes_a_space = switch(header, "add_space_prefix").unwrap_or(true);
            over_characters(
                &tokens,
                scored_merges(header, &tokens, &vocab),
                vocab,
                prefixes_a_space,
            )
        }
        "gemma4" => over_characters(&tokens, listed_merges(header, &vocab)?, vocab, false),
        other => bail!("its tokenizer is of the kind {other:?}, which coli cannot read"),
    };
    let tokenizer = tokenizer.and_then(|plain| with_markers(plain, header, &tokens));
    let damaged = |error| anyhow!("its tokenizer is damaged ({error}); download it again");
    Ok((tokenizer.map_err(damaged)?, last.id + 1))
}

/// The tokens in order of id, without those that only pad the vocabulary.
fn tokens(header: &Header) -> Result<Vec<Token<'_>>> {
    let (mut tokens, mut kinds) = (Vec::new(), tokenizer_list(header, "token_type"));
    for (id, token) in tokenizer_list(header, "tokens").enumerate() {
        let text = token.text().filter(|text| id < MAX_TOKENS && text.len() <= MAX_TOKEN_BYTES);
        let text = text.with_context(|| format!("token {id} is damaged; download it again"))?;
        let kind = match kinds.next().and_then(|kind| kind.integer()) {
            Some(2) => Kind::Unknown,
            Some(3) => Kind::Control,
            Some(4) => Kind::Added,
            Some(5) => Kind::Padding,
            Some(6) => Kind::Byte,
            _ => Kind::Normal,
        };
        if kind != Kind::Padding && !text.is_empty() {
            tokens.push(Token { id: id as u32, text, kind });
        }
    }
    Ok(tokens)
}

fn listed_merges(header: &Header, vocab: &Vocab) -> Result<Merges> {
    let mut merges = Merges::new();
    for (rank, merge) in tokenizer_list(header, "merges").enumerate() {
        let pair = merge.text().and_then(|merge| merge.split_once(' '));
        let (left, right) = pair.filter(|_| rank < MAX_MERGES).with_context(|| {
            format!("merge {rank} of its tokenizer is damaged; download it again")
        })?;
        // Pruned vocabularies keep merges that can never apply.
        if [left, right, &[left, right].concat()].iter().all(|text| vocab.contains_key(*text)) {
            merges.push((left.to_owned(), right.to_owned()));
        }
    }
    ensure!(!merges.is_empty(), "its tokenizer has no merges; use another upload of the model");
    Ok(merges)
}

fn byte_level(vocab: Vocab, merges: Merges, splitting: Splitting) -> tokenizers::Result<Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocab, merges);
    let mut tokenizer = Tokenizer::new(model.ignore_merges(splitting.takes_whole_words).build()?);
    splitting.apply_to(&mut tokenizer)?;
    Ok(tokenizer)
}

/// SentencePiece joins the two neighbours that make the token with the highest score.
fn scored_merges(header: &Header, tokens: &[Token], vocab: &Vocab) -> Merges {
    let scores = tokenizer_list(header, "scores").take(MAX_TOKENS);
    let scores: Vec<_> = scores.map(|score| score.number().unwrap_or_default()).collect();
    let score = |token: &Token| scores.get(token.id as usize).copied().unwrap_or_default();
    let mut made: Vec<_> = tokens.iter().filter(|token| token.kind == Kind::Normal).collect();
    made.sort_by(|a, b| score(b).total_cmp(&score(a)));
    let splits = made.iter().flat_map(|Token { text, .. }| {
        text.char_indices().skip(1).map(|(at, _)| text.split_at(at))
    });
    splits
        .filter(|(left, right)| vocab.contains_key(*left) && vocab.contains_key(*right))
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .take(MAX_MERGES)
        .collect()
}

/// BPE that writes a space as `▁`, and a character without a token as its bytes.
fn over_characters(
    tokens: &[Token],
    merges: Merges,
    vocab: Vocab,
    prefixes_a_space: bool,
) -> tokenizers::Result<Tokenizer> {
    let mut model = BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(true);
    if let Some(unknown) = tokens.iter().find(|token| token.kind == Kind::Unknown) {
        model = model.unk_token(unknown.text.to_owned());
    }
    let mut tokenizer = Tokenizer::new(model.build()?);
    let mut steps = vec![Replace::new(" ", SPACE)?.into()];
    if prefixes_a_space {
        steps.insert(0, Prepend::new(SPACE.to_owned()).into());
    }
    tokenizer.with_normalizer(Some(Sequence::new(steps)))?;
    Ok(tokenizer)
}

fn with_markers(
    mut tokenizer: Tokenizer,
    header: &Header,
    tokens: &[Token],
) -> tokenizers::Result<Tokenizer> {
    let whole = tokens.iter().filter(|token| !matches!(token.kind, Kind::Normal | Kind::Byte));
    let added = |token: &Token| AddedToken::from(token.text, token.kind != Kind::Added);
    tokenizer.add_tokens(whole.map(|token| added(token).normalized(false)))?;

    let bos = special_id(header, "bos").filter(|_| adds_bos(header));
    if let Some(Token { id, text, .. }) = tokens.iter().find(|token| Some(token.id) == bos) {
        let bos = SpecialToken::new("bos".into(), vec![*id], vec![text.to_string()])?;
        let mut frame = TemplateProcessing::builder();
        frame.try_single("bos $A")?.special_tokens(vec![bos]);
        tokenizer.with_post_processor(Some(frame.build()?));
    }
    Ok(tokenizer)
}
