//! `coli plan`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use coli_device::gpu::Choice;
use coli_kernels::simd::Kernel;
use coli_plan::{
    Card, Forecast, Machine, OnCard, PROMPT_TOKENS, Placed, Plan, Range, Rates, Setup, Shape,
    Workers, Workload,
};
use coli_store::budget;
use indicatif::DecimalBytes;
use serde::Serialize;

use super::info::short_count;
use crate::cluster_options::SliceArgs;
use crate::options::{ModelArgs, ResourceArgs};
use crate::output;
use crate::quantity::amount;

const MOST_WORKERS: usize = 1024;

/// A built-in shape in place of a model.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Synthetic model")]
pub struct ShapeArgs {
    /// A well-known model's sizes and formats, such as glm-5.2 or kimi-k3
    #[arg(long, value_name = "NAME")]
    shape: Option<Shape>,
    /// Layers of the shape [default: 4 to run it, all to plan for it]
    #[arg(long, value_name = "N", requires = "shape")]
    shape_layers: Option<usize>,
    /// Experts in each layer of the shape [default: 32 to run it, all to plan for it]
    #[arg(long, value_name = "N", requires = "shape")]
    shape_experts: Option<usize>,
}

impl ShapeArgs {
    /// The few layers that a benchmark runs.
    pub fn sample(&self) -> Result<Option<Shape>> {
        self.shape.map(|shape| shape.sample(self.shape_layers, self.shape_experts)).transpose()
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The same as --model; it may also be a shape's name or a config.json
    #[arg(value_name = "MODEL", conflicts_with = "shape")]
    name: Option<String>,
    /// The longest sequence in tokens; 0 is what the model and the RAM allow
    #[arg(long, value_name = "N")]
    ctx: Option<usize>,
    /// Plan for a machine with this rated memory bandwidth, not for this one's
    #[arg(long, value_name = "GB_PER_S", value_parser = amount)]
    memory_speed: Option<f64>,
    /// Plan for a GPU of --vram with this rated bandwidth, not for this machine's
    #[arg(long, value_name = "GB_PER_S", value_parser = amount, requires = "vram")]
    vram_speed: Option<f64>,
    /// Add workers: count=N,ram=GB,memory=GB_PER_S,cores=N,compute=GB_PER_S,vram=GB,
    /// vram-speed=GB_PER_S,disk=MB_PER_S,link=GBIT_PER_S,rtt=MS. What is left out is as on this
    /// machine, on gigabit and without a GPU; may be repeated
    #[arg(long, value_name = "DESCRIPTION")]
    worker: Vec<Workers>,
    /// Copies of each expert among the workers
    #[arg(long, default_value_t = 1, value_name = "N", requires = "worker", value_parser = RangedU64ValueParser::<usize>::new().range(1..=16))]
    replicas: usize,
    /// Leave all experts to the workers
    #[arg(long, requires = "worker")]
    no_local_experts: bool,
    #[command(flatten)]
    slices: SliceArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

#[derive(Serialize)]
struct Report {
    model: String,
    /// Where the formats come from, if not from the model's own headers.
    assumed: Option<String>,
    #[serde(flatten)]
    plan: Plan,
}

impl Args {
    fn workload(&self) -> Result<(String, Workload)> {
        let (name, quant) = (self.name.as_ref().unwrap_or(&self.model.model), self.model.quant);
        let by_name = || name.parse::<Shape>().ok().filter(|_| !PathBuf::from(name).exists());
        let shape = match self.shape.shape_layers.or(self.shape.shape_experts) {
            Some(_) => self.shape.sample()?,
            None => self.shape.shape.or_else(by_name),
        };
        match shape {
            Some(shape) => Ok((shape.label(), Workload::of_shape(&shape, quant)?)),
            None => Ok((name.clone(), Workload::of_model(name, quant)?)),
        }
    }

    /// This machine's card if it has been timed, or else the one that the flags describe.
    fn card(&self) -> Result<Option<Card>> {
        let settings = self.resources.gpu.settings(self.model.state_dir());
        let rated = self.vram_speed.filter(|speed| *speed > 0.0).map(|speed| speed * 1e9);
        let described = settings
            .vram
            .filter(|_| settings.choice != Choice::Off)
            .map(|vram| Card::described(vram, rated));
        let own = if rated.or(self.memory_speed).is_some() { None } else { settings.device()? };
        let Some((device, profile)) = own.filter(|(_, profile)| profile.fault.is_none()) else {
            return Ok(described);
        };
        if profile.rates.is_none() {
            output::note(format!(
                "{} has not been timed; `coli bench gpu` does that, and the plan then counts it",
                device.name
            ));
            return Ok(described);
        }
        let (vram, is_unified) =
            (settings.vram.unwrap_or(device.default_vram()), device.is_unified());
        // Unified memory leaves some of the ceiling to everything else.
        let ceiling = self
            .resources
            .ram_bytes()
            .unwrap_or_else(|| budget::default_ceiling(coli_host::available_memory()));
        let vram = if is_unified { vram.min(ceiling / 4 * 3) } else { vram };
        Ok(Some(Card {
            vram,
            binding: device.binding_bytes,
            is_unified,
            timed: profile.rates,
            rated: None,
        }))
    }

    fn setup(&self) -> Result<Setup> {
        let resources = &self.resources;
        Ok(Setup {
            coordinator: Machine {
                ram: resources.ram_bytes(),
                memory_speed: self
                    .memory_speed
                    .filter(|speed| *speed > 0.0)
                    .map(|speed| speed * 1e9),
                cores: resources.threads().filter(|_| self.memory_speed.is_some()),
                compute_limit: resources.compute_limit(),
                disk_speed: resources.store_options().disk_limit,
                card: self.card()?,
            },
            default_ram: budget::default_ceiling(coli_host::available_memory()),
            workers: self.worker.clone(),
            replicas: self.replicas,
            local_experts: !self.no_local_experts,
            dense_slices: self.slices.are_allowed(),
            context: self.ctx.filter(|context| *context > 0),
            cap: resources.cap,
        })
    }
}

pub fn run(args: Args) -> Result<()> {
    Kernel::from_env()?;
    let workers: usize = args.worker.iter().map(|workers| workers.count).sum();
    ensure!(
        workers <= MOST_WORKERS,
        "{workers} workers are too many; describe {MOST_WORKERS} at most"
    );
    let setup = args.setup()?;
    let (model, workload) = args.workload()?;
    coli_host::release_free_memory();
    let threads = coli_host::default_threads().min(args.resources.threads().unwrap_or(usize::MAX));
    let rates = Rates::measure(&workload, threads)?;
    let plan = Plan::new(&workload, &setup, &rates, || {
        coli_plan::disk_speed(&workload, &args.model.state_dir())
    })?;
    let report = Report { model, assumed: workload.assumption, plan };
    if args.json {
        output::json(&report)
    } else {
        output::line(output::table(report.rows().iter().map(|(name, text)| [*name, text])))
    }
}

impl Report {
    fn rows(&self) -> Vec<(&str, String)> {
        let Plan { family, routed_parameters, bytes_per_token, ram, disk, gpu, refusal, forecast } =
            &self.plan;
        let mut rows = vec![(
            "model",
            format!(
                "{}: {family}, {} routed parameters; a token reads {} of weights",
                self.model,
                short_count(*routed_parameters),
                DecimalBytes(*bytes_per_token)
            ),
        )];
        rows.extend(self.assumed.clone().map(|assumed| ("assumed", assumed)));
        let [model, dense_only, converted] =
            [disk.model, disk.dense_only, disk.converted].map(DecimalBytes);
        let more = if disk.converted > 0 {
            format!(", and {converted} more for --quant")
        } else {
            String::new()
        };
        rows.push(("disk", format!("{model} ({dense_only} with --dense-only){more}")));
        let [ceiling, least, resident, dense, experts, context] = [
            ram.ceiling,
            ram.least,
            ram.resident,
            ram.dense,
            ram.experts,
            ram.per_context_token * 1000,
        ]
        .map(DecimalBytes);
        rows.push((
            "RAM",
            format!("{least} to start, {resident} to hold every expert; the ceiling is {ceiling}"),
        ));
        rows.push((
            "",
            format!(
                "dense weights {dense}, experts {experts}, each 1,000 tokens of context {context}"
            ),
        ));
        rows.extend(gpu.map(|gpu| ("GPU", card_text(gpu))));
        rows.extend(refusal.clone().map(|refusal| ("cannot run", refusal)));
        rows.extend(forecast.iter().flat_map(forecast_rows));
        rows
    }
}

fn card_text(OnCard { vram, layers, head, dense, experts, speed, is_timed }: OnCard) -> String {
    let [vram, dense, experts, speed] = [vram, dense, experts, speed as u64].map(DecimalBytes);
    let (head, source) =
        (if head { " and the head" } else { "" }, if is_timed { "as timed" } else { "assumed" });
    format!(
        "{vram} hold {layers} layers{head} ({dense}) and {experts} of experts, read at {speed}/s, {source}"
    )
}

fn forecast_rows(forecast: &Forecast) -> Vec<(&'static str, String)> {
    let Forecast {
        context,
        placement,
        hit_rate,
        decode_tok_s,
        prefill_tok_s,
        seconds,
        bottleneck,
        ..
    } = forecast;
    let mut rows = vec![("context", format!("up to {context} tokens"))];
    rows.extend(
        placement.iter().enumerate().map(|(index, placed)| {
            (if index == 0 { "placement" } else { "" }, placed_text(placed))
        }),
    );
    if forecast.dense_remote_share > 0.0 {
        let share = forecast.dense_remote_share * 100.0;
        rows.push(("dense slices", format!("workers multiply {share:.0}% of the dense weights")));
    }
    if hit_rate.low < 0.995 {
        let [low, expected, high] =
            [hit_rate.low, hit_rate.expected, hit_rate.high].map(|rate| rate * 100.0);
        rows.push(("hit rate", format!("{low:.0}% to {high:.0}%, likely {expected:.0}%")));
    }
    rows.push(("decode", format!("{}, predicted for a short context", speed_text(decode_tok_s))));
    rows.push((
        "prefill",
        format!("{}, predicted for {PROMPT_TOKENS} tokens", speed_text(prefill_tok_s)),
    ));
    let (time, what, remedy) = match *bottleneck {
        "disk" => (
            seconds.disk,
            "reading experts from disk",
            "more RAM, faster drives or workers would help",
        ),
        "network" => {
            (seconds.network, "the network", "a faster link with a shorter round trip would help")
        }
        "experts" => (
            seconds.experts,
            "reading experts from RAM",
            "--quant, faster memory or workers would help",
        ),
        _ => (
            seconds.dense,
            "reading the dense weights",
            "--quant, a GPU, faster memory or workers on a fast link would help",
        ),
    };
    rows.push((
        "bottleneck",
        format!("{what}, {:.0}% of a token's time; {remedy}", time / seconds.total() * 100.0),
    ));
    rows
}

fn placed_text(placed: &Placed) -> String {
    let Placed { role, count, share, .. } = placed;
    let who = if *count > 1 { format!("each of {count} {role}s") } else { format!("the {role}") };
    let [stored, cached, memory] =
        [placed.stored_bytes, placed.cached_bytes, placed.memory_speed as u64].map(DecimalBytes);
    let disk = placed.disk_speed.map(|speed| format!(" at {}/s", DecimalBytes(speed as u64)));
    let slices = (placed.slice_bytes > 0)
        .then(|| format!(", and {} of dense slices", DecimalBytes(placed.slice_bytes)));
    let gpu =
        (placed.gpu_bytes > 0).then(|| format!(", {} on its GPU", DecimalBytes(placed.gpu_bytes)));
    format!(
        "{who} runs {:.0}% of the experts: {stored} on disk{}, {cached} in RAM at {memory}/s{}{}",
        share * 100.0,
        disk.unwrap_or_default(),
        gpu.unwrap_or_default(),
        slices.unwrap_or_default()
    )
}

fn speed_text(range: &Range) -> String {
    // Two significant digits are all that a prediction has.
    let [low, expected, high] = [range.low, range.expected, range.high]
        .map(|speed| format!("{speed:.*}", (1.0 - speed.log10().floor()).clamp(0.0, 6.0) as usize));
    format!("{low} to {high} tok/s, likely {expected}")
}
