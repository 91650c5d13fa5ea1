//! Logs on stderr.

use anyhow::Result;
use tracing_subscriber::EnvFilter;

#[derive(clap::Args)]
#[group(id = "logging")]
pub struct Args {
    /// What to log: error, warn, info, debug, or a filter such as coli_worker=debug
    #[arg(
        long,
        global = true,
        env = "COLI_LOG",
        default_value = "info",
        value_name = "LEVEL",
        help_heading = "Logs"
    )]
    log: String,
}

impl Args {
    pub fn start(&self) -> Result<impl Sized> {
        let filter = EnvFilter::builder().parse_lossy(&self.log);
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
        logs.without_time().with_target(false).with_ansi(false).log_internal_errors(false).init();
        Ok(())
    }
}
