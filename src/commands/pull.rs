//! `coli pull`

use anyhow::{Result, bail};
use coli_convert::source::{self, Pending, Source};
use coli_hub::Hub;
use coli_store::budget::{self, Limits};

use crate::download;
use crate::options::DEFAULT_MODEL;
use crate::output;

/// The model of a command that takes nothing else, and so also takes it without the flag.
#[derive(clap::Args)]
pub struct NamedModel {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    name: Option<String>,
    /// A folder, a GGUF file, a hub id such as owner/name or owner/name:Q4_K_M, or a name from
    /// `coli list`
    #[arg(long, env = "COLI_MODEL", default_value = DEFAULT_MODEL)]
    model: String,
}

impl NamedModel {
    pub fn name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.model)
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: NamedModel,
    /// Leave out the experts, for a coordinator whose workers hold them
    #[arg(long)]
    dense_only: bool,
}

pub fn run(args: Args) -> Result<()> {
    let name = args.model.name();
    let Source::Hub(id) = Source::parse(name)? else {
        bail!(
            "{name} is a folder or a file, so there is nothing to download; name a hub id such as owner/name"
        );
    };
    let pull = if args.dense_only { source::pull_dense_only } else { source::pull };
    output::line(pull(&Hub::from_env()?, &id, &approve)?.display())
}

/// A model may be fetched for another machine or for `--quant`, so a lack of RAM is a warning.
fn approve(pending: &Pending) -> Result<()> {
    let ceiling = budget::default_ceiling(coli_host::available_memory());
    if download::is_large(pending)
        && let Err(error) =
            download::ensure_fit(pending, None, Limits { ceiling, context: None, chunk: None })
    {
        tracing::warn!("{error:#}");
    }
    download::ask_if_large(pending)
}
