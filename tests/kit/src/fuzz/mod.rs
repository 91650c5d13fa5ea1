//! Seeded mutation tests for parsers. Only tests depend on this crate.
//!
//! They run briefly by default. `COLI_FUZZ_SECONDS=60 cargo test --workspace fuzzed` gives each
//! parser that long, and `COLI_FUZZ_SEED` gives it other inputs.

mod bytes;
mod json;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Instant;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

const SHOWN_BYTES: usize = 4096;

/// Hands `parse` at least `cases` damaged copies of the samples. It says whether it accepted one,
/// and panics if something is wrong.
///
/// The samples themselves must be accepted and some copy must not, or the test would prove nothing.
pub fn run(
    cases: usize,
    samples: impl IntoIterator<Item = impl AsRef<[u8]>>,
    mut parse: impl FnMut(&[u8]) -> bool,
) {
    let samples: Vec<Vec<u8>> = samples.into_iter().map(|bytes| bytes.as_ref().into()).collect();
    for sample in &samples {
        assert!(parse(sample), "a sound sample is refused: {}", excerpt(sample, &[]));
    }
    let (seed, seconds) = (setting("COLI_FUZZ_SEED"), setting("COLI_FUZZ_SECONDS"));
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let (start, mut case, mut accepted) = (Instant::now(), 0, 0);
    while case < cases || start.elapsed().as_secs() < seconds {
        let sample = &samples[case % samples.len()];
        let input = damage(sample, &mut random);
        let outcome = catch_unwind(AssertUnwindSafe(|| parse(&input))).unwrap_or_else(|panic| {
            eprintln!("case {case} of seed {seed}: {}", excerpt(&input, sample));
            resume_unwind(panic)
        });
        (case, accepted) = (case + 1, accepted + usize::from(outcome));
    }
    println!("{case} inputs, {accepted} accepted");
    assert!(accepted < case, "no input was refused");
}

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(0, |text| text.parse().expect("fuzz settings are whole numbers"))
}

/// JSON mostly stays JSON, or nearly every copy would stop at the syntax.
fn damage(sample: &[u8], random: &mut impl Rng) -> Vec<u8> {
    let edits = [1, 1, 2, 4][random.random_range(0..4)];
    match serde_json::from_slice::<Value>(sample) {
        Ok(mut value) if random.random_ratio(7, 8) => {
            (0..edits).for_each(|_| json::edit(&mut value, random));
            value.to_string().into()
        }
        _ => {
            let mut input = sample.to_vec();
            (0..edits).for_each(|_| bytes::edit(&mut input, random));
            input
        }
    }
}

/// The input, from a little before where it departs from the sample.
fn excerpt(input: &[u8], sample: &[u8]) -> String {
    let same = input.iter().zip(sample).take_while(|(a, b)| a == b).count();
    let from = same.saturating_sub(SHOWN_BYTES / 16);
    format!("from byte {from}, {}", input[from..input.len().min(from + SHOWN_BYTES)].escape_ascii())
}
