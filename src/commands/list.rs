//! `coli list`

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use coli_checkpoint::Checkpoint;
use coli_convert::source::library::{self, Installed};
use coli_hub::Hub;
use coli_models::Blueprint;
use indicatif::DecimalBytes;
use serde::Serialize;

use crate::output;

/// The table cuts a reason to this many characters.
const REASON_WIDTH: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    /// Where converted models are [default: the user's cache folder]
    #[arg(long, env = "COLI_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    home: &'static str,
    path: String,
    bytes: u64,
    format: Option<String>,
    runs: bool,
    /// Why it does not run.
    reason: Option<String>,
    /// This is false for a dense-only download, which runs only with workers.
    holds_experts: bool,
}

impl Row {
    fn new(Installed { name, home, path, bytes, obstacle }: Installed) -> Self {
        let mut format = None;
        let mut judge = || {
            if let Some(obstacle) = obstacle {
                bail!(obstacle);
            }
            format = path.is_file().then(|| "GGUF".to_owned());
            let checkpoint = Arc::new(Checkpoint::open(&path)?);
            format = Some(describe(&checkpoint));
            ensure!(
                checkpoint.manifest().is_none_or(|manifest| !manifest.experts.is_empty()),
                "it is only the dense part; run its source with --quant"
            );
            coli_convert::holds_experts(&checkpoint, &Blueprint::new(&checkpoint)?)
        };
        let verdict = judge();
        Self {
            name,
            home,
            path: path.display().to_string(),
            bytes,
            format,
            runs: verdict.is_ok(),
            holds_experts: verdict.as_ref().is_ok_and(|&holds| holds),
            reason: verdict.err().map(|error| error.root_cause().to_string()),
        }
    }

    fn cells(&self) -> [String; 5] {
        let runs = match &self.reason {
            None if self.holds_experts => "yes".to_owned(),
            None => "with workers".to_owned(),
            Some(reason) => {
                let cause = reason.split([';', '\n']).next().unwrap_or_default();
                let cause = cause.trim_start_matches("config.json has ");
                format!("no: {}", cause.chars().take(REASON_WIDTH).collect::<String>())
            }
        };
        let (size, format) = (DecimalBytes(self.bytes), self.format.as_deref().unwrap_or("-"));
        [self.name.clone(), size.to_string(), format.into(), self.home.into(), runs]
    }
}

/// The kind of file, and the type that most of its bytes have.
fn describe(checkpoint: &Checkpoint) -> String {
    if let Some(manifest) = checkpoint.manifest() {
        return format!("coli {}", manifest.quant);
    }
    let mut bytes = HashMap::<String, u64>::new();
    for (_, tensor) in checkpoint.tensors() {
        *bytes.entry(tensor.type_name()).or_default() += tensor.extent.len;
    }
    let most = bytes.into_iter().max_by_key(|(name, bytes)| (*bytes, name.clone()));
    let kind = if checkpoint.is_gguf() { "GGUF" } else { "safetensors" };
    format!("{kind} {}", most.unwrap_or_default().0)
}

pub fn run(args: Args) -> Result<()> {
    let state_dir = args.state_dir.unwrap_or_else(coli_host::default_state_dir);
    let rows: Vec<_> =
        library::list(&Hub::from_env()?, &state_dir).into_iter().map(Row::new).collect();
    if args.json {
        return output::json(&rows);
    }
    if rows.is_empty() {
        output::note("there is no model on this machine; `coli pull` downloads one");
        return Ok(());
    }
    let heading = ["NAME", "SIZE", "FORMAT", "WHERE", "RUNS"].map(String::from);
    output::line(output::table([heading].into_iter().chain(rows.iter().map(Row::cells))))
}
