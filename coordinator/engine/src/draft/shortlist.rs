//! The tokens that a drafter chooses from. With a large vocabulary, the whole head would cost a
//! draft several times what its layer does. A token that is left out costs only a wrong guess.

use std::iter::once;
use std::ops::Range;

use coli_kernels::format::PANEL;

/// So many of the latest tokens show what kind of text is being written.
const RECENT_TOKENS: usize = 1024;
/// Tokenizers number common tokens first, so the list has all ids up to this percentile of those.
const PERCENTILE: usize = 95;
/// It always has the first of so many parts of the vocabulary.
const LEAST_PART: usize = 8;
/// Markers, such as that of a tool call, are among so many last ids.
const MARKERS: usize = 512;

/// Runs of ids in rising order, each of which starts a panel: the common tokens, any others that
/// occurred of late, and the markers.
pub fn shortlist(tokens: &[u32], vocab: usize) -> Vec<Range<usize>> {
    let recent = tokens.iter().rev().take(RECENT_TOKENS).map(|&token| token as usize);
    let mut recent: Vec<_> = recent.filter(|&token| token < vocab).collect();
    recent.sort_unstable();
    let common = recent.get(recent.len() * PERCENTILE / 100).map_or(0, |&token| token);
    let markers = vocab.saturating_sub(MARKERS);
    let rare = recent.iter().filter(|&&token| token < markers).map(|&token| token..token + 1);
    let mut runs: Vec<Range<usize>> = Vec::new();
    for ids in once(0..common.max(vocab / LEAST_PART)).chain(rare).chain(once(markers..vocab)) {
        let panels = ids.start / PANEL * PANEL..ids.end.next_multiple_of(PANEL).min(vocab);
        match runs.last_mut() {
            Some(last) if panels.start <= last.end => last.end = last.end.max(panels.end),
            _ => runs.push(panels),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_the_common_the_recent_and_the_markers() {
        let text = |common: u32| [vec![common; 99], vec![90_001, u32::MAX]].concat();
        assert_eq!(shortlist(&text(7), 100_003), [0..12_512, 90_000..90_016, 99_488..100_003]);
        assert_eq!(shortlist(&text(60_000), 100_003)[0], 0..60_016);
        assert_eq!(shortlist(&[5], 123), Vec::from_iter(once(0..123)));
    }
}
