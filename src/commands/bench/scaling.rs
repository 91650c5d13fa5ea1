//! `coli bench scaling`

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use coli_engine::{Engine, Logits, Sequence};
use coli_kernels::{Recorded, SiteTime, Trace};
use coli_plan::Shape;
use serde::Serialize;
use serde_json::json;

use super::feeder::{self, Feeder};
use crate::commands::plan::ShapeArgs;
use crate::options::EngineArgs;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The numbers of cores to simulate
    #[arg(long, default_value = "32,128", value_delimiter = ',', value_name = "N,..", value_parser = RangedU64ValueParser::<usize>::new().range(2..=1024))]
    cores: Vec<usize>,
    /// What starting and ending a parallel region is taken to cost, in microseconds
    #[arg(long, default_value_t = 4, value_name = "N")]
    barrier_us: u16,
    /// Tokens of blank context that both steps start from
    #[arg(long, default_value_t = 4096, value_name = "N")]
    depth: usize,
    /// Tokens in the prefill step; 0 leaves prefill out
    #[arg(long, default_value_t = 512, value_name = "N")]
    prompt_tokens: usize,
    /// Times to repeat the prefill step; each task's median counts
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=100))]
    rounds: usize,
    /// Decode steps, of which each task's median counts; 0 leaves decode out
    #[arg(long, default_value_t = 9, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(0..=100))]
    ngen: usize,
    /// How many of the regions that lose most time to show
    #[arg(long, default_value_t = 5, value_name = "N")]
    regions: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    shape: ShapeArgs,
}

#[derive(Serialize)]
struct Simulation {
    phase: &'static str,
    cores: usize,
    /// Over the measured time of the step as it is cut for one thread.
    speed_up: f64,
    efficiency: f64,
    /// All the work of the step as it is cut for these cores, over that same time.
    work: f64,
    seconds: f64,
    regions: Vec<Limit>,
}

/// The times are shares of the simulated step.
#[derive(Serialize)]
struct Limit {
    site: String,
    count: usize,
    tasks_each: usize,
    busy: f64,
    uneven: f64,
    barriers: f64,
    serial_before: f64,
}

impl Simulation {
    fn new(phase: &'static str, alone: &Trace, trace: &Trace, args: &Args) -> Self {
        let sites = trace.replay(Duration::from_micros(args.barrier_us.into()));
        let time: Duration = sites.iter().map(|site| site.busy + site.lost()).sum();
        let limit = |site: SiteTime| Limit {
            count: site.regions,
            tasks_each: site.tasks / site.regions.max(1),
            busy: site.busy.div_duration_f64(time),
            uneven: site.uneven.div_duration_f64(time),
            barriers: site.barriers.div_duration_f64(time),
            serial_before: site.serial.div_duration_f64(time),
            site: site.site,
        };
        let speed_up = alone.total().div_duration_f64(time);
        Self {
            phase,
            cores: trace.threads,
            speed_up,
            efficiency: speed_up / trace.threads as f64,
            work: trace.total().div_duration_f64(alone.total()),
            seconds: time.as_secs_f64(),
            regions: sites.into_iter().take(args.regions).map(limit).collect(),
        }
    }

    fn show(&self) -> Result<()> {
        let Self { phase, cores, speed_up, efficiency, work, .. } = self;
        output::line(format_args!(
            "\n{phase} on {cores} cores: {speed_up:.1}× one core, {:.0}% efficient, with {work:.2}× the work",
            100.0 * efficiency
        ))?;
        let heading = ["Region", "count", "tasks", "busy", "uneven", "barriers", "serial before"];
        let rows = self.regions.iter().map(|limit| {
            let shares = [limit.busy, limit.uneven, limit.barriers, limit.serial_before];
            let counts =
                [limit.site.clone(), limit.count.to_string(), limit.tasks_each.to_string()];
            [&counts[..], &shares.map(|share| format!("{:4.1}%", 100.0 * share))].concat()
        });
        output::line(output::table([heading.map(String::from).to_vec()].into_iter().chain(rows)))
    }
}

