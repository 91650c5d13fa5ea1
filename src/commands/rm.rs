//! `coli rm`

mod removal;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;

use crate::{download, output};
use removal::Removal;

#[derive(clap::Args)]
pub struct Args {
    /// Downloads or conversions, named as in `coli list`
    #[arg(value_name = "MODEL", required_unless_present_any = ["prefixes", "shares"])]
    models: Vec<String>,
    /// Clear the saved prefixes of every model; chats stay
    #[arg(long)]
    prefixes: bool,
    /// Clear the experts that workers have fetched here, but for those of a running worker
    #[arg(long)]
    shares: bool,
    /// Only say what would be freed
    #[arg(long)]
    dry_run: bool,
    /// Do not ask on a terminal
    #[arg(long, short)]
    yes: bool,
    /// Where converted models and what coli has learned are [default: the user's cache folder]
    #[arg(long, env = "COLI_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let mut removal = Removal::new(args.state_dir.unwrap_or_else(coli_host::default_state_dir));
    args.models.iter().try_for_each(|model| removal.add_model(model))?;
    if args.prefixes {
        removal.add_prefixes("");
    }
    if args.shares {
        removal.add_shares("");
    }
    let sizes = removal.sizes();
    if sizes.is_empty() {
        return output::line("there is nothing to remove");
    }
    let rows =
        sizes.iter().map(|(what, bytes)| [DecimalBytes(*bytes).to_string(), what.to_string()]);
    output::line(output::table(rows))?;
    for name in removal.kept() {
        output::line(format!("The copy {name} stands alone, and stays."))?;
    }
    let total = DecimalBytes(sizes.iter().map(|(_, bytes)| bytes).sum());
    output::line(format!("Removing this frees {total}."))?;
    if args.dry_run {
        return Ok(());
    }
    ensure!(args.yes || download::confirm("Remove it?")?, "nothing was removed");
    removal.carry_out()
}
