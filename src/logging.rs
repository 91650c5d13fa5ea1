//! Logs on stderr, and traces for a collector.

mod traces;

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use traces::Traces;

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[group(id = "logging")]
pub struct Args {
    /// What to log: error, warn, info, debug, or a filter such as info,coli_worker=debug
    #[arg(long, global = true, env = "COLI_LOG", value_name = "LEVEL", help_heading = "Logs")]
    #[arg(default_value = "info", value_parser = filter)]
    log: String,
    /// Plain lines, or one JSON object a line
    #[arg(long, global = true, env = "COLI_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "plain", help_heading = "Logs")]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Plain,
    Json,
}

/// Checks a filter, and adds a directive for each crate of a role that it names.
fn filter(text: &str) -> Result<String, &'static str> {
    let text = if text.trim().is_empty() { "info" } else { text };
    // `EnvFilter` takes a misspelt level for a module's name, and would then log nothing at all.
    let has_level = |part: &str| part.contains('=') || part.parse::<LevelFilter>().is_ok();
    if text.split(',').all(has_level) && EnvFilter::builder().parse(text).is_ok() {
        let of_roles = text.split(',').filter_map(|part| part.trim().split_once('='));
        let of_crates = of_roles.flat_map(|(target, level)| {
            crates_of(target).iter().map(move |name| format!("coli_{name}={level},"))
        });
        // The last directive for a target wins, so a crate's own name outranks its role's.
        return Ok(of_crates.collect::<String>() + text);
    }
    Err("use off, error, warn, info, debug or trace, or a list such as info,coli_worker=debug")
}

/// The crates in the source folder that a role's name stands for.
fn crates_of(role: &str) -> &'static [&'static str] {
    match role {
        "coli_coordinator" => {
            &["cluster", "convert", "engine", "image", "models", "plan", "server", "text"]
        }
        "coli_worker" => &["service", "store"],
        "coli_common" => &["checkpoint", "device", "host", "kernels"],
        _ => &[],
    }
}

impl Args {
    /// Dropping the result sends the spans that are still waiting.
    pub fn start(&self) -> Result<impl Sized> {
        let lines = fmt::layer().with_writer(std::io::stderr).with_ansi(false);
        let lines = lines.log_internal_errors(false);
        let lines = match self.log_format {
            Format::Plain => lines.without_time().with_target(false).boxed(),
            Format::Json => lines.json().flatten_event(true).with_current_span(false).boxed(),
        };
        let traces = Traces::from_env()?;
        tracing_subscriber::registry()
            .with(lines.with_filter(EnvFilter::builder().parse(&self.log)?))
            .with(traces.as_ref().map(Traces::layer))
            .init();
        IS_JSON.store(self.log_format == Format::Json, Ordering::Relaxed);
        Ok(traces)
    }
}

/// Reports the error that ends the process, whatever the level.
pub fn fatal(error: &anyhow::Error) {
    if IS_JSON.load(Ordering::Relaxed) && tracing::event_enabled!(tracing::Level::ERROR) {
        tracing::error!("{error:#}");
    } else {
        let _ = writeln!(std::io::stderr(), "error: {error:#}");
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn a_role_selects_every_crate_in_its_folder() {
        for role in ["coordinator", "worker"] {
            let expanded = filter(&format!("warn,coli_{role}=debug")).unwrap();
            let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(role);
            let crates = folder.read_dir().unwrap().map(|entry| entry.unwrap());
            for entry in crates.filter(|entry| entry.path().join("Cargo.toml").exists()) {
                let directive = format!("coli_{}=debug", entry.file_name().display());
                assert!(expanded.contains(&directive), "no {directive} in {expanded}");
            }
        }
    }

    #[test]
    fn a_crate_outranks_its_role_and_other_roles_are_left_alone() {
        let filter = EnvFilter::new(filter("info,coli_store=warn,coli_worker=debug").unwrap());
        tracing::subscriber::with_default(tracing_subscriber::registry().with(filter), || {
            assert!(tracing::event_enabled!(target: "coli_service::session", Level::DEBUG));
            assert!(!tracing::event_enabled!(target: "coli_store", Level::INFO));
            assert!(!tracing::event_enabled!(target: "coli_engine", Level::DEBUG));
        });
    }
}
