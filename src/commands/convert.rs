//! `coli convert`

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use coli_convert::source::conversions;
use coli_convert::{Summary, convert};
use coli_models::Quant;
use indicatif::DecimalBytes;

use crate::download;
use crate::options::DEFAULT_MODEL;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The model to convert: a folder, a GGUF file, or a hub id, which is fetched shard by shard
    #[arg(long, value_name = "SOURCE", default_value = DEFAULT_MODEL)]
    repo: String,
    /// The folder to write: new, empty, or that of a conversion to resume
    #[arg(long, value_name = "OUT")]
    model: PathBuf,
    /// int4 or int8
    #[arg(long, value_name = "FORMAT", default_value_t = Quant::Int4)]
    quant: Quant,
}

pub fn run(args: Args) -> Result<()> {
    let start = Instant::now();
    let Summary { bytes_converted, container_bytes } =
        convert(&args.repo, &args.model, args.quant, &download::ask_if_large)?;
    if let Some(state_dir) = coli_checkpoint::state_dir()
        && let Err(error) = conversions::remember(state_dir, &args.model, None)
    {
        tracing::warn!("{error:#}; `coli list` will not show this conversion");
    }
    let seconds = start.elapsed().as_secs_f64();
    tracing::info!(
        "converted {} in {seconds:.1} s ({}/s); the container takes {}",
        DecimalBytes(bytes_converted),
        DecimalBytes((bytes_converted as f64 / seconds) as u64),
        DecimalBytes(container_bytes),
    );
    output::line(args.model.display())
}
