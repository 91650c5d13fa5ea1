//! `coli bench`

mod disk;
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
}

pub fn run(args: Args) -> Result<()> {
    match args.benchmark {
        Benchmark::Speed(args) => speed::run(*args),
        Benchmark::Disk(args) => disk::run(args),
    }
}
