//! `coli bench`

mod disk;
mod feeder;
mod gpu;
mod machine;
mod quiz;
mod report;
mod scaling;
mod speed;
mod vision;

use anyhow::Result;
use coli_engine::quiz::Task;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(clap::Subcommand)]
enum Benchmark {
    /// Time prefill and decode
    Speed(Box<speed::Args>),
    /// Time expert-sized reads, direct and buffered
    Disk(disk::Args),
    /// Time memory, arithmetic and the expert kernels alone
    Machine(machine::Args),
    /// Test the GPU, and time its kernels
    Gpu(gpu::Args),
    /// Time Qwen's vision tower, with random weights, on the CPU
    Vision(vision::Args),
    /// Describe this machine and its speed as Markdown, for a bug report
    Report(Box<report::Args>),
    /// Simulate a step on more cores than this machine has
    Scaling(Box<scaling::Args>),
    /// Score sentence endings from HellaSwag
    Hellaswag(Box<quiz::Args>),
    /// Score science questions from ARC-Challenge
    #[command(name = "arc_challenge", alias = "arc-challenge")]
    ArcChallenge(Box<quiz::Args>),
    /// Score exam questions from MMLU
    Mmlu(Box<quiz::Args>),
}

pub fn run(args: Args) -> Result<()> {
    match args.benchmark {
        Benchmark::Speed(args) => speed::run(*args),
        Benchmark::Disk(args) => disk::run(args),
        Benchmark::Machine(args) => machine::run(args),
        Benchmark::Gpu(args) => gpu::run(args),
        Benchmark::Vision(args) => vision::run(args),
        Benchmark::Report(args) => report::run(*args),
        Benchmark::Scaling(args) => scaling::run(*args),
        Benchmark::Hellaswag(args) => quiz::run(Task::Hellaswag, *args),
        Benchmark::ArcChallenge(args) => quiz::run(Task::ArcChallenge, *args),
        Benchmark::Mmlu(args) => quiz::run(Task::Mmlu, *args),
    }
}
