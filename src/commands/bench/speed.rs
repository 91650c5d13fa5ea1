//! `coli bench speed`

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use coli_engine::draft::{Leeway, Pacer, Speculator};
use coli_engine::{Draft, Engine, Logits, Sequence};
use coli_host::progress::Progress;
use coli_plan::Workload;
use indicatif::DecimalBytes;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::commands::plan::ShapeArgs;
use crate::options::EngineArgs;
use crate::output::{self, Pace, Report};

const WARM_UP_TOKENS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Tokens to prefill; 0 leaves prefill out
    #[arg(long, default_value_t = 512, value_name = "N")]
    prompt_tokens: usize,
    /// Tokens to decode in each stream; 0 leaves decode out
    #[arg(long, default_value_t = 128, value_name = "N")]
    ngen: usize,
    /// Tokens of context that both prefill and decode start from
    #[arg(long, default_value_t = 0, value_name = "N")]
    depth: usize,
    /// Sequences that decode together; the speed is their total
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    streams: usize,
    /// Split the time by phase
    #[arg(long)]
    profile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    shape: ShapeArgs,
}

/// Feeds an engine random tokens, since repeated ones would keep choosing the same experts.
struct Feeder<'a> {
    engine: &'a Engine,
    random: ChaCha8Rng,
    progress: Progress,
}

impl Feeder<'_> {
    fn tokens(&mut self, count: usize) -> Vec<u32> {
        self.progress.add(count as u64);
        (0..count).map(|_| self.random.random_range(0..self.engine.vocab() as u32)).collect()
    }

    fn prefill(&mut self, mut sequence: Sequence, mut left: usize) -> Result<Sequence> {
        while left > 0 {
            let count = left.min(self.engine.chunk());
            left -= count;
            let logits = if left == 0 { Logits::Last } else { Logits::None };
            sequence = self.engine.extend(sequence, &self.tokens(count), logits)?.sequence;
        }
        Ok(sequence)
    }

    fn decode(&mut self, mut sequences: Vec<Sequence>, steps: usize) -> Result<()> {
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

fn timed<T>(tokens: usize, work: impl FnOnce() -> Result<T>) -> Result<Pace> {
    let start = Instant::now();
    work().map(|_| Pace { tokens, time: start.elapsed() })
}

fn measure(engine: &Engine, args: &Args) -> Result<Report> {
    let &Args { prompt_tokens, ngen, depth, streams, .. } = args;
    engine.check_tokens(&[0], depth.saturating_add(prompt_tokens.max(ngen)))?;
    ensure!(
        engine.sequence_bytes(depth + ngen) * streams as u64 <= engine.state_budget(),
        "{streams} streams of {} tokens do not fit the RAM ceiling; lower --streams or raise --ram",
        depth + ngen
    );
    engine.experts().wait_until_warm();
    let warm_up = WARM_UP_TOKENS.min(engine.context());
    let progress = Progress::items(
        "running tokens",
        (warm_up + prompt_tokens + (depth + ngen) * streams) as u64,
    );
    let mut feeder = Feeder { engine, random: ChaCha8Rng::seed_from_u64(0), progress };
    feeder.decode(vec![engine.new_sequence()], warm_up)?;
    let contexts = (0..streams)
        .map(|_| feeder.prefill(engine.new_sequence(), depth))
        .collect::<Result<Vec<_>>>()?;

    let before = engine.stats();
    let prefill = timed(prompt_tokens, || feeder.prefill(contexts[0].clone(), prompt_tokens))?;
    let decode = timed(ngen * streams, || feeder.decode(contexts, ngen))?;
    Ok(Report::new(prefill, decode, engine.stats().since(&before)))
}

pub fn run(mut args: Args) -> Result<()> {
    let shape = args.shape.sample()?;
    let folder = match shape {
        Some(shape) => {
            args.engine.model.model = format!("{} (synthetic)", shape.label());
            shape.folder(&args.engine.model.state_dir())?
        }
        None => args.engine.folder()?,
    };
    let draft = args.engine.draft.unwrap_or(Draft::OFF);
    let engine = args.engine.load_with(&folder, |options| options.draft = draft)?;
    let report = measure(&engine, &args)?;
    if args.profile {
        report.show(true);
    }
    let bytes = Workload::of_running(engine.blueprint()).bytes_per_token();
    let label = shape.map(|shape| shape.label());
    if args.json {
        let synthetic = label.is_some();
        return output::json(
            &json!({ "synthetic": synthetic, "shape": label, "bytes_per_token": bytes, "stats": report }),
        );
    }
    if let Some(label) = label {
        let bytes = DecimalBytes(bytes);
        output::line(format!(
            "synthetic: {label} with random weights, of which a token reads {bytes}"
        ))?;
    }
    output::line(report.footer())
}
