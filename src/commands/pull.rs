//! `coli pull`

use anyhow::{Result, bail};
use coli_convert::source::{self, Source};
use coli_hub::Hub;

use crate::options::DEFAULT_MODEL;
use crate::output;

/// The model of a command that takes nothing else, and so also takes it without the flag.
#[derive(clap::Args)]
pub struct NamedModel {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    name: Option<String>,
    /// A folder or a hub id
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
            "{name} is a folder, so there is nothing to download; name a hub id such as owner/name"
        );
    };
    let pull = if args.dense_only { source::pull_dense_only } else { source::pull };
    output::line(pull(&Hub::from_env()?, &id)?.display())
}
