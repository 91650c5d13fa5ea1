//! Speculative decoding: guess some tokens, and verify them in the step that was due anyway.
//!
//! It is lossless. Each token is still sampled from the model's own logits, which do not depend on
//! the batch, and a drafted token is kept only if it is the one that was sampled.

mod drafter;
mod lookup;
mod pacer;

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{Engine, Entry, Logits, Output, Sequence};
use drafter::Drafter;
use lookup::Lookup;
use pacer::Source;

pub use pacer::Pacer;

const MOST_FIXED_DEPTH: usize = 16;
/// With a fixed depth, a match of this length is preferred to the drafter.
const CONVINCING_MATCH: usize = 6;
/// Accepted tokens that a rewound sequence may owe before drafting pauses to let it catch up.
const MOST_OWED: usize = 8;

/// What `--draft` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Draft {
    Depth(usize),
    Auto,
}

impl Draft {
    pub const OFF: Self = Self::Depth(0);
}

impl Default for Draft {
    fn default() -> Self {
        Self::OFF
    }
}

impl FromStr for Draft {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(depth @ 0..=MOST_FIXED_DEPTH) => Ok(Self::Depth(depth)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(format!("use auto, or a depth from 0 to {MOST_FIXED_DEPTH}")),
        }
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Depth(depth) => depth.fmt(out),
            Self::Auto => out.write_str("auto"),
        }
    }
}

/// Tokens that were drafted, and those of them that held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub drafted: usize,
    pub accepted: usize,
}

/// One job's speculation. Every step of the job goes through [`Self::entry`] and [`Self::settle`].
pub struct Speculator {
    lookup: Lookup,
    drafter: Option<Drafter>,
    attempt: Attempt,
    pub tally: Tally,
}

/// The step under way.
#[derive(Default)]
struct Attempt {
    /// The sequence's length before the step, and after it without the draft.
    known: std::ops::Range<usize>,
    source: Option<Source>,
    draft: Vec<u32>,
    /// The first token of a lookup that was not used.
    unused: Option<(Source, u32)>,
    /// The state before the step, for a sequence that cannot be cut.
    snapshot: Option<Sequence>,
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
        sequence: Sequence,
        tokens: &[u32],
        leeway: Leeway,
    ) -> Result<Entry> {
        let (start, known) = (Instant::now(), sequence.tokens().len()..leeway.end);
        self.attempt = Attempt { known: known.clone(), ..Attempt::default() };
        let samples = known.end == tokens.len();
        if samples && engine.draft() != Draft::OFF && known.len() <= MOST_OWED {
            self.propose(engine, pacer, tokens, leeway, !sequence.can_truncate())?;
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.keep_up(engine, tokens)?;
        }
        let Attempt { draft, snapshot, drafting_time, .. } = &mut self.attempt;
        *snapshot = (!draft.is_empty() && !sequence.can_truncate()).then(|| sequence.clone());
        *drafting_time = start.elapsed();
        let logits = if samples { Logits::Tail(1 + draft.len()) } else { Logits::None };
        Ok(Entry { sequence, tokens: [&tokens[known], draft].concat(), logits })
    }

    fn propose(
        &mut self,
        engine: &Engine,
        pacer: &mut Pacer,
        tokens: &[u32],
        leeway: Leeway,
        rewinds: bool,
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
                pacer.plan(&Vec::from_iter(looked_up.into_iter().chain(own)), leeway.room, rewinds)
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

    /// Samples for as long as the draft holds, and returns the state without its rejected tokens.
    /// That may lie before tokens that were accepted, which the next step then computes again.
    ///
    /// `sample` returns the token it chose, or `None` if the reply ends with that. `time` is how
    /// long the step took, if it ran alone.
    pub fn settle(
        &mut self,
        pacer: &mut Pacer,
        output: Output,
        time: Option<Duration>,
        mut sample: impl FnMut(&[f32]) -> Option<u32>,
    ) -> Sequence {
        let Attempt { known, source, draft, unused, snapshot, drafting_time } =
            std::mem::take(&mut self.attempt);
        let Output { mut sequence, logits, mut states } = output;
        let (mut accepted, mut first) = (0, None);
        for row in logits.iter() {
            let token = sample(row);
            first = first.or(token);
            if token.is_none() || token != draft.get(accepted).copied() {
                break;
            }
            accepted += 1;
        }
        self.tally.drafted += draft.len();
        self.tally.accepted += accepted;
        source.inspect(|&source| pacer.judge(source, draft.len(), accepted));
        unused
            .inspect(|&(source, token)| pacer.judge(source, 1, usize::from(first == Some(token))));
        if let Some(time) = time.filter(|_| !logits.is_empty() && known.len() <= MOST_OWED) {
            pacer.time(source, known.len() - 1 + draft.len(), time + drafting_time);
        }

        match snapshot.filter(|_| accepted < draft.len()) {
            Some(snapshot) => return snapshot,
            None => sequence.truncate(known.end + accepted),
        }
        if let Some(drafter) = &mut self.drafter {
            states.take_last(draft.len() - accepted);
            drafter.follow(states, known.end + accepted);
        }
        sequence
    }
}
