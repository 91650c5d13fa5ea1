//! `coli doctor`

mod deep;
mod machine;
mod model;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use coli_checkpoint::Checkpoint;
use serde::Serialize;
use serde_json::json;

use crate::options::{ModelArgs, ResourceArgs};
use crate::output;

/// Listing more faults than this would bury the remedy.
const FAULTS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Read all the weights, and check every checksum
    #[arg(long)]
    deep: bool,
    /// Print one JSON object, also when there are problems
    #[arg(long)]
    json: bool,
    /// The context to check the RAM for
    #[arg(long, value_name = "N")]
    ctx: Option<usize>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// It will run, but not as well as it could.
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    /// It says what to do, unless all is well.
    message: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, message: String) {
        self.0.push(Finding { check, status: Status::Ok, message });
    }

    fn warning(&mut self, check: &'static str, message: String) {
        self.0.push(Finding { check, status: Status::Warning, message });
    }

    fn problem(&mut self, check: &'static str, message: String) {
        self.0.push(Finding { check, status: Status::Problem, message });
    }

    /// Notes an error as a problem; errors carry their own remedies.
    fn unless_failed<T>(&mut self, check: &'static str, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problem(check, format!("{error:#}"))).ok()
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut findings = Findings::default();
    let ceiling = machine::check(&args, &mut findings);
    model::check(&args, ceiling, &mut findings);
    let problems = findings.0.iter().filter(|finding| finding.status == Status::Problem).count();
    if args.json {
        output::json(&json!({ "ok": problems == 0, "findings": findings.0 }))?;
    } else {
        for Finding { check, status, message } in &findings.0 {
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Problem => "PROBLEM",
            };
            output::line(format!("{status:<8} {check:<9} {}", message.replace('\n', "\n\t\t")))?;
        }
    }
    ensure!(problems == 0, "{problems} of the checks failed; each says what to do");
    Ok(())
}

/// The weight files that are on disk; a dense-only download has none.
pub fn files_of(checkpoint: &Checkpoint) -> Vec<PathBuf> {
    let paths = (0..checkpoint.files().len()).map(|file| checkpoint.path(file));
    paths.filter(|path| path.exists()).collect()
}

/// The first few faults, each on an indented line of its own.
pub fn list(faults: impl IntoIterator<Item = impl Display>) -> String {
    let mut lines: Vec<_> = faults.into_iter().map(|fault| format!("\n  {fault}")).collect();
    if let more @ 1.. = lines.len().saturating_sub(FAULTS_SHOWN) {
        lines.splice(FAULTS_SHOWN.., [format!("\n  and {more} more")]);
    }
    lines.concat()
}
