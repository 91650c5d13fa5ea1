//! One module for each command.

mod bench;
mod chat;
mod cluster;
mod completions;
mod convert;
mod doctor;
mod info;
mod list;
mod mirror;
mod plan;
mod pull;
mod rm;
mod run;
mod score;
mod serve;
mod stop;
mod web;
mod worker;

use anyhow::Result;
use clap::ArgMatches;
use clap::parser::ValueSource;
use coli_device::gpu::{SELF_TEST_COMMAND, serve_self_test};

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one, for the whole process")]
pub enum Command {
    /// Answer one prompt
    Run(run::Args),
    /// Hold a conversation in the terminal
    Chat(chat::Args),
    /// Serve the OpenAI, Anthropic and Ollama APIs
    Serve(serve::Args),
    /// Serve, and open the dashboard in a browser
    Web(web::Args),
    /// Lend this machine's RAM, disk and cores to a coordinator
    Worker(worker::Args),
    /// Make a cluster token, or see how a cluster is doing
    Cluster(cluster::Args),
    /// Download a model without running it
    Pull(pull::Args),
    /// Show the models on this machine
    List(list::Args),
    /// Remove a download or a conversion, saved prefixes, or worker shares
    Rm(rm::Args),
    /// Quantise a model into coli's own container
    Convert(convert::Args),
    /// Describe a model
    Info(info::Args),
    /// List what this machine can run, or predict one model's needs and speed
    Plan(plan::Args),
    /// Check this machine and a model's files
    Doctor(doctor::Args),
    /// Keep the most used experts on a second drive
    Mirror(mirror::Args),
    /// Measure perplexity, or the distance from another model
    Score(score::Args),
    /// Measure speed
    Bench(bench::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Test a GPU's driver for another coli, which a crash then does not end
    #[command(name = SELF_TEST_COMMAND, hide = true)]
    GpuSelfTest { request: String },
}

impl Command {
    /// Whether it may work for long with nobody at the keyboard.
    fn runs_unattended(&self) -> bool {
        use Command::{Bench, Convert, Mirror, Pull, Run, Score, Serve, Web, Worker};
        matches!(self, Serve(_) | Web(_) | Worker(_) | Run(_) | Score(_) | Bench(_))
            || matches!(self, Pull(_) | Convert(_) | Mirror(_))
    }

    /// `matches` are this command's own, and `cli` describes the whole program.
    pub fn run(self, matches: &ArgMatches, cli: clap::Command) -> Result<()> {
        let has_model_flag = || matches.value_source("model") == Some(ValueSource::CommandLine);
        if self.runs_unattended() {
            coli_host::stay_awake();
        }
        match self {
            Self::Run(args) => run::run(args, has_model_flag()),
            Self::Chat(args) => chat::run(args, has_model_flag()),
            Self::Serve(args) => serve::run(args),
            Self::Web(args) => web::run(args),
            Self::Worker(args) => worker::run(args),
            Self::Cluster(args) => cluster::run(args),
            Self::Pull(args) => pull::run(args),
            Self::List(args) => list::run(args),
            Self::Rm(args) => rm::run(args),
            Self::Convert(args) => convert::run(args),
            Self::Info(args) => info::run(args),
            Self::Plan(args) => {
                plan::run(args, matches.value_source("model") != Some(ValueSource::DefaultValue))
            }
            Self::Doctor(args) => doctor::run(args),
            Self::Mirror(args) => mirror::run(args),
            Self::Score(args) => score::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Completions(args) => completions::run(args, cli),
            Self::GpuSelfTest { request } => serve_self_test(&request),
        }
    }
}
