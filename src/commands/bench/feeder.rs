//! What the benchmarks of an engine share: loading a model or a shape, and feeding it tokens.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use coli_engine::draft::{Leeway, Pacer, Source, Speculator, Tally};
use coli_engine::{Draft, Engine, Logits, Sequence};
use coli_host::progress::Progress;
use coli_plan::Shape;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::options::EngineArgs;
use crate::output::Pace;

pub const WARM_UP_TOKENS: usize = 8;

/// Loads the shape if one is named, and else the model. Returns the shape's label too.
pub fn load(args: &mut EngineArgs, shape: Option<Shape>) -> Result<(Arc<Engine>, Option<String>)> {
    let folder = match shape {
        Some(shape) => {
            args.model.model = format!("{} (synthetic)", shape.label());
            shape.folder(&args.model.state_dir())?
        }
        None => args.folder()?,
    };
    let draft = args.draft.unwrap_or(Draft::OFF);
    let engine = args.load_with(&folder, |options| options.draft = draft)?;
    Ok((engine, shape.map(|shape| shape.label())))
}

/// Feeds an engine random tokens, since repeated ones would keep choosing the same experts.
pub struct Feeder<'a> {
    engine: &'a Engine,
    random: ChaCha8Rng,
    progress: Progress,
    /// The chance that is forced on each of the drafter's guesses to hold.
    pub acceptance: Option<f64>,
}

impl<'a> Feeder<'a> {
    /// Waits for the expert cache to fill. `tokens` is how many will be fed in all.
    pub fn new(engine: &'a Engine, tokens: usize) -> Self {
        engine.experts().wait_until_warm();
        let progress = Progress::items("running tokens", tokens as u64);
        Self { engine, random: ChaCha8Rng::seed_from_u64(0), progress, acceptance: None }
    }

    pub fn tokens(&mut self, count: usize) -> Vec<u32> {
        self.progress.add(count as u64);
        self.draw(count)
    }

    /// What a drafter's head costs depends on how rare the tokens are, so for it they follow Zipf's law.
    fn draw(&mut self, count: usize) -> Vec<u32> {
        let vocab = self.engine.vocab() as u32;
        let token = |_| match self.acceptance {
            Some(_) => f64::from(vocab).powf(self.random.random()) as u32 - 1,
            None => self.random.random_range(0..vocab),
        };
        (0..count).map(token).collect()
    }

    pub fn prefill(&mut self, mut sequence: Sequence, mut left: usize) -> Result<Sequence> {
        while left > 0 {
            let count = left.min(self.engine.chunk());
            left -= count;
            let logits = if left == 0 { Logits::Last } else { Logits::None };
            sequence = self.engine.extend(sequence, &self.tokens(count), logits)?.sequence;
        }
        Ok(sequence)
    }

    /// Decodes so many tokens in each sequence. Random tokens never bear a draft out, so this is
    /// speculation at its worst, unless the drafter is made right.
    pub fn decode(&mut self, mut sequences: Vec<Sequence>, count: usize) -> Result<Tally> {
        let engine = self.engine;
        let mut streams: Vec<_> = sequences
            .iter()
            .map(|sequence| Stream {
                known: sequence.tokens().len() + 1,
                text: [sequence.tokens(), &self.draw(count)].concat(),
                speculator: Speculator::new(engine),
            })
            .collect();
        let (mut pacer, alone) = (Pacer::default(), streams.len() == 1);
        while streams[0].known <= streams[0].text.len() {
            let (mut entries, mut held) = (Vec::new(), 0);
            for (sequence, Stream { text, known, speculator }) in
                sequences.into_iter().zip(&mut streams)
            {
                let (past, future) = text.split_at(*known);
                let leeway = Leeway { end: past.len(), room: future.len(), alone };
                let mut entry = speculator.entry(engine, &mut pacer, sequence, past, leeway)?;
                if alone && speculator.source() == Some(Source::Drafter) {
                    held = self.make_right(&mut entry.tokens[1..], future);
                }
                entries.push(entry);
            }
            let start = Instant::now();
            let (outputs, time) = (engine.forward(entries)?, alone.then(|| start.elapsed()));
            let finish = |(output, stream): (_, &mut Stream)| {
                stream.known += held + 1;
                // No token has this id, so lookups are always judged wrong.
                let sampled = vec![u32::MAX; held + 1];
                stream.speculator.finish(engine, &mut pacer, output, time, &sampled)
            };
            sequences = outputs.into_iter().zip(&mut streams).map(finish).collect();
            self.progress.add(((held + 1) * streams.len()) as u64);
        }
        Ok(streams[0].speculator.tally)
    }

    /// Replaces the drafter's guesses by the text's own tokens, so that they reach experts as right
    /// ones would, and returns how many of them are to hold.
    fn make_right(&mut self, draft: &mut [u32], future: &[u32]) -> usize {
        let Some(acceptance) = self.acceptance else { return 0 };
        draft.copy_from_slice(&future[..draft.len()]);
        draft.iter().take_while(|_| self.random.random_bool(acceptance)).count()
    }
}

/// A sequence that decodes a text, of which the first tokens are `known`.
struct Stream {
    text: Vec<u32>,
    known: usize,
    speculator: Speculator,
}

pub fn timed<T>(tokens: usize, work: impl FnOnce() -> Result<T>) -> Result<Pace> {
    let start = Instant::now();
    work().map(|_| Pace { tokens, time: start.elapsed() })
}
