//! `coli bench`

mod disk;
mod machine;
mod speed;

use anyhow::Result;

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
}

pub fn run(args: Args) -> Result<()> {
    match args.benchmark {
        Benchmark::Speed(args) => speed::run(*args),
        Benchmark::Disk(args) => disk::run(args),
        Benchmark::Machine(args) => machine::run(args),
    }
}
