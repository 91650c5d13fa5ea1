//! `coli bench disk`

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use coli_host::progress::Progress;
use coli_models::Blueprint;
use coli_store::ReadTest;
use indicatif::DecimalBytes;
use rand::{RngCore, SeedableRng};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::commands::doctor::files_of;
use crate::options::ModelArgs;
use crate::output;
use crate::quantity::amount;

/// About one expert of the frontier models.
const DEFAULT_READ_MB: f64 = 20.0;
const READS_IN_TEST_FILE: usize = 48;
const LARGEST_READ_MB: f64 = 256.0;

#[derive(clap::Args)]
pub struct Args {
    /// Test this folder's drive with a temporary file, in place of a model's files
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The size of each read [default: one of the model's experts, or 20 with --dir]
    #[arg(long, value_name = "MB", value_parser = amount)]
    read_mb: Option<f64>,
    /// Reads at once
    #[arg(long, default_value_t = 8, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=64))]
    readers: usize,
    /// The longest time for each of the two tests
    #[arg(long, default_value_t = 3.0, value_name = "S", value_parser = amount)]
    seconds: f64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let sound = args.read_mb.is_none_or(|size| size > 0.0 && size <= LARGEST_READ_MB);
    ensure!(sound, "--read-mb must be above 0 and at most {LARGEST_READ_MB}");
    let bytes = |megabytes: f64| (megabytes * 1e6).ceil() as usize;
    let (folder, files, read_bytes, _temporary) = match &args.dir {
        Some(folder) => {
            let read_bytes = bytes(args.read_mb.unwrap_or(DEFAULT_READ_MB));
            let file = test_file(folder, read_bytes)?;
            (folder.clone(), vec![file.path().to_owned()], read_bytes, Some(file))
        }
        None => {
            let weights = args.model.weights(&args.model.folder()?)?;
            let catalog = Blueprint::with_experts(&weights.dense, &weights.experts, false)?.catalog;
            let expert = catalog.layers.first().map_or(0, |layer| layer.stored_bytes());
            let read_bytes = args.read_mb.map_or(expert, bytes);
            (weights.experts.folder().to_owned(), files_of(&weights.experts), read_bytes, None)
        }
    };
    let duration = Duration::from_secs_f64(args.seconds.min(3600.0));
    let test =
        |direct| ReadTest { read_bytes, threads: args.readers, direct, duration }.run(&files);
    let (direct, buffered) = match (test(true), test(false)) {
        (direct, Ok(buffered)) => (direct.ok(), buffered),
        (_, Err(error)) => bail!("{error:#}; check the drive, or try --dir or a smaller --read-mb"),
    };
    if args.json {
        return output::json(&json!({
            "read_bytes": read_bytes,
            "readers": args.readers,
            "direct_mb_s": direct.map(|speed| speed / 1e6),
            "buffered_mb_s": buffered / 1e6,
        }));
    }
    let (folder, size) = (folder.display(), DecimalBytes(read_bytes as u64));
    output::line(format!("{folder}: scattered reads of {size}, {} at once", args.readers))?;
    let row = |name: &str, speed: Option<f64>| match speed {
        Some(speed) => {
            let reads = format!("{:.0} reads/s", speed / read_bytes as f64);
            vec![name.to_owned(), format!("{:.0} MB/s", speed / 1e6), reads]
        }
        None => vec![name.to_owned(), "not supported by this file system".to_owned()],
    };
    output::line(output::table([row("direct", direct), row("buffered", Some(buffered))]))
}

/// Random bytes, since some drives and file systems compress or share blocks.
fn test_file(folder: &Path, read_bytes: usize) -> Result<NamedTempFile> {
    let mut block = vec![0; read_bytes.next_multiple_of(coli_host::DIRECT_ALIGN)];
    let total = (block.len() * READS_IN_TEST_FILE) as u64;
    coli_host::ensure_space(folder, total, "make room, or lower --read-mb")?;
    let mut random = rand::rngs::SmallRng::seed_from_u64(0);
    let progress = Progress::bytes("writing a test file", total);
    let mut write = || {
        let mut file = NamedTempFile::with_prefix_in("coli-bench-", folder)?;
        for _ in 0..READS_IN_TEST_FILE {
            random.fill_bytes(&mut block);
            file.write_all(&block)?;
            progress.add(block.len() as u64);
        }
        coli_host::sync(file.as_file()).map(|()| file)
    };
    write().with_context(|| format!("cannot write in {}; choose another --dir", folder.display()))
}
