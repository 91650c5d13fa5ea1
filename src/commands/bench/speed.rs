//! `coli bench speed`

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use coli_engine::card::CardStats;
use coli_engine::draft::Tally;
use coli_engine::{Draft, Engine};
use coli_plan::{Shape, Workload};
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
    /// Make each of the draft layer's guesses hold with this chance, from 0 to 1; a shape gets such a layer
    #[arg(long, value_name = "SHARE", conflicts_with = "streams", value_parser = share)]
    acceptance: Option<f64>,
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

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("use a number from 0 to 1")
}

fn measure(engine: &Engine, args: &Args) -> Result<(Report, Tally)> {
    ensure!(
        args.acceptance.is_none()
            || engine.draft() == Draft::OFF
            || engine.blueprint().drafter().is_some(),
        "--acceptance needs a draft layer, and none is loaded; use a model or a --shape that has one"
    );
    let &Args { prompt_tokens, ngen, depth, streams, .. } = args;
    engine.check_tokens(&[0], depth.saturating_add(prompt_tokens.max(ngen)))?;
    ensure!(
        engine.sequence_bytes(depth + ngen) * streams as u64 <= engine.state_budget(),
        "{streams} streams of {} tokens do not fit the RAM ceiling; lower --streams or raise --ram",
        depth + ngen
    );
    let warm_up = WARM_UP_TOKENS.min(engine.context());
    let mut feeder = Feeder::new(engine, warm_up + prompt_tokens + (depth + ngen) * streams);
    feeder.acceptance = args.acceptance;
    feeder.decode(vec![engine.new_sequence()], warm_up)?;
    let contexts = (0..streams)
        .map(|_| feeder.prefill(engine.new_sequence(), depth))
        .collect::<Result<Vec<_>>>()?;

    let before = engine.stats();
    let prefill = timed(prompt_tokens, || feeder.prefill(contexts[0].clone(), prompt_tokens))?;
    let mut drafts = Tally::default();
    let decode =
        timed(ngen * streams, || feeder.decode(contexts, ngen).map(|tally| drafts = tally))?;
    Ok((Report::new(prefill, decode, engine.stats().since(&before)), drafts))
}

#[derive(serde::Serialize)]
struct CardFigures {
    /// The bytes that a whole token reads from the card, over what the card could read meanwhile.
    bandwidth_share: Option<f64>,
    card_wait_seconds: f64,
    /// The time for the experts that the CPU, a disk or workers supplied.
    miss_seconds: f64,
}

fn card_figures(engine: &Engine, args: &Args, report: &Report) -> Result<Option<CardFigures>> {
    let Some((gpu, CardStats { counts, .. })) = engine.gpu().zip(report.gpu) else {
        return Ok(None);
    };
    let known =
        args.engine.options().gpu.device()?.and_then(|(_, profile)| profile.read_bytes_per_s);
    let (blueprint, stats) = (engine.blueprint(), report.stats());
    let layers = blueprint.running_catalog().layers;
    let routed = layers
        .iter()
        .map(|layer| layer.resident_bytes() * blueprint.dimensions.experts_per_token)
        .sum::<usize>();
    let hits = counts.expert_hits as f64 / stats.experts.uses.max(1) as f64;
    let bytes = gpu.placement().weight_bytes as f64 + hits * routed as f64;
    Ok(Some(CardFigures {
        bandwidth_share: known
            .zip(report.decode_tok_s)
            .map(|(read, speed)| bytes * speed / args.streams as f64 / read),
        card_wait_seconds: counts.wait.as_secs_f64(),
        miss_seconds: (stats.expert_compute + stats.experts.disk_wait + stats.experts.network_wait)
            .as_secs_f64(),
    }))
}

pub fn run(mut args: Args) -> Result<()> {
    let shape = args.shape.sample()?;
    let shape = if args.acceptance.is_some() { shape.map(Shape::with_drafter) } else { shape };
    let (engine, label) = feeder::load(&mut args.engine, shape)?;
    let (report, Tally { drafted, accepted }) = measure(&engine, &args)?;
    if args.profile {
        report.show(true);
    }
    let bytes = Workload::of_running(engine.blueprint()).bytes_per_token();
    let card = card_figures(&engine, &args, &report)?;
    if args.json {
        let synthetic = label.is_some() || args.acceptance.is_some();
        let drafts = json!({ "drafted": drafted, "accepted": accepted });
        return output::json(
            &json!({ "synthetic": synthetic, "shape": label, "bytes_per_token": bytes, "gpu": card, "drafts": drafts, "stats": report }),
        );
    }
    if let Some(label) = label {
        let bytes = DecimalBytes(bytes);
        output::line(format!(
            "synthetic: {label} with random weights, of which a token reads {bytes}"
        ))?;
    }
    if args.acceptance.is_some() {
        output::line(format!(
            "synthetic: {accepted} of {drafted} drafted tokens were made to hold"
        ))?;
    }
    if let Some(CardFigures { bandwidth_share, card_wait_seconds, miss_seconds }) = card {
        let share = bandwidth_share.map(|share| {
            format!("decode reads its weights at {:.0}% of its bandwidth · ", share * 100.0)
        });
        let waits =
            format!("{card_wait_seconds:.3} s waiting for it · {miss_seconds:.3} s for its misses");
        output::line(format!("GPU: {}{waits}", share.unwrap_or_default()))?;
    }
    output::line(report.footer())
}
