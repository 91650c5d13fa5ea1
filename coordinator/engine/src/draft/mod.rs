//! Speculative decoding: guess some tokens, and verify them in the step that was due anyway.
//!
//! It is lossless. Each token is still sampled from the model's own logits, which do not depend on
//! the batch, and a drafted token is kept only if it is the one that was sampled.

mod drafter;
mod lookup;
mod pacer;
mod shortlist;

use std::time::{Duration, Instant};

use anyhow::Result;
use coli_device::Device;

use crate::stats::Phase;
use crate::{Draft, Engine, Entry, Logits, Output, Sequence};
use drafter::Drafter;
use lookup::Lookup;

pub use pacer::{Pacer, Source};

/// With a fixed depth, a match of this length is preferred to the drafter.
const CONVINCING_MATCH: usize = 6;
/// A step that has more tokens of the prompt to compute does not draft.
const MAX_KNOWN: usize = 8;

/// Tokens that were drafted, and those of them that held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub drafted: usize,
    pub accepted: usize,
}

/// One job's speculation. Every step of the job goes through [`Self::entry`] and [`Self::finish`].
pub struct Speculator {
    lookup: Lookup,
    drafter: Option<Drafter>,
    attempt: Attempt,
    pub tally: Tally,
}

/// What the step under way guesses, and what is needed to judge that.
#[derive(Default)]
struct Attempt {
    /// The sequence's length before the step, and after it without the draft.
    known: std::ops::Range<usize>,
    source: Option<Source>,
    draft: Vec<u32>,
    /// The first token of a lookup that was not used.
    unused: Option<(Source, u32)>,
    drafting_time: Duration,
}

/// What one step of a job may do.
#[derive(Clone, Copy)]
pub struct Leeway {
    /// How many of the job's tokens are computed once the step is done.
    pub end: usize,
    /// How many drafted tokens it may add.
    pub room: usize,
    /// Whether it has the engine to itself. A batch already shares its reads, so `auto` drafts
    /// only then.
    pub alone: bool,
}

impl Speculator {
    pub fn new(engine: &Engine) -> Self {
        Self {
            lookup: Lookup::default(),
            drafter: Drafter::new(engine),
            attempt: Attempt::default(),
            tally: Tally::default(),
        }
    }

    /// The entry that takes `sequence` further along `tokens`, with a draft if it reaches their end.
    pub fn entry(
        &mut self,
        engine: &Engine,
        pacer: &mut Pacer,
        mut sequence: Sequence,
        tokens: &[u32],
        leeway: Leeway,
    ) -> Result<Entry> {
        let (start, known) = (Instant::now(), sequence.tokens().len()..leeway.end);
        self.attempt = Attempt { known: known.clone(), ..Attempt::default() };
        let samples = known.end == tokens.len();
        if samples && engine.draft() != Draft::OFF && known.len() <= MAX_KNOWN {
            self.propose(engine, pacer, tokens, leeway)?;
            self.attempt.drafting_time = start.elapsed();
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.keep_up(engine, tokens)?;
        }
        let draft = &self.attempt.draft;
        if !draft.is_empty() {
            sequence.begin_trial();
        }
        let logits = if samples { Logits::Tail(1 + draft.len()) } else { Logits::None };
        Ok(Entry::new(sequence, [&tokens[known], draft].concat(), logits))
    }

    fn propose(
        &mut self,
        engine: &Engine,
        pacer: &mut Pacer,
        tokens: &[u32],
        leeway: Leeway,
    ) -> Result<()> {
        let found = self.lookup.find(tokens);
        let drafter = self.drafter.as_mut().filter(|drafter| drafter.is_ready(tokens));
        let (looked_up, own) = (
            found.as_ref().map(|found| Source::Lookup(found.length)),
            drafter.is_some().then_some(Source::Drafter),
        );
        let plan = match engine.draft() {
            Draft::Auto if !leeway.alone => None,
            Draft::Auto => {
                pacer.plan(&Vec::from_iter(looked_up.into_iter().chain(own)), leeway.room)
            }
            Draft::Depth(depth) => {
                let convincing = looked_up.filter(|_| {
                    found.as_ref().is_some_and(|found| found.length >= CONVINCING_MATCH)
                });
                convincing
                    .or(own)
                    .or(looked_up)
                    .zip(Some(depth.min(leeway.room)).filter(|&depth| depth > 0))
            }
        };
        let attempt = &mut self.attempt;
        attempt.source = plan.map(|(source, _)| source);
        attempt.draft = match (plan, drafter, &found) {
            (Some((Source::Drafter, depth)), Some(drafter), _) => {
                drafter.propose(engine, tokens, depth)?
            }
            (Some((_, depth)), _, Some(found)) => found.continuation(tokens, depth),
            _ => Vec::new(),
        };
        if attempt.source != looked_up {
            attempt.unused = looked_up.zip(found.map(|found| found.continuation(tokens, 1)[0]));
        }
        Ok(())
    }

    /// The guessed tokens of the step under way. The step's row `i + 1` of logits may be sampled
    /// only if the token sampled from row `i` is the guess at `i`.
    pub fn draft(&self) -> &[u32] {
        &self.attempt.draft
    }

    /// Where those guesses come from.
    pub fn source(&self) -> Option<Source> {
        self.attempt.source
    }

    /// Returns the step's state without the rejected guesses.
    ///
    /// `sampled` has the tokens chosen from the step's logits. `time` is how long the step took, if
    /// it ran alone.
    pub fn finish(
        &mut self,
        engine: &Engine,
        pacer: &mut Pacer,
        output: Output,
        time: Option<Duration>,
        sampled: &[u32],
    ) -> Sequence {
        let Attempt { known, source, draft, unused, drafting_time } =
            std::mem::take(&mut self.attempt);
        let Output { mut sequence, logits, mut states } = output;
        // The last sampled token stays uncomputed, since the next step needs its logits.
        let accepted = sampled.len().saturating_sub(1);
        self.tally.drafted += draft.len();
        self.tally.accepted += accepted;
        source.inspect(|&source| pacer.judge(source, draft.len(), accepted));
        if let Some((source, token)) = unused {
            pacer.judge(source, 1, usize::from(sampled.first() == Some(&token)));
        }
        let start = Instant::now();
        let card = engine.gpu().map(|gpu| gpu as &dyn Device);
        engine.timed(Phase::Dense, || sequence.end_trial(known.end + accepted, &engine.cpu, card));
        if let Some(time) = time.filter(|_| !logits.is_empty() && known.len() == 1) {
            pacer.time(source, draft.len(), time + drafting_time + start.elapsed());
        }
        if let Some(drafter) = &mut self.drafter {
            states.take_last(draft.len() - accepted);
            drafter.follow(states, known.end + accepted);
        }
        sequence
    }
}
