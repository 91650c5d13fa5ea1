//! The `coli` command: flags, terminal output and wiring.

mod answer;
mod cluster_options;
mod colibri;
mod commands;
mod download;
mod gpu_options;
mod image_options;
mod logging;
mod options;
mod output;
mod quantity;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};

/// Run Mixture-of-Experts models larger than RAM, on one machine or a LAN
#[derive(Parser)]
#[command(name = "coli", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    logging: logging::Args,
}

fn run() -> anyhow::Result<()> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // Alone, coli says what this machine can run.
    if arguments.len() == 1 {
        arguments.extend(["plan", "--all"].map(Into::into));
    }
    let (arguments, notes) = colibri::adapt(arguments, &Cli::command());
    let matches = Cli::command().get_matches_from(arguments);
    let cli = Cli::from_arg_matches(&matches)?;
    let _flushed_on_exit = cli.logging.start()?;
    notes.iter().for_each(|note| tracing::info!("{note}"));

    let mut innermost = &matches;
    while let Some((_, inner)) = innermost.subcommand() {
        innermost = inner;
    }
    // Commands without --state-dir open models too, and would hash their files at every start.
    let state_dir = innermost.try_get_one::<PathBuf>("state_dir").ok().flatten().cloned();
    let variable = std::env::var_os("COLI_STATE_DIR").filter(|value| !value.is_empty());
    let state_dir = state_dir.or(variable.map(PathBuf::from));
    coli_checkpoint::keep_digests_in(&state_dir.unwrap_or_else(coli_host::default_state_dir));
    cli.command.run(innermost, Cli::command())
}

fn main() {
    coli_host::tune_allocator();
    coli_host::prepare_console();
    // A limit that cannot be raised only lowers how many connections and files can be open.
    let _ = coli_host::raise_descriptor_limit();
    // Every HTTPS client in the process relies on this. It fails only when called twice.
    #[allow(deprecated, reason = "the other provider needs cmake to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    coli_host::exit(match run().and_then(|()| Ok(std::io::stdout().flush()?)) {
        Ok(()) => 0,
        // Whoever read our output, such as `head`, has seen enough.
        Err(error) if is_closed_output(&error) => 0,
        Err(error) => {
            logging::fatal(&error);
            1
        }
    })
}

/// Whether stdout was closed. Its errors are passed up bare, while those of a socket or a file
/// come with a context.
fn is_closed_output(error: &anyhow::Error) -> bool {
    let bare =
        error.chain().next().and_then(|outermost| outermost.downcast_ref::<std::io::Error>());
    bare.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
