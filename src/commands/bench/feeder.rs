//! What the benchmarks of an engine share: loading a model or a shape, and feeding it tokens.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use coli_engine::draft::{Leeway, Pacer, Speculator};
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
}

impl<'a> Feeder<'a> {
    /// Waits for the expert cache to fill. `tokens` is how many will be fed in all.
    pub fn new(engine: &'a Engine, tokens: usize) -> Self {
        engine.experts().wait_until_warm();
        let progress = Progress::items("running tokens", tokens as u64);
        Self { engine, random: ChaCha8Rng::seed_from_u64(0), progress }
    }

    pub fn tokens(&mut self, count: usize) -> Vec<u32> {
        self.progress.add(count as u64);
        (0..count).map(|_| self.random.random_range(0..self.engine.vocab() as u32)).collect()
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

    pub fn decode(&mut self, mut sequences: Vec<Sequence>, steps: usize) -> Result<()> {
        let engine = self.engine;
        let mut streams: Vec<_> = sequences
            .iter()
            .map(|sequence| (sequence.tokens().to_vec(), Speculator::new(engine)))
            .collect();
        let (mut pacer, alone) = (Pacer::default(), streams.len() == 1);
        for left in (0..steps).rev() {
            let entries =
                sequences.into_iter().zip(&mut streams).map(|(sequence, (tokens, speculator))| {
                    tokens.extend(self.tokens(1));
                    speculator.entry(
                        engine,
                        &mut pacer,
                        sequence,
                        tokens,
                        Leeway { end: tokens.len(), room: left, alone },
                    )
                });
            let (entries, start) = (entries.collect::<Result<_>>()?, Instant::now());
            let (outputs, time) = (engine.forward(entries)?, alone.then(|| start.elapsed()));
            // Random tokens never bear a draft out, so this is speculation at its worst.
            let finished = outputs
                .into_iter()
                .zip(&mut streams)
                .map(|(output, (_, speculator))| speculator.finish(&mut pacer, output, time, &[]));
            sequences = finished.collect();
        }
        Ok(())
    }
}

pub fn timed<T>(tokens: usize, work: impl FnOnce() -> Result<T>) -> Result<Pace> {
    let start = Instant::now();
    work().map(|_| Pace { tokens, time: start.elapsed() })
}