/// Records `step` for one thread and for each count of cores in turn, `rounds` times over, and gives
/// the medians.
fn record(
    engine: &Engine,
    args: &Args,
    rounds: usize,
    recorded: Recorded,
    mut step: impl FnMut() -> Result<()>,
) -> Result<Vec<Trace>> {
    let (pool, counts) = (engine.thread_pool(), [&[1], &args.cores[..]].concat());
    let (mut traces, before) = (vec![Vec::new(); counts.len()], engine.stats());
    for _ in 0..rounds {
        for (&count, traces) in counts.iter().zip(&mut traces) {
            pool.fix_threads(count);
            let (outcome, trace) = pool.record(recorded, &mut step);
            outcome.map(|()| traces.push(trace))?;
        }
    }
    let experts = engine.stats().since(&before).experts;
    ensure!(
        experts.hits == experts.uses && experts.remote_uses == 0,
        "a simulation needs every expert in this machine's RAM; raise --ram, or use a smaller model or --shape"
    );
    Ok(traces.iter().filter_map(|traces| Trace::median(traces)).collect())
}

pub fn run(mut args: Args) -> Result<()> {
    args.engine.resources.gpu.gpu = coli_device::gpu::Choice::Off;
    args.engine.resources.threads = args.cores.iter().copied().max();
    let (engine, shape) =
        feeder::load(&mut args.engine, args.shape.sample()?.map(Shape::headless))?;
    let (cuts, prompt_tokens) = (args.cores.len() + 1, args.prompt_tokens.min(engine.chunk()));
    let decode_tokens = 1 + 2 * cuts * args.ngen;
    engine.check_tokens(&[0], args.depth.saturating_add(prompt_tokens.max(decode_tokens)))?;
    let mut feeder = Feeder::new(&engine, prompt_tokens + decode_tokens);
    let mut context = engine.new_sequence();
    context.push_blanks(args.depth);
    // The head is left out, since it is a far larger part of a shape's few layers than of a model.
    let extend = |sequence, tokens: &[u32]| -> Result<Sequence> {
        Ok(engine.extend(sequence, tokens, Logits::None)?.sequence)
    };

    let mut stream = Some(extend(context.clone(), &feeder.tokens(1))?);
    let mut step = || {
        stream = Some(extend(stream.take().context("a step has failed")?, &feeder.tokens(1))?);
        Ok(())
    };
    let mut decode = record(&engine, &args, args.ngen, Recorded::AllTasks, &mut step)?;
    // A core that has run every task has lost the serial work's code and data from its caches.
    let shares = record(&engine, &args, args.ngen, Recorded::OneThreadsShare, &mut step)?;
    decode.iter_mut().zip(&shares).for_each(|(trace, share)| trace.take_serial_times(share));
    drop(stream);
    let (prompt, rounds) = (feeder.tokens(prompt_tokens), args.rounds * prompt_tokens.min(1));
    let step = || extend(context.clone(), &prompt).map(drop);
    let prefill = record(&engine, &args, rounds, Recorded::AllTasks, step)?;
    let mut results = Vec::new();
    for (phase, traces) in [("decode", decode), ("prefill", prefill)] {
        let simulate = |trace| Simulation::new(phase, &traces[0], trace, &args);
        results.extend(traces.iter().skip(1).map(simulate));
    }
    drop(feeder);

    let Args { barrier_us, depth, .. } = args;
    if args.json {
        return output::json(&json!({
            "simulation": true,
            "shape": shape,
            "barrier_us": barrier_us,
            "depth": depth,
            "prompt_tokens": prompt_tokens,
            "results": results,
        }));
    }
    output::line(format_args!(
        "SIMULATION: tasks timed on one core here, and replayed with {barrier_us} µs for each barrier.\n\
         It leaves out the head, and the limits of memory bandwidth and shared caches.\n\
         Depth {depth}, prefill of {prompt_tokens} tokens{}.",
        shape.map(|shape| format!(", {shape} with random weights")).unwrap_or_default()
    ))?;
    results.iter().try_for_each(Simulation::show)
}
