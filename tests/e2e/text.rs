//! `coli run` and `coli chat`, on random weights with a tiny tokenizer.

mod chat;
mod granite;
mod images;
mod run;
mod saved;

use std::fs::{self, File};
use std::io::Read;
use std::process::{Child, Command, Stdio};

use crate::support::{Finished, Outcome, Sandbox};

const SAMPLED: &str = "--temp 1 --seed 5";

/// A sandbox whose folder `model` can chat.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy(&["granitemoe", "tiny-chat"], "model");
    sandbox
}

/// Makes the model talk until it is stopped.
fn remove_stop_token(sandbox: &Sandbox) {
    let path = sandbox.path("model/config.json");
    let config = fs::read_to_string(&path).unwrap();
    fs::write(path, config.replace("\"eos_token_id\": 0,", "")).unwrap();
    fs::remove_file(sandbox.path("model/tokenizer_config.json")).unwrap();
    // The token with which a template ends a turn stops a reply too.
    let path = sandbox.path("model/chat_template.jinja");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("<|end_of_text|>", ".")).unwrap();
}

fn endless() -> Sandbox {
    let sandbox = sandbox();
    remove_stop_token(&sandbox);
    sandbox
}

fn chat(sandbox: &Sandbox, flags: &str, input: &str) -> Finished {
    coli(sandbox, "chat", &format!("{SAMPLED} {flags}"), input).succeeds()
}

/// `coli COMMAND` on the tiny model, with `input` on stdin. `flags` are split at spaces.
fn coli(sandbox: &Sandbox, command: &str, flags: &str, input: impl AsRef<[u8]>) -> Command {
    fs::write(sandbox.path("stdin"), input).unwrap();
    let mut coli = sandbox.coli([command, "--model", "model", "--threads", "1"]);
    coli.args(flags.split_whitespace()).stdin(File::open(sandbox.path("stdin")).unwrap());
    coli
}

/// Starts a command and waits for the first byte of its answer.
fn talking(mut command: Command) -> Child {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

/// Sends Ctrl-C's signal, and returns the exit status and stderr.
#[cfg(unix)]
fn interrupt(child: Child) -> (Option<i32>, String) {
    let kill = format!("kill -INT {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned())
}
