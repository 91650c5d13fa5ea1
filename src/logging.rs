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

/// `EnvFilter` takes a misspelt level for a module's name, and would then log nothing at all.
fn filter(text: &str) -> Result<String, &'static str> {
    let text = if text.trim().is_empty() { "info" } else { text };
    let has_level = |part: &str| part.contains('=') || part.parse::<LevelFilter>().is_ok();
    if text.split(',').all(has_level) && EnvFilter::builder().parse(text).is_ok() {
        return Ok(text.to_owned());
    }
    Err("use off, error, warn, info, debug or trace, or a list such as info,coli_worker=debug")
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
