//! What the scheduler relies on in every family, tried on the engine itself.

use std::path::Path;

use coli_engine::draft::{Leeway, Pacer, Speculator, Tally};
use coli_engine::{Draft, Engine, Entry, Logits, Options, Sequence, Weights};

use super::tokens;
use crate::support::{bits, fixture};

pub fn open(model: &Path, options: Options) -> Engine {
    Engine::open(Weights::open(model).unwrap(), Options { threads: Some(1), ..options }).unwrap()
}

fn logits(engine: &Engine, sequence: Sequence, tokens: &[u32]) -> Vec<u32> {
    bits(engine.extend(sequence, tokens, Logits::All).unwrap().logits.values())
}

pub fn neighbours_and_detours_change_no_bit(name: &str) {
    let (engine, tokens) = (open(&fixture(name), Options::default()), tokens(name));
    // Every pooled group is unfinished here.
    let (head, tail) = tokens.split_at((tokens.len() / 2) | 1);
    let expected = &logits(&engine, engine.new_sequence(), &tokens)[head.len() * engine.vocab()..];

    let sequence = engine.extend(engine.new_sequence(), head, Logits::None).unwrap().sequence;
    let (snapshot, mut saved) = (sequence.clone(), Vec::new());
    snapshot.write_since(0, &mut saved).unwrap();
    // The RAM ceiling must allow for the pages that a step copies because a snapshot shares them.
    let shared = sequence.copy_on_write_bytes();
    assert!((1..=sequence.bytes()).contains(&shared));
    let mut detour = engine.extend(sequence, &head[..11], Logits::None).unwrap().sequence;
    assert!(detour.copy_on_write_bytes() < shared);

    let entry = |sequence, tokens: &[u32]| Entry::new(sequence, tokens.to_vec(), Logits::All);
    let batch = vec![
        entry(detour.clone(), &head[..1]),
        entry(snapshot, tail),
        entry(engine.new_sequence(), &tail[..5]),
    ];
    assert!(bits(engine.forward(batch).unwrap()[1].logits.values()) == expected, "in a batch");
    let restored = engine.new_sequence().read_more(engine.context(), &mut &saved[..]).unwrap();
    assert!(logits(&engine, restored, tail) == expected, "after saving");
    if detour.can_truncate() {
        detour.truncate(head.len());
        let mut cut = Vec::new();
        detour.write_since(0, &mut cut).unwrap();
        assert!(cut == saved, "a saved sequence holds something of the tokens that were cut off");
        assert!(logits(&engine, detour, tail) == expected, "after cutting");
    }
}

/// Decodes as if each sample gave the next token of `text`, and returns the logits that were
/// sampled from. `watch` sees how many tokens were known before each step, and the step's tokens.
pub fn follow(
    engine: &Engine,
    text: &[u32],
    mut watch: impl FnMut(usize, &[u32]),
) -> (Vec<u32>, Tally) {
    let (mut speculator, mut pacer) = (Speculator::new(engine), Pacer::default());
    let (mut sequence, mut known, mut sampled) = (engine.new_sequence(), 1, Vec::new());
    while known <= text.len() {
        let leeway = Leeway { end: known, room: text.len() - known, alone: true };
        let entry = speculator.entry(engine, &mut pacer, sequence, &text[..known], leeway).unwrap();
        assert_eq!(entry.sequence.tokens(), &text[..known - 1], "a token is computed twice");
        watch(known, &entry.tokens);
        let output = engine.forward(vec![entry]).unwrap().remove(0);
        let mut tokens = Vec::new();
        for (row, logits) in output.logits.iter().enumerate() {
            sampled.extend(bits(logits));
            tokens.extend(text.get(known));
            known += 1;
            if tokens.get(row).is_none_or(|token| speculator.draft().get(row) != Some(token)) {
                break;
            }
        }
        sequence = speculator.finish(engine, &mut pacer, output, None, &tokens);
    }
    (sampled, speculator.tally)
}

/// The text repeats itself and breaks off, so drafts hold wholly, in part and not at all.
pub fn drafts_change_no_bit(name: &str) {
    let engine = open(&fixture(name), Options { draft: Draft::Depth(3), ..Options::default() });
    let tokens = tokens(name);
    let text = [0..16, 0..11, 20..23, 0..10, 30..32, 0..9].map(|part| &tokens[part]).concat();
    let (sampled, Tally { drafted, accepted }) = follow(&engine, &text, |_, _| ());
    assert!(0 < accepted && accepted < drafted, "{accepted} of {drafted}");
    assert!(sampled == logits(&engine, engine.new_sequence(), &text));
}

/// Windows free their pages, and pooled groups fill, while drafts are on trial.
#[test]
fn drafts_change_no_bit_over_several_pages() {
    for name in ["inkling", "deepseek-v4-flash"] {
        let engine = open(&fixture(name), Options { draft: Draft::Depth(8), ..Options::default() });
        let tokens = tokens(name);
        let text = Vec::from_iter(
            (0..10).flat_map(|round| [&tokens[..20 - round], &tokens[30 + round..][..1]].concat()),
        );
        let (sampled, Tally { drafted, accepted }) = follow(&engine, &text, |_, _| ());
        assert!(30 < accepted && accepted < drafted, "{accepted} of {drafted}");
        assert!(sampled == logits(&engine, engine.new_sequence(), &text), "{name}");
    }
}
