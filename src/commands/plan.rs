//! `coli plan`

mod report;
mod survey;

use std::path::PathBuf;

use anyhow::{Error, Result, ensure};
use clap::builder::RangedU64ValueParser;
use coli_device::gpu::Choice;
use coli_kernels::simd::Kernel;
use coli_plan::{Card, Machine, Setup, Shape, Space, Subject, Workers, Workload};
use coli_store::budget;
use serde::Serialize;

use self::report::Report;
use self::survey::Survey;
use crate::cluster_options::SliceArgs;
use crate::options::{DEFAULT_MODEL, ModelArgs, ResourceArgs};
use crate::output;
use crate::quantity::amount;

const MOST_WORKERS: usize = 1024;
/// The shape of the default model, for which a plan needs no network.
const DEFAULT_SHAPE: &str = "granite-1b";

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
    /// Cut the shape's vocabulary as far as its layers, so that the head has its true share
    #[arg(long, requires = "shape")]
    shape_cut_vocab: bool,
}

impl ShapeArgs {
    /// The few layers that a benchmark runs.
    pub fn sample(&self) -> Result<Option<Shape>> {
        let sample = self.shape.map(|shape| shape.sample(self.shape_layers, self.shape_experts));
        Ok(sample
            .transpose()?
            .map(|it| if self.shape_cut_vocab { it.with_cut_vocab() } else { it }))
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The same as --model; it may also be a shape's name or a config.json. Without a model, all
    /// that this machine can run are listed
    #[arg(value_name = "MODEL", conflicts_with = "shape")]
    name: Option<String>,
    /// List the models that this machine can run, even if COLI_MODEL names one
    #[arg(long, conflicts_with_all = ["name", "shape", "worker"])]
    all: bool,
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

impl Args {
    fn subject(&self) -> Result<(String, Subject)> {
        let name = self.name.as_ref().unwrap_or(&self.model.model);
        let by_name = || name.parse::<Shape>().ok().filter(|_| !PathBuf::from(name).exists());
        let shape = match self.shape.shape_layers.or(self.shape.shape_experts) {
            Some(_) => self.shape.sample()?,
            None => self.shape.shape.or_else(by_name),
        };
        match shape {
            Some(shape) => Ok((shape.label(), Subject::of_shape(&shape)?)),
            None => Ok((name.clone(), Subject::of_model(name)?)),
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

/// The machine that plans are made for, and on.
struct Host {
    setup: Setup,
    /// The threads that the engine would start, each of which takes some RAM.
    threads: usize,
    state_dir: PathBuf,
    is_this_machine: bool,
}

impl Host {
    /// The threads that are timed.
    fn cores(&self) -> usize {
        self.threads.min(coli_host::default_threads())
    }

    /// The disks of a machine that is only described are taken to be large enough.
    fn space(&self, subject: &Subject, workload: &Workload) -> Result<Space> {
        let model = subject.source.as_ref().filter(|_| self.is_this_machine);
        let space =
            |model: &String| Space::of(model, workload, &self.state_dir, !self.setup.local_experts);
        model.map_or_else(|| Ok(Space::default()), space)
    }
}

/// A plan's JSON always has one model's fields, unless `--all` asks for the lists alone.
#[derive(Serialize)]
struct DefaultAndSurvey {
    #[serde(flatten)]
    report: Report,
    #[serde(flatten)]
    survey: Survey,
}

/// `has_model` tells whether `--model` or its variable is set.
pub fn run(args: Args, has_model: bool) -> Result<()> {
    Kernel::from_env()?;
    let workers: usize = args.worker.iter().map(|workers| workers.count).sum();
    ensure!(
        workers <= MOST_WORKERS,
        "{workers} workers are too many; describe {MOST_WORKERS} at most"
    );
    let setup = args.setup()?;
    let is_this_machine = setup.coordinator.memory_speed.is_none();
    let threads = args.resources.threads().unwrap_or_else(coli_host::default_threads);
    let host = Host { setup, threads, state_dir: args.model.state_dir(), is_this_machine };
    let has_model = has_model || args.name.is_some() || args.shape.shape.is_some();
    let quant = args.model.quant;
    let of_default = || -> Result<Report> {
        let shape = DEFAULT_SHAPE.parse::<Shape>().map_err(Error::msg)?;
        Report::new(DEFAULT_MODEL.to_owned(), Subject::of_shape(&shape)?, quant, &host)
    };
    // The list is for one machine, so workers without a model run the default one.
    if args.all || (!has_model && workers == 0) {
        let survey = Survey::new(quant, &host)?;
        return match (args.json, args.all) {
            (false, _) => output::line(survey.text()),
            (true, true) => output::json(&survey),
            (true, false) => output::json(&DefaultAndSurvey { report: of_default()?, survey }),
        };
    }
    let report = if has_model {
        let (model, subject) = args.subject()?;
        Report::new(model, subject, quant, &host)?
    } else {
        of_default()?
    };
    if args.json { output::json(&report) } else { output::line(report.text()) }
}

/// Two significant digits are all that a prediction has.
fn two_digits(value: f64) -> String {
    format!("{value:.*}", (1.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}
