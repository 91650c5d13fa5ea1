//! `coli bench speed`

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use coli_engine::Engine;
use coli_plan::Workload;
use indicatif::DecimalBytes;
use serde_json::json;

use super::feeder::{self, Feeder, WARM_UP_TOKENS, timed};
use crate::commands::plan::ShapeArgs;
use crate::options::EngineArgs;
use crate::output::{self, Report};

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

fn measure(engine: &Engine, args: &Args) -> Result<Report> {
    let &Args { prompt_tokens, ngen, depth, streams, .. } = args;
    engine.check_tokens(&[0], depth.saturating_add(prompt_tokens.max(ngen)))?;
    ensure!(
        engine.sequence_bytes(depth + ngen) * streams as u64 <= engine.state_budget(),
        "{streams} streams of {} tokens do not fit the RAM ceiling; lower --streams or raise --ram",
        depth + ngen
    );
    let warm_up = WARM_UP_TOKENS.min(engine.context());
    let mut feeder = Feeder::new(engine, warm_up + prompt_tokens + (depth + ngen) * streams);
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
    let (engine, label) = feeder::load(&mut args.engine, args.shape.sample()?)?;
    let report = measure(&engine, &args)?;
    if args.profile {
        report.show(true);
    }
    let bytes = Workload::of_running(engine.blueprint()).bytes_per_token();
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
