//! Telling that a text is far too long without encoding all of it.

use super::vocabulary::Vocabulary;

/// Small enough that encoding it takes little time and memory.
const SAMPLE_BYTES: usize = 64 << 10;

/// An estimate of the tokens in `texts`, if they are more than twice `context`.
///
/// Cutting the text adds a token or so at each cut, which the factor of two amply covers.
pub(super) fn far_past(texts: &[&str], context: usize, vocabulary: &Vocabulary) -> Option<usize> {
    let limit = context.saturating_mul(2);
    let total: usize = texts.iter().map(|text| text.len()).sum();
    if total <= limit.max(SAMPLE_BYTES) {
        return None;
    }
    let (mut bytes, mut tokens) = (0, 0);
    for mut rest in texts.iter().copied() {
        while !rest.is_empty() {
            let (sample, after) = rest.split_at(rest.floor_char_boundary(SAMPLE_BYTES));
            rest = after;
            bytes += sample.len();
            tokens += vocabulary.encode_prompt(sample).ok()?.len();
            if tokens > limit && bytes < total {
                return Some((tokens as f64 * total as f64 / bytes as f64) as usize);
            }
        }
    }
    None
}
