//! Logs, metrics, traces, the dashboard's routes and shell completions.

#[cfg(unix)]
mod collector;
mod dashboard;
mod logs;
mod metrics;
#[cfg(unix)]
mod traces;

use std::process::Command;

use crate::server::harness::{CLUSTER_TOKEN, Server};
use crate::support::{Outcome, Sandbox};

/// A coordinator that leaves the experts to workers, and starts with the first.
const CLUSTER: [&str; 5] =
    ["--cluster-listen", "127.0.0.1:0", "--min-workers", "1", "--no-local-experts"];

fn worker(sandbox: &Sandbox, server: &Server, name: &str) -> Command {
    let address = server.daemon.logged_after("cluster listening on ");
    let mut command =
        sandbox.coli(["worker", "--threads", "1", "--name", name, "--coordinator", &address]);
    command.env("COLI_CLUSTER_TOKEN", CLUSTER_TOKEN);
    command
}

#[test]
fn every_shell_gets_the_commands_and_their_flags() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = sandbox.coli(["completions", shell]).succeeds().stdout;
        for word in ["worker", "cluster-listen", "no-browser"] {
            assert!(script.contains(word), "{shell} lacks {word}");
        }
    }
    assert!(sandbox.coli(["completions", "cmd"]).exits_with(2).stderr.contains("bash"));
}
