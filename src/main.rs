//! The `coli` command: flags, terminal output and wiring.

mod cluster_options;
mod colibri;
mod commands;
mod logging;
mod options;
mod output;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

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
    let (arguments, notes) = colibri::adapt(std::env::args_os().collect(), &Cli::command());
    let cli = Cli::parse_from(arguments);
    let _flushed_on_exit = cli.logging.start()?;
    notes.iter().for_each(|note| tracing::info!("{note}"));
    cli.command.run()
}

fn main() -> ExitCode {
    coli_host::tune_allocator();
    // Every HTTPS client in the process relies on this. It fails only when called twice.
    #[allow(deprecated, reason = "the other provider needs cmake to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output, such as `head`, has seen enough.
        Err(error) if is_closed_output(&error) => ExitCode::SUCCESS,
        Err(error) => {
            logging::fatal(&error);
            ExitCode::FAILURE
        }
    }
}

/// A broken socket or file comes with a context; a write to stdout is passed up bare.
fn is_closed_output(error: &anyhow::Error) -> bool {
    let bare =
        error.chain().next().and_then(|outermost| outermost.downcast_ref::<std::io::Error>());
    bare.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
