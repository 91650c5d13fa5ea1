//! `coli cluster`: tokens, status, and another name for `coli worker`.

use anyhow::{Context, Result};
use coli_cluster::{Status, WorkerState, WorkerStatus};
use coli_proto::Token;
use indicatif::DecimalBytes;

use super::worker;
use crate::cluster_options::DialArgs;
use crate::output;

const USUAL_COORDINATOR: &str = "127.0.0.1:9100";
const HEADINGS: [&str; 10] = [
    "WORKER",
    "STATE",
    "LINK",
    "SHARE",
    "RAM",
    "SLICES",
    "HIT RATE",
    "ROUND TRIP",
    "WAITED FOR",
    "FAILOVERS",
];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a new secret for COLI_CLUSTER_TOKEN
    Token,
    /// Show each worker, and what limits the cluster's speed
    #[command(mut_arg("coordinator", |arg| arg.help(format!("The coordinator's --cluster-listen address [default: {USUAL_COORDINATOR}]"))))]
    Status {
        #[command(flatten)]
        dial: DialArgs,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// The same as `coli worker`
    Worker(Box<worker::Args>),
}

pub fn run(args: Args) -> Result<()> {
    match args.command {
        Command::Token => output::line(Token::generate()?),
        Command::Worker(args) => worker::run(*args),
        Command::Status { dial, json } => {
            let contact = dial.contact()?;
            let dialer = contact.at(contact.address.as_deref().unwrap_or(USUAL_COORDINATOR).into());
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let status = runtime.block_on(coli_cluster::query(&dialer)).with_context(|| {
                format!(
                    "no status from {}, which must be a coordinator's --cluster-listen address",
                    dialer.address
                )
            })?;
            if json { output::json(&status) } else { output::line(describe(&status)) }
        }
    }
}

fn describe(status: &Status) -> String {
    let rows = [HEADINGS.map(String::from)].into_iter().chain(status.workers.iter().map(cells));
    let mut lines = match status.workers.is_empty() {
        true => vec!["no worker has joined".into()],
        false => vec![output::table(rows)],
    };
    for worker in &status.workers {
        lines.extend(
            worker.trouble.iter().map(|why| format!("{} cannot fetch: {why}", worker.name)),
        );
    }
    if status.workers.iter().any(|worker| worker.slice_bytes > 0) {
        let share = 100.0 * status.dense_remote_share;
        lines.push(format!(
            "dense slices: workers have multiplied {share:.0}% of the dense weights"
        ));
    }
    lines.push(format!("bottleneck: {}", status.bottleneck));
    lines.join("\n")
}

fn cells(worker: &WorkerStatus) -> [String; 10] {
    let state = match worker.state {
        WorkerState::Fetching => {
            format!("fetching {:.0}%", 100.0 * worker.held_bytes as f64 / worker.share_bytes as f64)
        }
        state => state.to_string(),
    };
    let slices = match (worker.held_slice_bytes, worker.slice_bytes) {
        (_, 0) => "-".into(),
        (held, dealt) if held == dealt => DecimalBytes(held).to_string(),
        (held, dealt) => format!("{} of {}", DecimalBytes(held), DecimalBytes(dealt)),
    };
    [
        worker.name.clone(),
        state,
        worker.transport.clone(),
        format!("{} ({})", worker.share_experts, DecimalBytes(worker.share_bytes)),
        format!("{} of {}", DecimalBytes(worker.resident_bytes), DecimalBytes(worker.cache_bytes)),
        slices,
        worker.hit_rate.map_or("-".into(), |rate| format!("{:.0}%", 100.0 * rate)),
        format!("{:.2} ms", 1e3 * worker.round_trip_seconds),
        format!("{:.1} s", worker.counters.waited_seconds),
        worker.counters.failovers.to_string(),
    ]
}
